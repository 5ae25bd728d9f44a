"""The content of ``report.json``. A new field needs a default, so that stored reports open."""

from collections.abc import Callable, Iterable
from operator import not_
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from pipeline.core.artifact import Precision
from pipeline.core.requirements import Requirements
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import Latency
from pipeline.evaluate.machine import Environment
from pipeline.evaluate.output_fidelity import OutputFidelity
from pipeline.evaluate.samples import StoredSamples
from pipeline.evaluate.settings import SettingsTrial
from pipeline.report.upgrading import upgraded_goal
from pipeline.sessions import Settings
from pipeline.targets.base import DEFAULT_TARGET
from pipeline.tasks import TASKS
from pipeline.tasks.metrics import Metric, find_metric
from pipeline_runtime.manifest import Standing
from pipeline_runtime.predictors.detection import Detection
from pipeline_runtime.redaction import clean
from pipeline_runtime.signature import Signature

Verdict = Literal["pass", "fail", "inconclusive"]
Base64 = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]
Cause = Literal["labels", "preprocessing", "weights", "post_process", "passes"]

WORST_FIRST = ("fail", "inconclusive", "pass")
# Stand-in data shows these measures, but does not judge a model by them.
_FIDELITY_GOALS = ("min_agreement", "min_cosine", "min_neighbours", "max_output_error")


class Stage(BaseModel, frozen=True):
    name: str
    """The pass that made this model."""
    precision: Precision
    """The precision as the model is written. ``latency`` says in what precision its layers ran."""
    size_bytes: int
    metrics: dict[str, Estimate] = {}
    """Only the first stage and the last have metrics, unless the others were diagnosed."""
    latency: list[Latency] = []
    details: dict[str, Any] = {}
    """What the pass did and declined to do. For people: its keys may change."""
    steps: list[tuple[str, str]] = []
    """The same in words: a step, and its result."""


class Selected(BaseModel, frozen=True):
    split: str
    n: int


class DataSummary(BaseModel, frozen=True):
    source: str
    fallback: bool
    """Whether the built-in sample stood in for the recipe's source."""
    label_match: str
    calibration: Selected | None
    evaluation: Selected
    skipped_images: int = 0
    """Drawn for calibration or evaluation, and left out because they cannot be read."""
    repeats: int = 0
    """Copies of other evaluation samples, which were left out."""
    columns: list[str] = []
    fits_processor: bool | None = None
    """Whether the model's own processor prepares inputs as the run did. ``None`` if not known."""


class Goal(BaseModel, frozen=True):
    name: str
    limit: float
    """The limit, in the unit of ``measured``. Rates run from 0 to 1."""
    measured: Estimate | None
    verdict: Verdict
    summary: str = ""
    samples_needed: int | None = None
    """For an inconclusive goal: about how many samples, or timed runs, would decide it."""
    where: str | None = None
    """For a goal on time, the provider and batch size; for one on an output, its name."""
    doubt: str | None = None
    """Why no number of these samples could pass it."""
    proves_nothing: bool = False
    """Whether ``max_drop`` is met, but ``doubt`` says that the models or labels may be useless."""
    is_kl: bool = False
    """Whether ``measured`` is an output's KL, which grows with the square of its error."""


class JudgedOutput(OutputFidelity, frozen=True):
    goal: Goal


class StageLoss(BaseModel, frozen=True):
    """What one stage loses against the one before it."""

    stage: str
    drop: Estimate | None
    agreement: Estimate | None
    snr_db: float
    output_error: float = 0
    """The largest of any output. Changed labels count by their share, and NaN as 1."""


class LayerEffect(BaseModel, frozen=True):
    name: str
    activations: str
    error: float
    """The output's squared error with only this layer in int8, as a share of its energy."""


class Diagnosis(BaseModel, frozen=True):
    export_error: float | None = None
    """The export against PyTorch on a few evaluation samples, relative to the largest output."""
    steps: list[StageLoss] = []
    layers: list[LayerEffect] = []
    """The quantized layers' effects, the worst first."""
    cause: str | None = None
    """The stage that lost most, if the run lost more than a goal allows."""
    summary: str | None = None
    passes_to_paste: str | None = None
    predicted_noise: dict[str, float] = {}
    """The rounding noise that the quantizer expects at each layer's own output."""


class Candidate(BaseModel, frozen=True):
    name: str
    outcome: Literal["chosen", "meets", "misses", "dropped"]
    """``dropped``: it was plainly too far from fp32 after the first samples."""
    speedup: Estimate
    loss: float
    """The loss that the tuning's samples predict, in the unit of its ``budget``."""
    kl: float | None
    size_bytes: int
    n: int
    passes: list[Any]


class Search(BaseModel, frozen=True):
    summary: str
    meets_goals: bool
    """Whether the chosen candidate was predicted to. The verdict is made on other samples."""
    loss_title: str
    budget: float
    seconds: float
    candidates: list[Candidate]


class Flip(BaseModel, frozen=True):
    key: str
    change: Literal["lost", "changed", "gained"]
    label: str | None
    before: str
    after: str
    lost: list[Detection] = []
    """What only the first model detects, with corners as shares of the picture."""
    new: list[Detection] = []
    words: list[tuple[str, str]] = []
    """Two transcripts in parts, which are equal or replace each other."""
    changed_pixels: Base64 = Field("", exclude_if=not_)
    """A PNG that marks where two masks differ, on the coarse grid that a report keeps."""


class ClassIou(BaseModel, frozen=True):
    """A side has ``None`` where neither its predictions nor the masks have the class."""

    number: int
    name: str
    before: float | None
    after: float | None


class ClassLoss(BaseModel, frozen=True):
    name: str
    n: int
    right_before: int
    right_after: int


class Differences(BaseModel, frozen=True):
    n: int
    lost: int
    gained: int
    changed: int
    """All the predictions that differ, the lost and gained ones among them."""
    are_scores: bool = False
    flips: list[Flip]
    """The changed predictions that the gallery shows."""
    classes: list[ClassLoss]
    ious: list[ClassIou] = Field([], exclude_if=not_)
    """For segmentation, each class's intersection over union."""


class Provenance(BaseModel, frozen=True):
    """Digests of what went into a run, to tell what changed between two."""

    model: str
    weights: dict[str, str]
    classes: str
    preprocessing: str | None
    calibration: str | None
    hooks: dict[str, str]
    export: str | None = None


class Change(BaseModel, frozen=True):
    kind: Literal["recipe", "weights", "data", "hooks", "libraries", "machine"]
    text: str


class Side(BaseModel, frozen=True):
    model: str
    verdict: Verdict
    missed_goals: dict[str, Verdict] = {}
    """The run's own goals that a measured value misses."""
    final: Stage


class _OfATask(BaseModel, frozen=True):
    schema_version: Literal[1] = 1
    task: str
    task_metrics: list[Metric] = []
    """The main one first. With them, pages need no script that registered the task."""

    @property
    def main_metric(self) -> Metric:
        return (self.task_metrics or TASKS[self.task].metrics)[0]

    def metric(self, name: str) -> Metric:
        return find_metric(name, self.task_metrics or TASKS[self.task].metrics)


class Comparison(_OfATask, frozen=True):
    """The verdict on a new run against an old one."""

    verdict: Verdict
    summary: str
    warnings: list[str]
    shared_samples: int | None
    """``None`` if a report holds no results for single samples."""
    goals: list[Goal]
    regressed: bool | None = None
    """What ``--gate`` goes by. ``None`` if the runs cannot tell."""
    cause: Cause | None
    explanation: str | None
    changes: list[Change]
    differences: Differences | None
    old: Side
    new: Side

    @property
    def misses_goal(self) -> bool:
        return any(map(is_missed, self.goals))


class Execution(BaseModel, frozen=True):
    settings: Settings
    """The provider that the final model is for, and the session options to run it with."""
    measured_on: str
    """``cpu`` for a model that was built without its provider."""
    trials: list[SettingsTrial] = []
    """What ``tune_runtime`` tried."""


class Report(_OfATask, frozen=True):
    """Everything that a run measured, and the verdict."""

    verdict: Verdict
    summary: str
    """The reason for the verdict, in a sentence."""
    warnings: list[str]
    model: str
    data: DataSummary
    goals: list[Annotated[Goal, BeforeValidator(upgraded_goal)]]
    outputs: list[JudgedOutput] = []
    """What each was taken for, and how it fared. ``goals`` has those that add to the others."""
    stages: list[Stage]
    """The models from the fp32 reference to the final one."""
    environment: Environment
    recipe: dict[str, Any]
    """The recipe, with its defaults and overrides filled in."""
    files: list[str]
    """What the run wrote in its output folder."""
    diagnosis: Diagnosis = Diagnosis()
    differences: Differences | None = None
    """How the final model's predictions differ from fp32's."""
    search: Search | None = None
    baseline: Comparison | None = None
    provenance: Provenance | None = None
    execution: Execution | None = None
    requirements: Requirements | None = None
    """What the final model needs of a runtime."""
    usage: dict[str, str] = {}
    """Python that runs the model from inside its folder, under each library's name."""
    usage_notes: list[str] = []
    """What a library cannot do with the folder."""
    other_providers: dict[str, "Report"] = {}
    """The reports in the subfolders of these names. The verdict and summary cover them."""
    signature: Signature | None = None
    """What ``load`` needs to know of the model. For that alone: its keys may change."""
    samples: StoredSamples | None = None

    page_renderer: ClassVar[Callable[["Report"], str] | None] = None
    """``notebook.py`` sets this, because the pages are built on this module."""

    def __repr__(self) -> str:
        lines = [f"{self.verdict.upper()} {clean(self.model)}: {clean(self.summary)}"]
        return "\n".join([*lines, *(f"Warning: {clean(text)}" for text in self.warnings)])

    __str__ = __repr__

    def _repr_html_(self) -> str | None:
        return Report.page_renderer(self) if Report.page_renderer else None

    @property
    def provider(self) -> str:
        return self.execution.settings.provider if self.execution else DEFAULT_TARGET

    @property
    def by_provider(self) -> dict[str, "Report"]:
        return {self.provider: self, **self.other_providers}

    @property
    def own_verdict(self) -> Verdict:
        """Return this model's verdict, without those of the other providers."""
        compared = self.baseline.goals if self.baseline else []
        return worst(goal.verdict for goal in (*self.goals, *compared))

    @property
    def missed_goals(self) -> dict[str, Verdict]:
        """Return this model's own goals that a measured value misses, beyond chance or not."""
        is_real = not self.data.fallback and self.recipe.get("data", {}).get("made_up") is None
        return {
            f"{goal.name} ({goal.where})" if goal.where else goal.name: goal.verdict
            for goal in self.goals
            if is_missed(goal)
            if is_real or goal.name not in _FIDELITY_GOALS or goal.verdict == "fail"
        }

    @property
    def standing(self) -> Standing:
        """Return the standing of this provider's model, against its goals and its baseline."""
        if self.own_verdict == "fail":
            return Standing.FAILED
        if self.missed_goals or (self.baseline and self.baseline.misses_goal):
            return Standing.MISSED
        if self.own_verdict == "pass":
            return Standing.PASSED
        data = self.recipe.get("data", {})
        calibration = data.get("calibration", {}).get("data") or data
        is_made_up = self.data.calibration and calibration.get("made_up") is not None
        return Standing.STAND_IN if self.data.fallback or is_made_up else Standing.UNPROVEN


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index)


def is_missed(goal: Goal) -> bool:
    """Tell whether the measured value is on the wrong side of the goal, beyond chance or not."""
    is_over = goal.measured and limit_sign(goal.name) * (goal.measured.value - goal.limit) > 0
    return goal.verdict == "fail" or bool(is_over)


def limit_sign(name: str) -> int:
    """Return 1 for the name of an upper limit, and -1 for that of a lower one."""
    return 1 if name.startswith("max") else -1
