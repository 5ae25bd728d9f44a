"""Convolutions."""

from typing import Any

import onnx_ir as ir

from pipeline.cache import Cache
from pipeline.data.batches import Data
from pipeline.graph.edit import is_op


def quantize_convolutions(
    model: ir.Model, data: Data | None, qdq_only: bool, cache: Cache, key: list[str]
) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """The quantized layers, and the names of the others under the reason for each."""
    names = [str(node.name) for node in model.graph if is_op(node, "Conv", "ConvTranspose")]
    return [], {"convolutions are not quantized": names} if names else {}
