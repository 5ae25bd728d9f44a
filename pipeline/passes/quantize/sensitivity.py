"""A float model in which any of the layers can be quantized at run time.

Each layer's output goes through an ``If``, whose other branch holds the layer as the plan and the
emitter have it. So one session measures what every layer's rounding does to the model's output.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count

import numpy as np
import onnx_ir as ir

from pipeline.core.batching import Arrays
from pipeline.core.cache import Cache
from pipeline.core.memory import release_memory
from pipeline.data.batches import Data
from pipeline.graph.edit import Builder, replace
from pipeline.graph.files import tidy, unmap_weights
from pipeline.graph.probe import open_session
from pipeline.passes.quantize import EMBEDDING
from pipeline.passes.quantize.emit import emitter_for
from pipeline.passes.quantize.emit.base import RUNTIME_DOMAIN, Emitter
from pipeline.passes.quantize.emit.pairs import build_pair
from pipeline.passes.quantize.improve import improve_convolutions, improve_linears, round_with_gptq
from pipeline.passes.quantize.plan import LinearPlan, Plan, quantized
from pipeline.runtime.session import Session

Variant = tuple[str, str]
"""A layer's name and its input's scheme."""

_INPUT = "quantized_variants"
_OPEN = partial(open_session, extra_outputs=[], optimize=True)


class SensitivityModel:
    def __init__(
        self,
        plan: Plan,
        data: Data | None,
        cache: Cache,
        only: Collection[Variant] | None = None,
        open: Callable[[ir.Model], Session] = _OPEN,
    ) -> None:
        """This uses up the plan."""
        self._only, self._numbers, self.variants = only, count(), list[Variant]()
        self._choice = ir.val(_INPUT, ir.DataType.BOOL, ["variants"])
        self.chosen: Variant | None = None
        self._add_variants(plan, data, cache)
        # The layers hold float weights, and the session is about to hold them all.
        plan.convolutions, plan.linears = [], []
        unmap_weights(plan.model)
        tidy(plan.model)
        release_memory()
        self.session = open(plan.model)

    def switches(self, rounded: Collection[Variant | None]) -> Arrays:
        """The session's input that has these variants quantized."""
        return {_INPUT: np.array([variant in rounded for variant in self.variants], bool)}

    def run(self, inputs: Arrays, outputs: Sequence[str] | None = None) -> Arrays:
        return self.session.run(inputs | self.switches([self.chosen]), outputs)

    def _add_variants(self, plan: Plan, data: Data | None, cache: Cache) -> None:
        emitter = emitter_for(plan.config)
        if data:
            improve_convolutions(plan, data)
            improve_linears(plan, data, cache)
        linears = [variant for linear in quantized(plan.linears) for variant in linear.variants()]
        if data:
            round_with_gptq(plan, linears, data)
        plan.model.graph.inputs.append(self._choice)
        plan.model.opset_imports[RUNTIME_DOMAIN] = 1
        for name, value in emitter.rounded_results(plan):
            build = partial(build_pair, source=value, plan=plan.ranges[value])
            self._add((name, "static"), value, build)
        for conv in quantized(plan.convolutions):
            build = partial(emitter.build_convolution, plan=conv)
            self._add((conv.layer.name, conv.input.scheme), conv.layer.node.outputs[0], build)
        for linear in linears:
            variant = linear.layer.name, linear.input.scheme
            self._add(variant, linear.layer.linear.output, partial(_linear, emitter, linear))
        for embedding in quantized(plan.embeddings):
            for node in embedding.layer.lookups:
                build = partial(emitter.build_lookup, plan=embedding, node=node)
                self._add((embedding.layer.name, EMBEDDING), node.outputs[0], build)

    def _add(
        self, variant: Variant, output: ir.Value, build: Callable[[Builder], ir.Value]
    ) -> None:
        if self._only and variant not in self._only:
            return
        if variant not in self.variants:
            self.variants.append(variant)
        builder = Builder(output.producer())
        is_on = builder.op("Gather", self._choice, np.int64(self.variants.index(variant)))
        rounded, exact = _branch(), _branch()
        replace(output, builder.op("If", is_on, then_branch=rounded, else_branch=exact))
        exact[0].replace_input_with(0, output)
        rounded[0].replace_input_with(0, build(Builder(rounded[0])))
        # Names must differ from those outside, which the graph only gives out later.
        inside = (value for node in (*rounded, *exact) for value in node.outputs)
        for value in (*inside, *list(rounded.initializers.values())):
            value.name = f"variant/{next(self._numbers)}"


def _branch() -> ir.Graph:
    """A graph that returns the input of its one node, which is not connected yet."""
    node = ir.node("Identity", [None], outputs=[ir.val("branch", ir.DataType.FLOAT)])
    return ir.Graph([], node.outputs, nodes=[node], name="branch")


def _linear(emitter: Emitter, plan: LinearPlan, builder: Builder) -> ir.Value:
    """Its neighbours stay as they were, so it smooths its own input and stores its own weight."""
    source = plan.layer.input
    if smoothing := plan.input.smoothing:
        source = builder.op("Div", builder.op("Sub", source, smoothing.shift), smoothing.scale)
    return emitter.build_linear(builder, plan, source, tie=None)
