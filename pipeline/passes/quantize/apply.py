"""The pass from top to bottom: draft a plan, improve it with the data, write it, and check it."""

from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.paging import page_out
from pipeline.data.batches import Data
from pipeline.graph.files import save_model, tidy
from pipeline.passes.quantize import EMBEDDING, Quantize, QuantizedLayer, QuantizeResult
from pipeline.passes.quantize.algorithms.predicted_noise import embedding_noise
from pipeline.passes.quantize.drafts import SLOW, WEAK, discard_rotated, drafter
from pipeline.passes.quantize.emit import emitter_for
from pipeline.passes.quantize.emit.base import Emitter
from pipeline.passes.quantize.guard.fallback import Guard
from pipeline.passes.quantize.improve import (
    improve_convolutions,
    improve_linears,
    refine,
    round_with_gptq,
)
from pipeline.passes.quantize.layers.convolution import Convolution
from pipeline.passes.quantize.layers.embedding import Embedding
from pipeline.passes.quantize.layers.weight import Weight, find_weights
from pipeline.passes.quantize.leftovers import count_floats, storable, store
from pipeline.passes.quantize.plan import LayerPlan, Plan, quantized

_WEAK_INPUT = "its activations do not survive int8, so only its weights are int8"


def quantize(
    parent: Artifact, options: Quantize, data: Data | None, cache: Cache, target: Path
) -> QuantizeResult:
    draft = drafter(parent, options, data, cache)
    plan = draft(())
    guard = Guard.of(plan, options, data, cache, parent.is_small)
    layers = carry_out(plan, data, cache)
    while guard and guard.needs_rebuild(plan.model, layers, draft):
        layers = carry_out(plan := draft(guard.weak), guard.data, cache)
    if guard and guard.has_withheld_much:
        # The layers are settled, and ranges from more samples clip fewer unseen inputs.
        wider_layers = carry_out(wider := draft(guard.weak), data, cache)
        if guard.accepts(wider.model, draft):
            plan, layers = wider, wider_layers
    is_refined = False
    if guard and guard.is_near_the_floor and refine(finer := draft(guard.weak), guard.data):
        finer_layers = carry_out(finer, guard.data if guard.weak else data, cache)
        if is_refined := guard.prefers(finer.model):
            plan, layers = finer, finer_layers

    leftovers = storable(plan)
    stored = guard.survivors(plan, leftovers) if guard else leftovers
    layers += store(plan.model, stored, plan.config)
    unfit = [*filterfalse(set(stored).__contains__, leftovers)]
    left, sizes = count_floats(plan, _reasons(plan, stored, unfit))
    save_model(plan.model, target)
    if data:
        discard_rotated(parent, data, cache)
    return QuantizeResult(
        mode="static" if options.is_static else options.mode,
        target=options.target,
        layers=layers,
        left_in_float=left,
        float_bytes=sizes,
        int8_bytes=sum(x.tensor.nbytes for x in find_weights(plan.model.graph) if x.is_integer),
        slow_layers=[name for name, why in plan.computes_in_float.items() if why == SLOW],
        is_refined=is_refined,
        rotated_norms=plan.rotated_norms,
        old_opset=plan.config.old_opset,
        weak_layers=[*left.get(WEAK, []), *left.get(_WEAK_INPUT, [])],
    )


def carry_out(plan: Plan, data: Data | None, cache: Cache) -> list[QuantizedLayer]:
    """Quantize the plan's model in place, and describe the layers that were written."""
    emitter = emitter_for(plan.config)
    if data:
        improve_convolutions(plan, data)
        # Write these first, so that linear layers are calibrated on their integer results.
        emitter.write_convolutions(plan)
        improve_linears(plan, data, cache)
        round_with_gptq(plan, plan.linears, data)
    emitter.write_linears(plan)
    emitter.write_embeddings(plan)
    page_out()
    tidy(plan.model)
    layers = [_describe(layer, emitter) for layer in quantized(plan.layers)]
    # Drop the layers to save memory, since they hold the float weights.
    plan.convolutions, plan.linears, plan.embeddings = [], [], []
    return layers


def _reasons(plan: Plan, stored: Sequence[Weight], unfit: Sequence[Weight]) -> dict[str, list[str]]:
    """Group the layers that are not wholly int8 by the reason for that."""
    reasons = plan.computes_in_float | {name: WEAK for weight in unfit for name in weight.names}
    rounded = {name for weight in stored for name in weight.names}
    left = {reason: list(names) for reason, names in plan.left_in_float.items()}
    explained = {name for names in left.values() for name in names}
    for name, reason in reasons.items():
        if name not in explained and (name not in rounded or reason == WEAK):
            left.setdefault(_WEAK_INPUT if name in rounded else reason, []).append(name)
    return left


def _describe(plan: LayerPlan[Any], emitter: Emitter) -> QuantizedLayer:
    input = plan.input
    layer = QuantizedLayer(
        name=plan.layer.name,
        activations=EMBEDDING if isinstance(plan.layer, Embedding) else input.scheme,
        activation_type=input.spec.dtype if input.spec else "float",
        weight_type=plan.weights.label,
        computes_in=emitter.computes_in(plan),
    )
    # A report gives only what applies to the layer.
    if isinstance(plan.layer, Convolution):
        return layer.model_copy(update={"equalized": plan.equalized, "noise": input.noise})
    if isinstance(plan.layer, Embedding):
        return layer.model_copy(update={"noise": embedding_noise(plan)})
    if input.smoothing:
        return layer.model_copy(update={"smoothed": input.smoothing.rescales, "noise": input.noise})
    return layer
