"""Write a patch-embedding convolution as a MatMul.

When the stride equals the kernel, patches do not overlap, and the convolution is
``patches[batch, tokens, channels · height · width] @ W``. That is already the token layout that
follows, and it can be quantized like any other linear layer.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    ints,
    is_op,
    operand,
    optional_operand,
    replace,
)
from pipeline.graph.layout import indices, moved, paths_from
from pipeline.graph.linear import build_linear
from pipeline.graph.probe import Probe
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def patch_product(model: ir.Model, probes: Probes) -> Outcome:
    convolutions = (node for node in model.graph if is_op(node, "Conv"))
    return at_each(convolutions, lambda conv: _rewrite(conv, probes))


def _rewrite(conv: ir.Node, probes: Probes) -> bool:
    weight, image = constant(conv.inputs[1]), operand(conv, 0)
    if weight is None or weight.ndim != 4 or weight.dtype != np.float32:
        return False
    width, channels, tall, wide = weight.shape
    if tuple(attribute(conv, "strides", (1, 1))) != (tall, wide) or tall * wide == 1:
        return False
    if any(attribute(conv, "pads", ())) or set(attribute(conv, "dilations", (1,))) != {1}:
        raise Decline("the patches are padded or dilated")
    addend = optional_operand(conv, 2)
    bias = np.zeros(width, np.float32) if addend is None else constant(addend)
    if attribute(conv, "group", 1) != 1 or bias is None:
        raise Decline("the convolution is grouped, or its bias is not constant")
    if image.shape is None or any(image.shape.is_dynamic(axis) for axis in (2, 3)):
        raise Decline("the image size is not fixed")
    rows, columns = probes[0].shape(conv.outputs[0])[2:]
    if probes[0].shape(image)[2:] != (rows * tall, columns * wide):
        raise Decline("the image is not a whole number of patches")
    tokens = _as_tokens(conv.outputs[0], probes)

    builder = Builder(conv)
    grid = builder.op("Reshape", image, ints(0, channels, rows, tall, columns, wide))
    patches = builder.op("Transpose", grid, perm=[0, 2, 4, 1, 3, 5])
    positions = probes[0].shape(tokens)[1:-1]
    patches = builder.op("Reshape", patches, ints(0, *positions, channels * tall * wide))
    matrix = weight.reshape(width, -1).T
    replace(tokens, build_linear(builder, patches, matrix, bias, str(conv.name)))
    return True


def _as_tokens(features: ir.Value, probes: Probes) -> ir.Value:
    for path in paths_from(features):
        if all(_has_channels_last(features, path, probe) for probe in probes):
            return path[-1]
    raise Decline("the result is used as an image, not as tokens")


def _has_channels_last(features: ir.Value, path: list[ir.Value], probe: Probe) -> bool:
    numbered = indices(features, probe)
    actual, expected = moved(numbered, path, probe), numbered.transpose(0, 2, 3, 1)
    same_ends = (actual.shape[0], actual.shape[-1]) == (expected.shape[0], expected.shape[-1])
    return same_ends and np.array_equal(actual.ravel(), expected.ravel())
