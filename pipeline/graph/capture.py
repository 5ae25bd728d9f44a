"""Whether a run of a graph can be captured as a CUDA graph, so far as its nodes show."""

import onnx_ir as ir

from pipeline.graph.noise import is_random
from pipeline_runtime.generation.rules import NEXT_TOKEN, is_cache

_MOST_GRAPHS = 64
# The host waits for their results, to choose a branch or to learn a shape.
_WAITED_FOR = {
    *("If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"),
    "RemovePadding",
}
# cuDNN's plan for one of these is replaced when the shape changes.
_PLANNED = {"Conv", "ConvTranspose", "FusedConv", "LSTM", "GRU", "RNN"}


def cuda_graphs(model: ir.Model) -> int:
    """Return for how many shapes at once the model's runs can be replayed."""
    graph = model.graph
    bodies = (graph, *(function.graph for function in model.functions.values()))
    operators = {node.op_type for body in bodies for node in body}
    ends = (*graph.inputs, *graph.outputs)
    has_numbers = all(
        isinstance(x.type, ir.TensorType) and x.dtype != ir.DataType.STRING for x in ends
    )
    names = [str(value.name) for value in ends]
    has_growing_cache = any(map(is_cache, names)) and NEXT_TOKEN not in names
    # A replay would draw the same random numbers again.
    if operators & _WAITED_FOR or is_random(model) or has_growing_cache or not has_numbers:
        return 0
    return 1 if operators & _PLANNED else _MOST_GRAPHS
