"""Low-rank factorization: a linear layer whose output has few directions becomes two thin ones."""

from collections.abc import Iterator

from pydantic import Field

from pipeline.core.artifact import PassResult
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun


class FactorizeResult(PassResult, frozen=True):
    ranks: dict[str, int] = Field(default_factory=dict)
    """The rank of each layer that was factorized."""

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        for name, rank in self.ranks.items():
            yield f"rank {rank}", name


@Registry.register_pass("factorize")
class Factorize(Pass):
    result_type = FactorizeResult
    needs_float32 = True
    needs_one_call = True

    error: float = Field(2e-3, gt=0, lt=1, strict=True)
    """The share of its output's variance that each layer may lose."""

    @property
    def needs_calibration(self) -> bool:
        return True

    def gentler(self, result: PassResult) -> Iterator[Pass]:
        yield Factorize(error=self.error / 4)

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.factorize.apply import factorize

        assert run.context.calibration
        return factorize(run.source, run.context.calibration, self.error, run.output)
