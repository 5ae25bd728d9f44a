"""A smaller image first, and the full one only where the two best scores are close."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from pipeline.core.artifact import PassResult
from pipeline.core.options import Count
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.targets.base import Target

_WIDER = 1.5


class FirstLookResult(PassResult, frozen=True):
    size: int = 0
    margin: float = 0
    scale: float = 1
    """What the scores of the first look's answers are multiplied by."""
    answered: float = 0
    """The share of the calibration samples that need no second look."""
    changed: float = 0
    """The share of unseen samples whose answer it is expected to change."""
    drop: float | None = None

    @property
    def expected_drop(self) -> float | None:
        return self.drop

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        if self.drop is not None:
            yield f"{self.size} pixels", f"answer where the best score leads by {self.margin:.3g}"
            yield "answered", f"{self.answered:.0%} of the calibration samples"
            yield "scores", f"multiplied by {self.scale:.2f}, to be as sure as the full image's"
            yield "expected", f"{self.changed:.1%} changed, and {100 * self.drop:.2f} points lost"


@Registry.register_pass("first_look")
class FirstLook(Pass):
    result_type = FirstLookResult
    comes_last = True
    needs_one_call = True

    size: Count | None = None
    """The shorter side of the smaller image. By default, the one that leaves the least work."""
    margin: Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)] | None = None
    """The lead of the best logit that ends the first look. By default it follows from max_drop."""
    max_drop: Annotated[float, Field(gt=0, le=100, strict=True)] = 0.8
    """The points of accuracy that a margin may be expected to lose, if the pass chooses it."""

    @property
    def needs_calibration(self) -> bool:
        return True

    def key(self, context: Context) -> Any:
        return [self.model_dump(), context.signature.task]

    def for_target(self, target: Target) -> tuple[Pass | None, list[str]]:
        if target.follows_data and not target.is_gpu:
            return self, []
        return None, [
            f"first_look is left out: {target.name} needs work that does not depend on the data."
        ]

    def gentler(self, result: PassResult) -> Iterator[Pass]:
        if isinstance(result, FirstLookResult) and result.margin:
            yield FirstLook(size=result.size, margin=float(f"{_WIDER * result.margin:.3g}"))

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.first_look.apply import first_look

        return first_look(self, run)
