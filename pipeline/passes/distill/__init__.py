"""Distillation: training the changed model to give fp32's outputs, on unlabelled samples."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, StrictBool, StrictInt

from pipeline.core.artifact import PassResult
from pipeline.core.options import Count, Positive
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun


class DistillResult(PassResult, frozen=True):
    samples: int = 0
    """How many it trained on. A sample counts each time that it is shown."""
    different: int = 0
    held_out: int = 0
    measure: str = ""
    before: float | None = None
    after: float | None = None
    """With ``before``, the divergence from fp32 on the held-out samples, in ONNX Runtime."""

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        if self.samples:
            yield (
                "trained",
                f"on {self.samples:,} samples, made of {self.different:,} different ones",
            )
        if self.before is not None and self.after is not None:
            change = f"from {self.before:.3g} to {self.after:.3g}"
            yield self.measure, f"{change}, on {self.held_out} held-out samples"


@Registry.register_pass("distill")
class Distill(Pass):
    result_type = DistillResult
    is_repeatable = True
    needs_one_call = True
    trains_weights = True

    samples: Count = 10_000
    """The most samples to train on. A sample counts each time that it is shown."""
    rate: Positive | None = None
    """The largest step, as a share of a weight's usual size. By default it follows the error."""
    augment: StrictBool = True
    """Whether texts are spliced, and images cropped and mixed, to make more of few samples."""
    seed: Annotated[StrictInt, Field(ge=0)] = 0

    @property
    def training_samples(self) -> int:
        return self.samples

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.distill.apply import distill

        return distill(run, self)
