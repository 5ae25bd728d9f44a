"""Every model on the same samples, and timed in turn in one process."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from pipeline.core.cache import Cache
from pipeline.core.progress import track
from pipeline.core.verbosity import quiet_datasets, quiet_libraries
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.inference import run_over_data
from pipeline.evaluate.latency import speedup, time_in_turn
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.options import LatencyOptions
from pipeline.hooks.scripts import user_script
from pipeline.passes.chain import apply_passes
from pipeline.passes.order import suited_to
from pipeline.recipe.hooks import find_hooks
from pipeline.recipe.load import load_recipe
from pipeline.report.tables import Table
from pipeline.runner.inputs import gather_inputs
from pipeline.sessions import session_for
from pipeline.targets import TARGETS
from pipeline.tasks.metrics import FIDELITY, find_metric
from pipeline_runtime.batching import Arrays, first
from pipeline_runtime.sessions.session import Session

_SECONDS, _RUNS = 20, (3, 200)
_NOT_SHOWN = {"top5", "cosine"}


class Bench:
    """Reopens a finished run from its cache, so that the peers get exactly its inputs."""

    def __init__(self, recipe_path: Path, settings: dict[str, Any], data: str, work: Path) -> None:
        recipe = load_recipe(recipe_path, settings, data)
        self._work, self._threads = work, recipe.threads
        self.target = TARGETS[recipe.providers[0]]
        script = Path(recipe.user_script) if recipe.user_script else None
        with quiet_libraries(), quiet_datasets(), user_script(script):
            self._hooks, cache = find_hooks(recipe), Cache(Path(str(recipe.cache)))
            self._cache = cache
            self._inputs = gather_inputs(recipe, self._hooks, True, cache)
            passes, _ = suited_to(self.target, self._hooks.passes)
            self._artifacts = apply_passes(passes, self._inputs.context(cache))

    def hand_over(self) -> list[Path]:
        """Write the plain export and the samples for the peers. Return a folder for each graph."""
        shutil.copytree(self._artifacts[0].folder, self._work / "fp32", dirs_exist_ok=True)
        for role in ("calibration", "evaluation"):
            write_samples(self._work / role, getattr(self._inputs, role).data)
        return [self._work]

    def built_by(self, peer: str) -> Path:
        return next(x for x in self._work.glob(f"{peer}.*") if x.suffix != ".bin")

    def table(self, peers: dict[str, Path], batch_sizes: tuple[int, ...]) -> Table:
        """``peers`` starts with the best one."""
        reference, ours = self._artifacts[0], self._artifacts[-1]
        paths = {"fp32 export": reference.model_path, "pipeline": ours.model_path, **peers}
        files = (path.parent.glob(f"{path.stem}.*") for path in peers.values())
        sizes = [reference.size_bytes, ours.size_bytes]
        sizes += [sum(file.stat().st_size for file in own) for own in files]
        sessions = [self._open(path) for path in paths.values()]
        columns = {"Model": list(paths), "Size, MB": [f"{size / 1e6:.1f}" for size in sizes]}
        for size in batch_sizes:
            columns |= self._speed(sessions, size)
        return Table(*transposed(columns | self._accuracy(dict(zip(paths, sessions, strict=True)))))

    def _open(self, path: Path) -> Session:
        if path.suffix != ".xml":
            return session_for(path, self.target.name, self._threads)
        # OpenVINO's own format has the export's inputs and outputs.
        session = self._open(self._artifacts[0].model_path)
        session.engine.compile(path)
        return session

    def _speed(
        self, sessions: list[Session], size: int, batches: list[Arrays] | None = None
    ) -> dict[str, list[str]]:
        """Time the models. If ours varies in work, all get mean times, and it its worst case."""
        ours = self._artifacts[-1]
        varies = ours.varies_in_work
        batches = batches or self._inputs.evaluation.samples.batches_to_time(size, varies)
        worst = [self._open(ours.worst_case_path)] if varies else []
        one_round = time_in_turn(sessions, batches, LatencyOptions(runs=1, warmup=0)).sum()
        runs = int(np.clip(_SECONDS / one_round, *_RUNS))
        options = LatencyOptions(runs=runs, warmup=0 if runs == _RUNS[0] else 2)
        timed = time_in_turn([*sessions, *worst], batches, options, varies)
        times, usual = timed[: len(sessions)], np.mean if varies else np.median
        columns = {f"ms, batch {size}": [f"{usual(row) * 1000:.1f}" for row in times]}
        if varies:
            slowest = (timed[0], timed[-1], *times[2:])
            columns[f"Worst case, ms, batch {size}"] = [
                f"{np.median(x) * 1000:.1f}" for x in slowest
            ]
        for title, base in zip(
            ("fp32", "best peer"), times[[0, 2][: len(times) - 1]], strict=False
        ):
            columns[f"× {title}, batch {size}"] = [
                f"{speedup(base, row, varies).value:.2f}" for row in times
            ]
        return columns

    def _accuracy(self, sessions: dict[str, Session]) -> dict[str, list[str]]:
        scorer = self._inputs.scorer(self._hooks, self._artifacts[0], {}, self._cache)
        outputs = [self._outputs(session, scorer, name) for name, session in sessions.items()]
        results = [scorer.compare(outputs[0], store).final for store in outputs]
        columns = {
            m.title_with_unit: [format(r[m.name].value * m.factor, m.style) for r in results]
            for m in (*scorer.task.metrics, *FIDELITY)
            if m.name in results[1] and m.name not in _NOT_SHOWN
        }
        for name in columns.keys() & {find_metric("snr_db").title}:
            columns[name][0] = ""
        if scorer.model.task == "text-classification":
            batched = replace(scorer, data=replace(scorer.data, group=32))
            together = [self._outputs(s, batched, f"{n} in batches") for n, s in sessions.items()]
            columns["Changed by batching"] = [
                str(np.sum(_classes(a) != _classes(b)))
                for a, b in zip(outputs, together, strict=True)
            ]
        return columns

    def _outputs(self, session: Session, scorer: Scorer, name: str) -> Store:
        folder = Path(mkdtemp(dir=self._work))
        write_batches(folder, track(run_over_data(session, scorer), name, scorer.data.batch_count))
        return Store(folder)


def write_samples(folder: Path, data: Data) -> None:
    folder.mkdir(exist_ok=True)
    for index, batch in enumerate(data.store):
        label = batch.labels[0] if isinstance(batch.labels[0], int) else -1
        arrays: Any = batch.arrays
        np.savez(folder / f"{index:06}.npz", label=label, **arrays)


def _classes(outputs: Store) -> np.ndarray:
    return np.concatenate([first(batch.arrays).argmax(axis=1) for batch in outputs])


def transposed(columns: dict[str, list[str]]) -> tuple[list[str], list[list[str]]]:
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]
