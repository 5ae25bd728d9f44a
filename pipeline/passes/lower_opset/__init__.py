"""An older opset, with newer operators spelled out in the older ones."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from pipeline.core.artifact import PassResult
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun


class LowerOpsetResult(PassResult, frozen=True):
    spelled_out: dict[str, int] = Field(default_factory=dict)
    """The number of nodes that were rewritten, by operator."""
    obstacles: list[str] = Field(default_factory=list)
    """Why a graph has a later opset than was asked for."""

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from ((name, f"{count} spelled out") for name, count in self.spelled_out.items())

    def warnings(self, name: str) -> Iterator[str]:
        yield from (f"{name} fell short: {obstacle}." for obstacle in self.obstacles)


@Registry.register_pass("lower_opset")
class LowerOpset(Pass):
    result_type = LowerOpsetResult

    opset: Annotated[int, Field(ge=18, le=23, strict=True)] = 18
    """The one to reach. If an operator stands in the way, the oldest that has it."""

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.lower_opset.apply import lower_opset

        return lower_opset(run.source, self.opset, run.output)
