"""The pass from top to bottom: draft a plan, improve it with the data, and write it."""

from pathlib import Path
from typing import Any

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.data.batches import Data
from pipeline.graph.files import save_model, tidy, unmap_weights
from pipeline.passes.quantize import EMBEDDING, Quantize, QuantizedLayer, QuantizeResult
from pipeline.passes.quantize.emit import emitter_for
from pipeline.passes.quantize.emit.base import Emitter
from pipeline.passes.quantize.improve import improve_convolutions, improve_linears, round_with_gptq
from pipeline.passes.quantize.layers.convolution import Convolution
from pipeline.passes.quantize.layers.embedding import Embedding
from pipeline.passes.quantize.plan import LayerPlan, Plan, quantized
from pipeline.passes.quantize.planner import make_plan


def quantize(
    parent: Artifact, options: Quantize, data: Data | None, cache: Cache, target: Path
) -> QuantizeResult:
    plan = make_plan(parent, options, calibrated=data is not None)
    layers = carry_out(plan, data, cache)
    model, left = plan.model, plan.left_in_float
    # It holds the float weights.
    del plan
    save_model(model, target)
    mode = "static" if options.is_static else options.mode
    return QuantizeResult(mode=mode, target=options.target, layers=layers, left_in_float=left)


def carry_out(plan: Plan, data: Data | None, cache: Cache) -> list[QuantizedLayer]:
    """Quantizes the plan's model in place."""
    emitter = emitter_for(plan.config)
    if data:
        improve_convolutions(plan, data)
        # First, so that linear layers are calibrated on what the integer convolutions give them.
        emitter.write_convolutions(plan)
        improve_linears(plan, data, cache)
        round_with_gptq(plan, plan.linears, data)
    emitter.write_linears(plan)
    emitter.write_embeddings(plan)
    unmap_weights(plan.model)
    tidy(plan.model)
    return [_describe(layer, emitter) for layer in quantized(plan.layers)]


def _describe(plan: LayerPlan[Any], emitter: Emitter) -> QuantizedLayer:
    input = plan.input
    layer = QuantizedLayer(
        name=plan.layer.name,
        activations=EMBEDDING if isinstance(plan.layer, Embedding) else input.scheme,
        activation_type=input.spec.dtype if input.spec else "float",
        weight_type=plan.weights.dtype,
        computes_in=emitter.computes_in(plan),
    )
    # A report gives only what applies to the layer.
    if isinstance(plan.layer, Convolution):
        return layer.model_copy(update={"equalized": plan.equalized})
    if input.smoothing:
        return layer.model_copy(update={"smoothed": input.smoothing.rescales, "noise": input.noise})
    return layer
