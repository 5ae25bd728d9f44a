"""Several recipes in one command."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cluster import current_workers
from pipeline.core.progress import track
from pipeline.core.verbosity import quiet_datasets
from pipeline.report.model import Report
from pipeline.runner import run_checked
from pipeline.runner.request import Checked, RunRequest
from pipeline_runtime.errors import PipelineError, summary

if TYPE_CHECKING:
    from pipeline.cluster.workers import Workers


def run_each(recipes: Sequence[Path], request: RunRequest) -> Iterator[tuple[str, Report | str]]:
    """Yield each recipe's name with its report or its error. One that fails stops no other."""
    runs = _check_all(recipes, request)
    if workers := current_workers():
        _build_on(workers, runs.values())
    for name, checked in runs.items():
        try:
            yield name, run_checked(checked)
        except Exception as error:
            yield name, str(error) if isinstance(error, PipelineError) else summary(error)


def _build_on(workers: "Workers", runs: Iterable[Checked]) -> None:
    """Build all the models before any is timed, so that the timing has a quiet machine.

    An error is left for the run itself to meet again and report.
    """
    from pipeline.passes.remote import start_passes
    from pipeline.runner.job import prepare_job

    started: list[Callable[[], None]] = []
    for run in runs:
        with suppress(Exception), quiet_datasets(), run.hooks() as hooks:
            job = prepare_job(run, hooks)
            started += (start_passes(workers, build.passes, job.context) for build in job.builds)
    for finish in track(started, "Building on the cluster", len(started)):
        with suppress(Exception):
            finish()


def _check_all(recipes: Sequence[Path], request: RunRequest) -> dict[str, Checked]:
    """Check every recipe. ``--output`` and ``--baseline`` hold a folder named after each."""
    checked: dict[str, Checked] = {}
    for recipe in recipes:
        name = recipe.stem
        assert not isinstance(request.baseline, Report)
        output, baseline = (x and Path(x) / name for x in (request.output, request.baseline))
        run = replace(request, output=output, baseline=baseline).check(recipe)
        if name in checked:
            raise PipelineError(f"two recipes are named {name!r}. Rename one, or run them apart.")
        if run.recipe.output in (other.recipe.output for other in checked.values()):
            raise PipelineError(f"two recipes would write to {run.recipe.output}")
        checked[name] = run
    return checked
