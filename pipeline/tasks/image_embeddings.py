"""A vector for each image, judged by its nearest neighbours among the other evaluation images."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data.labels.matching import Labels
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.tasks.any_input import outputs_and_labels
from pipeline.tasks.base import Task
from pipeline.tasks.image_classification import ImageClassification
from pipeline.tasks.metrics import NEIGHBOURS, Metric
from pipeline.tasks.scores import ONE_CLASS, Case, Scores, Statistic, objects
from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.predictors.embeddings import POOLED, ImageEmbedder, as_vectors
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split

_NEAREST, _ROWS_AT_ONCE = 10, 256
_ACCURACY = Metric(
    name="knn_top1", title="Nearest-neighbour accuracy", is_percentage=True, style=".1f"
)


def _read_labels(split: "Split", model: Signature, options: DataOptions) -> Labels:
    """Read the labels. Any names will do, since the model has no classes to match them to."""
    own = split.labels(column := split.label_column(options.label_column))
    cells = [None if cell in (None, -1, "") or cell != cell else str(cell) for cell in own.values]
    names = [own.names[int(x)] if own.names and x else x for x in cells]
    places = {name: index for index, name in enumerate(sorted({x for x in names if x}))}
    return Labels([places.get(name or "") for name in names], list(places), column)


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    return isinstance(label, int | str)


def _nearest(vectors: np.ndarray, count: int) -> np.ndarray:
    """Return for each row the indices of its nearest other rows by cosine, in no order."""
    vectors = np.nan_to_num(vectors, posinf=0, neginf=0)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    found = []
    for start in range(0, len(units), _ROWS_AT_ONCE):
        cosines = units[start : start + _ROWS_AT_ONCE] @ units.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        found.append(np.argpartition(-cosines, count - 1)[:, :count].copy())
    return np.concatenate(found)


@Registry.register_task("image-embeddings")
class ImageEmbeddings(ImageEmbedder, Task):
    modality = ImageClassification.modality
    metrics = (_ACCURACY,)
    role = "embedding"
    # One image of each class would leave none with a neighbour of its own.
    label_rule = LabelRule("a class's name or number", _is_label, _read_labels, is_stratified=False)
    hub_task = "feature-extraction"
    hook_result = "a vector for each image", 2
    predicts_class = False
    stored_types = str, str, Task.stored_types[2]

    def fits_config(self, config: Mapping[str, Any]) -> bool:
        sees = {"num_channels", "image_size", "patch_size", "pretrained_cfg"} & config.keys()
        return bool(sees) and "vocab_size" not in config

    def fits_folder(self, folder: Path, config: Mapping[str, Any]) -> bool:
        return "pretrained_cfg" in config and config.get("num_classes") == 0  # timm's

    def hub_tag(self, model: Signature | None, hints: str) -> str | None:
        return "image-feature-extraction"

    def do_without(self, module: Any, absent: set[str]) -> set[str]:
        if unused := {key for key in absent if key.startswith("pooler.")}:
            module.pooler = None
        return unused

    def outputs(self, result: Any) -> dict[str, Any]:
        pooled = next((result[name] for name in POOLED if name in result), None)
        return {"image_embedding": as_vectors(result[0] if pooled is None else pooled)}

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        names = getattr(getattr(rows, "features", {}).get("label"), "names", None)
        for image, label in super().pre_process(rows, processor, setting):
            yield image, names[label] if names and label is not None else label

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return row.get("label")

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        vectors, labels = outputs_and_labels(batches)
        known = [index for index, label in enumerate(labels) if label is not None]
        names = {index: str(labels[index]) for index in known}
        sizes = Counter(names.values())
        if len(sizes) < 2 or max(sizes.values()) < 2:
            return Scores(doubt=ONE_CLASS if len(sizes) == 1 else None)
        pairs = zip(known, _nearest(vectors[known], 1)[:, 0], strict=True)
        said = {index: names[known[other]] for index, other in pairs}
        # The only image of its class cannot be right, and would hide the others' drop.
        meant = {index: name for index, name in names.items() if sizes[name] > 1}
        cases = [Case((index,), said.get(index), meant.get(index)) for index in range(len(labels))]
        predicted, truth = objects([said[index] for index in meant]), objects([*meant.values()])
        statistics = {_ACCURACY.name: self.main_statistic(predicted == truth)}
        chance = max(sizes.values()) / len(meant)
        return Scores(None, statistics, (predicted, truth), cases, chance)

    def score_together(
        self, reference: Iterable[Batch], final: Iterable[Batch]
    ) -> dict[str, Statistic]:
        vectors = [outputs_and_labels(side)[0] for side in (reference, final)]
        # Among a few images, the ten nearest would be most of them, whatever the model.
        if not (count := min(_NEAREST, len(vectors[0]) // 10)):
            return {}
        before, after = (_nearest(side, count) for side in vectors)
        kept = (before[:, :, np.newaxis] == after[:, np.newaxis]).any(axis=2)
        return {NEIGHBOURS.name: Statistic(np.mean, kept.mean(axis=1))}
