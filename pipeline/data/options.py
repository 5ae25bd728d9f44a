"""The recipe's ``data`` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    field_validator,
    model_validator,
)

from pipeline.core.options import Count, HookChoice, Options, Text
from pipeline_runtime.matching import USUAL_TEMPLATE, checked_template
from pipeline_runtime.modalities.base import InputOptions


class SourceOptions(Options):
    source: Text | None = None
    """A hub id, a folder, or a table or npz file. Required unless a dataset hook is named."""
    made_up: dict[Text, tuple[Count, ...]] | None = None
    """Use random inputs, which prove nothing. Holds the shape of a sample, where that is open."""
    subset: Text | None = None
    """The configuration name of a hub dataset."""
    revision: Text | None = None
    """The branch, tag or commit of a hub dataset."""
    streaming: StrictBool = False
    """Read a hub dataset over the network instead of downloading all of it."""
    image_column: Text | None = None
    text_columns: Annotated[tuple[Text, ...], Field(min_length=1, max_length=2)] | None = None
    """The column that holds the text, or the two that hold a pair."""
    max_length: Count | None = None
    """The most tokens in a sample. By default the model's own limit, up to 2,048."""
    label_column: Text | None = None
    dataset: HookChoice | None = None
    pre_process: HookChoice | None = None
    dataloader: HookChoice | None = None

    @property
    def is_named(self) -> bool:
        """Tell whether these options say where rows come from."""
        return not (self.source is None and self.dataset is None and self.made_up is None)

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.is_named or getattr(self, "fallback", None)):
            raise ValueError("data.source is required: a hub id, a folder, or a table or npz file")
        if self.made_up is not None and (self.source or self.dataset):
            raise ValueError("data.made_up cannot go with a source or a dataset hook")
        return self


class Selection(Options):
    split: Text | None = None
    """Inferred from the source's split names when left out."""
    size: Count


class Calibration(Selection):
    size: Count = 128
    data: SourceOptions | None = None
    """Other data to calibrate on. Its fields mean what those of ``data`` do, and replace them."""


class Evaluation(Selection):
    size: Count = 1000


class DataOptions(SourceOptions, InputOptions):
    fallback: Literal["sample"] | None = None
    """Use the built-in, unlabelled sample if the hub cannot be reached, or no source is named."""
    calibration: Calibration = Calibration()
    evaluation: Evaluation = Evaluation()
    seed: Annotated[StrictInt, Field(ge=0)] = 0
    """Decides which rows are drawn."""
    prompts: dict[Literal["query", "document", "input"], StrictStr] = Field(default_factory=dict)
    """Put before each query, each document, or any text. By default the model's own."""
    label_template: Annotated[StrictStr, AfterValidator(checked_template)] = USUAL_TEMPLATE
    """For a model of two towers, the text that each class name is put into, in the place of {}."""
    corpus_size: Count = 100_000
    """The most documents of a BEIR folder to search. The relevant ones are always among them."""
    candidates: Annotated[StrictInt, Field(ge=2)] = 20
    """The documents that a reranker orders for each query."""
    batch_size: Count = 1
    """Samples per model call in calibration and evaluation."""
    labels: Literal["auto", "index", "none"] = "auto"
    """Match labels by synset, name or number; trust their positions; or ignore them."""
    label_map: dict[str, StrictInt | str] = Field(default_factory=dict)
    """Dataset label to the model's class index or name, for labels that do not match."""
    label_offset: StrictInt | None = None
    """Added to numbered labels, for a head that starts with a background class."""
    ignore_index: StrictInt | None = None
    """The number that marks a mask's unlabelled pixels, besides 255 and negative ones."""
    skip_unreadable: StrictBool = False
    """Leave out images and recordings that cannot be read, and count them, instead of stopping."""
    post_process: HookChoice | None = None

    @field_validator("label_map", mode="before")
    @classmethod
    def _numbers_are_labels_too(cls, value: Any) -> Any:
        return {str(k): v for k, v in value.items()} if isinstance(value, dict) else value

    def with_usual_sizes(self, sizes: Mapping[str, int]) -> "DataOptions":
        """Return these options with a task's sample counts where the recipe gives none."""
        update: dict[str, Any] = {}
        for name, size in sizes.items():
            part = getattr(self, name)
            if isinstance(part, int):
                update |= {} if name in self.model_fields_set else {name: size}
            elif "size" not in (given := part.model_fields_set):
                update[name] = part.model_construct(given, **dict(part) | {"size": size})
        return self.model_copy(update=update)

    def for_calibration(self) -> "DataOptions":
        """Return these options, overridden by those of ``calibration.data``."""
        other = self.calibration.data
        return self.model_copy(update={**dict(other), "labels": "none"}) if other else self
