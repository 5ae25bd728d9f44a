"""A float model in which any of the layers can be quantized at run time.

Each layer's output goes through an ``If``, whose other branch holds the layer as the plan and the
emitter have it. So one session measures what every layer's rounding does to the model's output.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import onnx_ir as ir

from pipeline.core.cache import Cache
from pipeline.core.memory import release_memory
from pipeline.core.paging import page_out
from pipeline.data.batches import Data
from pipeline.graph.edit import RUNTIME_DOMAIN, Builder, replace
from pipeline.graph.files import tidy
from pipeline.graph.probe import open_session
from pipeline.graph.weights import kept_for
from pipeline.passes.quantize import EMBEDDING
from pipeline.passes.quantize.emit import emitter_for
from pipeline.passes.quantize.emit.base import Emitter
from pipeline.passes.quantize.emit.pairs import build_pair
from pipeline.passes.quantize.emit.storage import build_restored
from pipeline.passes.quantize.improve import improve_convolutions, improve_linears, round_with_gptq
from pipeline.passes.quantize.leftovers import storable
from pipeline.passes.quantize.plan import LinearPlan, Plan, quantized
from pipeline_runtime.batching import Arrays
from pipeline_runtime.runners import Runnable
from pipeline_runtime.sessions.session import Session

Variant = tuple[str, str]
"""A layer's name and its input's scheme."""

_INPUT = "quantized_variants"
_OPEN = partial(open_session, extra_outputs=[], optimize=True)


@dataclass(frozen=True)
class _Switched:
    session: Session
    switches: np.ndarray

    def run(self, inputs: Arrays) -> Arrays:
        return self.session.run(inputs | {_INPUT: self.switches})


class SensitivityModel:
    def __init__(
        self,
        plan: Plan,
        data: Data | None,
        cache: Cache,
        only: Collection[Variant] | None = None,
        open: Callable[[ir.Model], Session] = _OPEN,
    ) -> None:
        """Build the model with all the variants, or ``only`` some. This uses up the plan."""
        self._only, self._numbers = set(only or ()), count()
        self._places: dict[Variant, int] = {}
        self._choice = ir.val(_INPUT, ir.DataType.BOOL, ["variants"])
        self._add_variants(plan, data, cache)
        self.variants = list(self._places)
        # The layers hold float weights, and the session is about to hold them all.
        plan.convolutions, plan.linears = [], []
        page_out()
        tidy(plan.model)
        release_memory()
        self._session = open(plan.model)

    def with_rounded(self, variants: Collection[Variant]) -> Runnable:
        """Return the model with these variants quantized, and all other layers in float."""
        switches = np.zeros(len(self._places), bool)
        switches[[self._places[variant] for variant in variants]] = True
        return _Switched(self._session, switches)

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
        self._add_stored_weights(plan)

    def _add_stored_weights(self, plan: Plan) -> None:
        """Add the wanted layers that no integer kernel takes, with their weights in int8."""
        wanted = {name: (name, scheme) for name, scheme in self._only - self._places.keys()}
        for weight in storable(plan) if wanted else ():
            name = next((name for name in weight.names if name in wanted), None)
            if name and weight.value.graph is plan.model.graph:
                self._add(wanted[name], weight.value, partial(_restored, weight.value))

    def _add(
        self, variant: Variant, output: ir.Value, build: Callable[[Builder], ir.Value]
    ) -> None:
        if self._only and variant not in self._only:
            return
        place = self._places.setdefault(variant, len(self._places))
        assert output.graph is not None
        builder = Builder(output.producer() or output.graph[0])
        is_on = builder.op("Gather", self._choice, np.int64(place))
        rounded, exact = (_branch(output.dtype or ir.DataType.FLOAT) for _ in range(2))
        replace(output, builder.op("If", is_on, then_branch=rounded, else_branch=exact))
        exact[0].replace_input_with(0, output)
        rounded[0].replace_input_with(0, build(Builder(rounded[0])))
        # Names must differ from those outside, which the graph only gives out later.
        inside = (value for node in (*rounded, *exact) for value in node.outputs)
        for value in (*inside, *list(rounded.initializers.values())):
            value.name = f"variant/{next(self._numbers)}"
            if value.const_value is not None:
                # The branch is small, however large the model is.
                kept = kept_for(output.graph, value.const_value.numpy())
                value.const_value = ir.Tensor(kept, value.const_value.dtype, name=value.name)


def _restored(weight: ir.Value, builder: Builder) -> ir.Value:
    return build_restored(builder, weight)[0]


def _branch(dtype: ir.DataType) -> ir.Graph:
    """Return a graph that returns the input of its one node, which is not connected yet."""
    node = ir.node("Identity", [None], outputs=[ir.val("branch", dtype)])
    return ir.Graph([], node.outputs, nodes=[node], name="branch")


def _linear(emitter: Emitter, plan: LinearPlan, builder: Builder) -> ir.Value:
    """Build a quantized layer that smooths its own input, so that its neighbours stay unchanged."""
    source = plan.layer.input
    if smoothing := plan.input.smoothing:
        source = builder.op("Div", builder.op("Sub", source, smoothing.shift), smoothing.scale)
    return emitter.build_linear(builder, plan, source, tie=None)
