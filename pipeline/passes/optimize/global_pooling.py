"""``mean(x, [height, width]) = GlobalAveragePool(x)``

ONNX Runtime pools in the blocked layout of its convolutions, and would have to leave it for a mean.
"""

import onnx_ir as ir

from pipeline.graph.edit import is_op, operand
from pipeline.graph.operators import as_pooling
from pipeline.passes.optimize.rewrite import Outcome, Probes, at_each


def global_pooling(model: ir.Model, probes: Probes) -> Outcome:
    if not any(is_op(node, "Conv") for node in model.graph):
        return Outcome()
    means = (node for node in model.graph if is_op(node, "ReduceMean"))
    of_images = [node for node in means if len(probes[0].shape(operand(node, 0))) == 4]
    return at_each(of_images, lambda mean: as_pooling(mean, 4) is not mean)
