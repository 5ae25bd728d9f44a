"""A class for each pixel, scored by the mean intersection over union.

A label is a mask that covers the model's input, at any size. The scores are resized to it, as
``predict`` resizes them to an image.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import AfterValidator, FiniteFloat

from pipeline.data.options import DataOptions
from pipeline.hooks.registry import Registry
from pipeline.modalities.frames import Frames
from pipeline.tasks.base import Task, data_options
from pipeline.tasks.metrics import Metric
from pipeline.tasks.pixels import some_pixels
from pipeline.tasks.scores import Case, Scores, Statistic, objects
from pipeline.tasks.segmentation import labels, outlines, overlap, pictures
from pipeline_runtime.batching import LOGITS, Arrays, Batch
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.image import labelled_images, upright
from pipeline_runtime.predictors.segmentation import Segmenter, as_planes, class_axis, class_map
from pipeline_runtime.preprocessing.placement import covered_box, cut_out
from pipeline_runtime.signature import Role, Signature, TensorSpec

_CLASSES = "kept/classes"
_PADDING = np.iinfo(np.int16).min
_SAME_PROPORTIONS = 0.03
_SHOWN_CLASSES = 4
# A picture has up to this many channels, and a backbone's features have more than that.
_COLOURS, _FEATURES = 4, 255
_RENUMBERED_GAIN = 0.1
# A renumbering scores well if it goes this share of the way from guessing to a perfect score.
_RENUMBERED_SKILL = 0.25


@Registry.register_task("semantic-segmentation")
class SemanticSegmentation(Segmenter, Task):
    modality = Frames()
    metrics = (
        Metric(name="miou", title="mIoU", is_percentage=True, style=".2f"),
        Metric(name="pixel_accuracy", title="Pixel accuracy", is_percentage=True, style=".2f"),
    )
    role: Role = "pixel_scores"
    label_rule = labels.MASKS
    hub_task = "semantic-segmentation"
    has_named_classes = True
    optimum = "ORTModelForSemanticSegmentation", LOGITS
    hook_result = "a map of classes, or of each class's scores", 4
    kept_beside = (_CLASSES,)
    predicts_class = False
    image_data = "a folder with images/ and masks/, or with COCO annotations"
    stored_types = (
        Annotated[str, AfterValidator(pictures.checked_grid)],
        list[int],
        Annotated[list[FiniteFloat], AfterValidator(overlap.checked_row)],
    )

    def fits_folder(self, folder: Path, config: Mapping[str, Any]) -> bool:
        return any(map(self.fits_class, config.get("architectures") or ()))

    def fits_class(self, name: str) -> bool:
        return name.endswith("ForSemanticSegmentation")

    def could_fit(self, model: Signature) -> bool:
        return bool(model.map_shape)

    def fits_rows(self, rows: Any, model: Signature, options: DataOptions) -> bool:
        if outlines.has_outlines(columns := getattr(rows, "features", {})):
            count, categories = model.class_count or 0, len(outlines.categories_in(columns))
            is_named = bool(model.class_names or options.label_map)
            is_likely = is_named or _COLOURS < count <= _FEATURES or count - categories in (0, 1)
            return is_likely and (len(model.map_shape) == 3 or model.gives_integers)
        masks = [_split_off_mask(row, model, options)[1] for row in rows]
        return labels.are_masks(masks, model)

    def hub_tag(self, model: Signature | None, hints: str) -> str | None:
        return "image-segmentation"

    def outputs(self, result: Any) -> dict[str, Any]:
        return {LOGITS: result[LOGITS]}

    def complete(self, model: Signature) -> Signature:
        count, names, shape = model.class_count, model.class_names, model.map_shape
        if shape and not model.gives_integers:
            channels = shape[class_axis(shape, model.inputs[0].shape)] if len(shape) == 3 else 1
            count = channels if isinstance(channels, int) else count
        count = count or len(names or ()) or None
        # One channel is the foreground, and the rest is the background.
        if count == 1:
            count, names = 2, ("background", *names) if names and len(names) == 1 else names
        names = names if names and len(names) == count else None
        model = model.model_copy(update={"class_count": count, "class_names": names})
        return super().complete(model)

    def role_of(self, output: TensorSpec, model: Signature, has_labels: bool) -> Role:
        shape = output.shape
        is_single = len(shape) == 3 or (
            len(shape) == 4 and shape[class_axis(shape, model.inputs[0].shape)] == 1
        )
        return "label_scores" if is_single else self.role

    def source(self, found: Any, ignored: set[Path]) -> Any:
        from pipeline.data.sources.coco import with_annotations
        from pipeline.data.sources.mask_folder import with_masks

        return with_masks(with_annotations(found, ignored, has_outlines=True), ignored)

    def refuse_unread_labels(self, folder: Path) -> None:
        from pipeline.data.sources.mask_folder import refuse_unread_masks

        refuse_unread_masks(folder)

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        model, options = setting.model, data_options(setting)
        name = model.names[0]
        for row in rows:
            content, mask = _split_off_mask(row, model, options)
            mask = None if options.labels == "none" else labels.in_named_colours(mask, options)
            ((content, image, _),) = labelled_images([content], setting)
            if not isinstance(image, Image.Image):
                yield {**(content if isinstance(content, Mapping) else {}), name: image}, mask
                continue
            file, image = getattr(image, "filename", ""), upright(image)
            inputs = processor(image)
            if mask is not None:
                mask = labels.as_numbers(mask, model)
                is_own = options.label_offset is not None or options.label_map
                if model.reduces_labels and not (is_own or outlines.DRAWN in row):
                    steps = ((n + 1, n) for n in range(labels.class_limit(model)))
                    labels.require_clear_ignore_index(steps, model, options)
                    mask = _reduced(mask, labels.void(model))
                mask = _over_input(mask, covered_box(processor, name, image.size), image, file)
            yield inputs, mask

    def reduced(self, kept: Arrays, batch: Batch) -> Arrays:
        """Keep the scores of a few pixels, and the classes of all at the size of the mask."""
        ((name, planes),) = kept.items()
        sizes = [planes.shape[2:] if mask is None else mask.shape for mask in batch.labels]
        classes = np.full((len(planes), *np.max(sizes, axis=0)), _PADDING, np.int16)
        for padded, own, (height, width) in zip(classes, planes, sizes, strict=True):
            padded[:height, :width] = class_map(own, (height, width))
        return {name: some_pixels(planes), _CLASSES: classes}

    def thinned(self, output: np.ndarray, batch: Batch) -> np.ndarray:
        is_map = output.ndim in (3, 4) and len(output) == len(batch.labels) and output.size
        return some_pixels(as_planes(output, batch)) if is_map else output

    def dense_pairs(self, batches: Iterable[Batch]) -> Iterator[tuple[Any, Any]]:
        for batch in batches:
            for padded, mask in zip(batch.arrays[_CLASSES], batch.labels, strict=True):
                height, width = ((line != _PADDING).sum() for line in (padded[:, 0], padded[0]))
                yield padded[:height, :width].astype(np.int32), mask

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        count, rows = labels.class_limit(model), []
        cases: list[Case] = []
        total = np.zeros((count, count), np.int64)
        for said, label in self.dense_pairs(batches):
            present = None
            if label is not None:
                counts = _confusion(said, np.asarray(label), model)
                total += counts
                rows.append(overlap.evidence(counts, model.ignore_index))
                present = np.flatnonzero(counts.any(axis=1)).tolist()
            cases.append(Case((len(cases),), pictures.as_grid(said), present))
        if not rows:
            return Scores(cases=cases)
        table, sizes = objects(rows), total.sum(axis=1)
        miou = self.main_statistic(table)
        statistics = {"miou": miou, "pixel_accuracy": overlap.pixel_accuracy(table)}
        classes = np.count_nonzero(sizes)
        chance, doubt = sizes.max() / max(sizes.sum() * classes, 1), None
        if classes < 2:
            doubt = "every labelled pixel has the same class"
        elif (best := overlap.best_renumbered(total)) > _RENUMBERED_GAIN + 2 * _own_mean(total):
            doubt = (
                f"the masks' classes look renumbered: in another order, mIoU would be {best:.1%}. "
                "Check data.label_offset and data.label_map"
                if best > chance + _RENUMBERED_SKILL * (1 - chance)
                else f"fp32 hardly matches the masks. No order of the classes lifts mIoU over "
                f"{best:.1%}. Check the weights, the preprocessing and the masks"
            )
        return Scores(None, statistics, None, cases, chance, doubt)

    def score_together(
        self, reference: Iterable[Batch], final: Iterable[Batch]
    ) -> dict[str, Statistic]:
        sides = ((said for said, _ in self.dense_pairs(side)) for side in (reference, final))
        return {"agreement": overlap.share(overlap.agreement(zip(*sides, strict=True)))}

    def main_statistic(self, table: np.ndarray) -> Statistic:
        return overlap.MeanIou(table)

    def class_ious(self, table: np.ndarray) -> dict[int, float]:
        return overlap.MeanIou(table).by_class(np.arange(len(table)))

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> np.ndarray:
        grids = (map(pictures.from_grid, side) for side in (before, after))
        return overlap.agreement(zip(*grids, strict=True))

    def distance(self, before: Any, after: Any) -> float:
        return float(np.mean(pictures.from_grid(before) != pictures.from_grid(after)))

    def overlay(self, before: Any, after: Any) -> str:
        old, new = (pictures.from_grid(x) if isinstance(x, str) else x for x in (before, after))
        return pictures.overlay(old != new, self.modality.thumbnail_side)

    def class_names(self, model: Signature, parts: Any, used: list[int]) -> dict[int, str]:
        """Name them all, since a packed prediction does not show which it has."""
        return dict(enumerate(model.class_names or ()))

    def show(self, value: Any, class_names: Mapping[int, str]) -> str:
        def name(number: int) -> str:
            return class_names.get(number, f"class {number}")

        if isinstance(value, list):
            more = len(value) - _SHOWN_CLASSES
            names = [*map(name, value[:_SHOWN_CLASSES]), *[f"{more} more"] * (more > 0)]
            return ", ".join(names) or "nothing"
        grid = pictures.from_grid(value)
        classes, counts = np.unique(grid, return_counts=True)
        largest = np.argsort(-counts, kind="stable")[:_SHOWN_CLASSES]
        return ", ".join(f"{name(int(classes[i]))} {counts[i] / grid.size:.0%}" for i in largest)


def _split_off_mask(row: Any, model: Signature, options: DataOptions) -> tuple[Any, Any]:
    """Return a row without its mask, and the mask."""
    if not isinstance(row, Mapping):
        return row, row[1] if isinstance(row, tuple | list) and len(row) == 2 else None
    column = labels.mask_column(row, model, options)
    hidden = (column, "label", outlines.DRAWN)
    return {name: cell for name, cell in row.items() if name not in hidden}, row.get(column)


def _reduced(mask: np.ndarray, void: int) -> np.ndarray:
    """Count the classes from 0 and ignore what was 0, as transformers' ``do_reduce_labels``."""
    mask = mask.astype(np.int32)
    return np.where((mask == 0) | (mask == void), void, mask - (mask > 0))


def _over_input(mask: Any, box: Sequence[int], image: Image.Image, file: str) -> Any:
    """Crop and pad a mask as its image was. It may be a scaled copy, but not a turned one."""
    if np.ndim(mask) != 2:
        return mask
    across, down = np.divide(mask.shape[::-1], image.size)
    if abs(across / down - 1) > _SAME_PROPORTIONS:
        raise PipelineError(
            f"data: the image {file} is {image.width} × {image.height} when upright, but its mask "
            f"is {mask.shape[1]} × {mask.shape[0]}"
        )
    left, top, right, bottom = np.rint(np.multiply(box, [across, down] * 2)).astype(int).tolist()
    signed = mask.astype(np.promote_types(mask.dtype, np.int8))
    return cut_out(signed, (left, top, right, bottom), -1)


def _confusion(said: np.ndarray, mask: np.ndarray, model: Signature) -> np.ndarray:
    count = labels.class_limit(model)
    if not 0 <= said.min() <= said.max() < count:
        raise PipelineError(
            f"the model gives classes from {said.min()} to {said.max()}, but {count} were "
            "expected, counted from 0. List them as id2label in a config.json beside it"
        )
    is_labelled = (mask >= 0) & (mask < count) & (mask != model.ignore_index)
    return overlap.confusion(said[is_labelled], mask[is_labelled].astype(np.int64), count)


def _own_mean(counts: np.ndarray) -> float:
    """Return the mean IoU over the classes that the masks have."""
    both, sizes = counts.diagonal(), counts.sum(axis=1)
    return float((both / (sizes + counts.sum(axis=0) - both).clip(1))[sizes > 0].mean())
