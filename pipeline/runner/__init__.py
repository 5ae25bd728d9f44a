"""One run: recipe → data → passes → measurements → report."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.recipe.hooks import find_hooks
from pipeline.recipe.load import RecipeSource, load_recipe
from pipeline.registry import user_script
from pipeline.report.folder import check_output_folder
from pipeline.report.model import Report
from pipeline.runtime import require_provider


def run(
    recipe: RecipeSource,
    *,
    data: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    output: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    provider: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Report:
    """Run a recipe, given as a file or a dict, and write its output folder.

    The keywords match the flags of ``pipeline run``; ``overrides`` maps dotted keys to values as
    ``--set`` does. Bad input raises ``PipelineError``. A failed goal is the report's verdict.
    """
    flags = {
        "data.evaluation.size": samples,
        "output": output,
        "cache": cache,
        "providers": None if provider is None else [provider],
    }
    settings = {**(overrides or {}), **{k: v for k, v in flags.items() if v is not None}}
    resolved = load_recipe(recipe, settings, data)
    for name in resolved.providers:
        require_provider(name)
    check_output_folder(Path(str(resolved.output)), Path(resolved.model))
    with user_script(Path(resolved.user_script) if resolved.user_script else None):
        hooks = find_hooks(resolved)
        # Imported late, so that a mistake in the recipe is reported at once.
        from pipeline.runner.job import run_job

        return run_job(resolved, hooks, source_replaced=data is not None)
