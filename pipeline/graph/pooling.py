"""A mean over all the spatial axes, spelled as pooling."""

import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, constant, optional_operand, replace


def as_pooling(mean: ir.Node, rank: int) -> ir.Node:
    """The node that stands in the mean's place, which is the mean itself if it has other axes."""
    axes = attribute(mean, "axes", constant(optional_operand(mean, 1)))
    if axes is None or sorted(axis % rank for axis in axes) != list(range(2, rank)):
        return mean
    builder = Builder(mean)
    pooling = builder.node("GlobalAveragePool", mean.inputs[:1], 1)
    result = pooling.outputs[0]
    replace(
        mean.outputs[0], result if attribute(mean, "keepdims", 1) else builder.op("Flatten", result)
    )
    assert mean.graph is not None
    mean.graph.remove(mean, safe=True)
    return pooling
