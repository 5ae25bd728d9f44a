"""Images, prepared the way the model's own config says."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.hooks.registry import Registry
from pipeline.modalities.image import Images
from pipeline.tasks.base import Task
from pipeline_runtime.signature import TensorSpec


@Registry.register_task("image-classification")
class ImageClassification(Task):
    modality = Images()
    hub_task = "image-classification"
    has_named_classes = True
    optimum = "ORTModelForImageClassification", "logits"

    def fits_folder(self, folder: Path, config: Mapping[str, Any]) -> bool:
        return "pretrained_cfg" in config and config.get("num_classes") != 0  # timm's

    def fits_graph(self, inputs: Sequence[TensorSpec], width: int | None) -> bool:
        return len(inputs) == 1 and len(inputs[0].shape) == 4 and inputs[0].name != "input_ids"
