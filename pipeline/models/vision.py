"""torchvision's classifiers, named ``torchvision/<model>``."""

from typing import Any

from pipeline.core.errors import PipelineError, suggestion
from pipeline.models.zoo.registry import ZooEntry

PREFIX = "torchvision/"


def torchvision_entry(name: str, with_weights: bool) -> ZooEntry:
    """The model with its default weights, and the preprocessing that belongs to those."""
    import torch
    from torchvision import models

    name = name.removeprefix(PREFIX)
    if name not in (names := models.list_models(module=models)):
        raise PipelineError(f"model: torchvision has no {name!r}. {suggestion(name, names)}")
    weights = models.get_model_weights(name).DEFAULT
    preset = weights.transforms()

    def build() -> Any:
        module = models.get_model(name, weights=weights if with_weights else None)
        # Not as a submodule, which would put it in the export.
        vars(module)["image_transform"] = preset
        return module

    def example() -> dict[str, Any]:
        return {"x": torch.randn(1, 3, preset.crop_size[0], preset.crop_size[0])}

    return ZooEntry(build, example, lambda logits: {"logits": logits}, None, None)
