"""Structured pruning: fewer attention heads, MLP neurons and layers."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field, StrictBool

from pipeline.core.artifact import PassResult
from pipeline.core.options import Count
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.targets import TARGETS, TargetName
from pipeline.targets.base import DEFAULT_TARGET, Target
from pipeline.targets.costs import X86, Costs


class PrunedLayer(BaseModel, frozen=True):
    name: str
    """The name of the projection that ends it."""
    unit: str
    before: int
    after: int


class PruneResult(PassResult, frozen=True):
    layers: list[PrunedLayer] = Field(default_factory=list)
    time_kept: float = 1
    """The share of those layers' time that the cost model expects to be left."""
    samples: int = 0

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from super().steps()
        if self.layers:
            yield "kept", f"{self.time_kept:.0%} of the layers' time, by {self.samples} samples"
        for layer in self.layers:
            yield f"{layer.after} of {layer.before} {layer.unit}", layer.name

    def warnings(self, name: str) -> Iterator[str]:
        yield from super().warnings(name)
        if self.layers and all(layer.unit != "heads" for layer in self.layers):
            yield (
                f"{name} found no attention heads, and pruned only MLPs. It finds those that "
                "optimize has fused before it."
            )


@Registry.register_pass("prune")
class Prune(Pass):
    result_type = PruneResult
    is_repeatable = True
    needs_float32 = True
    needs_one_call = True
    # A model knows its training texts, and pruning changes those answers far less than others.
    tuning_margins = 2, 1.1

    keep: float = Field(0.5, gt=0, lt=1, strict=True)
    """The share of the time of the attention and MLP layers to keep."""
    samples: Count = 2048
    """The most samples by which it ranks. Long ones are enough sooner."""
    augment: StrictBool = True
    """Whether texts are spliced, and images cropped and mixed, as in distill."""
    target: TargetName = DEFAULT_TARGET
    """The provider whose costs count."""

    @property
    def training_samples(self) -> int:
        return self.samples

    @property
    def costs(self) -> tuple[Costs, ...]:
        return TARGETS[self.target].kernels.costs or X86

    def gentler(self, result: PassResult) -> Iterator[Pass]:
        yield self.model_copy(update={"keep": round((2 * self.keep + 1) / 3, 3)})

    def key(self, context: Context) -> Any:
        return [super().key(context), repr(self.costs)]

    def for_target(self, target: Target) -> tuple[Pass, list[str]]:
        is_open = self.target == DEFAULT_TARGET and target.kernels.costs
        return self.model_copy(update={"target": target.name}) if is_open else self, []

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.prune.apply import prune

        return prune(run, self)
