"""Half precision for every node whose values, on real samples, fit it with room to spare."""

from collections.abc import Iterator

from pydantic import StrictBool

from pipeline.core.artifact import PassResult, Precision
from pipeline.core.options import Text
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun
from pipeline.targets.base import Target
from pipeline_runtime.errors import listing


class Float16Result(PassResult, frozen=True):
    fp16_nodes: int
    masks: int
    left_in_float: dict[str, list[str]]
    """The nodes' names, by reason."""

    def precision(self, before: Precision) -> Precision:
        beside: dict[Precision, Precision] = {"int8": "int8+fp16", "int4": "int4+fp16"}
        return beside.get(before, "fp16") if self.fp16_nodes else before

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        yield "fp16", f"{self.fp16_nodes} nodes; {self.masks} mask constants shrunk"
        for reason, names in self.left_in_float.items():
            yield "left in float", f"{listing(names, limit=3)}: {reason}"


@Registry.register_pass("float16")
class Float16(Pass):
    result_type = Float16Result
    keeps_float32 = False

    keep_io_types: StrictBool = True
    """Whether the model's inputs and outputs stay float32."""
    keep_cache_type: StrictBool = True
    """Whether a decoder's keys and values stay float32 as well. On CUDA they never do."""
    keep_float: tuple[Text, ...] = ()
    """Nodes to leave in float32: by name, a parent module's name, a glob or an operator type."""

    @property
    def needs_calibration(self) -> bool:
        return True

    def for_target(self, target: Target) -> tuple[Pass, list[str]]:
        # Otherwise every step would convert the whole cache twice.
        changes = {"keep_cache_type": False} if target.prefers_float16 else {}
        return self.model_copy(update=changes), []

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.float16.apply import float16

        assert run.context.calibration is not None
        return float16(run.source, self, run.context.calibration, run.output)
