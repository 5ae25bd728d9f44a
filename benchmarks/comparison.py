"""Every model on the same samples, and timed in turn in one process."""

import shutil
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from pipeline.cache import Cache
from pipeline.data.store import Batch, Store, write_batches
from pipeline.evaluate.latency import median_ratio, time_in_turn
from pipeline.evaluate.metrics import compare
from pipeline.evaluate.options import LatencyOptions
from pipeline.passes.chain import apply_passes
from pipeline.progress import track
from pipeline.recipe.hooks import find_hooks
from pipeline.recipe.load import load_recipe
from pipeline.registry import user_script
from pipeline.report.tables import Table
from pipeline.runner.inputs import gather_inputs
from pipeline.runner.quiet import quiet_libraries
from pipeline.runtime import Session
from pipeline.signature import repeat_to

_RUNS = 60
_SHOWN = (
    ("top1", "Top-1, %", 100, ".1f"),
    ("agreement", "Agreement, %", 100, ".1f"),
    ("kl", "KL", 1, ".2g"),
)


class Bench:
    """Reopens a finished run from its cache, so that the peers get exactly its inputs."""

    def __init__(self, recipe_path: Path, settings: dict[str, Any], data: str, work: Path) -> None:
        recipe = load_recipe(recipe_path, settings, data)
        self._work, self._threads = work, recipe.threads
        script = Path(recipe.user_script) if recipe.user_script else None
        with quiet_libraries(), user_script(script):
            self._hooks, cache = find_hooks(recipe), Cache(Path(str(recipe.cache)))
            self._inputs = gather_inputs(recipe, self._hooks, True, cache)
            self._artifacts = apply_passes(self._hooks.passes, self._inputs.context(cache))

    def hand_over(self) -> None:
        """Write the plain export and the samples where the peers expect them."""
        shutil.copytree(self._artifacts[0].folder, self._work / "fp32", dirs_exist_ok=True)
        for role in ("calibration", "evaluation"):
            (self._work / role).mkdir(exist_ok=True)
            for index, batch in enumerate(getattr(self._inputs, role).data.store):
                label = batch.labels[0] if isinstance(batch.labels[0], int) else -1
                np.savez(self._work / role / f"{index:06}.npz", label=label, **batch.arrays)

    def table(self, peers: dict[str, Path], batch_sizes: tuple[int, ...]) -> Table:
        """``peers`` starts with the best one."""
        reference, ours = self._artifacts[0], self._artifacts[-1]
        paths = {"fp32 export": reference.model_path, "pipeline": ours.model_path, **peers}
        sizes = [reference.size_bytes, ours.size_bytes, *(p.stat().st_size for p in peers.values())]
        sessions = [Session(path, threads=self._threads) for path in paths.values()]
        columns = {"Model": list(paths), "Size, MB": [f"{size / 1e6:.1f}" for size in sizes]}
        example = next(iter(self._inputs.evaluation.data)).arrays
        for size in batch_sizes:
            times = time_in_turn(
                sessions, repeat_to(example, size), LatencyOptions(runs=_RUNS), "cpu"
            )
            columns[f"ms, batch {size}"] = [f"{np.median(row) * 1000:.1f}" for row in times]
            for title, base in (("fp32", times[0]), ("best peer", times[2])):
                ratios = [median_ratio(base, row).value for row in times]
                columns[f"× {title}, batch {size}"] = [f"{ratio:.2f}" for ratio in ratios]
        outputs = [
            self._outputs(session, name) for name, session in zip(paths, sessions, strict=True)
        ]
        results = [
            compare(outputs[0], store, self._inputs.labels, self._hooks.post_process, []).final
            for store in outputs
        ]
        for name, title, factor, style in _SHOWN:
            if name in results[1]:
                columns[title] = [format(result[name].value * factor, style) for result in results]
        return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])

    def _outputs(self, session: Session, name: str) -> Store:
        data = self._inputs.evaluation.data
        folder = Path(mkdtemp(dir=self._work))
        batches = track(data, f"Evaluating {name}", data.batch_count)
        write_batches(folder, (Batch(session.run(batch.arrays), []) for batch in batches))
        return Store(folder)
