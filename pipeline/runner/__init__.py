"""One run: recipe → data → passes → measurements → report."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cluster import use_cluster
from pipeline.core.cache.upkeep import in_use
from pipeline.recipe.load import RecipeSource
from pipeline.report.model import Report
from pipeline.runner.request import Checked, Location, RunRequest
from pipeline_runtime.messages import clean_errors
from pipeline_runtime.verbosity import verbosity

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.utils.data import Dataset


def run(
    recipe: "RecipeSource | Module",
    *,
    data: "Location | Iterable[Any] | Dataset | None" = None,
    samples: int | None = None,
    output: Location | None = None,
    cache: Location | None = None,
    provider: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    baseline: Report | Location | None = None,
    cluster: str | None = None,
    verbose: bool = False,
) -> Report:
    """Run a recipe or a ``torch.nn.Module``, and write the output folder.

    A recipe is ours or Olive's, as a file or a dict. ``data`` is a path or a hub id; or a
    DataLoader, a dataset or an iterable; or a dict of those by split. A module is left as it was.
    The keywords match the flags of ``pipeline run``; ``overrides`` maps dotted keys to values as
    ``--set`` does. Bad input raises ``PipelineError``. A failed goal is the report's verdict.
    """
    with verbosity(verbose), clean_errors():
        checked = RunRequest(data, samples, output, cache, provider, overrides, baseline).check(
            recipe
        )
        with use_cluster(cluster):
            return run_checked(checked)


def run_checked(checked: Checked) -> Report:
    with checked.hooks() as hooks, in_use(Path(str(checked.recipe.cache)), checked.requested_ns):
        # Imported late, so that a mistake in the recipe is reported at once.
        from pipeline.runner.steps import run_steps

        return run_steps(checked, hooks)
