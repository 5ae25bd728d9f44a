"""The first draft of a plan: which layers are quantized and to what, and why the others are not."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from pipeline.core.artifact import Artifact
from pipeline.core.paging import page_out
from pipeline.core.quant_spec import QuantSpec
from pipeline.graph.edit import is_op, with_constant
from pipeline.graph.files import load_model, tidy
from pipeline.graph.linear import find_linears
from pipeline.graph.names import layers_named
from pipeline.graph.operators import NORMS
from pipeline.graph.probe import raised_copy
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.activations import ActivationPlan
from pipeline.passes.quantize.algorithms.rotation import is_rotated, is_rotation
from pipeline.passes.quantize.blocks import give_blocks, unfit_for_blocks
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.emit import emitter_for
from pipeline.passes.quantize.layers.convolution import Convolution, chained
from pipeline.passes.quantize.layers.embedding import Embedding, find_embeddings
from pipeline.passes.quantize.layers.linear import LinearLayer, find_ties
from pipeline.passes.quantize.layers.locating import box_heads, position_readers
from pipeline.passes.quantize.layers.weight import find_weights
from pipeline.passes.quantize.plan import LayerPlan, LinearPlan, Plan, Rounding, quantized
from pipeline.passes.quantize.prepare import expose_weights
from pipeline_runtime.errors import PipelineError, suggestion

# Nothing averages out an output layer's noise, so it stays exact while that costs little.
_SMALL_HEAD = 0.01
# On a smooth picture, rounding is most of the texture that the first layer sees.
_SMALL_STEM = 0.02
# A network's smallest convolutions are the early ones, whose noise every later layer inherits.
_SMALL_CONVOLUTIONS = 0.03


def make_plan(
    parent: Artifact, options: Quantize, calibrated: bool, rotated: Artifact | None = None
) -> Plan:
    source = rotated or parent
    model, config = load_model(source.model_path), Config.of(options)
    expose_weights(model)
    if raised := raised_copy(model, emitter_for(config).opset):
        model = raised
    else:
        config = config.at_opset(model.opset_imports[""], calibrated)
    tidy(model)
    options = _for_graph(options, parent, model)
    plan = _draft(Plan(model, [source.key], config), options, calibrated)
    if quantized(plan.convolutions) and emitter_for(config).respell(model):
        return _draft(Plan(model, [source.key], config), options, calibrated)
    return plan


def _for_graph(options: Quantize, parent: Artifact, model: ir.Model) -> Quantize:
    """Drop from the options the layer names that belong to another graph of the model."""

    def has(model: ir.Model, pattern: str) -> bool:
        names = (*model.graph.initializers, *(str(node.name) for node in model.graph))
        return bool(layers_named(model, names, pattern))

    if not (options.keep_float or options.activations):
        return options
    others = [load_model(x) for name, x in parent.graphs.items() if name != parent.graph]
    own = {
        pattern
        for pattern in (*options.keep_float, *options.activations)
        if has(model, pattern) or not any(has(other, pattern) for other in others)
    }
    activations = {name: x for name, x in options.activations.items() if name in own}
    kept = tuple(name for name in options.keep_float if name in own)
    return options.model_copy(update={"keep_float": kept, "activations": activations})


def _draft(plan: Plan, options: Quantize, calibrated: bool) -> Plan:
    graph = plan.model.graph
    linears = [LinearLayer(linear) for linear in find_linears(graph)]
    embeddings = find_embeddings(graph)
    linear_weights = sum(layer.matrix.size for layer in linears)
    plan.convolutions += _convolutions(plan, linear_weights, calibrated)
    plan.linears += _linears(plan, linears, linear_weights, options.activations)
    plan.embeddings += _embeddings(plan, embeddings)

    ties = find_ties([x.layer for x in plan.linears], [x.layer for x in plan.embeddings])
    tied = {tie.embedding for tie in ties.values()}
    # Without integer kernels, a table is restored as the model loads, like any other weight.
    plan.embeddings = [x for x in plan.embeddings if x.layer not in tied and plan.config.static]
    names = [layer.name for layer in linears]
    names += [str(node.name) for node in graph if is_op(node, "Conv")]
    names += [layer.name for layer in embeddings]
    names += [name for x in find_weights(graph) if x.is_of_layers for name in x.names]
    kept = [name for item in options.keep_float for name in _named(plan, item, names, "keep_float")]
    asked = {
        name: scheme
        for item, scheme in options.activations.items()
        for name in _named(plan, item, names, "activations")
    }
    for linear in plan.linears:
        linear.tie, linear.asked_scheme = ties.get(linear.layer), asked.get(linear.layer.name)
    give_blocks(plan, calibrated)
    plan.rotated_norms = sum(is_rotated(node.outputs[0]) for node in graph if is_op(node, *NORMS))
    if not plan.config.has_kernels:
        left = [x.layer.name for x in plan.layers if x not in plan.embeddings]
        plan.compute_in_float(left, f"opset {plan.config.old_opset} has no integer form of it")
    plan.keep_float(kept, "the recipe keeps it in float")
    return plan


def _convolutions(
    plan: Plan, linear_weights: int, calibrated: bool
) -> Iterator[LayerPlan[Convolution]]:
    config = plan.config
    nodes = [node for node in plan.model.graph if is_op(node, "Conv", "ConvTranspose")]
    linked = chained(plan.model.graph)
    layers = [*map(Convolution, nodes)]
    exact = _smallest(layers, linear_weights) if config.static is None else []
    for layer in layers:
        if reason := config.refusal("convolution", "Conv"):
            _leave(plan, layer.name, reason)
        elif calibrated and layer.obstacle:
            plan.computes_in_float[layer.name] = layer.obstacle
        elif layer in exact:
            _leave(plan, layer.name, "a small convolution is kept exact")
        elif config.static is None:
            plan.computes_in_float[layer.name] = "a convolution has no kernel for float inputs"
        elif not calibrated:
            _leave(plan, layer.name, "a convolution needs calibration data")
        elif layer.node not in linked and layer.weight.size < linear_weights:
            _leave(plan, layer.name, "a lone convolution among matrix products gains too little")
        else:
            weights = _without_saturation(layer, config)
            yield LayerPlan(layer, weights, ActivationPlan(config.static), rounding="gptq")


def _smallest(layers: list[Convolution], linear_weights: int) -> list[Convolution]:
    """Return the smallest convolutions, as long as they stay a small share of all the weights."""
    in_order = sorted((x for x in layers if not x.obstacle), key=lambda x: x.weight.size)
    sizes = np.cumsum([0, *(x.weight.size for x in in_order)])
    allowed = _SMALL_CONVOLUTIONS * (sizes[-1] + linear_weights)
    return in_order[: (sizes[1:] <= allowed).sum()]


def _without_saturation(layer: Convolution, config: Config) -> QuantSpec:
    """Return the widest weights that no kernel of the target can overflow with."""
    spec, (_, channels, *kernel) = config.weights, layer.weight.shape
    if layer.is_depthwise:
        return replace(spec, pair_limit=None)  # these kernels widen before they add
    if spec.pair_limit and config.kernels.may_pad_channels and channels % 2 and max(kernel) > 1:
        return replace(spec, bits=7)  # any two such weights are within the limit
    return spec


def _linears(
    plan: Plan, layers: list[LinearLayer], total: int, asked: Collection[str]
) -> Iterator[LinearPlan]:
    config, block = plan.config, plan.config.weights.block_size
    named = {x for item in asked for x in layers_named(plan.model, (x.name for x in layers), item)}
    unnamed = {layer for layer in layers if layer.name not in named}
    heads = box_heads(plan.model.graph, layers) & unnamed
    positional = position_readers(layers) & unnamed if config.static else set()
    for layer in layers:
        page_out()
        is_stem = layer.reads_patches and layer.name not in named
        if reason := config.refusal("linear", layer.node.op_type):
            _leave(plan, layer.name, reason)
        elif is_rotation(layer.node):
            _leave(plan, layer.name, "a rotation is kept exact")
        elif not np.isfinite(layer.matrix).all():
            _leave(plan, layer.name, "its weights are not finite")
        elif layer.is_head and layer.matrix.size <= _SMALL_HEAD * total:
            _leave(plan, layer.name, "a small output layer is kept exact")
        elif is_stem and layer.matrix.size <= _SMALL_STEM * total:
            _leave(plan, layer.name, "a small layer that reads the pixels is kept exact")
        elif layer in heads:
            _leave(plan, layer.name, "a layer that computes boxes is kept exact")
        elif layer in positional:
            plan.computes_in_float[layer.name] = "int8 would blur the positions that it reads"
        elif block and (reason := unfit_for_blocks(plan, layer)):
            plan.computes_in_float[layer.name] = reason
        else:
            input = ActivationPlan(config.static)
            if config.per_token:
                input = ActivationPlan.per_token(config.per_token, layer.lower_bound)
            rounding: Rounding = "gptq" if layer.reads_windows else "nearest"
            yield LayerPlan(layer, config.weights, input, rounding, may_gain_bias=not block)
    matched = {layer.node for layer in layers}
    for node in plan.model.graph:
        if is_op(node, "MatMul", "Gemm") and node not in matched and with_constant(node):
            reason = "it is not a float32 input times a weight matrix"
            plan.computes_in_float[str(node.name)] = reason


def _embeddings(plan: Plan, layers: list[Embedding]) -> Iterator[LayerPlan[Embedding]]:
    # Rows are looked up whole, and no kernel adds them.
    weights = replace(plan.config.weights, pair_limit=None)
    for layer in layers:
        if reason := plan.config.refusal("embedding", "Gather"):
            _leave(plan, layer.name, reason)
        else:
            yield LayerPlan(layer, weights)


def _leave(plan: Plan, name: str, reason: str) -> None:
    plan.left_in_float.setdefault(reason, []).append(name)


def _named(plan: Plan, pattern: str, names: list[str], option: str) -> list[str]:
    if found := layers_named(plan.model, names, pattern):
        return found
    raise PipelineError(
        f"passes.quantize.{option}: no layer is named {pattern!r}. {suggestion(pattern, names)}"
    )
