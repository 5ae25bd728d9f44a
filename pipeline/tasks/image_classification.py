"""Images, prepared the way the model's own config says."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from pipeline.core.errors import PipelineError, listing
from pipeline.core.signature import TensorSpec
from pipeline.data.columns import require_column
from pipeline.hooks.faults import kind_of
from pipeline.hooks.registry import Registry
from pipeline.modalities.image import Images
from pipeline.tasks.base import Setting, Task


def _image_in(row: Mapping[str, Any], input_name: str, column: str | None) -> Any:
    """An image, or an array that is already the model's input."""
    if column:
        return row[require_column(row, column, "image_column")]
    if input_name in row:
        return row[input_name]
    images = [name for name, value in row.items() if isinstance(value, Image.Image)]
    if len(images) > 1:
        raise PipelineError(f"data.image_column: name one of {listing(images)}")
    if not images:
        raise PipelineError(
            f"data: the source has no images and no array named after the model's input "
            f"{input_name!r}; it holds {listing(name for name in row if name != 'label')}"
        )
    return row[images[0]]


def labelled_images(rows: Any, setting: Setting) -> Iterator[tuple[Any, Any, Any]]:
    """Each row's content, the image or array in that, and its label."""
    input_name, column = setting.model.names[0], setting.options.image_column
    for row in rows:
        if not isinstance(row, Mapping) and not (isinstance(row, tuple | list) and len(row) == 2):
            raise PipelineError(f"data: expected a dict or (image, label), but got {kind_of(row)}")
        content, label = (row, row.get("label")) if isinstance(row, Mapping) else row
        image = _image_in(content, input_name, column) if isinstance(content, Mapping) else content
        yield content, image, label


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

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        for _, image, label in labelled_images(rows, setting):
            if isinstance(image, Image.Image):
                # An image that a dataset hook opened has not been turned upright yet.
                image = processor(ImageOps.exif_transpose(image))
            yield image, label
