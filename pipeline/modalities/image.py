"""Images."""

import base64
import io
from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image

from pipeline.modalities.base import Modality, ModelParts, ProcessorCall
from pipeline_runtime.modalities.image import ImageReader
from pipeline_runtime.signature import Signature


class Images(ImageReader, Modality):
    input_role = "image"
    has_builtin_sample = True
    thumbnail_side = 112

    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        import torch

        if model.image_processor:
            shape = model.image_processor(Image.new("RGB", (256, 256))).shape
        else:
            parts = (getattr(model.config, name, None) for name in ("encoder", "vision_config"))
            config = next(filter(None, parts), model.config)
            size = getattr(config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else size
            shape = (getattr(config, "num_channels", 3), *sides)
        return {"pixel_values": torch.randn(1, *shape, generator=random)}

    def processor_call(self, model: Signature, files: Collection[str]) -> ProcessorCall | None:
        if model.names != ["pixel_values"] or "preprocessor_config.json" not in files:
            return None
        samples = '[Image.new("RGB", (256, 256))]'
        samples += f" * {model.fixed_batch}" if (model.fixed_batch or 1) > 1 else ""
        return ProcessorCall("AutoImageProcessor", samples, ("from PIL import Image",))

    def thumbnail(self, sample: np.ndarray) -> str:
        """Return the image as the model saw it, at full contrast, or "" if it is no image."""
        if sample.ndim != 3 or not {sample.shape[0], sample.shape[2]} & {1, 3}:
            return ""
        pixels = np.moveaxis(sample, 0, -1) if sample.shape[0] in (1, 3) else sample
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        pixels = (pixels - pixels.min()) * (255 / max(float(np.ptp(pixels)), 1e-30))
        image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
        image.thumbnail((self.thumbnail_side, self.thumbnail_side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=70)
        return base64.b64encode(file.getvalue()).decode()
