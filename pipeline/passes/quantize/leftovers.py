"""The weights that no integer kernel took: stored as int8 where they can be, and else counted.

The count starts from the constants of the finished graph, so it misses no kind of layer.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import RUNTIME_DOMAIN, is_op, readers
from pipeline.graph.files import tidy
from pipeline.graph.probe import fixed_batch
from pipeline.graph.weights import array_of
from pipeline.passes.quantize import SMALL_CONSTANTS, QuantizedLayer
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.emit.recurrent import fits_kernel, write_lstm
from pipeline.passes.quantize.emit.storage import write_restored
from pipeline.passes.quantize.layers.weight import FEWEST_WEIGHTS, Weight, find_weights
from pipeline.passes.quantize.plan import Plan


def storable(plan: Plan) -> list[Weight]:
    """Return the weights that could be int8, of the layers that are in float but not by choice."""
    chosen = {name for names in plan.left_in_float.values() for name in names}
    return [
        weight
        for weight in find_weights(plan.model.graph)
        if weight.is_float and weight.is_matrix and weight.tensor.size >= FEWEST_WEIGHTS
        if weight.is_of_layers and chosen.isdisjoint(weight.names)
        if not _refusal(plan, weight) and np.isfinite(array_of(weight.tensor)).all()
    ]


def store(model: ir.Model, weights: Sequence[Weight], config: Config) -> list[QuantizedLayer]:
    """Write these weights as int8, and describe the layers that read them."""
    values, in_kernels = {weight.value for weight in weights}, set()
    # The names come from nodes that are about to be replaced.
    names = {weight: weight.names for weight in weights}
    # The LSTM kernel has one scale for a whole batch, so samples would change each other's results.
    if weights and config.emitter == "fused" and fixed_batch(model) == 1:
        for node in [node for node in model.graph.all_nodes() if fits_kernel(node)]:
            if values.issuperset(node.inputs[1:3]):
                in_kernels.add(node.name)
                model.opset_imports[RUNTIME_DOMAIN] = 1
                write_lstm(node, config.weights)
    noise = dict[str, float]()
    for weight in weights:
        own = write_restored(weight.value)
        noise |= {name: noise.get(name, 0) + own for name in names[weight]}
    tidy(model)
    # Tidying leaves the unused constants of a branch or a loop in place.
    for body in model.graph.subgraphs():
        for name, value in list(body.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del body.initializers[name]
    return [
        QuantizedLayer(
            name=name,
            activations="dynamic" if name in in_kernels else "float",
            activation_type="uint8" if name in in_kernels else "float",
            weight_type=config.weights.dtype if name in in_kernels else "int8",
            computes_in="int8" if name in in_kernels else "float",
            noise=noise[name],
        )
        for name in noise
    ]


def count_floats(
    plan: Plan, known: Mapping[str, list[str]]
) -> tuple[dict[str, list[str]], dict[str, int]]:
    """Return the names and the bytes of what is still float, by reason.

    ``known`` holds the names whose reason is known already.
    """
    reasons = {name: reason for reason, names in known.items() for name in names}
    left, sizes = {reason: list(names) for reason, names in known.items()}, Counter[str]()
    for names, size, reason in _floats(plan):
        if reason == SMALL_CONSTANTS:
            sizes[reason] += size
        elif given := next((reasons[name] for name in names if name in reasons), None):
            sizes[given] += size
        else:
            sizes[reason] += size
            left[reason] = list(dict.fromkeys([*left.get(reason, []), *names]))
    return left, dict(sizes)


def _floats(plan: Plan) -> Iterator[tuple[list[str], int, str]]:
    model = plan.model
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for weight in find_weights(graph):
            if weight.is_float:
                yield weight.names, weight.tensor.nbytes, _reason(plan, weight)
        for node in graph.all_nodes():
            if size := 0 if is_op(node, "Constant") else sum(map(_bytes, node.attributes.values())):
                reason = f"{node.op_type} holds its numbers as attributes, which cannot be int8"
                yield [str(node.name)], size, reason if size >= FEWEST_WEIGHTS else SMALL_CONSTANTS


def _bytes(attribute: ir.Attr) -> int:
    if attribute.is_ref():
        return 0
    if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype.is_floating_point():
        return attribute.value.nbytes
    return 4 * len(attribute.value) if attribute.type == ir.AttributeType.FLOATS else 0


def _reason(plan: Plan, weight: Weight) -> str:
    operators = " and ".join(sorted({node.op_type for node, _ in weight.uses})) or "the caller"
    is_large = weight.tensor.size >= FEWEST_WEIGHTS
    if weight.is_of_layers and weight.is_matrix:
        if not is_large:
            return _refusal(plan, weight) or "it has too few weights to gain from int8"
        return _refusal(plan, weight) or "its weights are not finite"
    is_vector = not weight.is_matrix and not any(is_op(n, "Reshape") for n in readers(weight.value))
    if not is_large or is_vector or _is_scale(weight):
        return SMALL_CONSTANTS
    return f"it is a constant that {operators} reads, and not only a layer's weight"


def _is_scale(weight: Weight) -> bool:
    """Tell whether a constant holds the scales of a quantized table or layer."""
    return any(node.op_type in ("MatMulNBits", "DequantizeLinear") for node, _ in weight.uses)


def _refusal(plan: Plan, weight: Weight) -> str | None:
    reasons = (plan.config.refusal("other", node.op_type) for node, _ in weight.uses)
    return next(filter(None, reasons), None)
