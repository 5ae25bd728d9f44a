"""``norm(words[ids] + positions[0, 1, …] + segments[types])`` as EmbedLayerNormalization."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.constants import is_known
from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    constant,
    is_op,
    operand,
    optional_operand,
    produced_by,
    replace,
    scalar,
    sole_reader,
)
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def embed_norm(model: ir.Model, probes: Probes) -> Outcome:
    norms = (node for node in model.graph if is_op(node, "LayerNormalization"))
    return at_each(norms, lambda norm: _fuse(norm, probes))


def _fuse(norm: ir.Node, probes: Probes) -> bool:
    total, terms = operand(norm, 0), _terms(operand(norm, 0))
    found = [produced_by(term, "Gather") for term in terms]
    lookups = [node for node in found if node and is_known(node.inputs[0])]
    if len(lookups) != len(terms) or len(terms) not in (2, 3):
        return False
    shape = probes[0].shape(total)
    is_plain = len(shape) == 3 and attribute(norm, "axis", -1) in (-1, 2) and len(norm.outputs) == 1
    tables = (probes[0].shape(operand(node, 0)) for node in lookups)
    is_by_row = not any(attribute(node, "axis", 0) for node in lookups)
    if not (is_plain and is_by_row and all(table[1:] == shape[2:] for table in tables)):
        raise Decline("it does not normalize a sum of whole rows for each token")
    counted = [node for node in lookups if _counts_tokens(operand(node, 1), total, probes)][:1]
    given = [node for node in lookups if node not in counted]
    if any(p.shape(operand(node, 1)) != p.shape(total)[:2] for p in probes for node in given):
        raise Decline("a table is read neither by an id for each token, nor row after row")
    # The operator only adds the three, so any table can take any part.
    words, *segments, positions = (*given, *counted)
    op = (builder := Builder(norm)).op
    ids = {node: op("Cast", node.inputs[1], to=ir.DataType.INT32) for node in given}
    segment = segments[0] if segments else None
    offsets = optional_operand(norm, 2) or np.zeros(shape[2], np.float32)
    inputs = [ids[words], segment and ids[segment], words.inputs[0], positions.inputs[0]]
    inputs += [segment and segment.inputs[0], norm.inputs[1]]
    fused = builder.node(
        "EmbedLayerNormalization",
        [*inputs, offsets, None, ids.get(positions)],
        2,
        RUNTIME_DOMAIN,
        epsilon=attribute(norm, "epsilon", 1e-5),
    )
    fused.name, norm.name = norm.name, None
    replace(norm.outputs[0], fused.outputs[0])
    return True


def _terms(value: ir.Value) -> list[ir.Value]:
    add = produced_by(value, "Add") if sole_reader(value) else None
    return [term for index in (0, 1) for term in _terms(operand(add, index))] if add else [value]


def _counts_tokens(indices: ir.Value, tokens: ir.Value, probes: Probes) -> bool:
    """Tell whether the indices are ``0, 1, …`` for the tokens of every sample."""
    if any(p.shape(indices)[-1:] != p.shape(tokens)[1:2] for p in probes):
        return False
    while node := produced_by(indices, "Unsqueeze", "Expand"):
        indices = operand(node, 0)
    if node := produced_by(indices, "Range"):
        return (scalar(node.inputs[0]), scalar(node.inputs[2])) == (0, 1)
    if node := produced_by(indices, "Slice"):
        step = optional_operand(node, 4)
        if scalar(node.inputs[1]) != 0 or (step and scalar(step) != 1):
            return False
        indices = operand(node, 0)
    table = constant(indices)
    return table is not None and np.array_equal(table.ravel(), np.arange(table.shape[-1]))
