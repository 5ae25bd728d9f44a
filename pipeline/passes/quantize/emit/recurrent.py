"""ONNX Runtime's integer LSTM, which finds the scales of its input and its state as it runs."""

import numpy as np
import onnx_ir as ir

from pipeline.core.quant_spec import QuantSpec
from pipeline.graph.edit import RUNTIME_DOMAIN, Builder, attribute, constant, is_op, replace
from pipeline.passes.quantize.algorithms.rounding import minmax_scales, round_to_nearest
from pipeline.passes.quantize.emit import storage

_INPUTS = 8


def fits_kernel(node: ir.Node) -> bool:
    if not is_op(node, "LSTM") or attribute(node, "layout", 0):
        return False
    return all(getattr(constant(x), "dtype", None) == np.float32 for x in node.inputs[1:3])


def write_lstm(node: ir.Node, spec: QuantSpec) -> None:
    inputs: list[object] = [*node.inputs, *[None] * (_INPUTS - len(node.inputs))]
    for index in (1, 2):
        # Each direction is a group.
        matrix = np.asarray(constant(node.inputs[index])).swapaxes(1, 2)
        scales = minmax_scales(matrix, spec)
        inputs[index] = storage.stored_values(round_to_nearest(matrix, scales, spec), spec)
        inputs += [scales[:, 0], np.full(scales[:, 0].shape, spec.middle, spec.dtype)]
    attributes = {name: item.value for name, item in node.attributes.items() if name != "layout"}
    lstm = Builder(node).node(
        "DynamicQuantizeLSTM", inputs, len(node.outputs), RUNTIME_DOMAIN, **attributes
    )
    lstm.name, node.name = node.name, None
    for old, new in zip(node.outputs, lstm.outputs, strict=True):
        replace(old, new)
