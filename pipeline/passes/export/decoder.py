"""Exporting a decoder with a key-value cache, and checking it against PyTorch without one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
)

from pipeline.core.verbosity import quiet_streams
from pipeline.graph.files import load_model, save_model
from pipeline.graph.probe import relative_error
from pipeline.graph.stages import Stages, runs_in_stages
from pipeline.models.positions import decoder_positions, short_positions
from pipeline.models.spec import TorchModel
from pipeline.models.structured import Tensors
from pipeline.passes.export import ExportResult, save_checked_inputs
from pipeline.passes.export.cached_attention import OPSET, Step, logits_of, takes
from pipeline.passes.export.experts import exportable_experts
from pipeline.passes.export.exporters import Edge, TorchExport
from pipeline.passes.export.merged_decoder import merge_steps
from pipeline.sessions import session_for
from pipeline.targets.base import DEFAULT_TARGET
from pipeline_runtime.batching import MASK, Arrays, repeat_to
from pipeline_runtime.errors import PipelineError, failing_as, summary
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.rules import (
    ENCODED,
    ENCODER_MASK,
    PAST,
    PAST_CONV,
    USUAL_POSITIONS,
    is_cache,
    present_of,
)
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.signature import Signature, TensorSpec

_WAYS = {True: "torch.export, with a cache", False: "torch.export, with unfused attention"}
# A batch size, and the length after each step. ONNX Runtime's fused attention takes several tokens
# after the first step only at batch 1.
_CHECKS = ((2, (5, 6)), (1, (6, 9, 10, 150, 151)))
# The step that is traced has this many tokens in its cache, and this many new ones.
_OLD, _NEW = 4, 3
_TOLERANCE = 1e-3


def export_decoder(name: str, source: TorchModel, target: Path) -> ExportResult:
    failures: dict[str, str] = {}
    has_encoder = source.module is not source.generator
    with torch.no_grad():
        layers = _cache_layers(name, source)
    for is_fused in (True,) if has_encoder else (True, False):
        try:
            with failing_as("it cannot be traced"), torch.no_grad():
                edges = _trace(source, layers, is_fused, target)
                error, feeds = _check(source, _opened(target), edges)
        except PipelineError as failure:
            cause = failure.__cause__ and (failure.__cause__.__cause__ or failure.__cause__)
            failures[_WAYS[is_fused]] = summary(cause) if cause else str(failure)
            continue
        save_checked_inputs(target, feeds)
        shapes = [{"input_ids": list(feed["input_ids"].shape)} for feed in feeds]
        way = _WAYS[is_fused]
        return ExportResult(max_error=error, checked_shapes=shapes, way=way, failed_ways=failures)
    reasons = " ".join(f"With {way}: {reason.rstrip('.')}." for way, reason in failures.items())
    raise PipelineError(f"export: found no way to export the decoder of {name}. {reasons}")


def _opened(path: Path) -> Session:
    is_staged = runs_in_stages(load_model(path), DEFAULT_TARGET)
    return session_for(path, optimize=False, engine=Stages if is_staged else None)


def _encoded(source: TorchModel, batch: int) -> Arrays:
    if source.module is source.generator:
        return {}
    inputs = repeat_to({name: x.numpy() for name, x in source.example.items()}, batch)
    # A length that the other check does not have.
    inputs = {name: x[:, batch - 1 :] if MASK in inputs else x for name, x in inputs.items()}
    (result,) = source.call({name: torch.tensor(x) for name, x in inputs.items()}).values()
    return {ENCODED: result.numpy(), **({ENCODER_MASK: inputs[MASK]} if MASK in inputs else {})}


def _cache_layers(name: str, source: TorchModel) -> list[Tensors]:
    """Run the model on a few tokens, and return what each layer keeps under its input's name."""
    model = source.generator
    encoded = {name: torch.tensor(x) for name, x in _encoded(source, 2).items()}
    try:
        own = DynamicCache() if encoded else _empty_cache(model.config)
        cache = EncoderDecoderCache(own, DynamicCache()) if encoded else own
        logits_of(model, {"input_ids": torch.ones(2, _OLD, dtype=torch.long), **encoded}, cache)
    except Exception as error:
        raise _uncarried(
            name, f"it fails on transformers' usual cache ({summary(error)})"
        ) from error
    layers = []
    for index, layer in enumerate(own.layers):
        part = f"{PAST}{index}.decoder" if encoded else f"{PAST}{index}"
        if type(layer) is DynamicLayer and layer.is_initialized:
            layers.append({f"{part}.key": layer.keys, f"{part}.value": layer.values})
        elif type(layer) is LinearAttentionLayer and _is_one_convolution(layer):
            layers.append({f"{PAST_CONV}{index}": layer.conv_states[0]})
        else:
            raise _uncarried(name, f"its layer {index} keeps a recurrent state, or none")
    if not any(key.startswith(PAST) for layer in layers for key in layer):
        raise _uncarried(name, "it keeps no keys and values")
    return layers


def _empty_cache(config: Any) -> Any:
    """Return a cache in which each layer of attention keeps all its keys, even beyond a window."""
    layers = DynamicCache(config=config).layers
    if not any(isinstance(layer, LinearAttentionLayer) for layer in layers):
        # This one gains only the layers that the model uses.
        return DynamicCache()
    windowed = DynamicSlidingWindowLayer
    return Cache(layers=[DynamicLayer() if type(x) is windowed else x for x in layers])


def _is_one_convolution(layer: Any) -> bool:
    states = [*layer.conv_states.values(), *layer.recurrent_states.values()]
    return [state is not None for state in states] == [True, False]


def _uncarried(name: str, reason: str) -> PipelineError:
    return PipelineError(
        f"export: {name} cannot be exported to generate, since {reason}. Only attention's keys "
        "and values, and the inputs of short convolutions, can be carried from step to step."
    )


def _trace(
    source: TorchModel, layers: list[Tensors], is_fused: bool, target: Path
) -> Sequence[Edge]:
    """Save the graph, and return the sizes at which the model's code branches."""
    model, new, old = source.generator, _NEW, _OLD
    encoded = {name: torch.tensor(x) for name, x in _encoded(source, 2).items()}
    inputs = {
        "input_ids": (torch.ones(2, new, dtype=torch.long), "sequence"),
        MASK: (torch.ones(2, old + new, dtype=torch.long), "total"),
        **{name: (x, "encoder_sequence") for name, x in encoded.items()},
    }
    if not encoded and takes(model, "position_ids"):
        inputs["position_ids"] = torch.arange(old, old + new).repeat(2, 1), "sequence"
    outputs = ["logits"]
    for past in layers:
        inputs |= {name: (x.clone(), "past") for name, x in past.items()}
        cross = [name.replace(".decoder.", ".encoder.") for name in past] if encoded else []
        outputs += map(present_of, (*past, *cross))
    signature = Signature(inputs=tuple(_spec(name, *x) for name, x in inputs.items()))
    step = Step(model, signature.names, [[*past] for past in layers], is_fused).eval()
    tensors = [x for x, _ in inputs.values()]
    with quiet_streams(), exportable_experts(model):
        trace = TorchExport().trace(step, tensors, signature, outputs, OPSET)
    traced = trace.model
    if is_fused and not any(node.op_type == "Attention" for node in traced.graph):
        raise PipelineError("its attention is not one of transformers' interchangeable ones")
    if encoded:
        merge_steps(traced)
    ClearMetadataAndDocStringPass()(traced)
    save_model(traced, target)
    return trace.edges


def _spec(name: str, tensor: Any, length: str) -> TensorSpec:
    shape = ["batch", *tensor.shape[1:]]
    if not name.startswith(PAST_CONV):
        shape[2 if name.startswith(PAST) else 1] = length
    return TensorSpec(name=name, dtype=str(tensor.numpy().dtype), shape=tuple(shape))


def _check(
    source: TorchModel, session: Session, edges: Sequence[Edge]
) -> tuple[float, list[Arrays]]:
    """Return the largest error, and the inputs of some steps. The first two differ in each axis."""
    config = source.generator.config.to_dict()
    feeds: list[Arrays] = []
    errors = [_error(source, session, batch, ends, feeds) for batch, ends in _CHECKS]
    # Decoding crosses each length at which the model changes its ways.
    turns = {size for axis, size in edges if axis in ("sequence", "past", "total")}
    for turn in sorted(turns | {short_positions(config) or 0}):
        if 1 < turn <= USUAL_POSITIONS:
            errors.append(_error(source, session, 1, range(turn, turn + 3)))
    return max(errors), [feeds[0], feeds[3], *feeds[1:3], *feeds[4:]]


def _error(
    source: TorchModel,
    session: Session,
    batch: int,
    ends: Sequence[int],
    feeds: list[Arrays] | None = None,
) -> float:
    """Compare the steps that end at these lengths with PyTorch. ``feeds`` gains their inputs."""
    model, random, worst = source.generator, np.random.default_rng(batch), 0.0
    config, encoded = model.config.to_dict(), _encoded(source, batch)
    ends = sorted({min(end, decoder_positions(config) or end) for end in ends})
    # A decoder that was an encoder, such as RoBERTa, counts padding otherwise with a cache.
    padding = (config.get("decoder") or {}).get("pad_token_id")
    vocabulary = np.arange(model.get_output_embeddings().out_features)
    tokens = random.choice(vocabulary[vocabulary != padding], size=(batch, ends[-1]))
    decoding = Decoding(session, batch, ends[-1], encoded, short_positions(config))
    # Prompts of a batch are padded on the left.
    decoding.mask[1:, :2] = 0
    whole = {name: x for name, x in decoding.inputs(tokens).items() if not is_cache(name)}
    for end in ends:
        so_far = {n: torch.tensor(x if n in encoded else x[..., :end]) for n, x in whole.items()}
        new = tokens[:, decoding.length : end]
        if feeds is not None:
            feeds.append(decoding.inputs(new))
        logits = decoding.step(new)
        expected = logits_of(model, so_far).numpy()[:, -logits.shape[1] :]
        if (worst := max(worst, relative_error({"": expected}, {"": logits}))) > _TOLERANCE:
            raise PipelineError(
                f"at token {end}, the result differs from PyTorch by {worst:.2g} of the largest "
                "output"
            )
    return worst
