"""A torchvision classifier by name."""

from typing import Any

from pipeline.models.checkpoints import Checkpoint
from pipeline.models.zoo.registry import ZooEntry
from pipeline_runtime.errors import PipelineError, suggestion


def torchvision_entry(name: str, checkpoint: Checkpoint | None) -> ZooEntry:
    """Return a zoo entry with default preprocessing, and default weights unless given others."""
    import torch
    from torchvision import models

    if name not in (names := models.list_models(module=models)):
        raise PipelineError(f"model: torchvision has no {name!r}. {suggestion(name, names)}")
    weights = models.get_model_weights(name).DEFAULT
    preset, shapes = weights.transforms(), checkpoint.shapes() if checkpoint else {}

    def build() -> Any:
        module = models.get_model(name, weights=None if checkpoint else weights)
        if checkpoint:
            _fit_heads(module, shapes, len(weights.meta["categories"]))
        # Not as a submodule, which would put it in the export.
        vars(module)["image_transform"] = preset
        return module

    def example() -> dict[str, Any]:
        return {"x": torch.randn(1, 3, preset.crop_size[0], preset.crop_size[0])}

    return ZooEntry(build, example, lambda logits: {"logits": logits}, None, None)


def _fit_heads(module: Any, shapes: dict[str, tuple[int, ...]], usual_classes: int) -> None:
    """Fit each head to the checkpoint, since fine-tuning may drop or ignore an auxiliary one."""
    import torch

    for name, _ in list(module.named_children()):
        if name.lower().startswith("aux") and not any(key.startswith(name) for key in shapes):
            setattr(module, name, None)
    for key, weight in list(module.named_parameters()):
        if len(weight) == usual_classes and (shape := shapes.get(key)):
            layer, _, attribute = key.rpartition(".")
            resized = torch.nn.Parameter(weight.new_zeros(shape[0], *weight.shape[1:]))
            setattr(module.get_submodule(layer), attribute, resized)
