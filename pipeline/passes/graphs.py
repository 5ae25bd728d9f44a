"""Applying a pass to each graph of a model, with the data that the graph takes."""

from dataclasses import replace
from functools import reduce
from typing import Any

from pipeline.core.artifact import PassResult
from pipeline.passes.base import Pass, PassRun


def apply_to_each(item: Pass, run: PassRun) -> PassResult:
    context, runner, results = run.context, run.context.runner, []
    for graph in runner.graphs:
        earlier = [replace(artifact, graph=graph) for artifact in run.earlier]
        data = context.calibration and runner.calibration(
            earlier[0], context.calibration, context.cache
        )
        # No synthetic input fits a graph that also takes what an earlier call gave.
        shapes = context.sample_shapes if runner.takes_samples(graph) else {}
        own = replace(context, sample_shapes=shapes, calibration=data)
        results.append(item.apply(PassRun(own, earlier, run.folder)))
    return merged(*results) if results[1:] else results[0]


def merged(*results: PassResult) -> PassResult:
    """Join the graphs' results. A pass has declined only if it left them all alone."""
    done = [result for result in results if not result.declined] or results[:1]
    fields = reduce(_joined, ({k: getattr(x, k) for k in x.model_fields_set} for x in done))
    return type(results[0])(**fields)


def _joined(first: Any, second: Any) -> Any:
    """Merge two results' fields. Lists and counts add up, and of two errors the larger is kept."""
    if isinstance(first, dict):
        return first | {k: _joined(first[k], v) if k in first else v for k, v in second.items()}
    if type(first) is type(second) and type(first) in (list, int, float):
        return max(first, second) if type(first) is float else first + second
    return second if first is None else first
