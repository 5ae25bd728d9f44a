"""Kills a recipe's run at seeded random moments, and checks what the next run makes of it.

Run it with ``python -m benchmarks.kills RECIPE [KILLS]``.
"""

import os
import random
import shutil
import sys
import time
from collections import Counter
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.core.fingerprint import content_digest
from pipeline.report.folder import read_report

# Loaded once, so that the kills fall in the work and not in the imports.
_PROCESSES = get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        *(
            "pipeline.runner.steps",
            "pipeline.passes.export.from_torch",
            "pipeline.passes.quantize.apply",
        ),
        *("pipeline.passes.optimize.apply", "transformers.modeling_utils", "torch.onnx", "timm"),
    ]
)


def _command(recipe: Path, folder: Path) -> None:
    from pipeline.cli import main

    os.chdir(folder)
    with Path("log").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["pipeline", "run", str(recipe), "--cache", "cache", "--output", "out"]
    main()


def _run(recipe: Path, folder: Path, kill_after: float | None = None) -> bool:
    """Whether it was killed."""
    process = _PROCESSES.Process(target=_command, args=(recipe, folder))
    process.start()
    process.join(kill_after)
    process.kill()
    process.join()
    if (process.exitcode or 0) > 1 or (kill_after is None and (process.exitcode or 0) < 0):
        raise SystemExit(f"The run failed:\n{(folder / 'log').read_text('utf-8', 'replace')}")
    return (process.exitcode or 0) < 0


def _result(folder: Path) -> object:
    report = read_report(folder / "out")
    model = content_digest(sorted(folder.glob("out/model.onnx*")))
    return model, report.samples, report.stages[-1].metrics


def main() -> None:
    recipe, kills = Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 50
    moments, struck = random.Random(0), Counter[str]()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for _ in range(2):  # the first also starts the server
            shutil.rmtree(folder / "cache", ignore_errors=True)
            started = time.perf_counter()
            _run(recipe, folder)
            seconds = time.perf_counter() - started
        expected = _result(folder)
        while struck.total() < kills:
            shutil.rmtree(folder / "cache")
            moment = moments.uniform(0, seconds)
            if not _run(recipe, folder, moment):
                continue
            drafts = sorted(draft.parent.name for draft in folder.glob("cache/*/*.draft"))
            struck[drafts[0] if drafts else "no entry"] += 1
            previous = _result(folder)
            _run(recipe, folder)
            if not previous == _result(folder) == expected:
                raise SystemExit(f"The kill after {moment:.2f} s changed the result.")
    print(f"All {kills} kills were recovered. Being built at the time: {dict(struck)}")


if __name__ == "__main__":
    main()
