"""Vision transformers."""

from functools import partial
from typing import Any

from pipeline.models.zoo.registry import ModelAttribute, ModelZooRegistry, Pretrained, Untrained

_SIDE = 224
_PATCHES = (_SIDE // 16) ** 2


def _small_vit(class_name: str) -> Any:
    import transformers

    config = transformers.ViTConfig(
        hidden_size=128, intermediate_size=256, num_attention_heads=4, num_hidden_layers=4
    )
    return getattr(transformers, class_name)(config)


def _image() -> dict[str, Any]:
    import torch

    return {"pixel_values": torch.randn(1, 3, _SIDE, _SIDE)}


def _labelled_image() -> dict[str, Any]:
    import torch

    return {**_image(), "labels": torch.zeros(1, dtype=torch.int64)}


def _masked_image() -> dict[str, Any]:
    import torch

    return {**_image(), "bool_masked_pos": torch.rand(1, _PATCHES) < 0.5}


def register(zoo: ModelZooRegistry) -> None:
    def add(name: str, model_fn: Any, data_gen_fn: Any, loss_fn: Any) -> None:
        attribute = ModelAttribute(has_control_flow=True)
        zoo.register(name, model_fn, data_gen_fn, lambda output: output, loss_fn, attribute)

    def small(class_name: str) -> Untrained:
        return Untrained(partial(_small_vit, class_name))

    add("vit-base", Pretrained("google/vit-base-patch16-224"), _labelled_image, lambda y: y.loss)
    add("transformers_vit", small("ViTModel"), _image, lambda y: y.pooler_output.mean())
    add(
        "transformers_vit_for_masked_image_modeling",
        small("ViTForMaskedImageModeling"),
        _masked_image,
        lambda y: y.loss,
    )
    add(
        "transformers_vit_for_image_classification",
        small("ViTForImageClassification"),
        _labelled_image,
        lambda y: y.logits.mean(),
    )
