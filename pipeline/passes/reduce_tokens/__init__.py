"""Fewer tokens, so that blocks do less: Token Merging for images, and pooled silence for speech."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, StrictBool

from pipeline.core.artifact import PassResult
from pipeline.core.options import Count
from pipeline.core.progress import step
from pipeline.evaluate.runners import runner_of
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun
from pipeline.targets.base import Target
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature


class ReduceTokensResult(PassResult, frozen=True):
    blocks: int = 0
    tokens: int = 0
    keep: list[int] = Field(default_factory=list)
    pool: int = 0

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        if self.keep:
            yield f"of {self.tokens} tokens", ", ".join(map(str, self.keep))
        if self.pool:
            yield f"of {self.tokens} tokens", f"those of padding are pooled by {self.pool}"


@Registry.register_pass("reduce_tokens")
class ReduceTokens(Pass):
    result_type = ReduceTokensResult
    merges_tokens = True
    tuning_margins = 1.3, 1.1
    takes_all_graphs = True

    keep: tuple[Count, ...] | Annotated[float, Field(gt=0, le=1, strict=True)] | None = None
    """For images: the tokens left after each block's attention, or the share of the work."""
    pool: Annotated[int, Field(ge=2, strict=True)] = 16
    """For speech: how many tokens of the silence that pads a recording become one."""
    on_cuda: StrictBool = False
    """Whether CUDA's model merges an image's tokens too, which pays only on large batches."""

    def for_target(self, target: Target) -> tuple[Pass | None, list[str]]:
        if not target.replays or self.keep is None or self.on_cuda:
            return self, []
        warning = (
            f"{target.name}'s model keeps all its tokens: each merge takes as many launches as "
            "five layers. For large batches, try reduce_tokens with on_cuda: true."
        )
        return None, [warning]

    def signature_after(self, before: Signature) -> Signature:
        runner = runner_of(before)
        is_speech = not runner.takes_one_call and before.inputs[0].role == "audio"
        if not (runner.takes_one_call or is_speech):
            problem = f"{runner.kind} has no tokens to reduce but those of speech. Leave it out"
        elif is_speech and self.keep is not None:
            problem = "keep is for images. Leave it out, and the silence after speech is pooled"
        elif not is_speech and self.keep is None:
            problem = "keep is missing. Give the share of the work to keep, such as 0.7"
        else:
            return before
        raise PipelineError(f"passes.reduce_tokens: {problem}.")

    def gentler(self, result: PassResult) -> Iterator[Pass]:
        """Yield the pass that removes half as many tokens, or that pools by a quarter."""
        assert isinstance(result, ReduceTokensResult)
        if result.keep:
            yield ReduceTokens(keep=tuple((count + result.tokens) // 2 for count in result.keep))
        elif result.pool >= 8:
            yield ReduceTokens(pool=self.pool // 4)

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.reduce_tokens.apply import reduce_tokens
        from pipeline.passes.reduce_tokens.silence import pool_silence

        with step("Reducing tokens"):
            if self.keep is None:
                return pool_silence(run.parent.graphs, self.pool, run.folder)
            return reduce_tokens(run.source, self.keep, run.output)
