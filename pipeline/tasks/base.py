"""What a run asks of a task. The defaults are those of a classifier of plain tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from zlib import crc32

import numpy as np
from pydantic import Field

from pipeline.core.fingerprint import digest
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.catalog import Named
from pipeline.hooks.hook import Hook
from pipeline.hooks.scripts import user_code_digest
from pipeline.modalities.base import Modality
from pipeline.tasks.classes import are_classes, look_shuffled, score_classes
from pipeline.tasks.metrics import TOP1, TOP5, Metric
from pipeline.tasks.scores import Scores, Statistic, evidence_row
from pipeline_runtime.batching import PREDICTION, Arrays, Batch
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import columns_with, find_column, require_column
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.signature import OutputKind, Role, RunnerName, Signature, TensorSpec

if TYPE_CHECKING:
    from pipeline.data.sources.source import Source
    from pipeline.tasks.matching import Matched

ANY_RANK = -1
_Classes = tuple[int, tuple[str, ...] | None, OutputKind]
_NO_CLASS_SCORES = {"embedding", "values", "boxes", "label_scores", "ranking"}


class Task(Predictor, Named):
    modality = Modality()
    metrics: tuple[Metric, ...] = (TOP1, TOP5)
    """``goals.max_drop`` applies to the first."""
    role: Role = "class_scores"
    """The role of the array that ``keep`` puts first."""
    label_rule = LabelRule()

    hub_task: str | None = None
    """Its name in Optimum's ``TasksManager``, which gives the class that loads a model for it."""
    pools_tokens = False
    """Whether a folder's encoder is followed by its sentence-transformers modules, or a mean."""
    has_named_classes = False
    """Whether the last axis of its output runs over the config's ``id2label``."""
    optimum: tuple[str, str] | None = None
    """Its class in Optimum, and the output that the class reads."""

    hook_result: tuple[str, int] | None = None
    """Unless labels are classes: what a post-process hook returns, and the axes ``keep`` leaves."""
    kept_beside: tuple[str, ...] = ()
    """The arrays of ``keep`` that ``score`` needs besides the first."""
    predicts_class = True
    predicts_score = False
    can_be_cut = False
    """Whether a sample's label still holds when its end is cut off."""
    takes_any_input = False
    runner: RunnerName = "single_call"
    keeps_token_logits = False
    """Whether a sample's first output is a distribution over the vocabulary at several places."""
    usual_sizes: Mapping[str, int] = {}
    """Its own defaults for a recipe's ``calibration``, ``evaluation`` or ``batch_size``."""
    advice: tuple[str, ...] = ()
    """Lines for the recipe that ``pipeline init`` writes."""
    image_data = "a folder with images in train/<class> and val/<class>"
    """What ``pipeline init`` asks for, if the model takes images."""
    stored_values = 2**17
    """The most numbers that are stored of a sample's output, where it has a row for each token."""
    stored_types: tuple[Any, Any, Any] = (
        int,
        float,
        evidence_row(1, Annotated[float, Field(ge=0, le=1, multiple_of=1)]),
    )
    """The types of a prediction, a label and a row of evidence in ``report.json``."""
    predicts_words = False
    """Whether its labels and predictions are a sample's own words, which no report may hold."""

    def fits_config(self, config: Mapping[str, Any]) -> bool:
        """Tell whether a model is for this task, where several share a ``hub_task``."""
        return True

    def fits_folder(self, folder: Path, config: Mapping[str, Any]) -> bool:
        """Tell whether a model's folder names this task, whatever the model's class."""
        return False

    def fits_class(self, name: str) -> bool:
        """Tell it by the name of a transformers class, where Optimum has no task for that alone."""
        return False

    def could_fit(self, model: Signature) -> bool:
        """Tell whether a guessed classifier may be for this task, which ``fits_rows`` decides."""
        return False

    def fits_rows(self, rows: Any, model: Signature, options: DataOptions) -> bool:
        """Tell whether a few rows of the data have this task's labels, and not a classifier's."""
        return False

    def fits_graph(self, inputs: Sequence[TensorSpec], width: int | None) -> bool:
        """Tell it by a graph's inputs, and by the ``width`` of a first output with two axes."""
        return False

    def fits_parts(self, parts: Any, shape: Sequence[object]) -> bool:
        """Tell it by a graph's processors, and by the ``shape`` of its first output."""
        return False

    def fits_output(self, kind: OutputKind) -> bool:
        """Tell whether it replaces a classifier's task for a first output of this kind."""
        return False

    def searches_with(self, model: Signature) -> bool:
        """Tell whether it replaces this model's task where the data is a BEIR folder."""
        return False

    def input_task(self, model: Signature) -> "Task":
        """Return the task whose modality and preprocessing the model's inputs have."""
        return self

    def class_count(self, shape: Sequence[object]) -> int | None:
        """Read the number of classes from the shape of the first output, if that shows it."""
        return shape[-1] if len(shape) == 2 and isinstance(shape[-1], int) else None

    def with_classes(self, model: Signature, read: Callable[[], _Classes]) -> Signature:
        """Add the count and the names of a config's classes, and the kind of output it declares."""
        if not self.has_named_classes:
            return model
        count, names, kind = read()
        first = {"first_output": kind} if self.is_classifier else {}
        return model.model_copy(update={"class_count": count, "class_names": names, **first})

    def do_without(self, module: Any, absent: set[str]) -> set[str]:
        """Remove spare parts of a module whose weights are absent, and return those weights."""
        return set()

    def outputs(self, result: Any) -> dict[str, Any]:
        """Choose the graph's outputs from what the transformers model returns."""
        return {name: value for name, value in result.items() if name.endswith("logits")}

    def activated(self, outputs: dict[str, Any], activation: Callable[..., Any]) -> dict[str, Any]:
        """Add the scores of a cross-encoder that declares an activation."""
        return (
            outputs | {"scores": activation(outputs["logits"])} if self.is_classifier else outputs
        )

    def role_of(self, output: TensorSpec, model: Signature, has_labels: bool) -> Role:
        """Return the role of an output that is scored, where its name and shape show none."""
        if not self.is_classifier:
            return self.role
        # A classifier is guessed from the inputs alone, and a multi-label head gives logits too.
        is_row = (model.class_count or 0) > 1 and len(output.shape) in (0, 2)
        return "class_scores" if is_row and (has_labels or model.class_names) else "unknown"

    def hub_tag(self, model: Signature | None, hints: str) -> str | None:
        """Return the hub's name for the task. ``hints`` holds the run's prompt and columns."""
        return self.hub_task

    def complete(self, model: Signature) -> Signature:
        """Add to the signature what only the task knows of the model."""
        main, *others = model.inputs
        main = main.model_copy(update={"role": self.input_task(model).modality.input_role})
        return model.model_copy(update={"inputs": (main, *others)})

    def symbols(self, parts: Any) -> tuple[str, ...] | None:
        """Return the text that each class stands for, where the model's tokenizer says."""
        return None

    def class_names(self, model: Signature, parts: Any, used: list[int]) -> dict[int, str]:
        """Name the classes that a report needs: those ``used``. ``parts`` has the tokenizer."""
        names = model.class_names or ()
        return {number: names[number] for number in used if number < len(names)}

    def source(self, found: "Source", ignored: set[Path]) -> "Source":
        """Return the source as this task reads it. The run writes in the ``ignored`` folders."""
        return found

    def refuse_unread_labels(self, folder: Path) -> None:
        """Refuse a folder that gave no labels, if there are some that the user meant to be read."""

    def are_one_hot(self, labels: np.ndarray) -> bool:
        """Tell whether each row of a loader's labels is to be read as the class that it marks."""
        return self.is_classifier and are_classes(labels)

    def can_read(self, model: Signature) -> bool:
        """Tell whether the outputs hold predictions. A guessed classifier may give no scores."""
        return not (self.is_classifier and _NO_CLASS_SCORES & {x.role for x in model.outputs[:1]})

    def known_scored(self, model: Signature, is_post_processed: bool) -> Sequence[str]:
        """Return the outputs that the metrics are known to be made from."""
        names = [spec.name for spec in model.outputs]
        # A classifier's hook may read any of them.
        is_open = is_post_processed and self.class_labels and len(names) > 1
        return () if is_open or not names else self.scored_outputs(names)

    def reduced(self, kept: Arrays, batch: Batch) -> Arrays:
        """Return as much of the kept arrays as ``score`` needs, if they are too large to store."""
        return kept

    def thinned(self, output: np.ndarray, batch: Batch) -> np.ndarray:
        """Return as much of any output as its fidelity is measured on."""
        return output

    def counted(self, kept: Arrays, has_rows: bool) -> Arrays:
        """Return the kept arrays that ``score`` reads. ``has_rows`` is said of the first."""
        main = PREDICTION if PREDICTION in kept and not has_rows else next(iter(kept))
        return {k: x for k, x in kept.items() if k in (main, PREDICTION, *self.kept_beside)}

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        """Compute the metrics from batches of kept outputs with their labels."""
        return score_classes(batches, model, self.main_metric.name)

    def dense_pairs(self, batches: Iterable[Batch]) -> Iterator[tuple[Any, Any]]:
        """Yield each sample's whole prediction and its label, if the labels are dense."""
        return iter(())

    def score_together(
        self, reference: Iterable[Batch], final: Iterable[Batch]
    ) -> dict[str, Statistic]:
        """Compute the final model's metrics that need both models' kept outputs."""
        return {}

    def doubt_of_labels(self, scores: Scores, value: float, at_best: float) -> str | None:
        """Say why the labels look wrong, given the main metric of fp32 and its upper bound."""
        if not (
            self.is_classifier and scores.labelled and look_shuffled(*scores.labelled, at_best)
        ):
            return None
        return (
            f"fp32 scores only {value:.1%}, yet gives the samples of each label one class. "
            "The labels look shuffled. Check data.label_map and the model's class names"
        )

    def same_answers(self, before: Sequence[Any], after: Sequence[Any]) -> list[bool]:
        """Compare two runs' stored predictions. A list answers for each class that occurs."""
        classes = {item for x in (*before, *after) if isinstance(x, list) for item in x}
        hits: list[bool] = []
        for old, new in zip(before, after, strict=True):
            is_list = isinstance(old, list)
            hits += [(x in old) == (x in new) for x in classes] if is_list else [old == new]
        return hits

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> np.ndarray | None:
        """Count each case's shared parts and all its parts, if a prediction has parts."""
        return None

    def matched(self, before: Sequence[Any], after: Sequence[Any]) -> list["Matched"]:
        """Pair the boxes of two models' predictions, for each case. Most tasks have none."""
        return []

    def distance(self, before: Any, after: Any) -> float:
        """Say how far apart two stored predictions are. The gallery begins with the furthest."""
        return abs(after - before) if isinstance(before, float) and after is not None else 0

    def overlay(self, before: Any, after: Any) -> str:
        """Return a PNG in base64 to lay over a sample's picture, where two predictions differ.

        They come from ``dense_pairs`` during a run, and later from two reports.
        """
        return ""

    def class_ious(self, table: np.ndarray) -> dict[int, float]:
        """Return each class's IoU, if the main metric's table holds it."""
        return {}

    def as_first_stored(self, prediction: Any) -> Any:
        """Return as much of a prediction as the reports of the first release kept."""
        return prediction

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Rebuild the main metric from its table, which reports store. Its columns are fixed."""
        return Statistic.rate(table)

    def label_error(self, table: np.ndarray) -> Statistic | None:
        """Return an error from the same table, if the main metric ignores scale and offset."""
        return None

    def show(self, value: Any, class_names: Mapping[int, str]) -> str:
        """Write a prediction or a label for the gallery."""
        if isinstance(value, int) and self.predicts_class:
            return "no class" if value < 0 else class_names.get(value, f"class {value}")
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    def concealed(self, value: Any) -> Any:
        """Return a check number of a label or a prediction, too short to give its words back."""
        number = crc32(str(value).encode()) % 256
        return f"{number:02x}" if isinstance(value, str) else number

    def aligned(self, before: Any, after: Any) -> list[tuple[str, str]]:
        """Split two predictions into parts that are equal or replace each other."""
        return []

    @property
    def is_classifier(self) -> bool:
        return self.class_labels and self.predicts_class

    @property
    def gives_distribution(self) -> bool:
        """Whether the first kept array holds the scores of classes that exclude each other."""
        return self.class_labels or self.predicts_class

    @property
    def main_metric(self) -> Metric:
        return self.metrics[0]

    @property
    def class_labels(self) -> bool:
        """Whether each row has one class as its label, to be matched to the model's."""
        return self.label_rule.is_class

    @property
    def fingerprint(self) -> list[str]:
        return [self.name, user_code_digest(type(self))]

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith(f"{__package__}.")

    def default_pre_process(self, model: Signature, options: DataOptions) -> Hook:
        setting = Setting(model, options, self.input_task(model).modality)

        def pre_process(rows: Any, processor: Any) -> Iterator[Any]:
            if setting.reader.holds_inputs(rows, model):
                return self.as_samples(rows, setting)
            return self.pre_process(rows, processor, setting)

        return Hook("data.source", pre_process, fingerprint=digest(self.fingerprint))


def has_fields(label: Any, **types: Any) -> bool:
    return isinstance(label, dict) and all(isinstance(label.get(k), t) for k, t in types.items())


def data_options(setting: Setting) -> DataOptions:
    """Return the recipe's whole ``data`` section, of which the runtime knows only a part."""
    assert isinstance(setting.options, DataOptions)
    return setting.options


def label_column(
    rows: Any, setting: Setting, names: Sequence[str], fits: Callable[[Any], bool]
) -> str | None:
    if data_options(setting).labels == "none":
        return None
    if named := setting.options.label_column:
        return require_column(rows[0], named, "label_column")
    return find_column(columns_with(rows, fits), names)
