"""Give dynamic axes a size, and fold the shape arithmetic that this makes constant."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, model_validator

from pipeline.core.artifact import PassResult
from pipeline.core.options import Count, Text
from pipeline.core.progress import step
from pipeline.core.signature import Signature
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.passes.fix_shapes.signature import fixed_signature


class FixShapesResult(PassResult, frozen=True):
    shapes: dict[str, list[int | str]]
    folded: int
    max_error: float

    def steps(self) -> Iterator[tuple[str, str]]:
        return ((name, str(shape)) for name, shape in self.shapes.items())


@Registry.register_pass("fix_shapes")
class FixShapes(Pass):
    result_type = FixShapesResult

    axes: dict[Text, Count] = Field(default_factory=dict)
    """The size of each named dynamic axis."""
    inputs: dict[Text, tuple[Count, ...]] = Field(default_factory=dict)
    """The whole shape of each named input."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.axes) == bool(self.inputs):
            raise ValueError("give either axes or inputs")
        return self

    def key(self, context: Context) -> Any:
        return [self.model_dump(), context.sample_shapes]

    def signature_after(self, before: Signature) -> Signature:
        return fixed_signature(before, self.axes, self.inputs)

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.fix_shapes.apply import fix_shapes

        context = run.context
        signature = self.signature_after(context.model.signature(context.cache))
        with step("Fixing shapes"):
            return fix_shapes(run.source, signature, context.sample_shapes, run.output)
