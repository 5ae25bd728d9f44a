"""Matching a dataset's labels to a model's classes, or refusing to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from pipeline.data.options import DataOptions
from pipeline_runtime.errors import PipelineError, listing, suggestion
from pipeline_runtime.matching import SYNSET
from pipeline_runtime.signature import Signature

_NUMBER = re.compile(r"-?\d+(\.0*)?")
_IMAGENET_CLASSES = 1000
_CURE = (
    "Map them with data.label_map, set data.labels to 'index' if they are already in the "
    "model's order, or to 'none' to measure agreement only."
)


@dataclass(frozen=True)
class Labels:
    values: list[Any]
    """One for each row."""
    names: Sequence[str] | None = None
    """What the numbers in ``values`` stand for, where the source says."""
    column: str | None = None
    """The one that they were read from, if that was not the usual one."""
    kind: Any = None
    """Their ``datasets`` feature, if they are not numbers or lists of numbers."""
    method: str = "value"
    """How a task's own rule matched them."""


def match_labels(labels: Labels, model: Signature, options: DataOptions) -> tuple[Labels, str]:
    """Return the model's class for each row, or ``None`` if unlabelled, and the method used."""
    if any(isinstance(value, list | dict) for value in labels.values):
        raise PipelineError(
            "data: each label must be one class, but the source holds lists. If the model gives "
            "several classes or numbers for a sample, set task to 'multi-label' or 'regression'."
        )
    declared = {_composed(label): target for label, target in options.label_map.items()}
    keys = [_key(value, labels.names) for value in labels.values]
    if not labels.names and "-1" not in {*declared, *(model.class_names or ())}:
        if set(keys) == {"-1", "1"}:
            raise PipelineError(
                "data: the labels are -1 and 1, and -1 usually marks a missing label. "
                "If it is a class, set data.label_map to {-1: 0}."
            )
        keys = [None if key == "-1" else key for key in keys]
    present = natural_order({key for key in keys if key is not None})
    if not present:
        return Labels([None] * len(keys)), "none"
    classes = {key: declared_class(key, declared[key], model) for key in present if key in declared}
    method = "label_map"
    if rest := [key for key in present if key not in classes]:
        own_names = labels.names and [*map(_composed, labels.names)]
        method, matched = _match(rest, own_names, model, options)
        classes |= matched
    names = model.class_names
    if method == "synset" and model.class_count == _IMAGENET_CLASSES:
        # Hooks that remap ImageNet labels themselves look the synset up here.
        names = names if _imagenet_offset(model, options) is None else tuple(_imagenet())
    return Labels([None if key is None else classes[key] for key in keys], names), method


def are_classes(labels: Labels, model: Signature, options: DataOptions) -> bool:
    """Tell whether a column holds the model's class names, or else most of its class numbers."""
    count, distinct = model.class_count or 0, set(labels.values)
    # A class has a few spellings at most.
    if len(distinct) > 4 * count + len(options.label_map):
        return False
    try:
        matched, method = match_labels(Labels([*distinct]), model, options)
    except (PipelineError, TypeError):
        return False
    classes = set(matched.values) - {None}
    if method != "index":
        return bool(classes)
    repeats = len(distinct) < len(labels.values)  # unlike ids
    return repeats and classes <= set(range(count)) and len(classes) > count / 2


def are_synsets(names: Sequence[str] | None) -> bool:
    return bool(names) and all(map(SYNSET.match, names or ()))


def natural_order(names: set[str]) -> list[str]:
    numbered = all(_NUMBER.fullmatch(name) for name in names)
    return sorted(names, key=float if numbered else str)


def _key(value: Any, names: Sequence[str] | None) -> str | None:
    if value is None or value != value or (names and value == -1):
        return None
    if names:
        return _composed(names[value])
    if not isinstance(value, str) and value % 1 == 0:
        return str(int(value))
    return _composed(str(value).strip()) or None


def tidied(text: str) -> str:
    """Return the text with single spaces, and with each accent joined to its letter."""
    return " ".join(_composed(text).split())


def _composed(name: str) -> str:
    """Join accents to their letters, which macOS stores apart in a folder's name."""
    return unicodedata.normalize("NFC", name)


def declared_class(key: str, target: int | str, model: Signature) -> int:
    """Return the class that an entry of ``data.label_map`` names."""
    names = model.class_names or ()
    if isinstance(target, int):
        return target
    if target not in names:
        raise PipelineError(
            f"data.label_map.{key}: the model has no class {target!r}. {suggestion(target, names)}"
        )
    return names.index(target)


def _match(
    keys: list[str], names: Sequence[str] | None, model: Signature, options: DataOptions
) -> tuple[str, dict[str, int]]:
    numbered = all(_NUMBER.fullmatch(key) for key in keys)
    if options.labels == "index":
        if not numbered and not names:
            raise PipelineError(f"data.labels: 'index' needs numbers, but got {listing(keys)}")
        positions = {k: int(float(k)) if numbered else [*(names or ())].index(k) for k in keys}
        return "index", {k: index + (options.label_offset or 0) for k, index in positions.items()}
    if synsets := _synsets(keys, names):
        return "synset", _by_synset(synsets, model, options)
    lookup = ClassLookup(model.class_names or ())
    by_name = {key: lookup.find([key]) for key in keys}
    if None not in by_name.values() and (names or not numbered):
        return "name", {key: index for key, index in by_name.items() if index is not None}
    if numbered:
        if options.label_offset is None and (called := _by_numeric_name(keys, model)):
            return "name", called
        return "index", _by_number(keys, model, options)
    unknown = [key for key, index in by_name.items() if index is None]
    # Among numbers, the few labels that are not are the cause.
    raise _unmatched([key for key in unknown if not _NUMBER.fullmatch(key)] or unknown, model)


def _by_numeric_name(keys: list[str], model: Signature) -> dict[str, int] | None:
    """Match numeric labels to the classes of that name, if a name differs from its position."""
    names = model.class_names or ()
    places = {float(name): index for index, name in enumerate(names) if _NUMBER.fullmatch(name)}
    called = {key: places[float(key)] for key in keys if float(key) in places}
    moved = {key: index for key, index in called.items() if float(key) != index}
    if len(called) < len(keys) or not moved:
        return None
    if all(0 <= float(key) < len(names) for key in keys):
        label_map = ", ".join(f"{key}: {index}" for key, index in moved.items())
        raise PipelineError(
            f"data: the labels {listing(moved, limit=5)} may be names or positions of the model's "
            f"classes, which are {listing(names)}. Set data.labels to 'index' if they are "
            f"positions, or data.label_map to {{{label_map}}} if they are names."
        )
    return called


def _by_number(keys: list[str], model: Signature, options: DataOptions) -> dict[str, int]:
    numbers = {key: int(float(key)) for key in keys}
    offset = options.label_offset
    if offset is None and model.class_count == _IMAGENET_CLASSES + 1:
        reaches_last_class = max(numbers.values()) == _IMAGENET_CLASSES
        offset = 0 if reaches_last_class else _imagenet_offset(model, options)
    classes = {key: number + (offset or 0) for key, number in numbers.items()}
    low, high = min(classes.values()), max(classes.values())
    if low < 0 or (
        model.first_output != "label" and model.class_count and high >= model.class_count
    ):
        raise PipelineError(
            f"data: labels run from {low} to {high}, but the model has {model.class_count} "
            "classes, counted from 0. Set data.label_offset if the data counts from 1."
        )
    return classes


def _synsets(keys: list[str], names: Sequence[str] | None) -> dict[str, str] | None:
    found = {key: match[0].lower() for key in keys if (match := SYNSET.match(key))}
    if len(found) == len(keys):
        return found
    if names and len(set(names)) == _IMAGENET_CLASSES and _in_imagenet_order(names):
        return dict(zip(names, _imagenet(), strict=True))
    return None


def _by_synset(synsets: dict[str, str], model: Signature, options: DataOptions) -> dict[str, int]:
    names = model.class_names or ()
    known = {m[0].lower(): index for index, name in enumerate(names) if (m := SYNSET.match(name))}
    if not known:
        if (offset := _imagenet_offset(model, options)) is not None:
            known = {synset: index + offset for index, synset in enumerate(_imagenet())}
        else:
            lookup = ClassLookup(names)
            found = {s: lookup.find([text, *text.split(",")]) for s, text in _imagenet().items()}
            known = {synset: index for synset, index in found.items() if index is not None}
    if missing := [key for key, synset in synsets.items() if synset not in known]:
        raise _unmatched(missing, model)
    return {key: known[synset] for key, synset in synsets.items()}


def imagenet_names(model: Signature, options: DataOptions) -> tuple[str, ...] | None:
    """Return ImageNet's class names in the order of the model's head, if it is such a head."""
    if (offset := _imagenet_offset(model, options)) is None:
        return None
    return (*["background"] * offset, *_imagenet().values())


def names_in_the_data(own: Labels, matched: Labels) -> dict[int, str]:
    """Return what the data calls each class, where that is more than a number."""
    pairs = {pair for pair in zip(matched.values, own.values, strict=True) if pair[0] is not None}
    names = sorted((index, _key(value, own.names) or "") for index, value in pairs)
    return {index: name for index, name in names if not _NUMBER.fullmatch(name)}


def _imagenet_offset(model: Signature, options: DataOptions) -> int | None:
    """Return where ImageNet's classes start in the model's head, or ``None`` for another head."""
    if model.class_count not in (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
        return None
    if options.label_offset is not None:
        return options.label_offset
    spare = model.class_count - _IMAGENET_CLASSES
    if names := model.class_names:
        if spare and _plain(names[0]) == "background":
            return 1
        return next(
            (start for start in range(spare + 1) if _in_imagenet_order(names[start:])), None
        )
    if spare:
        raise PipelineError(
            "data.label_offset: the model has 1,001 outputs for 1,000 classes. Set it to 1 if "
            "the first output is a background class, or to 0 if the last is."
        )
    return 0


def _in_imagenet_order(names: Sequence[str]) -> bool:
    pairs = zip(names, _imagenet().values(), strict=False)
    agreeing = sum(bool(_synonyms(name) & _synonyms(text)) for name, text in pairs)
    # Published lists reword a few classes, such as the two called "crane".
    return agreeing >= 0.9 * _IMAGENET_CLASSES


@cache
def _imagenet() -> dict[str, str]:
    """Return each ImageNet-1k synset's description, in class order."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {s: info.label_name_to_description(s, detailed=False) for s in info.label_names()}


class ClassLookup:
    """Finds a class by its whole name, or by a synonym that no other class shares."""

    def __init__(self, names: Sequence[str]) -> None:
        self._whole, self._synonyms = defaultdict(list), defaultdict(list)
        for index, name in enumerate(names):
            self._whole[_plain(name)].append(index)
            for synonym in _synonyms(name):
                self._synonyms[synonym].append(index)

    def find(self, spellings: Sequence[str]) -> int | None:
        for table in (self._whole, self._synonyms):
            for spelling in spellings:
                if len(found := table.get(_plain(spelling), [])) == 1:
                    return found[0]
        return None


def _plain(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", _composed(name)).casefold().split())


def _synonyms(name: str) -> set[str]:
    return {_plain(part) for part in name.split(",")}


def _unmatched(keys: list[str], model: Signature) -> PipelineError:
    classes = (
        f"its classes are {listing(model.class_names, limit=3)}"
        if model.class_names
        else "it has no class names"
    )
    return PipelineError(
        f"data: cannot match the labels {listing(keys, limit=5)} to the model: {classes}. {_CURE}"
    )
