"""Which of a sample's fields are the model's inputs, and which is its label."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from pipeline.data.sources.fields import Fields, arrays_in, shown
from pipeline_runtime.batching import MASK, unpadded
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.columns import (
    LABEL_COLUMNS,
    MASK_COLUMNS,
    find_column,
    require_column,
)

LABEL, DENSE = "label", "segmentation_map"
_LABEL_NAMES = (*LABEL_COLUMNS, "targets", "label_ids", "y")
_FOR_THE_LOSS = re.compile("(^|_)labels?$|^(start|end)_positions$")


@dataclass(frozen=True)
class SampleLayout:
    inputs: Mapping[str, str]
    """The field of each input."""
    label: str | None
    trims: bool = False
    """Whether padding is cut off, so that a sample does not depend on the rest of its batch."""
    decode: Callable[[list[int]], str] | None = None
    """Where the label is a text: what turns its tokens into it."""
    dense: str | None = None
    """The field of a label with a value for each pixel, if that is not the ``label``."""

    def with_dense_label(self, sample: Fields) -> "SampleLayout":
        """Find a mask among the fields that are left, whatever it is called."""
        arrays, taken = arrays_in(sample), {*self.inputs.values()}
        maps = [
            field
            for field, value in sample.items()
            if field not in taken
            and (isinstance(value, Image.Image) or np.squeeze(arrays.get(field, 0)).ndim > 1)
        ]
        takes_image = any(arrays[field].ndim == 3 for field in taken)
        if not (maps and takes_image) or self.label in maps:
            return self
        return replace(self, dense=find_column(maps, MASK_COLUMNS) or maps[0])

    def row(self, sample: Fields) -> Fields:
        arrays = arrays_in(sample)
        if not arrays.keys() >= set(self.inputs.values()):
            raise PipelineError(f"data: a sample is unlike the first, and holds {shown(sample)}")
        row: Fields = {name: arrays[field] for name, field in self.inputs.items()}
        if self.label in sample:
            row[LABEL] = arrays.get(self.label, np.asarray(sample[self.label]))
        label = row.pop(LABEL).tolist() if self.decode and LABEL in row else None
        if self.dense in sample:
            row[DENSE] = arrays.get(self.dense, sample[self.dense])
        if self.trims and row[MASK].any():
            row = {k: v[0] for k, v in unpadded({k: v[None] for k, v in row.items()}).items()}
        if self.decode and label is not None:
            # Training marks the padding of labels with -100.
            is_tokens = isinstance(label, list) and all(type(x) is int for x in label)
            row[LABEL] = self.decode([x for x in label if x >= 0]) if is_tokens else label
        return row


def is_place(field: str) -> bool:
    return field.replace(".", "").isdigit()


def label_field(sample: Fields, named: str | None, needed: Sequence[str] = ()) -> str | None:
    """Find the field that is named as a label, unless the model needs it as an input."""
    if named:
        return require_column(sample, named, "label_column")
    return find_column([field for field in sample if field not in needed], _LABEL_NAMES)


def layouts(
    sample: Fields, parameters: Sequence[str], required: int, named_label: str | None
) -> Iterator[SampleLayout]:
    """Yield the ways to fill a model's parameters from a sample, the likeliest first.

    The first ``required`` parameters have no default.
    """
    label = label_field(sample, named_label, parameters[:required])
    arrays = {field: array for field, array in arrays_in(sample).items() if field != label}
    optional = [name for name in parameters[required:] if not find_column([name], _LABEL_NAMES)]
    parameters = [*parameters[:required], *(n for n in optional if not _FOR_THE_LOSS.search(n))]
    if all(map(is_place, sample)):
        yield from _by_place(sample, arrays, parameters, max(required, 1), label)
        return
    label = label or next(filter(is_place, sample), None)
    named = {name: name for name in parameters if name in arrays}
    missing = [name for name in parameters[: required or int(not named)] if name not in named]
    others = [field for field in arrays if field not in named and field != label]
    if not missing:
        yield SampleLayout(named, label)
    elif len(missing) == 1:
        for field in sorted(others, key=lambda field: -arrays[field].size):
            yield SampleLayout({missing[0]: field, **named}, label)
    elif len(missing) == len(others):
        yield SampleLayout({**dict(zip(missing, others, strict=True)), **named}, label)


def _by_place(
    sample: Fields, arrays: Fields, parameters: Sequence[str], fewest: int, label: str | None
) -> Iterator[SampleLayout]:
    """Yield the layouts of a tuple: inputs followed by the label, or else the label first."""
    if not (fields := list(arrays)):
        return
    last, names = fields[-1], dict(zip(fields, parameters, strict=False))
    ends_in_mask = "mask" in names.get(last, "") and arrays[last].ndim > 0
    is_labelled = not (label or ends_in_mask or f"{last.partition('.')[0]}.0" == fields[0])
    most = min(max(len(fields) - is_labelled, fewest), len(parameters), len(fields))
    for count in range(most, fewest - 1, -1):
        rest = [field for field in sample if field not in fields[:count]]
        # A number for each sample does not fill an optional mask: it is the label.
        if not any(arrays[f].ndim == 0 and "mask" in names[f] for f in fields[fewest:count]):
            inputs = dict(zip(parameters, fields[:count], strict=False))
            yield SampleLayout(inputs, label or next((f for f in rest if f in arrays), None))
    if not label and len(fields) > fewest and arrays[fields[0]].ndim == 0:
        yield SampleLayout(dict(zip(parameters[:fewest], fields[1:], strict=False)), fields[0])


def raw_row(sample: Fields, named_label: str | None) -> Fields:
    """Give a sample's texts or picture the names that a table would give them."""
    if not all(map(is_place, sample)):
        return sample
    masks = [field for field, value in sample.items() if isinstance(value, Image.Image)][1:]
    label = label_field(sample, named_label) or next(iter([*arrays_in(sample), *masks]), None)
    content = [value for field, value in sample.items() if field != label]
    names = ("text", "text_pair") if isinstance(content[0], str) else ("image", "text")
    return dict(zip(names, content, strict=False)) | ({LABEL: sample[label]} if label else {})
