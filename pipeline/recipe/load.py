"""From a file or a dict, and overrides, to a recipe whose local paths are absolute."""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import ValidationError

from pipeline.core.progress import say
from pipeline.core.redaction import note_secrets
from pipeline.models.zoo import model_zoo
from pipeline.passes import DEFAULT_PASSES
from pipeline.recipe.messages import describe
from pipeline.recipe.schema import Recipe
from pipeline.recipe.text import SUFFIXES, read_recipe_file
from pipeline_runtime.errors import PipelineError, listing, nearest, suggestion
from pipeline_runtime.paths import from_home

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]

_FILE_SUFFIXES = {".onnx", ".npz", ".parquet", ".csv", ".tsv", ".json", ".jsonl"}
_HOOK_FIELDS = {"dataset", "pre_process", "dataloader", "post_process"}
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Document:
    """A recipe as it was written, not yet checked."""

    content: dict[str, Any]
    where: str = "recipe"
    name: str = "recipe"
    folder: Path | None = None
    """What its paths are relative to, if not the working directory."""


def _shipped(pattern: str) -> list[Path]:
    # A wheel has them inside the package, and a checkout beside it.
    return sorted((_PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent).glob(pattern))


def shipped_recipes() -> dict[str, Path]:
    return {file.stem: file for file in _shipped("recipes/*.json") if "." not in file.stem}


def shipped_scripts() -> dict[str, Path]:
    return {file.name: file for file in _shipped("user_scripts/*.py")}


def read_document(source: RecipeSource) -> Document:
    if isinstance(source, Mapping):
        return Document(dict(source))
    path = _recipe_file(os.fspath(source))
    if not isinstance(content := read_recipe_file(path), dict):
        raise PipelineError(f"{source}: a recipe must be a mapping with 'model' and 'data'")
    return Document(content, str(source), path.stem, path.absolute().parent)


def _recipe_file(name: str) -> Path:
    path, shipped = from_home(name), shipped_recipes()
    if path.suffix.lower() in SUFFIXES or (path.exists() and not path.is_dir()):
        return path
    beside = (path.with_name(path.name + suffix) for suffix in SUFFIXES if path.name)
    own = next((str(file) for file in beside if file.is_file()), None)
    if name in shipped:
        if own and Path(own).resolve() != shipped[name].resolve():
            say(f"Running the shipped recipe {name}. For your own, name {own}.", "yellow")
        return shipped[name]
    if match := own or nearest(name, shipped):
        raise PipelineError(f"{name} is not a recipe file. Did you mean {match!r}?")
    raise PipelineError(
        f"{name} is not a recipe file, or one of the shipped {listing(shipped, limit=20)}. "
        "`pipeline init MODEL` writes a recipe."
    )


def load_recipe(
    source: RecipeSource | Document,
    settings: Mapping[str, Any],
    data: str | os.PathLike[str] | None = None,
) -> Recipe:
    """Read a recipe, apply the settings, and check it.

    Paths in a file are relative to it. Those given beside it are relative to the working directory.
    """
    document = source if isinstance(source, Document) else read_document(source)
    raw = deepcopy(document.content)
    if document.folder:
        _resolve_paths(raw, document.folder)
    if data is not None:
        _replace_source(raw, os.fspath(data))
    for key, value in settings.items():
        _assign(raw, key, deepcopy(value))
    note_secrets(raw, document.where)
    raw["output"] = raw.get("output") or f"outputs/{document.name}"
    raw["cache"] = raw.get("cache") or "cache"
    _resolve_paths(raw, Path.cwd())
    return _validated(raw, document.where)


def stored_recipe(
    content: Mapping[str, Any], settings: Mapping[str, Any], where: str = "recipe"
) -> Recipe:
    """Check a report's recipe. Its paths may be those of another machine, and are left alone."""
    raw = deepcopy(dict(content))
    for key, value in settings.items():
        _assign(raw, key, deepcopy(value))
    return _validated(raw, where)


def _validated(raw: dict[str, Any], where: str) -> Recipe:
    try:
        return Recipe.model_validate(raw, context={"has_script": bool(raw.get("user_script"))})
    except ValidationError as error:
        raise PipelineError(f"{where}: {describe(error)}") from None


def _resolve_paths(raw: dict[str, Any], base: Path) -> None:
    def resolve(section: Any, key: str, may_be_a_name: bool) -> None:
        value = section.get(key) if isinstance(section, dict) else None
        if not value or not isinstance(value, str | os.PathLike):
            return
        try:
            path = _followed(base / Path(value).expanduser())
            is_there = path.exists()
        except (OSError, RuntimeError, ValueError) as error:
            raise PipelineError(
                f"{key}: cannot use the path {str(value)!r:.200}: {error}"
            ) from None
        if isinstance(value, str) and may_be_a_name:
            in_zoo = key == "model" and value in model_zoo
            is_misspelt = key == "source" and _is_nearly_a_path(value, base)
            if in_zoo or not (is_there or is_misspelt or _looks_like_a_path(value)):
                return
        section[key] = str(path)

    for key in ("user_script", "output", "cache"):
        resolve(raw, key, may_be_a_name=False)
    if "://" not in str(raw.get("weights")):
        resolve(raw, "weights", may_be_a_name=False)
    if isinstance(weights := raw.get("weights"), dict) and "://" not in str(weights.get("source")):
        resolve(weights, "source", may_be_a_name=False)
    resolve(raw, "model", may_be_a_name=True)
    resolve(raw.get("data"), "source", may_be_a_name=True)
    resolve(_calibration_data(raw.get("data")), "source", may_be_a_name=True)


def _followed(path: Path) -> Path:
    """Resolve a path, but not to a blob in a hub's cache, which has no suffix or neighbours."""
    real = path.resolve()
    is_blob = path.suffix and not real.suffix and real.is_file()
    return path.parent.resolve() / path.name if is_blob else real


def _calibration_data(section: Any) -> Any:
    for key in ("calibration", "data"):
        section = section.get(key) if isinstance(section, dict) else None
    return section


def _is_nearly_a_path(text: str, base: Path) -> bool:
    """Tell whether what could be a hub id names something in a folder here, but for a typo."""
    owner, _, name = text.partition("/")
    if not name or "/" in name or not owner:
        return False
    holders = [folder.name for folder in base.glob("*/") if os.path.lexists(folder / name)]
    return (base / owner).is_dir() or bool(nearest(owner, holders))


def _looks_like_a_path(text: str) -> bool:
    """Tell whether a text cannot be a hub id, which is ``name`` or ``owner/name``."""
    if "://" in text:
        return False
    suffix = Path(text).suffix.lower()
    is_rooted = text.startswith((".", "~", "/")) or "\\" in text or Path(text).is_absolute()
    return is_rooted or text.count("/") > 1 or suffix in _FILE_SUFFIXES


def _replace_source(raw: dict[str, Any], source: str) -> None:
    section = raw["data"] = raw.get("data") or {}
    for part in (section, _calibration_data(section)):
        if isinstance(part, dict):
            _point_at(part, source)


def _point_at(section: dict[str, Any], source: str) -> None:
    was_arrays, is_arrays = (
        str(s).lower().endswith(".npz") for s in (section.get("source"), source)
    )
    if is_arrays and not was_arrays:
        # Arrays are the model's inputs already; the recipe's hook expects raw rows.
        section.pop("pre_process", None)
    for key in ("fallback", "subset", "revision", "made_up"):
        section.pop(key, None)
    section["source"] = source


def _assign(raw: dict[str, Any], key: str, value: Any) -> None:
    """Follow a dotted key. List items go by number, and passes also by name."""
    parts = key.split(".")
    if parts[0] == "passes" and len(parts) > 1:
        passes = raw.setdefault("passes", list(DEFAULT_PASSES))
        if isinstance(passes, list | tuple):
            raw["passes"] = [{item: {}} if isinstance(item, str) else item for item in passes]
            names = [str(next(iter(p), "")) if isinstance(p, dict) else "" for p in raw["passes"]]
            if parts[1] in names:
                parts.insert(1, str(names.index(parts[1])))
            elif not parts[1].isdigit():
                advice = suggestion(parts[1], names)
                raise PipelineError(f"--set {key}: the recipe has no pass {parts[1]!r}. {advice}")
    section: Any = raw
    for depth, part in enumerate(parts):
        place: Any = part
        if isinstance(section, list) and part.isdigit() and int(part) < len(section):
            place = int(part)
        elif not isinstance(section, dict):
            raise PipelineError(f"--set {key}: {'.'.join(parts[:depth])} has no item {part!r}")
        if depth == len(parts) - 1:
            section[place] = value
            return
        inner = section[place] if isinstance(section, list) else section.get(place)
        if isinstance(inner, str) and (part in _HOOK_FIELDS or parts[0] == "metrics"):
            inner = {"name": inner}
        elif isinstance(inner, str) and part == "weights":
            inner = {"source": inner}
        section[place] = section = {} if inner is None else inner


def shipped(recorded: str | None) -> Path | None:
    """Return the script of ours that a recorded path names. It may be from another system."""
    path = PureWindowsPath(recorded or "")
    return shipped_scripts().get(path.name) if path.parent.name == "user_scripts" else None
