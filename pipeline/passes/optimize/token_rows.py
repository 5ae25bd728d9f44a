"""The nodes that treat each token of a padded batch alone, and so can take them in any order."""

from collections.abc import Callable, Collection
from functools import cache

import onnx_ir as ir

from pipeline.graph.constants import is_known
from pipeline.graph.edit import attribute, is_op, operand, replace
from pipeline.graph.masks import attention_masks, behind, mask_places
from pipeline.graph.operators import ELEMENTWISE, NORMS
from pipeline.passes.optimize.rewrite import Decline, Probes

Mover = Callable[[ir.Value], ir.Node]
"""Builds the node that rearranges the rows of a value, which is its first input."""


class TokenRows:
    def __init__(self, graph: ir.Graph, probes: Probes) -> None:
        self.mask, *others = attention_masks(graph)
        if others or len(probes[0].shape(self.mask)) != 2:
            raise Decline("attention is not masked by one input of shape [batch, length]")
        self._graph, self._probes = graph, probes
        self._other_sequences = _other_sequences(graph, self.mask)

    def is_tokens(self, value: ir.Value | None) -> bool:
        """Tell whether a value has a row for each token of the mask."""
        probes = self._probes
        if value is None or value.name not in probes[0].shapes or value in self._other_sequences:
            return False
        shapes = ((probe.shape(value), probe.shape(self.mask)) for probe in probes)
        return all(len(own) == 3 and own[:2] == mask for own, mask in shapes)

    def is_row_wise(self, node: ir.Node) -> bool:
        others = [x for x in node.inputs if x is not None and not self.is_tokens(x)]
        if not (all(map(self.is_tokens, node.outputs)) and all(map(is_known, others))):
            return False
        ranks = [len(self._probes[0].shape(value)) for value in others]
        if is_op(node, "Mul") and self.mask in behind(node.inputs):
            return False  # it zeroes the padding, which unpacking would fill in again
        if is_op(node, "MatMul"):
            return self.is_tokens(node.inputs[0]) and ranks == [2]
        on_channels = attribute(node, "axis", 0 if is_op(node, "Split") else -1) == -1
        per_token = is_op(node, *ELEMENTWISE, *NORMS, "Split")
        return per_token and on_channels and max(ranks, default=0) <= 1

    def region(self, includes: Callable[[ir.Node], bool]) -> list[ir.Node]:
        """Return the included nodes from each MatMul or normalization on.

        Moving the rows does not pay for a lone multiplication.
        """
        nodes: dict[ir.Node | None, None] = {}
        for node in self._graph:
            follows = any(x is not None and x.producer() in nodes for x in node.inputs)
            if (follows or is_op(node, "MatMul", "LayerNormalization")) and includes(node):
                nodes[node] = None
        if not any(is_op(node, "MatMul") for node in nodes):
            raise Decline("no linear layer has a row for each token of the mask")
        return [*filter(None, nodes)]

    def rearrange(self, nodes: Collection[ir.Node], enter: Mover, leave: Mover) -> None:
        """Give the nodes their rows through ``enter``, and other readers theirs by ``leave``."""
        inside, entered = set(nodes), cache(enter)
        results = [value for node in nodes for value in node.outputs if self.is_tokens(value)]
        for node in nodes:
            for index, value in enumerate(node.inputs):
                if value is not None and value.producer() not in inside and self.is_tokens(value):
                    node.replace_input_with(index, entered(value).outputs[0])
        for value in results:
            kept = [use for use in value.uses() if use.node in inside]
            if value.is_graph_output() or len(kept) < len(value.uses()):
                mover = leave(value)
                replace(value, mover.outputs[0], except_for=[*kept, (mover, 0)])
            value.shape = None


def _other_sequences(graph: ir.Graph, mask: ir.Value) -> set[ir.Value]:
    """Return what depends on an input that no masked key does, such as a decoder's tokens.

    These have padding of their own, even where they are as long as the mask.
    """
    keys = [mask]
    for node, scores in mask_places(graph).items():
        if mask in (terms := behind([scores])):
            matmuls = (node, *(term.producer() for term in terms))
            keys += [operand(n, 1) for n in matmuls if n and is_op(n, "MatMul", "Attention")]
    others = set(graph.inputs) - behind(keys, stops=())
    for node in graph:
        if not is_op(node, "Shape") and others.intersection(node.inputs):
            others.update(node.outputs)
    return others
