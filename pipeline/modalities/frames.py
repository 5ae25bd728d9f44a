"""Images as detectors and segmenters take them, whose inputs may keep their proportions."""

from typing import Any

from PIL import Image

from pipeline.modalities.base import ModelParts
from pipeline.modalities.image import Images
from pipeline_runtime.preprocessing.frames import PIXEL_MASK, extent
from pipeline_runtime.signature import TensorSpec

_WIDE, _TALL = (256, 128), (128, 256)
# Small, and of unlike sides: the exporter takes equal ones for one axis.
_TRACED = (320, 416)


class Frames(Images):
    thumbnail_side = 256

    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        import torch

        pixels = super().example(model, random)["pixel_values"]
        if _keeps_proportions(model):
            pixels = torch.randn(*pixels.shape[:2], *_TRACED, generator=random)
        process = model.image_processor
        if process and model.takes(PIXEL_MASK) and (extent(process, _WIDE) != (0, 0, 1, 1)).any():
            mask = torch.ones_like(pixels[:, 0], dtype=torch.int64)
            return {"pixel_values": pixels, PIXEL_MASK: mask}
        return {"pixel_values": pixels}

    def input_specs(
        self, specs: tuple[TensorSpec, ...], model: ModelParts
    ) -> tuple[TensorSpec, ...]:
        return with_free_sides(specs) if _keeps_proportions(model) else specs


def with_free_sides(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    return tuple(x.model_copy(update={"shape": (*x.shape[:-2], "height", "width")}) for x in specs)


def _keeps_proportions(model: ModelParts) -> bool:
    process = model.image_processor
    return not process or len({process(Image.new("RGB", x)).shape for x in (_WIDE, _TALL)}) > 1
