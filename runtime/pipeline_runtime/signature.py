"""What a model takes, what it is for, and what its classes are called."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from pipeline_runtime.batching import Arrays, jagged_pairs
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.generation.rules import Generation
from pipeline_runtime.matching import Matching
from pipeline_runtime.records import Record

DEFAULT_TASK = "tensors"
"""The task of a model that no other task recognizes."""
# One token of a passage is hidden, so short passages make more samples of a file.
_MASKED_PASSAGE = 128

OutputRole = Literal[
    "class_scores",
    "label_scores",
    "probabilities",
    "label",
    "ranking",
    "values",
    "embedding",
    "token_scores",
    "pixel_scores",
    "boxes",
    "unknown",
]
Role = Literal["image", "audio"] | OutputRole
"""What a tensor's numbers mean."""

RunnerName = Literal["single_call", "autoregressive", "two_towers"]
"""How a model's graphs are run on a sample."""

OutputKind = Literal["label", "number", "multi_label", "detections", "other"]
"""What the config or the shape says of a sample's output, before anything has run."""


class TensorSpec(Record, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    """The size of each axis, or the name of a dynamic one."""
    role: Role = "unknown"
    padding: int = 0
    id_limits: tuple[int, ...] = ()
    """Where known, the rows of the table that its ids index; one for each jagged feature."""
    batch_axis: int | None = 0
    """The batch axis. Unless it is 0, a sample is one call's tensor under an extra axis 0."""
    has_rank: bool = True
    """Whether the rank is known. If not, ``shape`` has only the batch axis."""
    default: Any = None
    """The default value of an optional input, as nested lists."""
    usual_length: int | None = None
    """The length of its dynamic axis in a synthetic input, if a few positions are too few."""

    @property
    def is_batch_first(self) -> bool:
        """Whether axis 0 is surely the batch, and not a sample's points or channels."""
        return self.role == "image" or "batch" in str(self.shape[:1]).lower()

    def fits(self, shape: Sequence[int], start: int = 0) -> bool:
        """Tell whether a shape has this rank, and these fixed sizes from axis ``start`` on."""
        pairs = zip(shape[start:], self.shape[start:], strict=False)
        return len(shape) == len(self.shape) and all(type(a) is not int or a == n for n, a in pairs)


class ValueRange(Record, frozen=True):
    """The values that one input had in the samples of a run, rounded outwards."""

    low: float
    high: float
    least_rms: float
    """The root mean square of the faintest sample."""
    most_rms: float


class Towers(Record, frozen=True):
    """What a model of two towers has besides the image tower, whose inputs are the model's."""

    text_inputs: tuple[TensorSpec, ...]
    longest_text: int
    matching: Matching


class Signature(Record, frozen=True):
    inputs: tuple[TensorSpec, ...]
    task: str = DEFAULT_TASK
    class_count: int | None = None
    class_names: tuple[str, ...] | None = None
    first_output: OutputKind = "other"
    head: str | None = None
    """The class of an Ultralytics model's head, which says how its output is laid out."""
    map_shape: tuple[int | str, ...] = ()
    """The shape of an image's first output, if that could be a map of its pixels."""
    gives_integers: bool = False
    """Whether that map holds whole numbers."""
    reduces_labels: bool = False
    """Whether its processor ignores a mask's 0, and counts the other classes from there."""
    ignore_index: int | None = None
    """A number in a mask that marks the pixels which are not scored."""
    outputs: tuple[TensorSpec, ...] = ()
    """The outputs with their roles, known only once the model has been exported."""
    ranges: dict[str, ValueRange] = {}
    """The range of each float input, known only once the model has been judged."""
    is_random: bool = False
    """Whether its graph draws random numbers."""
    generation: Generation | None = None
    """The rules of a model that generates, whose inputs are the prompt's or the encoder's."""
    towers: Towers | None = None

    rare_fields = "map_shape", "gives_integers", "reduces_labels", "ignore_index", "towers"

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def runner(self) -> RunnerName:
        if self.towers:
            return "two_towers"
        return "autoregressive" if self.generation else "single_call"

    @property
    def image_tower(self) -> "Signature":
        """The signature that the first of two towers has as a model of its own."""
        return Signature(inputs=self.inputs, task="image-embeddings")

    @property
    def text_tower(self) -> "Signature":
        assert self.towers
        return Signature(inputs=self.towers.text_inputs, task="embeddings")

    @property
    def passage_length(self) -> int | None:
        """The tokens in a passage of plain text, for a model that can be judged on those."""
        if self.task == "fill-mask":
            return _MASKED_PASSAGE
        rules = self.generation
        return rules.passage_length if rules and not rules.start else None

    @property
    def padding(self) -> dict[str, int]:
        """The fill of each input that is not padded with 0."""
        return {spec.name: spec.padding for spec in self.inputs if spec.padding}

    @property
    def takes_text(self) -> bool:
        return "input_ids" in self.names

    @property
    def longest_text(self) -> int | None:
        """The most tokens of an input, where that replaces the tokenizer's usual limit."""
        if self.towers:
            return self.towers.longest_text
        rules = self.generation
        return (rules.source_length if rules.start else rules.positions) if rules else None

    @property
    def has_classes(self) -> bool:
        return (self.class_count or 0) > 1 or self.first_output == "label"

    @property
    def gives_one_score(self) -> bool:
        """Whether the output is a number or two classes, as a cross-encoder's is."""
        return self.class_count in (1, 2) if self.class_count else self.first_output == "number"

    @property
    def dense_inputs(self) -> list[TensorSpec]:
        jagged = {name for pair in jagged_pairs(self.names).items() for name in pair}
        return [spec for spec in self.inputs if spec.name not in jagged]

    @property
    def runs_singly(self) -> bool:
        """Whether each call has one sample, since not all inputs have theirs on axis 0."""
        return any(spec.batch_axis != 0 for spec in self.inputs)

    @property
    def fixed_batch(self) -> int | None:
        sizes = (s.shape[s.batch_axis] for s in self.dense_inputs if s.batch_axis is not None)
        return next((size for size in sizes if type(size) is int), 1 if self.runs_singly else None)

    def fed_with(self, shapes: Iterable[Mapping[str, Sequence[int]]]) -> Self:
        """Return the signature without the batch axes that these stored shapes disprove."""
        ranks = {(name, len(shape)) for sample in shapes for name, shape in sample.items()}
        inputs = (
            s.model_copy(update={"batch_axis": None})
            if s.batch_axis == 0 and s.has_rank and (s.name, len(s.shape) + 1) in ranks
            else s
            for s in self.inputs
        )
        return self.model_copy(update={"inputs": tuple(inputs)})

    def conform(self, inputs: Mapping[str, Any], batched: bool) -> Arrays:
        """Keep the model's inputs, in its types. A single sample gains a batch axis."""
        arrays = {spec.name: _typed(spec, inputs) for spec in self.inputs}
        dense = self.dense_inputs
        first = [s for s in dense if s.batch_axis == 0 and (s.name in inputs or not batched)]
        for spec in first if batched else dense:
            arrays[spec.name] = _shaped(spec, arrays[spec.name], batched)
        if batched and (others := [spec for spec in dense if spec not in first]):
            counts = [len(arrays[spec.name]) for spec in first]
            arrays |= _by_sample(others, arrays, counts)
        sizes = {
            s.name: len(arrays[s.name]) for s in first if s.shape[0] == first[0].shape[0] != "any"
        }
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise PipelineError(f"expected one or more samples, as many in each input, not {sizes}")
        for values, lengths in jagged_pairs(arrays).items():
            features = int(self.inputs[self.names.index(lengths)].shape[0])
            arrays[lengths] = arrays[lengths].reshape(features, -1 if batched else 1)
            if arrays[values].shape != (arrays[lengths].sum(),):
                raise PipelineError(f"input {lengths!r} must add up to the length of {values!r}")
        return arrays


def _typed(spec: TensorSpec, inputs: Mapping[str, Any]) -> np.ndarray:
    if spec.name not in inputs and spec.default is None:
        raise PipelineError(f"the model needs the input {spec.name!r}, but got {listing(inputs)}")
    value, dtype = inputs.get(spec.name, spec.default), np.dtype(spec.dtype)
    # A table's empty cell is a missing value, which the model may fill in.
    array = np.asarray(np.nan if value is None and dtype.kind == "f" else value)
    if array.dtype == dtype and dtype.kind != "O":
        return np.asarray(array, order="C")
    if dtype.kind == "O":
        texts = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
        if not all(isinstance(text, str) for text in texts):
            raise PipelineError(f"input {spec.name!r} is {array.dtype}; the model takes text")
        return np.array(texts, str).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        given = type(inputs[spec.name]).__name__
        raise PipelineError(
            f"input {spec.name!r} is a {given}, not numbers; the model takes {dtype}"
        )
    with np.errstate(all="ignore"):
        typed = np.array(array, dtype=dtype, order="C", copy=None)
        is_lossy = dtype.kind != "f" and (array % 1 if dtype.kind == "b" else typed != array).any()
    if is_lossy:
        raise PipelineError(
            f"input {spec.name!r} is {array.dtype} and does not fit the model's {dtype}"
        )
    return typed


def _shaped(spec: TensorSpec, array: np.ndarray, batched: bool) -> np.ndarray:
    if not spec.has_rank:
        return array if batched else array[np.newaxis]
    if spec.batch_axis == 0:
        # Processors return one sample as a batch of one, and a table's cell has no axis.
        is_batch = batched or (array.ndim == len(spec.shape) and array.shape[:1] == (1,))
        batch = array if is_batch else array[np.newaxis]
        batch = batch.reshape([1] * len(spec.shape)) if not (batched or array.ndim) else batch
        if spec.fits(batch.shape, start=1):
            return batch
    if not (batched or (spec.batch_axis == 0 and spec.is_batch_first)):
        for whole in _as_one_call(spec, array):
            if spec.fits(whole.shape):
                return whole[np.newaxis]
    wanted = spec.shape if batched or spec.batch_axis != 0 else spec.shape[1:]
    raise PipelineError(
        f"input {spec.name!r} has shape {list(array.shape)}; the model takes {list(wanted)}"
    )


def _as_one_call(spec: TensorSpec, sample: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the forms that the model may take of a sample with an axis of one more or less."""
    rank, axis = len(spec.shape), spec.batch_axis
    if sample.size == 1:
        yield sample.reshape([1] * rank)
    if sample.ndim == rank + 1 and len(sample) == 1:
        sample = sample[0]
    if sample.ndim == rank - 1:
        places = [axis] if axis else []
        places += [place for place, size in enumerate(spec.shape) if size == 1]
        wholes = [np.expand_dims(sample, place) for place in places]
    else:
        wholes = [sample]
    for whole in wholes:
        yield whole
        if axis and whole.shape[axis : axis + 1] == (1,) and type(size := spec.shape[axis]) is int:
            yield whole.repeat(size, axis)


def _by_sample(specs: Sequence[TensorSpec], call: Arrays, counts: Sequence[int]) -> Arrays:
    """Stack by sample the inputs that are not batch-first. They may already be stacked."""
    parts: dict[str, list[np.ndarray]] = {}
    for spec in specs:
        array = call[spec.name]
        axis = 0 if array.ndim > len(spec.shape) else spec.batch_axis
        is_split = axis is not None and axis < array.ndim
        samples = [*np.moveaxis(array, axis or 0, 0)] if is_split else [array]
        parts[spec.name] = [_shaped(spec, np.asarray(sample), False) for sample in samples]
    count = max([*counts, *map(len, parts.values())])
    if odd := [name for name, samples in parts.items() if len(samples) not in (1, count)]:
        raise PipelineError(f"expected {count} samples in each input, but not in {listing(odd)}")
    return {name: np.concatenate(x * (count // len(x))) for name, x in parts.items()}
