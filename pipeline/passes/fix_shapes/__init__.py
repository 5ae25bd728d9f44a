"""Give dynamic axes a size, and fold the shape arithmetic that this makes constant."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from pipeline.core.artifact import PassResult
from pipeline.core.options import Count, Text
from pipeline.core.progress import step
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.tasks import TASKS
from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.signature import Signature, TensorSpec

_UNNAMED = "any"


class FixShapesResult(PassResult, frozen=True):
    shapes: dict[str, list[int | str]]
    folded: int
    max_error: float

    def steps(self) -> Iterator[tuple[str, str]]:
        return ((name, str(shape)) for name, shape in self.shapes.items())


@Registry.register_pass("fix_shapes")
class FixShapes(Pass):
    result_type = FixShapesResult
    needs_one_call = True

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
        return _fixed_signature(before, self.axes, self.inputs)

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.fix_shapes.apply import fix_shapes

        context = run.context
        signature = self.signature_after(context.model.signature(context.cache))
        with step("Fixing shapes"):
            return fix_shapes(run.source, signature, context.sample_shapes, run.output)


class FixedSignature(Signature, frozen=True):
    can_be_cut: bool

    def conform(self, inputs: Mapping[str, Any], batched: bool) -> Arrays:
        """Conform the inputs, first padding or cutting masked sequences to the fixed length."""
        length = next((spec.shape[-1] for spec in self.inputs if spec.name == MASK), None)
        shape = np.shape(inputs.get(MASK, 0))
        if shape and isinstance(length, int) and (shape[-1] < length or self.can_be_cut):
            widths = [(0, 0)] * (len(shape) - 1) + [(0, max(length - shape[-1], 0))]
            inputs = dict(inputs) | {
                s.name: np.pad(inputs[s.name], widths, constant_values=s.padding)[..., :length]
                for s in self.inputs
                if s.shape[-1:] == (length,) and np.shape(inputs.get(s.name, 0)) == shape
            }
        return super().conform(inputs, batched)


def _fixed_signature(
    signature: Signature, axes: Mapping[str, int], inputs: Mapping[str, tuple[int, ...]]
) -> Signature:
    specs = {spec.name: spec for spec in signature.dense_inputs}
    named = {axis for spec in specs.values() for axis in spec.shape if isinstance(axis, str)}
    named.discard(_UNNAMED)
    for field, given, known in (("axes", axes, named), ("inputs", inputs, set(specs))):
        for name in given.keys() - known:
            raise PipelineError(
                f"passes.fix_shapes.{field}: {name!r} is not among the model's {field} that can be "
                f"fixed. {suggestion(name, known)}"
            )
    sizes = dict(axes)
    for name, shape in inputs.items():
        _take_sizes(specs[name], shape, sizes)

    def fixed(spec: TensorSpec) -> TensorSpec:
        shape = tuple(sizes.get(str(axis), axis) for axis in spec.shape)
        return spec.model_copy(update={"shape": inputs.get(spec.name, shape)})

    fields = vars(signature) | {"inputs": tuple(map(fixed, signature.inputs))}
    return FixedSignature.model_validate(fields | {"can_be_cut": TASKS[signature.task].can_be_cut})


def _take_sizes(spec: TensorSpec, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Add the sizes of an input's named axes to ``sizes``. A name has one size in all inputs."""
    wanted = [sizes.get(str(axis), axis) for axis in spec.shape]
    pairs = list(zip(wanted, shape, strict=False))
    if len(shape) != len(wanted) or any(isinstance(a, int) and a != size for a, size in pairs):
        raise PipelineError(
            f"passes.fix_shapes.inputs: {spec.name!r} has shape {wanted}, so it cannot be "
            f"{list(shape)}"
        )
    sizes |= {axis: size for axis, size in pairs if isinstance(axis, str) and axis != _UNNAMED}
