"""Models such as CLIP and SigLIP, judged by the text that each image is nearest to.

The samples are the images. The runner adds their logits for the class names or the captions.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.hooks.registry import Registry
from pipeline.tasks.base import Task
from pipeline.tasks.classes import score_classes
from pipeline.tasks.image_embeddings import ImageEmbeddings
from pipeline.tasks.metrics import TOP1, TOP5
from pipeline.tasks.scores import Scores, Statistic
from pipeline.tasks.two_towers.labels import RULE, has_texts
from pipeline.tasks.two_towers.scoring import TEXT_TO_IMAGE, score_captions
from pipeline_runtime.batching import LOGITS, Batch
from pipeline_runtime.matching import IMAGE_VECTOR
from pipeline_runtime.predictors.embeddings import ImageEmbedder
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.sources.source import Source, Splits

TWO_TOWERS = "zero-shot-image-classification"


def _class_of(config: Mapping[str, Any]) -> str | None:
    """Return the name of the class that has both towers of a model of this type."""
    from transformers.models.auto import modeling_auto

    classes = modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
    return classes.get(config.get("model_type", ""))


@Registry.register_task(TWO_TOWERS)
class TwoTowers(ImageEmbedder, Task):
    modality = ImageEmbeddings.modality
    metrics = (TOP1, TOP5, TEXT_TO_IMAGE)
    role = "embedding"
    label_rule = RULE
    hub_task = TWO_TOWERS
    runner = "two_towers"
    kept_beside = (LOGITS,)
    advice = ('Class names go into data.label_template, by default "This is a photo of {}."',)
    image_data = f"{Task.image_data}, or with file_name and text in a metadata.csv"
    stored_types = int | str, int | str, Task.stored_types[2]

    def fits_config(self, config: Mapping[str, Any]) -> bool:
        return _class_of(config) is not None

    def fits_folder(self, folder: Path, config: Mapping[str, Any]) -> bool:
        own = "text_config" in config and _class_of(config)
        return bool(own) and (config.get("architectures") or [own]) == [own]

    def source(self, found: "Source", ignored: set[Path]) -> "Source":
        """Read a folder by its tables if those give texts, and else by its class folders."""
        if not (captioned := found.captioned):
            return found

        def open_splits(scratch: Path) -> "Splits":
            listed = captioned.open(scratch)
            return listed if any(map(has_texts, listed.values())) else found.open(scratch)

        return replace(captioned, open=open_splits)

    def known_scored(self, model: Signature, is_post_processed: bool) -> Sequence[str]:
        return IMAGE_VECTOR, LOGITS

    @property
    def gives_distribution(self) -> bool:
        return False

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        if not model.class_names:
            return score_captions(batches)
        logits = (Batch({LOGITS: batch.arrays[LOGITS]}, batch.labels) for batch in batches)
        return score_classes(logits, model, TOP1.name)

    def score_together(
        self, reference: Iterable[Batch], final: Iterable[Batch]
    ) -> dict[str, Statistic]:
        return ImageEmbeddings().score_together(reference, final)
