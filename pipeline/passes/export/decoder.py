"""Exporting a decoder with a key-value cache, and checking it against PyTorch without one."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from transformers import DynamicCache, EncoderDecoderCache

from pipeline.core.batching import MASK, Arrays, repeat_to
from pipeline.core.errors import PipelineError, failing_as, summary
from pipeline.core.generation import ENCODED, ENCODER_MASK, PAST, present_of
from pipeline.core.signature import Signature, TensorSpec
from pipeline.core.verbosity import quiet_streams
from pipeline.graph.files import save_model
from pipeline.graph.probe import relative_error
from pipeline.models.generation import position_limit
from pipeline.models.spec import TorchModel
from pipeline.passes.export import ExportResult, save_checked_inputs
from pipeline.passes.export.cached_attention import OPSET, Step, logits_of, takes
from pipeline.passes.export.exporters import TorchExport
from pipeline.passes.export.merged_decoder import merge_steps
from pipeline.runtime.decoder import Decoding
from pipeline.runtime.session import Session

_WAYS = {True: "torch.export, with a cache", False: "torch.export, with unfused attention"}
# A batch size, and the tokens of each step. ONNX Runtime's fused attention takes several tokens
# after the first step only at batch 1.
_CHECKS = ((2, (5, 1)), (1, (6, 3, 1, 140, 1)))
_TOLERANCE = 1e-3


def export_decoder(name: str, source: TorchModel, target: Path) -> ExportResult:
    failures: dict[str, str] = {}
    has_encoder = source.module is not source.generator
    for is_fused in (True,) if has_encoder else (True, False):
        try:
            with failing_as("it cannot be traced"), torch.no_grad():
                _trace(source, is_fused, target)
                error, feeds = _check(source, Session(target, optimize=False))
        except PipelineError as failure:
            cause = failure.__cause__ and (failure.__cause__.__cause__ or failure.__cause__)
            failures[_WAYS[is_fused]] = summary(cause) if cause else str(failure)
            continue
        save_checked_inputs(target, feeds)
        shapes = [{"input_ids": list(feed["input_ids"].shape)} for feed in feeds]
        way = _WAYS[is_fused]
        return ExportResult(max_error=error, checked_shapes=shapes, way=way, failed_ways=failures)
    reasons = " ".join(f"With {way}: {reason}." for way, reason in failures.items())
    raise PipelineError(f"export: found no way to export the decoder of {name}. {reasons}")


def _encoded(source: TorchModel, batch: int) -> Arrays:
    if source.module is source.generator:
        return {}
    inputs = repeat_to({name: x.numpy() for name, x in source.example.items()}, batch)
    # A length that the other check does not have.
    inputs = {name: x[:, batch - 1 :] if MASK in inputs else x for name, x in inputs.items()}
    (result,) = source.call({name: torch.tensor(x) for name, x in inputs.items()}).values()
    return {ENCODED: result.numpy(), **({ENCODER_MASK: inputs[MASK]} if MASK in inputs else {})}


def _trace(source: TorchModel, is_fused: bool, target: Path) -> None:
    model, new, old = source.generator, 3, 4
    encoded = {name: torch.tensor(x) for name, x in _encoded(source, 2).items()}
    inputs = {
        "input_ids": (torch.ones(2, new, dtype=torch.long), "sequence"),
        MASK: (torch.ones(2, old + new, dtype=torch.long), "total"),
        **{name: (x, "encoder_sequence") for name, x in encoded.items()},
    }
    if not encoded and takes(model, "position_ids"):
        inputs["position_ids"] = torch.arange(old, old + new).repeat(2, 1), "sequence"
    own, outputs = DynamicCache(), ["logits"]
    cache = EncoderDecoderCache(own, DynamicCache()) if encoded else own
    logits_of(model, {"input_ids": torch.ones(2, old, dtype=torch.long), **encoded}, cache)
    if not own.layers:
        raise PipelineError("it keeps no keys and values")
    for index, layer in enumerate(own.layers):
        part = f"{PAST}{index}.decoder" if encoded else f"{PAST}{index}"
        past = {f"{part}.key": layer.keys, f"{part}.value": layer.values}
        inputs |= {name: (x.clone(), "past") for name, x in past.items()}
        cross = [name.replace(".decoder.", ".encoder.") for name in past] if encoded else []
        outputs += map(present_of, (*past, *cross))
    signature = Signature(inputs=tuple(_spec(name, *x) for name, x in inputs.items()))
    step, tensors = Step(model, signature.names, is_fused).eval(), [x for x, _ in inputs.values()]
    with quiet_streams():
        traced = TorchExport().trace(step, tensors, signature, outputs, OPSET).model
    if is_fused and not any(node.op_type == "Attention" for node in traced.graph):
        raise PipelineError("its attention is not one of transformers' interchangeable ones")
    if encoded:
        merge_steps(traced)
    ClearMetadataAndDocStringPass()(traced)
    save_model(traced, target)


def _spec(name: str, tensor: Any, length: str) -> TensorSpec:
    shape = ["batch", *tensor.shape[1:]]
    shape[2 if name.startswith(PAST) else 1] = length
    return TensorSpec(name=name, dtype=str(tensor.numpy().dtype), shape=tuple(shape))


def _check(source: TorchModel, session: Session) -> tuple[float, list[Arrays]]:
    """The largest error, and the inputs of each step. The first two differ in every axis."""
    model, random, worst, feeds = source.generator, np.random.default_rng(0), 0.0, []
    for batch, steps in _CHECKS:
        ends = np.unique(
            np.minimum(np.cumsum(steps), position_limit(model.config.to_dict()) or sum(steps))
        )
        tokens = random.integers(model.get_output_embeddings().out_features, size=(batch, ends[-1]))
        encoded = _encoded(source, batch)
        decoding = Decoding(session, batch, ends[-1], encoded)
        # Prompts of a batch are padded on the left.
        decoding.mask[1:, :2] = 0
        whole = {n: x for n, x in decoding.inputs(tokens).items() if not n.startswith(PAST)}
        expected = logits_of(model, {name: torch.tensor(x) for name, x in whole.items()}).numpy()
        for end in ends:
            feeds.append(decoding.inputs(new := tokens[:, decoding.length : end]))
            logits = decoding.step(new)
            error = relative_error({"": expected[:, end - logits.shape[1] : end]}, {"": logits})
            if (worst := max(worst, error)) > _TOLERANCE:
                raise PipelineError(
                    f"at token {end}, the result differs from PyTorch by {error:.2g} of the "
                    "largest output"
                )
    return worst, [feeds[0], feeds[3], *feeds[1:3], *feeds[4:]]
