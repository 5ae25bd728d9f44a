"""A torchvision classifier or segmentation model by name."""

from typing import Any

from pipeline.models.checkpoints import Checkpoint
from pipeline.models.zoo.registry import ZooEntry
from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.preprocessing.images import ImageSteps
from pipeline_runtime.preprocessing.specs import ImageSpec

# Of unlike sides: the exporter takes equal ones for one axis.
_TRACED = (1, 3, 320, 416)


def torchvision_entry(name: str, checkpoint: Checkpoint | None) -> ZooEntry:
    """Return a zoo entry with default preprocessing, and default weights unless given others."""
    import torch
    from torchvision import models

    segmenters = models.list_models(module=models.segmentation)
    if name not in (names := [*models.list_models(module=models), *segmenters]):
        raise PipelineError(f"model: torchvision has no {name!r}. {suggestion(name, names)}")
    weights = models.get_model_weights(name).DEFAULT
    preset, shapes = weights.transforms(), checkpoint.shapes() if checkpoint else {}

    def build() -> Any:
        options = {"weights": None if checkpoint else weights}
        if checkpoint and name in segmenters:
            has_aux = any(key.startswith("aux") for key in shapes)
            options |= {"weights_backbone": None, **({"aux_loss": True} if has_aux else {})}
        module = models.get_model(name, **options)
        if checkpoint:
            _fit_heads(module, shapes, len(weights.meta["categories"]))
        # Not as a submodule, which would put it in the export.
        vars(module)["image_transform"] = preset
        return module

    if name in segmenters:
        return ZooEntry(
            build, lambda: {"x": torch.randn(_TRACED)}, lambda y: {"logits": y["out"]}, None, None
        )

    def example() -> dict[str, Any]:
        return {"x": torch.randn(1, 3, preset.crop_size[0], preset.crop_size[0])}

    return ZooEntry(build, example, lambda logits: {"logits": logits}, None, None)


def assumptions(module: Any) -> tuple[str, ...]:
    """Return a warning if torchvision's default weights scale the images and this module does not.

    Either may be right for a checkpoint, and no comparison with fp32 would show which.
    """
    if getattr(module, "transform_input", True):
        return ()
    return (
        "A checkpoint does not record transform_input, and this model was built without it. That "
        "is wrong for torchvision's own weights, and for a model that was built with them and then "
        "fine-tuned. Pass such a module to pipeline.run, or register it.",
    )


def task_of(module: Any) -> str | None:
    """Return the task of a torchvision model that is no classifier."""
    is_segmenter = type(module).__module__.startswith("torchvision.models.segmentation.")
    return "semantic-segmentation" if is_segmenter else None


def segmentation_steps() -> ImageSteps:
    """Return the preprocessing that all of torchvision's segmentation weights have."""
    from torchvision.models.segmentation import FCN_ResNet50_Weights

    preset = FCN_ResNet50_Weights.DEFAULT.transforms()
    size = preset.resize_size[0], 0
    return ImageSteps(
        ImageSpec(channels=3, resize="shortest", size=size, mean=preset.mean, std=preset.std)
    )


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
