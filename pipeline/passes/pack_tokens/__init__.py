"""Running a text encoder on CUDA without the padding of its batches."""

from collections.abc import Iterator

from pipeline.core.artifact import PassResult
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun
from pipeline.targets.cuda import Cuda


class PackResult(PassResult, frozen=True):
    attentions: int

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        yield "packed", f"{self.attentions} attentions, and the layers between them"


@Registry.register_pass("pack_tokens")
class PackTokens(Pass):
    """Faster on padded batches, and slower on single texts, since it cannot be a CUDA graph."""

    result_type = PackResult
    needs_one_call = True
    needs_provider = Cuda.execution_providers[0]

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.graph.files import load_model, save_model
        from pipeline.passes.pack_tokens.apply import pack_tokens

        model = load_model(run.source)
        count = pack_tokens(model)
        save_model(model, run.output)
        declined = None if count else "no attention takes the lengths of its texts"
        return PackResult(attentions=count, declined=declined)
