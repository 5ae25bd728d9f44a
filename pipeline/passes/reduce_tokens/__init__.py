"""Token Merging: a vision transformer's similar tokens become one, so later blocks do less."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from pipeline.core.artifact import PassResult
from pipeline.core.options import Count
from pipeline.core.progress import step
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun


class ReduceTokensResult(PassResult, frozen=True):
    blocks: int = 0
    tokens: int = 0
    keep: list[int] = Field(default_factory=list)

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        if self.keep:
            yield f"of {self.tokens} tokens", ", ".join(map(str, self.keep))


@Registry.register_pass("reduce_tokens")
class ReduceTokens(Pass):
    result_type = ReduceTokensResult
    merges_tokens = True

    keep: tuple[Count, ...] | Annotated[float, Field(gt=0, le=1, strict=True)]
    """The tokens left after each block's attention, or the share of the work to keep."""

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.reduce_tokens.apply import reduce_tokens

        with step("Reducing tokens"):
            return reduce_tokens(run.source, self.keep, run.output)
