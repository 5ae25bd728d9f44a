"""``python -m benchmarks.gpu [CASE...] --data PATH``"""

import json
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.measuring import Measurement
from benchmarks.gpu.results import Results
from benchmarks.gpu.sources import fetch
from pipeline.evaluate.machine import gpu_name
from pipeline_runtime.sessions.session import VERSION
from pipeline_runtime.sessions.settings import default_threads


def _folder(text: str) -> typer.models.OptionInfo:
    return typer.Option(file_okay=False, resolve_path=True, help=text)


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="|".join(CASES))] = None,
    data: Annotated[Path, _folder("Holds a folder for each data set.")] = Path("data"),
    models: Annotated[Path, _folder("Missing ones are downloaded.")] = Path("outputs/gpu-models"),
    output: Annotated[Path, _folder("For results.md, runs and logs.")] = Path("outputs/gpu"),
    fetch_only: Annotated[bool, typer.Option(help="Download the models, and stop.")] = False,
    samples: Annotated[int | None, typer.Option(min=1, help="Evaluation samples.")] = None,
    turns: Annotated[int, typer.Option(min=1, help="A fifth as many for decoding.")] = 100,
    changes: Annotated[list[str] | None, typer.Option("--set", help="FIELD=JSON")] = None,
) -> None:
    """Run the cases on CUDA, each in a process of its own. Fails if a verdict or a case does."""
    if unknown := set(names or ()) - set(CASES):
        raise typer.BadParameter(f"no case is named {unknown.pop()!r}; choose from {list(CASES)}")
    chosen = {name: case for name, case in CASES.items() if not names or name in names}
    if fetch_only:
        for case in chosen.values():
            fetch(case.model, models)
        return
    if missing := sorted({x.data for x in chosen.values() if not (data / x.data).is_dir()}):
        raise typer.BadParameter(f"{data} lacks the folders {missing}")
    pairs = (change.split("=", 1) for change in changes or ())
    settings = {"providers": ["cuda"]} | {field: json.loads(value) for field, value in pairs}
    results = Results(output)
    results.start(f"{gpu_name()}, {default_threads()} cores, ONNX Runtime {VERSION}")
    with TemporaryDirectory(dir=output) as work:
        for name in chosen:
            print(f"Running {name}", file=sys.stderr)
            job = Measurement(name, models, data, Path(work), results, settings, samples, turns)
            try:
                # A fault on a GPU spoils all later work of its process.
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    pool.submit(job.take).result()
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                results.add(name, "Error", " ".join(str(error).split())[-200:])
    print(results.text, end="")
    raise typer.Exit(results.has_failed)


typer.run(main)
