"""A float model in which any one layer can be switched to int8 at run time.

Each layer's output goes through an ``If``, whose other branch holds the layer as the quantizer
would write it. So one session measures what every layer's rounding does to the model's output.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import numpy as np
import onnx_ir as ir

from pipeline.core.artifact import Artifact
from pipeline.core.batching import Arrays
from pipeline.core.cache import Cache
from pipeline.core.memory import release_memory
from pipeline.data.batches import Data
from pipeline.graph.edit import Builder, operand, replace
from pipeline.graph.files import tidy, unmap_weights
from pipeline.graph.linear import Linear
from pipeline.graph.probe import open_session
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.activations import uncalibrated_scheme
from pipeline.passes.quantize.apply import load_for_quantizing
from pipeline.passes.quantize.convolutions import Rounding, round_convolutions
from pipeline.passes.quantize.convolutions.emit import build_parameters
from pipeline.passes.quantize.convolutions.layer import Convolution
from pipeline.passes.quantize.convolutions.selection import select_convolutions
from pipeline.passes.quantize.emit import RUNTIME_DOMAIN, build_product, stored_values
from pipeline.passes.quantize.formats import Format
from pipeline.passes.quantize.groups import Calibration, plan_groups
from pipeline.passes.quantize.planning import Plan
from pipeline.passes.quantize.products import absorb, round_linear
from pipeline.passes.quantize.selection import select_layers
from pipeline.passes.quantize.statistics import Statistics
from pipeline.passes.quantize.tables import build_lookup, round_table, select_tables
from pipeline.passes.quantize.ties import find_ties

Switch = tuple[str, str]
"""A layer's name and its activation scheme."""

_INPUT = "switched_layer"


class Switchboard:
    def __init__(
        self,
        parent: Artifact,
        options: Quantize,
        data: Data | None,
        cache: Cache,
        wanted: Callable[[Switch], bool],
    ) -> None:
        model = load_for_quantizing(parent, options)
        self._wanted, self._numbers, self.switches = wanted, count(), list[Switch]()
        self._choice = ir.val(_INPUT, ir.DataType.INT64, [])
        self._add_switches(model, parent.key, Format.of(options), data, cache)
        unmap_weights(model)
        tidy(model)
        # The statistics are no longer needed, and the session is about to hold every weight.
        release_memory()
        self._session = open_session(model, [], optimize=True)
        self.switched: Switch | None = None

    def _add_switches(
        self, model: ir.Model, model_key: str, form: Format, data: Data | None, cache: Cache
    ) -> None:
        convolutions, _ = select_convolutions(model.graph, data is not None, form)
        rounding = None
        if data and convolutions:
            rounding = round_convolutions(model, convolutions, data, form)
        linears, _ = select_layers(model, form)
        groups = []
        if data and linears:
            key = [model_key, *(["equalized", repr(form)] if rounding else [])]
            tied = find_ties(model.graph, linears, form)
            groups = plan_groups(model, linears, tied, Calibration(data, cache, key), form)

        model.graph.inputs.append(self._choice)
        model.opset_imports[RUNTIME_DOMAIN] = 1
        if rounding:
            for layer in convolutions:
                build = partial(_convolution, layer, rounding, form)
                self._add((layer.name, "static"), layer.node.outputs[0], build)
        for linear in () if data else linears:
            switch = linear.name, uncalibrated_scheme(linear.input, form).name
            self._add(switch, linear.output, partial(_product, linear, None, None, form))
        for group in groups:
            for linear, statistics in zip(group.linears, group.statistics, strict=True):
                for scheme in sorted(group.plans.keys() - {"auto"}):
                    build = partial(_product, linear, group.plans[scheme], statistics, form)
                    self._add((linear.name, scheme), linear.output, build)
        for table, lookups in select_tables(model.graph, form)[0].items():
            for lookup in lookups:
                build = partial(_lookup, lookup, form)
                self._add((str(table.name), "table"), lookup.outputs[0], build)

    def run(self, inputs: Arrays, outputs: Sequence[str] | None = None) -> Arrays:
        number = self.switches.index(self.switched) if self.switched else -1
        return self._session.run({**inputs, _INPUT: np.array(number, np.int64)}, outputs)

    def _add(self, switch: Switch, output: ir.Value, build: Callable[[Builder], ir.Value]) -> None:
        if not self._wanted(switch):
            return
        if switch not in self.switches:
            self.switches.append(switch)
        builder = Builder(output.producer())
        is_on = builder.op("Equal", self._choice, np.int64(self.switches.index(switch)))
        int8, exact = _branch(), _branch()
        result = builder.op("If", is_on, then_branch=int8, else_branch=exact)
        replace(output, result)
        exact[0].replace_input_with(0, output)
        int8[0].replace_input_with(0, build(Builder(int8[0])))
        # Names must differ from those outside, which the graph only gives out later.
        inside = (value for node in (*int8, *exact) for value in node.outputs)
        for value in (*inside, *list(int8.initializers.values())):
            value.name = f"switched/{next(self._numbers)}"


def _branch() -> ir.Graph:
    """A graph that returns the input of its one node, which is not connected yet."""
    node = ir.node("Identity", [None], outputs=[ir.val("branch", ir.DataType.FLOAT)])
    return ir.Graph([], node.outputs, nodes=[node], name="branch")


def _product(
    linear: Linear, plan: Plan | None, statistics: Statistics | None, form: Format, builder: Builder
) -> ir.Value:
    source, linear = linear.input, dataclasses.replace(linear)
    if plan and statistics:
        source = builder.op("Div", builder.op("Sub", source, plan.shift), plan.scale)
        statistics = statistics.transformed(plan.shift, plan.scale)
        absorb(linear, plan)
    scheme = plan.scheme if plan else uncalibrated_scheme(source, form)
    weight, linear = round_linear(linear, statistics, form.weights, clips=True)
    stored = builder.constant(stored_values(weight, form.weights))
    return build_product(builder, linear, source, scheme, stored, weight.scales, form)


def _convolution(
    layer: Convolution, rounding: Rounding, form: Format, builder: Builder
) -> ir.Value:
    scheme = rounding.input_ranges[layer.node]
    rounded = scheme.build(builder, operand(layer.node, 0), 0)
    source = builder.op("DequantizeLinear", rounded.values, rounded.scale, rounded.zero_point)
    parameters = build_parameters(
        builder, layer.name, rounding.layers[layer.node], scheme.step, form
    )
    attributes = {name: attribute.value for name, attribute in layer.node.attributes.items()}
    return builder.op("Conv", source, *parameters, **attributes)


def _lookup(lookup: ir.Node, form: Format, builder: Builder) -> ir.Value:
    values, scales = round_table(operand(lookup, 0), form.weights)
    table = builder.constant(values)
    row_scales = builder.constant(form.weights.stored_scales(scales[:, np.newaxis]))
    return build_lookup(builder, table, row_scales, operand(lookup, 1), form.weights)
