"""Quantizing a model to int8, one kind of layer after another."""

from pathlib import Path

import onnx_ir as ir

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.errors import PipelineError
from pipeline.data.batches import Data
from pipeline.graph.files import load_model, raise_opset, save_model, tidy, unmap_weights
from pipeline.passes.quantize import Quantize, QuantizeResult
from pipeline.passes.quantize.convolutions import quantize_convolutions
from pipeline.passes.quantize.formats import Format
from pipeline.passes.quantize.groups import Calibration
from pipeline.passes.quantize.naming import KEPT, resolve_names
from pipeline.passes.quantize.products import quantize_products
from pipeline.passes.quantize.tables import quantize_tables

_PER_AXIS_OPSET = 13
_PER_BLOCK_AND_16_BIT_OPSET = 21


def quantize(
    parent: Artifact, options: Quantize, data: Data | None, cache: Cache, target: Path
) -> QuantizeResult:
    model, form = load_for_quantizing(parent, options), Format.of(options)
    choices = resolve_names(model.graph, options)
    convolutions, float_convolutions = quantize_convolutions(model, data, form, choices.kept)
    # Products are calibrated on what the int8 convolutions give them.
    key = [parent.key, *(layer["name"] for layer in convolutions)]
    key += [repr(form)] if convolutions else []
    calibration = Calibration(data, cache, key) if data else None
    products, float_products = quantize_products(model, calibration, form, choices)
    tables, float_tables = quantize_tables(model.graph, form, choices.kept)
    layers = convolutions + products + tables
    left_in_float: dict[str, list[str]] = {}
    for part in (float_convolutions, float_products, float_tables):
        for reason, names in part.items():
            left_in_float.setdefault(reason, []).extend(names)
    if choices.kept:
        left_in_float[KEPT] = sorted(choices.kept)
    unmap_weights(model)
    tidy(model)
    save_model(model, target)
    mode = "static" if form.qdq else options.mode
    return QuantizeResult(mode=mode, target=form.target, layers=layers, left_in_float=left_in_float)


def load_for_quantizing(parent: Artifact, options: Quantize) -> ir.Model:
    model = load_model(parent.model_path)
    form = Format.of(options)
    is_plain = form.is_weight_only or (form.qdq and not form.has_wide_activations)
    opset = _PER_AXIS_OPSET if is_plain else _PER_BLOCK_AND_16_BIT_OPSET
    if not raise_opset(model, opset):
        raise PipelineError(f"quantize: the model cannot be converted to opset {opset}")
    tidy(model)
    return model
