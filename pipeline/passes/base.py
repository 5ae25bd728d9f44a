"""The interface that every pass implements."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from pipeline.core.artifact import MODEL_FILE, Artifact, PassResult
from pipeline.core.cache import Cache
from pipeline.core.options import Options
from pipeline.data.batches import Data
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.runners import runner_of
from pipeline.evaluate.runners.base import Runner
from pipeline.evaluate.settings import SettingsTrial
from pipeline.hooks.catalog import Named
from pipeline.hooks.scripts import user_code_digest
from pipeline.models.spec import ModelSpec
from pipeline.sessions import Settings
from pipeline.targets.base import Target
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature


@dataclass(frozen=True)
class Context:
    """What is the same for every pass of a run."""

    model: ModelSpec
    signature: Signature
    sample_shapes: dict[str, tuple[int, ...]]
    """A shape that each input is known to accept, without the batch axis, if any is known."""
    calibration: Data | None
    cache: Cache
    training: Data | None = None
    """The samples that a pass may fit weights to. Evaluation and the search have none of them."""

    @property
    def runner(self) -> Runner:
        return runner_of(self.signature)


@dataclass(frozen=True)
class PassRun:
    context: Context
    earlier: Sequence[Artifact]
    folder: Path
    """The folder for the graphs that the pass writes. The parent's others are carried over."""

    @property
    def parent(self) -> Artifact:
        return self.earlier[-1]

    @property
    def source(self) -> Path:
        return self.parent.model_path

    @property
    def output(self) -> Path:
        return self.folder / (self.source.name if self.earlier else MODEL_FILE)


class Pass(Options, Named):
    """Its fields are its options in a recipe."""

    result_type: ClassVar[type[PassResult]] = PassResult
    comes_first: ClassVar[bool] = False
    comes_last: ClassVar[bool] = False
    """Whether it wraps the finished model, and so runs after all others that change it."""
    changes_model: ClassVar[bool] = True
    """One that does not makes no stage, and goes last."""
    is_repeatable: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = False
    keeps_float32: ClassVar[bool] = True
    """Whether what is float32 before it, and not quantized by it, is float32 after it."""
    needs_one_call: ClassVar[bool] = False
    """Whether it works only on a model whose outputs come from one call of one graph."""
    takes_all_graphs: ClassVar[bool] = False
    """Whether it is applied to a model once, and not once for each graph."""
    needs_provider: ClassVar[str | None] = None
    """The one execution provider that can run its result. No pass can follow such a one."""
    merges_tokens: ClassVar[bool] = False
    trains_weights: ClassVar[bool] = False
    tuning_margins: ClassVar[tuple[float, float]] = 1, 1
    """How many times its predicted loss tuning allows for: on samples that the model may have been
    trained on, and on unseen ones."""
    reuses: ClassVar[tuple[str, ...]] = ()
    """The cache's stages in which it keeps work that other options can share."""

    def apply(self, run: PassRun) -> PassResult:
        """Read ``run.source``, and write ``run.output``."""
        raise PipelineError(f"passes.{self.name}: the class has no apply method")

    @property
    def needs_calibration(self) -> bool:
        return False

    @property
    def training_samples(self) -> int:
        """How many different samples it could use of ``Context.training``."""
        return 0

    @property
    def quantizer(self) -> "Quantizer | None":
        return None

    @property
    def options(self) -> dict[str, Any]:
        """The options as a user would write them, without the defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def key(self, context: Context) -> Any:
        """Return what the result depends on, besides the parent and the samples."""
        return [self.model_dump(), user_code_digest(type(self))]

    def for_target(self, target: Target) -> tuple["Pass | None", list[str]]:
        """Adapt the pass to a target other than the default, and return it with any warnings.

        ``None`` leaves the pass out.
        """
        return self, []

    def gentler(self, result: PassResult) -> Iterator["Pass"]:
        """Yield forms of the pass that should lose less than it did, the nearest one first."""
        yield from ()

    def signature_after(self, before: Signature) -> Signature:
        """Return the model's signature once the pass has been applied."""
        return before

    def tune_session(
        self, final: Artifact, start: Settings, batches: Sequence[Arrays], vary_threads: bool
    ) -> tuple[Settings, list[SettingsTrial]]:
        """Return the session settings to use, and those tried, if the pass changes no model."""
        return start, []


class Quantizer(Pass):
    """A pass whose layers the diagnosis and the search can choose among."""

    needs_float32 = True

    @property
    def quantizer(self) -> "Quantizer":
        return self

    @property
    @abstractmethod
    def has_static_ranges(self) -> bool: ...

    @property
    @abstractmethod
    def is_for_default_target(self) -> bool: ...

    @property
    @abstractmethod
    def chooses_schemes(self) -> bool:
        """Whether the recipe leaves each layer's scheme open."""

    @abstractmethod
    def layer_errors(
        self,
        parent: Artifact,
        context: Context,
        scorer: Scorer,
        only: Mapping[str, str] | None = None,
    ) -> dict[tuple[str, str], float]:
        """Return the output's error with one layer quantized, by layer and scheme."""

    def unchecked(self) -> Self:
        """Return the form of the pass that keeps no layer in float of its own accord."""
        return self

    @abstractmethod
    def with_schemes(self, schemes: Mapping[str, str]) -> Self:
        """Return the pass with these layers' schemes fixed. ``float`` leaves a layer alone."""


def find_quantizer(passes: Sequence[Pass]) -> tuple[int, Quantizer] | None:
    """Return the index of the first quantizer and that quantizer, or ``None``."""
    return next(((i, item.quantizer) for i, item in enumerate(passes) if item.quantizer), None)


def to_train(passes: Sequence[Pass]) -> int:
    """Return how many samples these passes ask for to train on."""
    return max((item.training_samples for item in passes), default=0)


def plain_passes(passes: Sequence[Pass]) -> list[Any]:
    """Return the passes as a user would write them in a recipe."""
    return [{item.name: item.options} if item.options else item.name for item in passes]
