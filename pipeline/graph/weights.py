"""Reading and making a graph's weights, which for a large graph lie in files."""

import numpy as np
import onnx_ir as ir

from pipeline.core import paging


def weight_bytes(graph: ir.Graph) -> int:
    values = (x for body in (graph, *graph.subgraphs()) for x in body.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def is_large(graph: ir.Graph) -> bool:
    return paging.is_large(weight_bytes(graph))


def array_of(tensor: ir.TensorProtocol) -> np.ndarray:
    array = tensor.numpy()
    if isinstance(tensor, ir.ExternalTensor) and tensor.raw is not None:
        paging.watch(tensor.raw)
    return array


def kept_for(graph: ir.Graph, array: np.ndarray) -> np.ndarray:
    """Return a new weight as the graph should hold it."""
    is_paged = paging.is_worth_paging(array.nbytes) and is_large(graph)
    return paging.in_file(array) if is_paged else array
