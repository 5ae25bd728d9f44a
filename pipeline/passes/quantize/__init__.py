"""Quantizing a model to int8, one kind of layer after another."""

from pathlib import Path
from typing import Any

from pipeline.artifact import Artifact
from pipeline.cache import Cache
from pipeline.data.batches import Data
from pipeline.errors import PipelineError
from pipeline.graph.files import load_model, raise_opset, save_model, tidy
from pipeline.passes.options import Quantize
from pipeline.passes.quantize.convolutions import quantize_convolutions
from pipeline.passes.quantize.products import quantize_products
from pipeline.passes.quantize.tables import quantize_tables

_PER_AXIS_OPSET = 13
_PER_BLOCK_OPSET = 21


def quantize(
    parent: Artifact, options: Quantize, data: Data | None, cache: Cache, target: Path
) -> dict[str, Any]:
    model = load_model(parent.model_path)
    qdq = options.mode == "static"
    opset = _PER_AXIS_OPSET if qdq else _PER_BLOCK_OPSET
    if not raise_opset(model, opset):
        raise PipelineError(f"quantize: the model cannot be converted to opset {opset}")
    tidy(model)
    convolutions, float_convolutions = quantize_convolutions(model, data, qdq)
    key = [parent.key, data.fingerprint if data else ""]
    products, float_products = quantize_products(model, data, qdq, cache, key)
    layers = convolutions + products + quantize_tables(model.graph)
    left_in_float = float_convolutions | float_products
    tidy(model)
    save_model(model, target)
    return {"mode": options.mode, "layers": layers, "left_in_float": left_in_float}
