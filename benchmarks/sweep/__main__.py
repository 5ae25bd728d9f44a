"""``python -m benchmarks.sweep [PATTERN...]`` prints the table, and fails if the sweep does."""

import gc
import json
import multiprocessing
import shutil
import signal
import sys
import time
from argparse import ArgumentParser
from collections import Counter
from dataclasses import asdict
from fnmatch import fnmatchcase
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.sweep.architectures import NAMES
from benchmarks.sweep.trial import LEAST_DB, Result, try_model
from pipeline.core.progress import silenced
from pipeline.report import markdown
from pipeline.report.tables import Table
from pipeline_runtime.errors import summary

_LEAST_SOUND = 0.95
_CPU_SECONDS = 300
_FIRST = "torchvision/resnet"


def main() -> int:
    parser = ArgumentParser("python -m benchmarks.sweep")
    parser.add_argument("patterns", nargs="*", help="such as 'timm/*'; by default, every model")
    parser.add_argument("--folder", type=Path, default=Path("outputs/sweep"))
    parser.add_argument("--jobs", type=int, default=1, help="models to run at a time")
    parser.add_argument("--resume", action="store_true", help="skip those that came out sound")
    options = parser.parse_args()
    folder = options.folder.resolve()
    names = [n for n in NAMES if any(fnmatchcase(n, p) for p in options.patterns or ["*"])]
    if not names:
        parser.error(f"no model matches. The names are {', '.join(NAMES)}")
    if options.resume:
        sound = {result.name for result in _read(folder) if result.outcome == "sound"}
        names = [name for name in names if name not in sound]
    _run_all(names, folder, options.jobs)
    results = _read(folder)
    print(markdown.table(_table(results)))
    for result in results:
        if result.outcome != "sound":
            print(_line(result))
    counts = Counter(result.outcome for result in results)
    return int(
        counts["sound"] < _LEAST_SOUND * len(results) or counts["silent"] + counts["crashed"] > 0
    )


def _run_all(names: list[str], folder: Path, jobs: int) -> None:
    """Each model gets a fork of this process, which has imported all that a run needs."""
    if not names:
        return
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _run_one(_FIRST, folder)
    gc.freeze()
    running: dict[object, multiprocessing.process.BaseProcess] = {}
    waiting = [name for name in names if name != _FIRST]
    while waiting or running:
        while waiting and len(running) < jobs:
            name = waiting.pop(0)
            child = multiprocessing.get_context("fork").Process(
                target=_run_one, name=name, args=(name, folder, _CPU_SECONDS)
            )
            child.start()
            running[child.sentinel] = child
        for sentinel in wait([process.sentinel for process in running.values()]):
            ended = running.pop(sentinel)
            ended.join()
            if ended.exitcode:
                _write(Result(ended.name, "crashed", f"exit code {ended.exitcode}"), folder)


def _run_one(name: str, folder: Path, cpu_seconds: int = 0) -> None:
    """The files of a model that is not sound stay, to be looked at."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    scratch, started = folder / name, time.process_time()
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        with silenced():
            result = try_model(name, scratch)
    except Exception as error:
        result = Result(name, "crashed", summary(error))
    if result.outcome == "sound":
        shutil.rmtree(scratch)
    _write(result, folder)
    print(f"{time.process_time() - started:3.0f} s", _line(result), file=sys.stderr, flush=True)


def _write(result: Result, folder: Path) -> None:
    (folder / f"{result.name}.json").write_text(json.dumps(asdict(result)), "utf-8")


def _read(folder: Path) -> list[Result]:
    files = (folder / f"{name}.json" for name in NAMES)
    return [Result(**json.loads(file.read_bytes())) for file in files if file.exists()]


def _line(result: Result) -> str:
    if result.snr_db is None:
        return f"{result.name}: {result.outcome}. {result.note}"
    return (
        f"{result.name}: {result.outcome}, {result.snr_db:.1f} dB "
        f"({result.optimized_snr_db:.0f} before int8), {result.int8_share:.0%} int8. {result.note}"
    )


def _table(results: list[Result]) -> Table:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.name.partition("/")[0], []).append(result)
    rows = []
    for library, group in (*groups.items(), ("All", results)):
        counts = Counter(result.outcome for result in group)
        sound = [result for result in group if result.outcome == "sound"]
        decibels = [result.snr_db or 0 for result in sound] or [0]
        shares = [result.int8_share or 0 for result in sound] or [0]
        rows.append(
            [
                library,
                str(len(group)),
                f"{len(sound)} ({len(sound) / len(group):.0%})",
                *(str(counts[outcome]) for outcome in ("flagged", "refused", "silent", "crashed")),
                f"{median(decibels):.0f}",
                f"{median(shares):.0%}",
                str(sum(share < 0.5 for share in shares)),
            ]
        )
    header = ["Library", "Models", f"{LEAST_DB} dB or better", "Flagged", "Refused"]
    header += ["Wrong in silence", "Crashed", "Median dB", "Median int8 share", "Under half int8"]
    return Table(header, rows)


if __name__ == "__main__":
    sys.exit(main())
