"""Applying a pass to each graph of a generating model, with the data that the graph takes."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from pipeline.core.artifact import Artifact, PassResult
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.generation import decoder_inputs, samples_of
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.sessions import Settings
from pipeline_runtime.batching import Batch
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.rules import ENCODER


def apply_to_each(item: Pass, run: PassRun) -> PassResult:
    results = []
    for graph in sorted(run.parent.graphs, key=lambda name: name != ENCODER):
        earlier = [replace(artifact, graph=graph) for artifact in run.earlier]
        context = run.context if graph == ENCODER else _of_decoder(run.context, earlier[0])
        results.append(item.apply(PassRun(context, earlier, run.folder)))
    return merged(*results)


def _of_decoder(context: Context, export: Artifact) -> Context:
    """It is calibrated on what fp32 generates. No synthetic input fits its cache."""
    data, rules = context.calibration, context.signature.generation
    if data is None or rules is None:
        return replace(context, sample_shapes={})

    def build(folder: Path) -> None:
        generator = Generator(export.graphs, rules, Settings.suiting().with_backend)
        batches = track(data, "Generating for calibration", data.batch_count)
        samples = (sample for batch in batches for sample in samples_of(batch.arrays))
        write_batches(folder, (Batch(decoder_inputs(generator, x), [None]) for x in samples))

    key = [export.key, data.fingerprint, rules.model_dump()]
    steps = Data(Store(context.cache.entry("steps", key, build)), maker=data.maker)
    return replace(context, sample_shapes={}, calibration=steps)


def merged(*results: PassResult) -> PassResult:
    """One for all the graphs. A pass has declined only if it left them all alone."""
    done = [result for result in results if not result.declined] or results[:1]
    fields = reduce(_joined, ({k: getattr(x, k) for k in x.model_fields_set} for x in done))
    return type(results[0])(**fields)


def _joined(first: Any, second: Any) -> Any:
    """Lists and counts add up, and of two errors the larger stands."""
    if isinstance(first, dict):
        return first | {k: _joined(first[k], v) if k in first else v for k, v in second.items()}
    if type(first) is type(second) and type(first) in (list, int, float):
        return max(first, second) if type(first) is float else first + second
    return second if first is None else first
