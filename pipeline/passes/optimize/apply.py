"""Trying each rewrite on a copy of the model, and checking the outputs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.core.memory import release_memory
from pipeline.core.progress import track
from pipeline.core.synthetic import synthetic_inputs
from pipeline.graph.files import load_model, raise_opset, save_model, tidy
from pipeline.graph.inputs import input_specs
from pipeline.graph.masks import attention_masks
from pipeline.graph.probe import Probe, open_session, relative_error, run_probes
from pipeline.passes.optimize import Attempt, Optimize, OptimizeResult, Rewrite
from pipeline.passes.optimize.rewrite import Outcome
from pipeline_runtime.batching import Arrays, zero_padding
from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.generation.rules import USUAL_POSITIONS

TOLERANCE = 1e-4
_LONGER_BY = 128

Shapes = dict[str, tuple[int, ...]]


def optimize(
    source: Path,
    options: Optimize,
    sample_shapes: Shapes,
    target: Path,
    known: Sequence[Arrays] = (),
    positions: int = USUAL_POSITIONS,
) -> OptimizeResult:
    """Apply the rewrites to ``source``, and save the result as ``target``.

    ``known`` holds inputs of several shapes, on which the export was checked. ``positions`` is the
    most tokens that a decoder is given.
    """
    model = load_model(source)
    try:
        rewriter = Rewriter(model, sample_shapes, spare=known[:2])
    except PipelineError as error:
        save_model(model, target)
        return OptimizeResult(rewrites=[], declined=f"on synthetic inputs, {error}")
    longer = _longer_inputs(model, sample_shapes, known)
    del model
    attempts = rewriter.rewrite(options)
    if changed := rewriter.changed_on(longer, source):
        # On short inputs, a window or a padded length can look like a constant.
        rewriter = Rewriter(load_model(source), sample_shapes, known[:2], more=changed)
        attempts = rewriter.rewrite(options)
    # These go last, since the model no longer takes the probes' inputs after them.
    attempts += [rewriter.attempt(x, positions) for x in options.rewrites if x.changes_cache]
    save_model(rewriter.model, target)
    return OptimizeResult(rewrites=attempts)


def _longer_inputs(model: ir.Model, shapes: Shapes, known: Sequence[Arrays]) -> Sequence[Arrays]:
    specs = input_specs(model.graph)
    if shapes and not any(
        isinstance(axis, str) for s in specs if s.name in shapes for axis in s.shape[1:]
    ):
        return []
    longer = known or [synthetic_inputs(specs, shapes, batch=2, shorter_by=-_LONGER_BY)]
    # All free axes grow alike there, so a square's height could be taken for its width.
    oblong = {s.name: _oblong(s.shape[1:], shapes[s.name]) for s in specs if s.name in shapes}
    is_new = any(shape != shapes[name] for name, shape in oblong.items())
    return [*longer, synthetic_inputs(specs, shapes | oblong, batch=1)] if is_new else longer


def _oblong(axes: Sequence[int | str], sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Multiply each free axis by how many of those up to it have its size."""
    free = [
        size if isinstance(axis, str) else None for axis, size in zip(axes, sizes, strict=False)
    ]
    return tuple(
        size * (free[: at + 1].count(size) if free[at : at + 1] == [size] else 1)
        for at, size in enumerate(sizes)
    )


class Rewriter:
    def __init__(
        self,
        model: ir.Model,
        sample_shapes: Shapes,
        spare: Sequence[Arrays] = (),
        more: Sequence[Arrays] = (),
    ) -> None:
        """Probe the model with synthetic inputs, or else with ``spare``, and also with ``more``."""
        tidy(model)
        self.model = model
        self._inputs, self._probes = _first_probes(model, sample_shapes, spare)
        if more:
            self._inputs, self._probes = (
                [*self._inputs, *more],
                self._probes + run_probes(model, more),
            )
        self._expected = [probe.outputs for probe in self._probes]
        self._mask: str | None = None

    def rewrite(self, options: Optimize) -> list[Attempt]:
        rewrites = [rewrite for rewrite in options.rewrites if not rewrite.changes_cache]
        return list(map(self.attempt, track(rewrites, "Optimizing", len(rewrites))))

    def changed_on(self, inputs: Sequence[Arrays], source: Path) -> list[Arrays]:
        """Return all the inputs that ``source`` takes, if the rewrites changed any result."""
        before = _runs(load_model(source), inputs)
        taken = [x for x, y in zip(inputs, before, strict=True) if y is not None]
        after = [y for y in _runs(self.model, taken) if y is not None]
        expected = [y for y in before if y is not None]
        if len(after) == len(taken) and _error(taken, expected, after, self._mask) <= TOLERANCE:
            return []
        return taken

    def attempt(self, rewrite: Rewrite, *arguments: int) -> Attempt:
        try:
            outcome, error = self._verified(rewrite, *arguments)
        except Exception as failure:
            # The rewrite worked on a copy, so a graph that surprises it costs only speed.
            reason = f"undone: {summary(failure).removeprefix('PipelineError: ')}"
            outcome, error = Outcome(0, Counter([reason])), None
        release_memory()
        return Attempt(
            name=rewrite.name, applied=outcome.applied, declined=outcome.declined, max_error=error
        )

    def _verified(self, rewrite: Rewrite, *arguments: int) -> tuple[Outcome, float | None]:
        arrays = (y for outputs in self._expected for y in outputs.values())
        if not any(y.dtype == object or np.isfinite(y).any() for y in arrays):
            raise PipelineError(
                "no output is finite on synthetic inputs, so nothing can be verified"
            )
        candidate, probes = self.model.clone(), self._probes
        if not raise_opset(candidate, rewrite.opset):
            raise PipelineError(f"the model cannot be converted to opset {rewrite.opset}")
        if _names(candidate) - _names(self.model):
            probes = run_probes(candidate, self._inputs)
        outcome = rewrite.apply(candidate, probes, *arguments)
        if not outcome.applied:
            return outcome, None
        tidy(candidate)
        if rewrite.changes_cache:
            error = _tolerated(rewrite.module.decoding_error(self.model, candidate, *arguments))
            self.model = candidate
            return outcome, error
        probes = run_probes(candidate, self._inputs)
        name = self._mask
        if rewrite.changes_padding:
            name = str(attention_masks(self.model.graph)[0].name)
            masks = [inputs[name] for inputs in self._inputs]
            if not any((row[1:] == 0).any() and row.any() for mask in masks for row in mask):
                raise PipelineError("no synthetic input has padding, so nothing can be verified")
        actual = [probe.outputs for probe in probes]
        error = _tolerated(_error(self._inputs, self._expected, actual, name))
        self.model, self._probes, self._mask = candidate, probes, name
        return outcome, error


def _tolerated(error: float) -> float:
    if error > TOLERANCE:
        raise PipelineError(f"it changed the outputs by {error:.2g} of their largest value")
    return error


def _runs(model: ir.Model, inputs: Sequence[Arrays]) -> list[Arrays | None]:
    def run(arrays: Arrays) -> Arrays | None:
        with suppress(PipelineError):
            return session.run(arrays)
        return None

    if not inputs:
        return []
    session = open_session(model, [], optimize=False)
    return list(map(run, inputs))


def _error(
    inputs: Sequence[Arrays], expected: list[Arrays], actual: list[Arrays], mask: str | None
) -> float:
    """Return the largest relative error. With a ``mask``, only the real tokens count."""
    if mask and inputs:
        masks = [arrays[mask] for arrays in inputs]
        expected, actual = _at_real_tokens(expected, masks), _at_real_tokens(actual, masks)
    return max(map(relative_error, expected, actual), default=0)


def _names(model: ir.Model) -> set[str | None]:
    return {value.name for node in model.graph for value in node.outputs}


def _first_probes(
    model: ir.Model, sample_shapes: Shapes, spare: Sequence[Arrays]
) -> tuple[list[Arrays], list[Probe]]:
    """Run the model on two inputs that differ in every dynamic axis, so far as it accepts that."""
    if spare and not sample_shapes:
        return list(spare), run_probes(model, spare)
    specs = input_specs(model.graph)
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
    with suppress(PipelineError):
        if spare:
            return list(spare), run_probes(model, spare)
    return [first], run_probes(model, [first])


def _at_real_tokens(outputs: list[Arrays], masks: list[np.ndarray]) -> list[Arrays]:
    """Return the runs' outputs with zeros at the padded positions of those that have tokens."""
    runs = list(zip(outputs, masks, strict=True))
    per_token = {n for n in outputs[0] if all(y[n].shape[:2] == mask.shape for y, mask in runs)}
    return [y | {name: zero_padding(y[name], mask) for name in per_token} for y, mask in runs]
