"""Exact graph rewrites. Each is kept only if the model's outputs stay the same."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.errors import PipelineError, summary
from pipeline.graph.files import load_model, raise_opset, save_model, tidy
from pipeline.graph.probe import Probe, relative_error, run_probes
from pipeline.memory import release_memory
from pipeline.passes.optimize.clean_attention import clean_attention
from pipeline.passes.optimize.fold import fold
from pipeline.passes.optimize.fuse_attention import fuse_attention
from pipeline.passes.optimize.merge_projections import merge_projections
from pipeline.passes.optimize.patch_product import patch_product
from pipeline.passes.optimize.read_rows import read_rows
from pipeline.passes.optimize.rewrite import Outcome, Rewrite
from pipeline.passes.optimize.single_query import single_query
from pipeline.passes.options import Optimize
from pipeline.progress import track
from pipeline.signature import Arrays

TOLERANCE = 1e-4

# Rows are narrowed before projections merge, so that the last layer's query stays narrow.
REWRITES = (
    Rewrite("fold", fold, opset=1),
    Rewrite("clean_attention", clean_attention),
    Rewrite("fuse_attention", fuse_attention, opset=23),
    Rewrite("patch_product", patch_product),
    Rewrite("read_rows", read_rows),
    Rewrite("single_query", single_query),
    Rewrite("merge_projections", merge_projections),
)


def optimize(
    source: Path, options: Optimize, sample_shapes: dict[str, tuple[int, ...]], target: Path
) -> dict[str, Any]:
    rewriter = Rewriter(load_model(source), sample_shapes)
    rewrites = [rewrite for rewrite in REWRITES if rewrite.name not in options.skip]
    records = [
        rewriter.attempt(rewrite) for rewrite in track(rewrites, "Optimizing", len(rewrites))
    ]
    save_model(rewriter.model, target)
    return {"rewrites": records}


class Rewriter:
    def __init__(self, model: ir.Model, sample_shapes: dict[str, tuple[int, ...]]) -> None:
        tidy(model)
        self.model = model
        self._inputs, self._probes = _first_probes(model, sample_shapes)
        self._expected = [probe.outputs for probe in self._probes]

    def attempt(self, rewrite: Rewrite) -> dict[str, Any]:
        try:
            outcome, error = self._verified(rewrite)
        except Exception as failure:
            # The rewrite worked on a copy, so a graph that surprises it costs only speed.
            reason = f"undone: {summary(failure).removeprefix('PipelineError: ')}"
            outcome, error = Outcome(0, Counter([reason])), None
        release_memory()
        return {
            "name": rewrite.name,
            "applied": outcome.applied,
            "declined": dict(outcome.declined),
            "max_error": error,
        }

    def _verified(self, rewrite: Rewrite) -> tuple[Outcome, float | None]:
        if not any(np.isfinite(y).any() for outputs in self._expected for y in outputs.values()):
            raise PipelineError("no output is finite on made-up inputs, so nothing can be verified")
        candidate, probes = self.model.clone(), self._probes
        if not raise_opset(candidate, rewrite.opset):
            raise PipelineError(f"the model cannot be converted to opset {rewrite.opset}")
        if {str(v.name) for n in candidate.graph for v in n.outputs} - {"", *probes[0].shapes}:
            probes = run_probes(candidate, self._inputs)
        outcome = rewrite.apply(candidate, probes)
        if not outcome.applied:
            return outcome, None
        tidy(candidate)
        probes = run_probes(candidate, self._inputs)
        error = max(map(relative_error, self._expected, (probe.outputs for probe in probes)))
        if error > TOLERANCE:
            raise PipelineError(f"it changed the outputs by {error:.2g} of their largest value")
        self.model, self._probes = candidate, probes
        return outcome, error


def _first_probes(
    model: ir.Model, sample_shapes: dict[str, tuple[int, ...]]
) -> tuple[list[Arrays], list[Probe]]:
    """Two runs that differ in every dynamic axis, so far as the model really accepts that."""
    first = _made_up_inputs(model, sample_shapes, batch=1, shorter_by=0)
    for batch, shorter_by in ((3, 1), (3, 0)):
        inputs = [first, _made_up_inputs(model, sample_shapes, batch, shorter_by)]
        try:
            return inputs, run_probes(model, inputs)
        except PipelineError:
            continue
    return [first], run_probes(model, [first])


def _made_up_inputs(
    model: ir.Model, sample_shapes: dict[str, tuple[int, ...]], batch: int, shorter_by: int
) -> Arrays:
    random = np.random.default_rng(batch)
    inputs = {}
    for value in model.graph.inputs:
        assert value.shape is not None and value.dtype is not None
        wanted = (batch, *(max(1, size - shorter_by) for size in sample_shapes[str(value.name)]))
        shape = [
            d if type(d) is int and d > 0 else w for d, w in zip(value.shape, wanted, strict=True)
        ]
        if value.dtype.is_floating_point():
            array = random.standard_normal(shape)
        else:
            # 0 and 1 are valid both as ids and as a mask. The third sample is fully masked.
            array = random.integers(0, 2, shape).astype(np.float64)
            array[0], array[2:] = 1, 0
        inputs[str(value.name)] = array.astype(value.dtype.numpy())
    return inputs
