"""Timing and profiling a run's stages."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.core.artifact import Artifact
from pipeline.core.errors import PipelineError
from pipeline.evaluate.latency import Latency, measure_latency
from pipeline.recipe.schema import Recipe
from pipeline.runner.inputs import Inputs
from pipeline.runtime.session import Session
from pipeline.runtime.settings import Settings


def batch_sizes(recipe: Recipe, inputs: Inputs) -> tuple[int, ...]:
    fixed = inputs.signature.fixed_batch
    sizes = recipe.latency.batch_sizes or (fixed or 1,)
    if fixed and set(sizes) != {fixed}:
        raise PipelineError(f"latency.batch_sizes: the model takes only batches of {fixed}")
    return sizes


def time_stages(
    stages: Mapping[Artifact, Settings], recipe: Recipe, inputs: Inputs
) -> dict[Artifact, list[Latency]]:
    """A session profiles once, so only the first batch size has operator times."""
    batches = [inputs.evaluation.samples.batches_to_time(n) for n in batch_sizes(recipe, inputs)]
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sessions = [
            Session(artifact.model_path, settings, profile_in=Path(folder))
            for artifact, settings in stages.items()
        ]
        timings = [measure_latency(sessions, b, recipe.latency) for b in batches]
    return {artifact: [row[index] for row in timings] for index, artifact in enumerate(stages)}
