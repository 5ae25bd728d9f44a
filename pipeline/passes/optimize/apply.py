"""Trying each rewrite on a copy of the model, and checking the outputs."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.core.batching import Arrays, zero_padding
from pipeline.core.errors import PipelineError, summary
from pipeline.core.memory import release_memory
from pipeline.core.progress import track
from pipeline.core.synthetic import synthetic_inputs
from pipeline.graph.files import input_spec, load_model, raise_opset, save_model, tidy
from pipeline.graph.probe import Probe, relative_error, run_probes
from pipeline.passes.optimize import REWRITES, Attempt, Optimize, OptimizeResult, Rewrite
from pipeline.passes.optimize.remove_padding import attention_masks
from pipeline.passes.optimize.rewrite import Outcome

TOLERANCE = 1e-4


def optimize(
    source: Path, options: Optimize, sample_shapes: dict[str, tuple[int, ...]], target: Path
) -> OptimizeResult:
    rewriter = Rewriter(load_model(source), sample_shapes)
    rewrites = [rewrite for rewrite in REWRITES if rewrite.name not in options.skip]
    records = list(map(rewriter.attempt, track(rewrites, "Optimizing", len(rewrites))))
    save_model(rewriter.model, target)
    return OptimizeResult(rewrites=records)


class Rewriter:
    def __init__(self, model: ir.Model, sample_shapes: dict[str, tuple[int, ...]]) -> None:
        tidy(model)
        self.model = model
        self._inputs, self._probes = _first_probes(model, sample_shapes)
        self._expected = [probe.outputs for probe in self._probes]

    def attempt(self, rewrite: Rewrite) -> Attempt:
        try:
            outcome, error = self._verified(rewrite)
        except Exception as failure:
            # The rewrite worked on a copy, so a graph that surprises it costs only speed.
            reason = f"undone: {summary(failure).removeprefix('PipelineError: ')}"
            outcome, error = Outcome(0, Counter([reason])), None
        release_memory()
        return Attempt(
            name=rewrite.name, applied=outcome.applied, declined=outcome.declined, max_error=error
        )

    def _verified(self, rewrite: Rewrite) -> tuple[Outcome, float | None]:
        if not any(np.isfinite(y).any() for outputs in self._expected for y in outputs.values()):
            raise PipelineError(
                "no output is finite on synthetic inputs, so nothing can be verified"
            )
        candidate, probes = self.model.clone(), self._probes
        if not raise_opset(candidate, rewrite.opset):
            raise PipelineError(f"the model cannot be converted to opset {rewrite.opset}")
        if _names(candidate) - _names(self.model):
            probes = run_probes(candidate, self._inputs)
        outcome = rewrite.apply(candidate, probes)
        if not outcome.applied:
            return outcome, None
        tidy(candidate)
        probes = run_probes(candidate, self._inputs)
        expected, actual = self._expected, [probe.outputs for probe in probes]
        if rewrite.changes_padding:
            name = str(attention_masks(self.model.graph)[0].name)
            masks = [inputs[name] for inputs in self._inputs]
            if not any((row[1:] == 0).any() and row.any() for mask in masks for row in mask):
                raise PipelineError("no synthetic input has padding, so nothing can be verified")
            expected, actual = _at_real_tokens(expected, masks), _at_real_tokens(actual, masks)
        error = max(map(relative_error, expected, actual))
        if error > TOLERANCE:
            raise PipelineError(f"it changed the outputs by {error:.2g} of their largest value")
        self.model, self._probes = candidate, probes
        return outcome, error


def _names(model: ir.Model) -> set[str | None]:
    return {value.name for node in model.graph for value in node.outputs}


def _first_probes(
    model: ir.Model, sample_shapes: dict[str, tuple[int, ...]]
) -> tuple[list[Arrays], list[Probe]]:
    """Two runs that differ in every dynamic axis, so far as the model really accepts that."""
    specs = [input_spec(value) for value in model.graph.inputs]
    first = synthetic_inputs(specs, sample_shapes, batch=1)
    # An axis of one cannot shrink, and rewrites would take it for a constant.
    roomy = {
        name: tuple(3 if n == 1 else n for n in sizes) for name, sizes in sample_shapes.items()
    }
    for shapes, shorter_by in ((roomy, 1), (sample_shapes, 1), (sample_shapes, 0)):
        inputs = [first, synthetic_inputs(specs, shapes, 3, shorter_by)]
        try:
            return inputs, run_probes(model, inputs)
        except PipelineError:
            continue
    return [first], run_probes(model, [first])


def _at_real_tokens(outputs: list[Arrays], masks: list[np.ndarray]) -> list[Arrays]:
    """The runs' outputs, with zeros at the padded positions of those that have such positions."""
    runs = list(zip(outputs, masks, strict=True))
    per_token = {n for n in outputs[0] if all(y[n].shape[:2] == mask.shape for y, mask in runs)}
    return [y | {name: zero_padding(y[name], mask) for name in per_token} for y, mask in runs]
