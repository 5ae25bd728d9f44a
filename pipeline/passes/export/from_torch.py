"""Exporting a PyTorch module in the first way that matches it at shapes that were not traced."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any, cast

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.core.memory import discard, release_memory
from pipeline.core.verbosity import quiet_streams
from pipeline.graph.files import save_model
from pipeline.models.spec import ModelSpec, TorchModel
from pipeline.models.structured import Tensors
from pipeline.passes.export import ExportResult, save_checked_inputs
from pipeline.passes.export.checks import Check, Checks, largest_error, length_of, shorter_by
from pipeline.passes.export.dynamic_sizes import DynamicSizes
from pipeline.passes.export.experts import exportable_experts
from pipeline.passes.export.exporters import Edge, Exporter, TorchExport, TorchScript
from pipeline.sessions import session_for
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.signature import Signature

# torch.export takes an axis of length 1 for a constant.
_TRACED_BATCH = 2
_LARGEST_EDGE = {"batch": 65, "sequence": 4097}
_TORCH_EXPORT, _AS_IT_IS = TorchExport(), shorter_by(0)


@dataclass(frozen=True)
class Way:
    signature: Signature
    exporter: Exporter = _TORCH_EXPORT
    longest: int | None = None
    """The most tokens that the model takes."""
    pads_to: int | None = None
    """The length that the graph pads every text to. It refuses a longer one."""
    note: str = ""

    def __str__(self) -> str:
        return self.exporter.name + self.note


def _ways(spec: ModelSpec, example: Tensors, signature: Signature) -> Iterator[Way]:
    """Yield the ways to export the model, the best first."""
    exporters = _TORCH_EXPORT, TorchScript()
    shapes = {item.name: item.shape[1:] for item in signature.dense_inputs}
    is_text = "input_ids" in shapes
    for exporter in exporters:
        longest = spec.longest_text if is_text else None
        yield Way(signature, exporter, longest and min(longest, exporter.longest_check))
    if is_text and spec.tokenizer is not None:
        length = spec.tokenizer.model_max_length
        for exporter in exporters if shapes.get(MASK) == ("sequence",) else ():
            yield Way(signature, exporter, length, length, f", padded to {length} tokens")
    elif any(isinstance(axis, str) for shape in shapes.values() for axis in shape):
        fixed = (
            item.model_copy(update={"shape": (item.shape[0], *example[item.name].shape[1:])})
            if item.name in shapes
            else item
            for item in signature.inputs
        )
        yield Way(signature.model_copy(update={"inputs": tuple(fixed)}), note=", at fixed sizes")


def find_export(
    spec: ModelSpec, source: TorchModel, signature: Signature, opset: int, target: Path
) -> ExportResult:
    failures: dict[str, PipelineError] = {}
    edges: set[Edge] = set()
    for way in _ways(spec, source.example, signature):
        if failures and spec.loads_anew:
            source = cast(TorchModel, spec.load())
        try:
            checks = _export(source, way, opset, target, edges)
            if spec.loads_anew:
                # The exporter never lets go of the weights. These can be loaded again.
                for weight in source.module.parameters():
                    discard(weight.detach().numpy())
            release_memory()
            error = largest_error(checks, session_for(target, optimize=False))
        except PipelineError as failure:
            failures[str(way)] = failure
            continue
        save_checked_inputs(target, [check.inputs for check in checks])
        return ExportResult(
            max_error=error,
            checked_shapes=[check.shapes for check in checks],
            way=str(way),
            failed_ways=_reasons(failures, target),
            sees_branches=way.exporter.sees_branches,
            padded_length=way.pads_to,
            fixed_shapes={
                s.name: s.shape for s in way.signature.inputs if s not in signature.inputs
            },
        )
    message = _refusal(spec.name, signature, _reasons(failures, target))
    raise PipelineError(message) from next(iter(failures.values()))


def _reasons(failures: dict[str, PipelineError], target: Path) -> dict[str, str]:
    texts = {way: str(error).replace(str(target), target.name) for way, error in failures.items()}
    return {way: shorten(text, 300, placeholder=" ...").rstrip(".") for way, text in texts.items()}


def _refusal(name: str, signature: Signature, reasons: dict[str, str]) -> str:
    (first, reason), (second, other), *_ = reasons.items()
    message = f"export: found no way to export {name}. With {first}: {reason}."
    message += f" With {second}: {other}." if other != reason else ""
    free = (axis for spec in signature.dense_inputs for axis in spec.shape if isinstance(axis, str))
    if axes := ", ".join(
        f"{axis}: {1 if axis == 'batch' else 'N'}" for axis in dict.fromkeys(free)
    ):
        message += f" If one shape is enough, start passes with {{export: {{axes: {{{axes}}}}}}}."
    return message


def _export(
    source: TorchModel, way: Way, opset: int, target: Path, edges: set[Edge]
) -> list[Check]:
    """Save the model, and return the checks it must pass. Add any new branches to ``edges``."""
    source.module.eval()
    maker, exporter = Checks(source, way.signature), way.exporter
    checks = maker.usual(way.longest)
    outputs = _output_shapes(checks, way.signature)
    module = _Flat(source, way.signature, outputs, way.pads_to).eval()
    example = maker.inputs(_TRACED_BATCH, length_of(way.pads_to // 2) if way.pads_to else _AS_IT_IS)
    tensors = [torch.tensor(array) for array in example.values()]
    try:
        # A failed trace prints its partial graph. The fused attention kernel lays its result out
        # in another order than its export does, which breaks the view that follows.
        with quiet_streams(), sdpa_kernel(SDPBackend.MATH), exportable_experts(source.module):
            trace = exporter.trace(module, tensors, way.signature, list(outputs), opset)
    except (OSError, PipelineError):
        raise
    except Exception as error:
        raise PipelineError(summary(error.__cause__ or error)) from error
    edges.update(trace.edges if exporter.sees_branches else ())
    largest = _LARGEST_EDGE | ({"sequence": way.pads_to} if way.pads_to else {})
    checked = {("sequence", check.inputs[way.signature.names[0]].shape[-1]) for check in checks}
    checks += maker.possible(
        (size, _AS_IT_IS) if axis == "batch" else (1, length_of(size))
        for axis, size in sorted({*edges, *trace.edges} - checked)
        if size <= largest.get(axis, 0)
    )
    if not exporter.sees_branches:
        checks += [c for gain in (-1, 0.1, 4) for c in maker.possible([(1, _AS_IT_IS)], gain)]
        # This exporter's own shapes are guesses.
        for value in trace.model.graph.outputs:
            value.shape = ir.Shape(outputs[str(value.name)])
    # Stack traces would put this machine's paths in the model.
    ClearMetadataAndDocStringPass()(trace.model)
    save_model(trace.model, target)
    return checks


def _output_shapes(checks: Sequence[Check], signature: Signature) -> dict[str, list[Any]]:
    """Return the outputs' shapes. An axis that always follows an input's axis gets its name."""
    names = {
        tuple(check.inputs[spec.name].shape[index] for check in checks): axis
        for spec in reversed(signature.inputs)
        for index, axis in enumerate(spec.shape)
    }
    return {
        name: [
            sizes[0] if len(set(sizes)) == 1 else names.get(sizes)
            for sizes in zip(*(check.outputs[name].shape for check in checks), strict=False)
        ]
        for name in checks[0].outputs
    }


class _Flat(torch.nn.Module):
    """Takes tensors by position and returns them in a tuple, as an ONNX graph does."""

    def __init__(
        self,
        source: TorchModel,
        signature: Signature,
        outputs: dict[str, list[Any]],
        pads_to: int | None,
    ) -> None:
        super().__init__()
        self.model, self._source, self._pads_to = source.module, source, pads_to
        self._fills = {s.name: s.padding for s in signature.inputs if s.shape[1:] == ("sequence",)}
        self._per_token = {name for name, shape in outputs.items() if shape[1:2] == ["sequence"]}

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        inputs = dict(zip(self._source.example, tensors, strict=True))
        if not self._pads_to:
            return tuple(self._call(inputs).values())
        batch, length = inputs[MASK].shape
        for name, fill in self._fills.items():
            # Unlike a pad, this fails on a text that is too long, and does not cut it.
            padding = inputs[name].new_full((batch, self._pads_to - length), fill)
            inputs[name] = torch.cat([inputs[name], padding], dim=1)
        outputs = self._call(inputs).items()
        return tuple(y[:, :length] if name in self._per_token else y for name, y in outputs)

    def _call(self, inputs: Tensors) -> Tensors:
        # Around the exporter it would come too late: the exporter's own modes would go first.
        with DynamicSizes():
            return self._source.call(inputs)
