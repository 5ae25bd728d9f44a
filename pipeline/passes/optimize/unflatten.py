"""``reshape(reshape(x, [-1, K]) @ W + b) = x @ W + b``, as GPT-2 writes its linear layers.

The other rewrites and the quantizer then see what each layer reads and writes.
"""

import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    ints,
    is_op,
    operand,
    produced_by,
    replace,
    sole_reader,
)
from pipeline.graph.linear import Linear, find_linears
from pipeline.graph.operators import NORMS
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def unflatten(model: ir.Model, probes: Probes) -> Outcome:
    def agree(first: ir.Value, second: ir.Value, axes: int | None) -> bool:
        return all(x.shape(first)[:axes] == x.shape(second)[:axes] for x in probes)

    def rewrite(linear: Linear) -> bool:
        before, after = produced_by(linear.input, "Reshape"), sole_reader(linear.output, "Reshape")
        if not (before and after) or attribute(linear.node, "alpha", 1) != 1:
            return False
        source, result, (inputs, outputs) = (
            operand(before, 0),
            after.outputs[0],
            linear.weight.shape,
        )
        if probes[0].shape(result)[2:] != (outputs,):
            return False
        if not agree(source, result, 2):
            raise Decline("the rows are grouped in another way after the layer than before it")
        builder, weight = Builder(linear.node), operand(linear.node, 1)
        if probes[0].shape(source)[2:] != (inputs,):
            source = builder.op("Reshape", source, ints(0, 0, inputs))
        if attribute(linear.node, "transB", 0):
            weight = builder.op("Transpose", weight, perm=[1, 0])
        matmul = builder.node("MatMul", [source, weight], 1)
        matmul.name, linear.node.name, (new,) = linear.name, None, matmul.outputs
        replace(result, builder.op("Add", new, linear.bias) if linear.bias.any() else new)
        return True

    # A Reshape that changes nothing would hide the last normalization from the head.
    idle = [
        node
        for node in model.graph
        if is_op(node, "Reshape") and produced_by(node.inputs[0], *NORMS)
        if agree(operand(node, 0), node.outputs[0], None)
    ]
    # Backwards, so that each site still has the values that were probed.
    gemms = [x for x in reversed(find_linears(model.graph)) if is_op(x.node, "Gemm")]
    outcome = at_each(gemms, rewrite)
    for node in idle if outcome.applied else ():
        replace(node.outputs[0], operand(node, 0))
    return outcome
