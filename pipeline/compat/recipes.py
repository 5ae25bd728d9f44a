"""Running an Olive recipe as a native one, and writing that one down."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.compat.translate import translate
from pipeline.compat.translate.draft import RecipeDraft
from pipeline.core.cache import Cache
from pipeline.core.redaction import note_secrets
from pipeline.recipe.load import Document, load_recipe, read_document
from pipeline.recipe.schema import Recipe
from pipeline.recipe.writing import as_yaml, write_new
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.paths import from_home

_SCRIPT = "olive_bridge.py"
_ONLY_IN_OLIVE = {"data_configs", "evaluators", "evaluator", "systems", "engine", "output_dir"}


def is_olive(document: Document) -> bool:
    """Tell whether a recipe is Olive's, even if its ``input_model`` is missing or misspelt."""
    keys = document.content.keys()
    return "input_model" in keys or ("model" not in keys and not keys.isdisjoint(_ONLY_IN_OLIVE))


def load_olive(
    document: Document,
    settings: Mapping[str, Any],
    data: str | os.PathLike[str] | None,
    provider: str | None,
    samples: int | None,
) -> tuple[Recipe, list[str]]:
    """Translate an Olive recipe, and return it with notes on how it differs.

    ``settings`` name the native recipe's fields.
    """
    note_secrets(document.content, document.where, anywhere=True)
    draft = translate(document, provider, samples)
    recipe = load_recipe(_native(document, draft), settings, data)
    if recipe.user_script is None and (text := draft.script_text(None)):
        folder = Cache(Path(str(recipe.cache))).entry(
            "scripts", text, lambda new: (new / _SCRIPT).write_text(text, "utf-8"), quiet=True
        )
        recipe = recipe.model_copy(update={"user_script": str(folder / _SCRIPT)})
    return recipe, draft.all_notes()


def convert_file(
    source: Path, target: Path | None, provider: str | None
) -> tuple[list[Path], list[str]]:
    """Write an Olive recipe as ours, and return the files and notes on how it differs."""
    document = read_document(source)
    if not is_olive(document):
        raise PipelineError(f"{source} is not an Olive recipe: it has no input_model")
    target = from_home(target or source.with_suffix(".pipeline.yaml"))
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise PipelineError(f"--output {target}: the name must end in .yaml or .yml")
    draft, folder = translate(document, provider), target.resolve().parent
    load_recipe(_native(document, draft), {})
    files, recipe = {}, draft.plain_recipe(folder)
    if text := draft.script_text(folder):
        script = target.with_suffix(".py")
        files[script], recipe["user_script"] = text, script.name
    remarks = [f"Converted from {source.name}.", *draft.all_notes()]
    files = {target: as_yaml(recipe, remarks), **files}
    write_new(files)
    return list(files), draft.all_notes()


def _native(document: Document, draft: RecipeDraft) -> Document:
    # Olive's paths are relative to the working directory, not to the recipe.
    where = f"{document.where}, as translated"
    return replace(document, content=draft.plain_recipe(None), where=where, folder=None)
