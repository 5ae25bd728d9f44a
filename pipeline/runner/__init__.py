"""One run: recipe → data → passes → measurements → report."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.cluster import use_cluster
from pipeline.compat.recipes import is_olive, load_olive
from pipeline.compat.shim import any_script
from pipeline.core.cache.upkeep import in_use
from pipeline.core.verbosity import quiet_libraries, verbosity
from pipeline.recipe.hooks import Hooks, find_hooks
from pipeline.recipe.load import RecipeSource, load_recipe, read_document
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import check_output_folder, read_report
from pipeline.report.model import Report
from pipeline.runtime.availability import require_target
from pipeline.targets import TARGETS

Location = str | os.PathLike[str]


def run(
    recipe: RecipeSource,
    *,
    data: Location | None = None,
    samples: int | None = None,
    output: Location | None = None,
    cache: Location | None = None,
    provider: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    baseline: Report | Location | None = None,
    cluster: str | None = None,
    verbose: bool = False,
) -> Report:
    """Run a recipe, ours or Olive's, given as a file or a dict, and write its output folder.

    The keywords match the flags of ``pipeline run``; ``overrides`` maps dotted keys to values as
    ``--set`` does. Bad input raises ``PipelineError``. A failed goal is the report's verdict.
    """
    with verbosity(verbose):
        checked = Request(data, samples, output, cache, provider, overrides, baseline).check(recipe)
        with use_cluster(cluster):
            return checked.run()


@dataclass(frozen=True)
class Request:
    """What is asked for beside a recipe."""

    data: Location | None
    samples: int | None
    output: Location | None
    cache: Location | None
    provider: str | None
    overrides: Mapping[str, Any] | None
    baseline: Report | Location | None
    made_ns: int = field(default_factory=time.time_ns)

    def check(self, source: RecipeSource) -> "Checked":
        flags = {
            "data.evaluation.size": self.samples,
            "output": self.output,
            "cache": self.cache,
            "providers": None if self.provider is None else [self.provider],
        }
        settings = {**(self.overrides or {}), **{k: v for k, v in flags.items() if v is not None}}
        document, baseline = read_document(source), self.baseline
        if is_olive(document):
            recipe, notes = load_olive(document, settings, self.data, self.provider, self.samples)
        else:
            recipe, notes = load_recipe(document, settings, self.data), []
        for name in filter(TARGETS.__contains__, recipe.providers):
            require_target(TARGETS[name])
        check_output_folder(Path(str(recipe.output)), Path(recipe.model), bool(recipe.tune))
        if not isinstance(baseline, Report | None):
            baseline = read_report(Path(baseline))
        return Checked(recipe, self.data is not None, baseline, notes, self.made_ns)


@dataclass(frozen=True)
class Checked:
    """A run in which nothing was wrong that shows without running the user's code."""

    recipe: Recipe
    source_replaced: bool
    baseline: Report | None
    notes: Sequence[str]
    requested_ns: int
    """Checking may have put a script in the cache, so the cache has been in use since then."""

    @contextmanager
    def hooks(self) -> Iterator[Hooks]:
        script = Path(self.recipe.user_script) if self.recipe.user_script else None
        with quiet_libraries(), any_script(script):
            yield find_hooks(self.recipe, self.notes)

    def run(self) -> Report:
        with self.hooks() as hooks, in_use(Path(str(self.recipe.cache)), self.requested_ns):
            # Imported late, so that a mistake in the recipe is reported at once.
            from pipeline.runner.job import run_job

            return run_job(self.recipe, hooks, self.source_replaced, self.baseline)
