"""What a run asks of a runner. The defaults are those of one graph that is called once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.generation import GenerationOptions
from pipeline.core.needs import Needs
from pipeline.data.batches import Data
from pipeline.data.options import DataOptions
from pipeline.data.store import Store
from pipeline.evaluate.latency import Latency, time_models
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.options import LatencyOptions
from pipeline.evaluate.outputs import session_outputs
from pipeline.evaluate.runners.batches import find_batching
from pipeline.models.spec import ModelSpec
from pipeline.sessions import Settings
from pipeline_runtime.batching import Arrays, Batching
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import MAIN_GRAPH
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.preprocessing.prepare import Prepared


@dataclass(frozen=True)
class LengthError:
    """How far the final model's logits are from fp32's at some lengths."""

    name: str
    count: int
    """The tokens that were compared."""
    error: float
    """The mean norm of the logits' difference, relative to fp32's. NaN if the model failed."""
    kl: float


class Runner:
    takes_one_call = True
    """Whether one call of one graph gives a sample's outputs, as many measurements assume."""
    times_batches = False
    """Whether a model that takes several calls can still be timed on batches."""
    kind = "a model of one graph"
    """The kind of model, as messages describe it."""

    def __init__(self, model: Signature) -> None:
        self.model = model

    @classmethod
    def configured(
        cls, model: Signature, spec: ModelSpec, options: GenerationOptions, max_length: int | None
    ) -> Signature:
        """Return the signature with what the runner needs of the model's files and the recipe."""
        if options != GenerationOptions():
            raise PipelineError(f"generation: the task {model.task!r} does not generate")
        return model

    def with_data(
        self,
        spec: ModelSpec,
        calibration: "Prepared | None",
        evaluation: "Prepared",
        options: DataOptions,
        cache: Cache,
    ) -> "tuple[Signature, Prepared | None, Prepared]":
        """Add what the data says of the model, and what its other graphs are fed."""
        return self.model, calibration, evaluation

    @property
    def graphs(self) -> Sequence[str]:
        """The names of the graphs, beginning with the one that samples are fed to."""
        return [MAIN_GRAPH]

    @property
    def digested_graphs(self) -> Sequence[str]:
        """The graphs whose layers a report holds a digest of, to tell later which ones changed."""
        return sorted(self.graphs)

    def takes_samples(self, graph: str) -> bool:
        """Tell whether the model's samples are all that this graph is fed."""
        return True

    def calibration(self, export: Artifact, samples: Data, cache: Cache) -> Data:
        """Return what ``export.graph`` is fed while fp32 works on these samples."""
        return samples

    def needs(self, spec: ModelSpec) -> Needs | None:
        """Estimate what a run needs, if the model is so large that a machine may lack it."""
        return None

    def require(self, settings: Settings) -> None:
        """Refuse a target on which the model cannot be run in this way."""

    def outputs(
        self, artifact: Artifact, scorer: Scorer, settings: Settings, cache: Cache
    ) -> Store:
        return session_outputs(artifact, scorer, settings, cache)

    def long_places(
        self, scorer: Scorer, export: Artifact, final: Artifact, settings: Settings, cache: Cache
    ) -> list[LengthError]:
        """Compare the two models at any lengths that ``predict`` reaches and samples do not."""
        return []

    def time(
        self,
        models: Mapping[Artifact, Settings],
        batches: Sequence[Sequence[Arrays]],
        options: LatencyOptions,
        unprofiled: Collection[Artifact],
    ) -> dict[Artifact, list[Latency]]:
        """Time the models in turn. ``batches`` holds some of each batch size."""
        return time_models(models, batches, options, unprofiled)

    def batching(
        self, final: Artifact, samples: Data, settings: Settings, cache: Cache
    ) -> Batching:
        """Find which samples ``predict`` may give the model at once."""
        return find_batching(final, self.model, samples, settings, cache)
