"""What is asked for, checked so far as that needs none of the user's code."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.compat.hooks import find_any_hook
from pipeline.compat.recipes import is_olive, load_olive
from pipeline.compat.shim import any_script
from pipeline.core.run_scope import run_scope
from pipeline.core.verbosity import quiet_libraries
from pipeline.recipe.hooks import Hooks, find_hooks
from pipeline.recipe.load import load_recipe
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import check_output_folder, read_report
from pipeline.report.model import Report
from pipeline.runner.live import Live, take_apart
from pipeline.sessions import require_target
from pipeline.targets import TARGETS

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class RunRequest:
    """Holds what the caller asks for beside a recipe."""

    data: Any
    """A path or a hub id; or a loader, a dataset or an iterable."""
    samples: int | None
    output: Location | None
    cache: Location | None
    provider: str | None
    overrides: Mapping[str, Any] | None
    baseline: Report | Location | None
    made_ns: int = field(default_factory=time.time_ns)

    def check(self, source: Any) -> "Checked":
        flags = {
            "data.evaluation.size": self.samples,
            "output": self.output,
            "cache": self.cache,
            "providers": None if self.provider is None else [self.provider],
        }
        settings = {**(self.overrides or {}), **{k: v for k, v in flags.items() if v is not None}}
        live, document, data = take_apart(source, self.data, settings)
        baseline = self.baseline
        if is_olive(document):
            recipe, notes = load_olive(document, settings, data, self.provider, self.samples)
        else:
            recipe, notes = load_recipe(document, settings, data), []
        for name in filter(TARGETS.__contains__, recipe.providers):
            require_target(TARGETS[name])
        check_output_folder(Path(str(recipe.output)), Path(recipe.model), bool(recipe.tune))
        if not isinstance(baseline, Report | None):
            baseline = read_report(Path(baseline))
        return Checked(recipe, self.data is not None, baseline, notes, self.made_ns, live)


@dataclass(frozen=True)
class Checked:
    recipe: Recipe
    source_replaced: bool
    baseline: Report | None
    notes: Sequence[str]
    """How the recipe differs from the one that it was translated from."""
    requested_ns: int
    """Checking may have put a script in the cache, so the cache has been in use since then."""
    live: Live
    completed: dict[str, str] = field(default_factory=dict)
    """The unkeyed cache entries built for this run so far, which a cluster may build ahead."""

    @contextmanager
    def hooks(self) -> Iterator[Hooks]:
        script = Path(self.recipe.user_script) if self.recipe.user_script else None
        with quiet_libraries(), any_script(script), run_scope():
            yield find_hooks(self.recipe, find_any_hook)
