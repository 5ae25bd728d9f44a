"""The options of the built-in passes. Light to import, so recipes are checked at once."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from pipeline.core.options import Count, Options, Text
from pipeline.passes.quantize_options import Quantize

RewriteName = Literal[
    "embedding_bags",
    "fold",
    "clean_attention",
    "fuse_attention",
    "patch_product",
    "read_rows",
    "single_query",
    "merge_projections",
    "remove_padding",
]


class Export(Options):
    opset: Annotated[int, Field(ge=18, le=23, strict=True)] = 20
    """The ONNX opset of the export. Later passes raise it where they need to."""


class Optimize(Options):
    skip: tuple[RewriteName, ...] = ()
    """Rewrites to leave out."""


class ReduceTokens(Options):
    keep: tuple[Count, ...] | Annotated[float, Field(gt=0, le=1, strict=True)]
    """The tokens left after each block's attention, or the share of the work to keep."""


class Float16(Options):
    keep_io_types: StrictBool = True
    """Whether the model's inputs and outputs stay float32."""
    keep_float: tuple[Text, ...] = ()
    """Nodes to leave in float32: by name, a parent module's name, a glob or an operator type."""


class FixShapes(Options):
    axes: dict[Text, Count] = Field(default_factory=dict)
    """The size of each named dynamic axis."""
    inputs: dict[Text, tuple[Count, ...]] = Field(default_factory=dict)
    """The whole shape of each named input."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.axes) == bool(self.inputs):
            raise ValueError("give either axes or inputs")
        return self


class TuneRuntime(Options):
    """Measures ONNX Runtime's session options on the final model, and uses the fastest."""


DEFAULT_PASSES = ("export", "optimize", "quantize")
BUILT_IN: dict[str, type[Options]] = {
    "export": Export,
    "optimize": Optimize,
    "reduce_tokens": ReduceTokens,
    "quantize": Quantize,
    "float16": Float16,
    "fix_shapes": FixShapes,
    "tune_runtime": TuneRuntime,
}
