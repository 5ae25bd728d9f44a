"""The texts that images come with: the names of their classes, or their captions.

A sample's label is the index of its class, or a list of its captions. A caption from a loader may
be a list of token ids.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from pipeline.data.labels.matching import Labels, natural_order, tidied
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.stock_texts import synset_name
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.matching import SYNSET, USUAL_TEMPLATE
from pipeline_runtime.modalities.columns import (
    CAPTION_COLUMNS,
    LABEL_COLUMNS,
    find_column,
    require_column,
)
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split

Caption = str | tuple[int, ...]

_TOKENS = "input_ids"


def words_of(name: str, label_map: Mapping[str, Any]) -> str:
    """Return the words that a class stands for."""
    mapped = {normalize("NFC", key): target for key, target in label_map.items()}
    if not isinstance(words := mapped.get(name, name), str):
        raise PipelineError(f"data.label_map.{name}: expected the class in words, not {words}")
    if not (synset := SYNSET.match(words)):
        return words
    if found := synset_name(synset[0]) or words[synset.end() :].strip(" -_"):
        return found
    raise PipelineError(f"data: the synset {name!r} is unknown. Name it in data.label_map.")


def captions_in(labels: Iterable[Any]) -> dict[Caption, int]:
    """Number the different captions of some samples, in their order."""
    captions = (caption for label in labels for caption in captions_of(label))
    return {caption: index for index, caption in enumerate(dict.fromkeys(captions))}


def captions_of(label: Any) -> list[Caption]:
    if not isinstance(label, list):
        return []
    return label if isinstance(label[0], str) else [tuple(label)]


def has_texts(split: "Split") -> bool:
    """Tell whether a split has any column that could hold classes or captions."""
    return len(split.columns) > 1


def _text_column(split: "Split", options: DataOptions) -> tuple[str | None, bool]:
    """Return the column of classes or of captions, and whether it holds captions."""
    if options.text_columns:
        return require_column(split.columns, options.text_columns[0], "text_columns"), True
    usual = [name for name in CAPTION_COLUMNS if name not in LABEL_COLUMNS]
    column = split.label_column(options.label_column)
    found = find_column([column] if column else split.columns, [*usual, _TOKENS])
    return found or column, found is not None


def _read(split: "Split", model: Signature, options: DataOptions) -> Labels:
    column, has_captions = _text_column(split, options)
    own = split.labels(column)
    has_lists = any(isinstance(cell, list) for cell in own.values)
    return _captions(own, str(column)) if has_captions or has_lists else _classes(own, options)


def _captions(own: Labels, column: str) -> Labels:
    import datasets

    def captions(cell: Any) -> list[Any] | None:
        items = cell if isinstance(cell, list) else [cell]
        items = [item for item in items if item is not None and item == item]
        if all(isinstance(item, str) for item in items):
            return [*filter(None, map(tidied, items))] or None
        if not (_are_tokens(items) and isinstance(cell, list)):
            raise PipelineError(f"data: column {column!r} holds {cell!r:.40}, which is no caption")
        return items

    values = [*map(captions, own.values)]
    kind = datasets.Value("int64" if any(x and _are_tokens(x) for x in values) else "string")
    return Labels(values, kind=datasets.List(kind))


def _plain(words: str) -> str:
    return tidied(normalize("NFKC", words).replace("_", " ")).casefold().rstrip(".")


def _are_tokens(items: list[Any]) -> bool:
    # A row of zeros and ones marks classes.
    return all(type(item) is int for item in items) and max(items, default=0) > 1


def _classes(own: Labels, options: DataOptions) -> Labels:
    cells = [None if cell in (None, -1, "") or cell != cell else cell for cell in own.values]
    numbers = {str(cell) for cell in cells if cell is not None and not isinstance(cell, str)}
    texts = {str(name).strip() for name in own.names or cells if name is not None}
    # Among classes in words, a name such as 747 is a word too.
    numbers = texts if all(map(str.isdecimal, texts)) else set() if own.names else numbers
    unnamed = natural_order(numbers - options.label_map.keys())
    if unnamed and options.label_template == USUAL_TEMPLATE:
        raise PipelineError(
            f"data: the labels {listing(unnamed, limit=5)} are numbers, and this model needs its "
            "classes in words. Name them in data.label_map, as in {0: cat, 1: dog}. If the "
            "images show these numbers, set data.label_template, as in 'the digit {}'. Or set "
            "data.labels to 'none'."
        )

    def name_of(cell: Any) -> str:
        return normalize("NFC", str(cell)).strip()

    given = [x if x is None else name_of(own.names[x] if own.names else x) for x in cells]
    names = [*dict.fromkeys(map(name_of, own.names or natural_order({*filter(None, given)})))]
    # No model can tell two classes of the same words apart, so they count as the first.
    words = {name: _plain(words_of(name, options.label_map)) for name in names}
    places = {words[name]: index for index, name in reversed([*enumerate(names)])}
    return Labels([places[words[name]] if name else None for name in given], names)


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    if isinstance(label, list):
        return {*map(type, label)} == {str} or _are_tokens(label)
    return type(label) is int and label >= 0


RULE = LabelRule("a class index or a list of captions", _is_label, _read, token_field=_TOKENS)
