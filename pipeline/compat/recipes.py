"""Running an Olive recipe as a native one, and writing that one down."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from pipeline.cache import Cache
from pipeline.compat.translate import translate
from pipeline.compat.translate.draft import Draft
from pipeline.errors import PipelineError
from pipeline.recipe.load import Document, load_recipe, read_document
from pipeline.recipe.schema import Recipe

_SCRIPT = "olive_bridge.py"
_ONLY_IN_OLIVE = {"data_configs", "evaluators", "evaluator", "systems", "engine", "output_dir"}


class _Dumper(yaml.SafeDumper):
    """PyYAML would leave the text ``1e3`` bare, which a recipe reads as a number."""

    def represent_text(self, text: str) -> yaml.Node:
        is_plain = re.fullmatch(r"(?!(?i:true|false)$)(\.*/|[^\W\d])[\w./:-]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def is_olive(document: Document) -> bool:
    """Also where ``input_model`` is missing or misspelt, so that the error can say so."""
    keys = document.content.keys()
    return "input_model" in keys or ("model" not in keys and not keys.isdisjoint(_ONLY_IN_OLIVE))


def load_olive(
    document: Document,
    settings: Mapping[str, Any],
    data: str | os.PathLike[str] | None,
    provider: str | None,
    samples: int | None,
) -> tuple[Recipe, list[str]]:
    """The native recipe, and how it differs. ``settings`` name the native recipe's fields."""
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
    """The files written, and how the recipe in them differs from Olive's."""
    document = read_document(source)
    if not is_olive(document):
        raise PipelineError(f"{source} is not an Olive recipe: it has no input_model")
    target = (target or source.with_suffix(".pipeline.yaml")).expanduser()
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise PipelineError(f"--output {target}: the name must end in .yaml or .yml")
    draft, folder = translate(document, provider), target.resolve().parent
    load_recipe(_native(document, draft), {})
    files, recipe = {}, draft.plain_recipe(folder)
    if text := draft.script_text(folder):
        script = target.with_suffix(".py")
        files[script], recipe["user_script"] = text, script.name
    remarks = [f"Converted from {source.name}.", *draft.all_notes()]
    heading = "".join(f"# {_on_one_line(remark)}\n" for remark in remarks)
    body = yaml.dump(recipe, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    files = {target: heading + body, **files}
    for file in files:
        if os.path.lexists(file):
            raise PipelineError(f"{file} exists already. Remove it, or name another with --output.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        with file.open("x", encoding="utf-8") as opened:
            opened.write(content)
    return list(files), draft.all_notes()


def _on_one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _native(document: Document, draft: Draft) -> Document:
    # Olive's paths are relative to the working directory, not to the recipe.
    where = f"{document.where}, as translated"
    return replace(document, content=draft.plain_recipe(None), where=where, folder=None)
