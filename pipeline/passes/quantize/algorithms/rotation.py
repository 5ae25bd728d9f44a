"""Rotating the residual stream, as in QuaRot: ``x @ W = (x @ Q) @ (Qᵀ @ W)`` for an orthogonal Q.

A rotation spreads each outlier over all the channels. It keeps a row's length, and this one its
mean too, so it passes through a normalization once that has given its gain and offset to the layers
after it. Q then folds into the layers that write to the stream and those that read it. Anything
else that writes or reads, such as an embedding that is tied to the head, gets a MatMul by Q or Qᵀ.
"""

from collections.abc import Iterator
from functools import cache
from itertools import count
from statistics import mode

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    Use,
    attribute,
    constant,
    is_op,
    operand,
    optional_operand,
    produced_by,
    readers,
    sole_reader,
)
from pipeline.graph.files import tidy
from pipeline.graph.linear import Linear, build_linear, find_linears
from pipeline.graph.operators import NORMS
from pipeline.graph.probe import Probe
from pipeline.passes.quantize.layers.embedding import find_embeddings
from pipeline.passes.quantize.layers.folding import keeps_channels, origin
from pipeline.passes.quantize.layers.linear import LinearLayer, find_ties

_MARK = "pipeline.rotated"
_FEWEST_NORMS_PER_MATMUL = 2


def rotate_stream(model: ir.Model, probe: Probe) -> bool:
    """Rotate the stream at the width that most normalizations have. Return whether it was done."""
    widths = [probe.shape(operand(node, 0))[-1] for node in model.graph if is_op(node, *NORMS)]
    stream = _ResidualStream(model.graph, probe, mode(widths)) if widths else None
    if stream is None or not stream.is_worth_rotating:
        return False
    stream.rotate(_orthogonal(mode(widths)))
    tidy(model)
    return True


def is_rotated(value: ir.Value) -> bool:
    """Tell whether a value comes from a normalization of the rotated stream.

    Its rows then have one length, and their numbers a normal distribution, on any data.
    """
    norm = produced_by(origin(value), *NORMS)
    return norm is not None and _MARK in norm.metadata_props


def is_rotation(matmul: ir.Node) -> bool:
    return _MARK in matmul.metadata_props


class _ResidualStream:
    def __init__(self, graph: ir.Graph, probe: Probe, width: int) -> None:
        layers = [LinearLayer(linear) for linear in find_linears(graph)]
        tied = find_ties(layers, find_embeddings(graph))
        self._linears = {x.node: x.linear for x in layers if x not in tied}
        outputs = {x.output: x for x in self._linears.values() if sole_reader(x.output, "Add")}
        self.values: list[ir.Value] = []
        self.writers: list[Linear] = []
        self.entries: list[Use] = []
        for node in graph:
            is_fed = [value in self.values or value in outputs for value in node.inputs]
            if is_op(node, "Add") and any(is_fed):
                if any(probe.shape(operand(node, i))[-1:] != (width,) for i in (0, 1)):
                    continue
                self.writers += [outputs[x] for x in dict.fromkeys(node.inputs) if x in outputs]
                self.entries += [(node, index) for index in (0, 1) if not is_fed[index]]
            elif not (keeps_channels(node) and is_fed[0]):
                continue
            self.values.append(node.outputs[0])

        entered = dict.fromkeys(operand(*use) for use in self.entries)
        self.norms: dict[ir.Node, list[Linear]] = {}
        self.exits: list[Use] = []
        for value in (*self.values, *entered):
            for node, index in value.uses():
                if index == 0 and (after := self._layers_after(node, width)):
                    self.norms[node] = after
                    self.entries += [(node, 0)] if value in entered else []
                elif not (value in entered or node.outputs[0] in self.values):
                    self.exits += [] if is_op(node, "Shape") else [(node, index)]

    @property
    def is_worth_rotating(self) -> bool:
        """Tell whether enough normalizations gain.

        They do not in BERT, where each is a residual.
        """
        ends = {operand(*use) for use in (*self.entries, *self.exits)}
        matmuls = sum(constant(value) is None for value in ends)
        is_inside = not any(value.is_graph_output() for value in self.values)
        return is_inside and len(self.norms) >= _FEWEST_NORMS_PER_MATMUL * max(matmuls, 1)

    def _layers_after(self, norm: ir.Node, width: int) -> list[Linear]:
        """Return the layers that can take a norm's gain and offset, if only they read it."""

        def ends(value: ir.Value) -> Iterator[Linear | None]:
            yield from [None] * value.is_graph_output()
            for node in readers(value):
                yield from ends(node.outputs[0]) if keeps_channels(node) else [linears.get(node)]

        if not is_op(norm, *NORMS) or attribute(norm, "axis", -1) != -1:
            return []
        shapes = {getattr(constant(x), "shape", None) for x in norm.inputs[1:] if x is not None}
        linears = self._linears
        found = list(ends(norm.outputs[0]))
        return [x for x in found if x] if shapes == {(width,)} and all(found) else []

    def rotate(self, rotation: np.ndarray) -> None:
        numbers, first = count(), next(iter(self.norms))
        assert first.graph is not None
        builder = Builder(first.graph[0])
        stored = builder.constant(rotation, "rotation")

        @cache
        def turned(value: ir.Value, is_exit: bool) -> ir.Value:
            """Return the rotated value.

            A new node is out of order until the graph is next sorted.
            """
            if (array := constant(value)) is not None:
                return builder.constant(array @ rotation, str(value.name))
            matrix = builder.op("Transpose", stored) if is_exit else stored
            matmul = builder.node("MatMul", [value, matrix], 1)
            matmul.name, matmul.metadata_props[_MARK] = f"rotation.{next(numbers)}", "true"
            return matmul.outputs[0]

        for uses, is_exit in ((self.entries, False), (self.exits, True)):
            for node, index in uses:
                node.replace_input_with(index, turned(operand(node, index), is_exit))
        reading: dict[ir.Node, tuple[np.ndarray, np.ndarray | None]] = {}
        for norm, linears in self.norms.items():
            gain, offset = (constant(optional_operand(norm, index)) for index in (1, 2))
            assert gain is not None
            reading |= {x.node: (gain, offset) for x in linears}
            norm.resize_inputs(2)
            norm.replace_input_with(1, Builder(norm).constant(np.ones_like(gain), "ones"))
            norm.metadata_props[_MARK] = "true"
        writing = {x.node for x in self.writers}
        # One layer at a time, since all the new weights may not fit in memory.
        changed = {x.node: x for group in (*self.norms.values(), self.writers) for x in group}
        for x in changed.values():
            weight, bias = x.weight, x.bias
            if x.node in reading:
                gain, offset = reading[x.node]
                bias = bias if offset is None else bias + offset @ weight
                weight = (rotation.T * gain) @ weight
            if x.node in writing:
                weight, bias = weight @ rotation, bias @ rotation
            own, x.node.name = x.name, None
            x.replace(build_linear(Builder(x.node), x.input, weight, bias, own))


def _orthogonal(width: int) -> np.ndarray:
    """Return a random rotation about the axis of equal numbers."""
    random = np.random.default_rng(0)
    starts = (np.c_[np.ones(width), random.standard_normal((width, width - 1))] for _ in range(2))
    first, second = (np.linalg.qr(start).Q for start in starts)
    return (first @ second.T).astype(np.float32)
