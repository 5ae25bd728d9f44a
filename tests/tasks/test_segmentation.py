"""Semantic segmentation, against scikit-learn's IoU and the libraries' own resizing."""

import base64
import io
import json
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pipeline
import pipeline_runtime
from benchmarks.shapes import UNet, batch, picture, train
from pipeline import PipelineError
from pipeline.data.sources.mask_folder import with_masks
from pipeline.data.sources.source import Source
from pipeline.tasks.segmentation.outlines import _inside
from pipeline.tasks.segmentation.overlap import MeanIou, confusion, evidence
from pipeline_runtime.predictors.segmentation import class_map
from pipeline_runtime.preprocessing.images import ImageSteps
from pipeline_runtime.preprocessing.placement import covered_box
from pipeline_runtime.preprocessing.specs import ImageSpec

TASK = "semantic-segmentation"
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)
NAMES = ["background", "red", "green", "blue"]
SHIFTING = """
import numpy as np, onnx
from pipeline import Registry

@Registry.register_pass
def shift(model, by):
    bias = next(x for x in model.graph.initializer if x.name == "bias")
    values = onnx.numpy_helper.to_array(bias) + np.float32(by)
    bias.CopyFrom(onnx.numpy_helper.from_array(values, "bias"))
"""


@pytest.fixture
def run(tmp_path, shared_cache):
    def run(model, data, **overrides):
        quick = {"passes": ["export"], "latency.runs": 1, "report.diagnose": "never"}
        # With other data to calibrate on, every sample is evaluated.
        quick |= {"data.calibration.data": {"made_up": {}}} if "passes" not in overrides else {}
        recipe = model if isinstance(model, nn.Module) else {"model": str(model)}
        places = {"output": overrides.pop("output", tmp_path / "out"), "cache": shared_cache}
        baseline = overrides.pop("baseline", None)
        return pipeline.run(
            recipe, data=data, overrides=quick | overrides, baseline=baseline, **places
        )

    return run


def miou(report, stage=0):
    return report.stages[stage].metrics["miou"].value


def reference(said, meant, ignored=255, average="macro"):
    said, meant = (np.concatenate([np.ravel(x) for x in side]) for side in (said, meant))
    kept = (meant != ignored) & (said >= 0)
    classes = sorted({*said[kept], *meant[kept]} - {ignored})
    return jaccard_score(meant[kept], said[kept], labels=classes, average=average)


def by_colour(folder, classes=4, tail="", output=None, names=None, **processor):
    """Saves a model that tells red, green and blue from black, at half the input's size."""
    folder.mkdir()
    output = output or f"float[batch, {classes}, 16, 16]"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float[batch, 3, 32, 32] pixel_values) => ({output} y) {{
            small = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(pixel_values)
            logits = Conv(small, weight, bias)  y = {tail or "Identity"}(logits)
        }}""")
    weight = {1: [[8, 8, 8]], 2: [[0, 0, 0], [8, 8, 8]], 4: 8 * np.eye(4)[:, 1:]}[classes]
    for name, x in {
        "weight": np.reshape(weight, (classes, 3, 1, 1)),
        "bias": {1: [-4], 2: [4, 0], 4: [4, 0, 0, 0]}[classes],
    }.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(x), name))
    onnx.save(model, folder / "model.onnx")
    settings = {"image_processor_type": "SegformerImageProcessor", "do_normalize": False}
    settings |= {"size": {"height": 32, "width": 32}} | processor
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    if names:
        (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    return folder


@pytest.fixture(scope="module")
def masks():
    random = np.random.default_rng(0)
    return [np.asarray(picture(random, (48 + n % 3 * 8, 40))[1]) for n in range(40)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("segmenters")
    return {n: by_colour(root / str(n), n, names=NAMES if n == 4 else None) for n in (1, 2, 4)}


def saved(root, masks, write=Image.fromarray, image="images/{}.png", mask="masks/{}.png"):
    for number, own in enumerate(masks):
        for pattern, content in ((image, Image.fromarray(COLOURS[own])), (mask, write(own))):
            (file := root / pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
            content.save(file)
    return root


def predicted(out, masks):
    return pipeline_runtime.load(out).predict([Image.fromarray(COLOURS[x]) for x in masks])


def with_palette(mask, palette=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(np.uint8(palette).tobytes().ljust(768, b"\0"))
    return image


@pytest.mark.parametrize("size", [(7, 9), (28, 36), (45, 31), (4, 5)])
@pytest.mark.parametrize("classes", [1, 5])
def test_scores_are_resized_as_torch_does(size, classes):
    scores = torch.randn(1, classes, 7, 9, generator=torch.Generator().manual_seed(0))
    resized = nn.functional.interpolate(scores, size, mode="bilinear")[0]
    expected = resized.argmax(0) if classes > 1 else resized[0] > 0
    np.testing.assert_array_equal(class_map(scores[0].numpy(), size), expected)


def test_a_sigmoid_that_rounds_to_more_than_one_still_gives_chances():
    # ONNX Runtime's does so for some logits near 18.
    chances = np.float32([[[0.01, 0.4, 0.6, np.nextafter(np.float32(1), 2)]]])
    assert class_map(chances, (1, 4)).tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("steps", "size", "box"),
    [
        ({"resize": "stretch", "size": (512, 512)}, (2048, 1024), (0, 0, 2048, 1024)),
        # At these sizes one ramp's errors of rounding would add up.
        ({"resize": "stretch", "size": (512, 512)}, (256, 256), (0, 0, 256, 256)),
        ({"resize": "stretch", "size": (256, 256)}, (255, 257), (0, 0, 255, 257)),
        ({"resize": "stretch", "size": (64, 64)}, (9, 7), (0, 0, 9, 7)),
        ({"resize": "shortest", "size": (520, 0)}, (427, 640), (0, 0, 427, 640)),
        (
            {"resize": "shortest", "size": (100, 0), "crop": (80, 80)},
            (300, 200),
            (70, 20, 230, 180),
        ),
        # A narrow crop sees little of the ramp, and is placed only to half of its own pixel.
        (
            {"resize": "shortest", "size": (100, 0), "crop": (80, 80)},
            (600, 200),
            pytest.approx((220, 20, 380, 180), abs=1),
        ),
        ({"resize": "letterbox", "size": (64, 64)}, (128, 64), (0, -32, 128, 96)),
        ({"resize": "within", "size": (64, 64), "pad": (64, 64)}, (64, 128), (0, 0, 128, 128)),
    ],
)
def test_the_box_that_an_input_covers(steps, size, box):
    process = ImageSteps(ImageSpec(channels=3, mean=(0.4,), std=(0.2,), **steps))
    assert covered_box(lambda image: {"x": process(image)}, "x", size) == box


def test_preprocessing_that_turns_images_is_refused():
    def mirrored(image):
        return {"x": np.asarray(image)[:, ::-1]}

    with pytest.raises(PipelineError, match="a mask cannot be laid over it"):
        covered_box(mirrored, "x", (40, 30))


def test_a_folder_is_scored_as_the_reference_does_and_predict_agrees(run, models, masks, tmp_path):
    def with_a_void(mask):
        return np.where(np.arange(len(mask))[:, None] < 5, 255, mask).astype(np.uint8)

    data = saved(tmp_path / "data", masks, lambda mask: with_palette(with_a_void(mask)))
    report = run(models[4], data, **{"data.batch_size": 4})
    assert (report.task, report.verdict) == ("semantic-segmentation", "pass")
    said, meant = predicted(tmp_path / "out", masks), [*map(with_a_void, masks)]
    assert [x.shape for x in said] == [x.shape for x in masks]
    assert 0.6 < miou(report) == pytest.approx(reference(said, meant), abs=1e-12)
    ious = {x.name: x.before for x in report.differences.ious}
    assert ious == pytest.approx(
        dict(zip(NAMES, reference(said, meant, average=None), strict=True))
    )
    assert "| green |" in (tmp_path / "out/report.md").read_text()


def grey_palette(mask):
    return with_palette(3 - mask, np.repeat([3, 2, 1, 0], 3))


HEX = {"#ff0000": "red", "#00FF00": 2, "#0000ff": "blue"}
FORMS = {
    "grey": {},
    "16 bits": {"write": lambda x: Image.fromarray(x.astype(np.uint16))},
    "grey as RGB": {"write": lambda x: Image.fromarray(x).convert("RGB")},
    "a palette of greys": {"write": grey_palette},
    "colours": {"write": lambda x: Image.fromarray(COLOURS[x]), "data.label_map": HEX},
    "from one": {"write": lambda x: Image.fromarray(x + 1), "data.label_offset": -1},
    "suffix": {"image": "{}.png", "mask": "{}_mask.png"},
    "ADE20K": {"image": "images/val/{}.png", "mask": "annotations/val/{}.png"},
    "Carvana": {"image": "val/{}.png", "mask": "val_masks/{}_mask.gif"},
    "VOC": {"image": "JPEGImages/{}.png", "mask": "SegmentationClass/{}.png"},
    "Cityscapes": {
        "image": "leftImg8bit/val/ulm/{}_leftImg8bit.png",
        "mask": "gtFine/val/ulm/{}_gtFine_labelTrainIds.png",
    },
    "colours in an optimizer's palette": {
        "write": lambda x: Image.fromarray(COLOURS[x]).quantize(4),
        "data.label_map": HEX,
    },
    "a suffix twice": {"image": "Images/{}.PNG", "mask": "Ground Truth/{}.png.png"},
}


@pytest.fixture(scope="module")
def expected(models, masks):
    import onnxruntime as ort

    process = ImageSteps(ImageSpec(channels=3, resize="stretch", size=(32, 32)))

    def said(classes, mask):
        pixels = process(Image.fromarray(COLOURS[mask]))[None]
        (logits,) = sessions[classes].run(None, {"pixel_values": pixels})
        resized = nn.functional.interpolate(torch.tensor(logits), mask.shape, mode="bilinear")
        return resized[0].argmax(0).numpy()

    sessions = {n: ort.InferenceSession(models[n] / "model.onnx") for n in (2, 4)}
    return {
        n: pytest.approx(
            reference([said(n, x) for x in masks], [x.clip(0, n - 1) for x in masks]), abs=2e-3
        )
        for n in sessions
    }


@pytest.mark.parametrize(
    "form", [pytest.param(x, marks=[pytest.mark.slow] * (n % 3 > 0)) for n, x in enumerate(FORMS)]
)
def test_masks_as_people_save_them(form, run, models, masks, expected, tmp_path):
    options = {k: x for k, x in FORMS[form].items() if "." in k}
    data = saved(tmp_path / "d", masks, **{k: x for k, x in FORMS[form].items() if "." not in k})
    assert miou(run(models[4], data, **options)) == expected[4]


BINARY = {
    "0 and 255": {"write": lambda x: Image.fromarray((x > 0) * np.uint8(255))},
    "one bit": {"write": lambda x: Image.fromarray(x > 0)},
    "red": {"write": lambda x: Image.fromarray(COLOURS[x.clip(0, 1)])},
    "JPEG": {"write": lambda x: Image.fromarray((x > 0) * np.uint8(255)), "mask": "masks/{}.jpg"},
}


@pytest.mark.parametrize(("form", "channels"), [*zip(BINARY, (1, 2, 2, 1), strict=True)])
def test_a_foreground_in_any_form(form, channels, run, models, masks, expected, tmp_path):
    assert miou(run(models[channels], saved(tmp_path / "d", masks, **BINARY[form]))) == expected[2]


def test_255_is_ignored_beside_a_class_1_even_in_a_mask_without_it(run, models, masks, tmp_path):
    meant = [np.uint8([0, 1, 1, 255] if n else [0, 255, 255, 255])[x] for n, x in enumerate(masks)]
    files = iter(meant)
    report = run(models[1], saved(tmp_path / "d", masks, lambda _: Image.fromarray(next(files))))
    assert miou(report) == pytest.approx(reference(predicted(tmp_path / "out", masks), meant))


def test_an_ignored_class(run, models, masks, tmp_path):
    report = run(models[4], saved(tmp_path / "d", masks), **{"data.ignore_index": 0})
    assert miou(report) == pytest.approx(reference(predicted(tmp_path / "out", masks), masks, 0))


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ({}, {"data.label_offset": -1}),
        ({}, {"data.label_map": {str(n + 1): n for n in range(4)}}),
        ({"reduce_labels": True}, {}),
    ],
)
def test_an_ignored_number_does_not_hide_the_class_that_takes_it(
    processor, options, run, masks, tmp_path
):
    model = by_colour(tmp_path / "m", **processor)
    data = saved(tmp_path / "d", masks[:4], lambda x: Image.fromarray(x + 1))
    with pytest.raises(PipelineError, match="the masks' 0, or the class 0 that their 1 becomes"):
        run(model, data, **options, **{"data.ignore_index": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tail", "output", "classes"),
    [
        ("ArgMax<axis=1, keepdims=0>", "int64[batch, 16, 16]", 4),
        ("Softmax<axis=1>", None, 4),
        ("Sigmoid", None, 1),
    ],
)
def test_a_graph_may_end_in_classes_or_chances(tail, output, classes, run, masks, tmp_path):
    meant = [x.clip(0, max(classes - 1, 1)) for x in masks]
    report = run(by_colour(tmp_path / "m", classes, tail, output), saved(tmp_path / "d", meant))
    assert report.verdict == "pass"
    assert 0.7 < miou(report) == pytest.approx(reference(predicted(tmp_path / "out", meant), meant))


def test_a_processor_that_reduces_labels(run, masks, expected, tmp_path):
    model = by_colour(tmp_path / "m", reduce_labels=True)
    data = saved(tmp_path / "d", masks, lambda x: Image.fromarray(x + 1))
    assert miou(run(model, data)) == expected[4]
    # These are reduced already.
    data = saved(tmp_path / "e", masks)
    wrong = run(model, data)
    assert wrong.verdict == "inconclusive" and "look renumbered" in wrong.summary
    assert miou(run(model, data, **{"data.label_offset": 0})) == expected[4]


def test_a_model_that_gives_one_wrong_class_is_not_told_of_renumbering(run, masks, tmp_path):
    model = by_colour(tmp_path / "m", do_normalize=True, image_mean=[9] * 3, image_std=[1] * 3)
    report = run(model, saved(tmp_path / "d", masks, lambda x: Image.fromarray(3 - x)))
    assert report.verdict == "inconclusive"
    assert "hardly matches" in report.summary and "renumbered" not in report.summary


def test_a_mask_is_cropped_with_its_image(run, masks, tmp_path):
    crop = {"do_center_crop": True, "crop_size": {"height": 32, "width": 32}}
    kind = {"image_processor_type": "MobileNetV2ImageProcessor", "size": {"shortest_edge": 40}}
    report = run(by_colour(tmp_path / "m", **crop, **kind), saved(tmp_path / "d", masks))
    said = predicted(tmp_path / "out", masks)
    assert (said[0][4:36, 8:40] >= 0).all() and (said[0] >= 0).sum() == 32**2
    assert 0.8 < miou(report) == pytest.approx(reference(said, masks))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (
            {"write": lambda x: Image.fromarray(x * 60)},
            "hold '60', '120', '180', but the model has 4",
        ),
        ({"write": lambda x: Image.fromarray(COLOURS[x])}, "hold '#0000ff', '#00ff00'"),
        ({"write": lambda x: Image.fromarray(x.T)}, "when upright, but its mask is 40 × "),
        ({"mask": "masks/m{}.png"}, "no mask, such as .* has the name of an image"),
    ],
)
def test_masks_that_do_not_fit_are_refused(form, message, run, models, masks, tmp_path):
    with pytest.raises(PipelineError, match=message):
        run(models[4], saved(tmp_path / "d", masks[:4], **form))


@pytest.mark.parametrize("layout", ["val/{}", "{}/val"])
def test_masks_beside_the_source_are_not_overlooked(layout, run, models, masks, tmp_path):
    images, own = map(layout.format, ("images", "masks"))
    data = saved(tmp_path / "d", masks[:4], image=images + "/{}.png", mask=own + "/{}.png")
    with pytest.raises(PipelineError, match=r"lie outside data\.source\. Name the folder"):
        run(models[4], data / images, task=TASK)
    report = run(models[4], data / images, task=TASK, **{"data.labels": "none"})
    assert "mIoU was not measured" in report.summary


def test_masks_in_numpy_files_are_refused(run, models, masks, tmp_path):
    for file in [*saved(tmp_path / "d", masks[:4]).glob("masks/*")]:
        np.save(file.with_suffix(".npy"), masks[int(file.stem)])
        file.unlink()
    with pytest.raises(PipelineError, match=r"0\.npy, are NumPy files"):
        run(models[4], tmp_path / "d", task=TASK)


def test_a_value_that_the_map_leaves_out_does_not_join_a_class(run, models, masks, tmp_path):
    # As in Cityscapes' colours, black has no label.
    data = saved(tmp_path / "d", masks, lambda x: Image.fromarray(COLOURS[x]))
    colours = {"#ff0000": 0, "#00ff00": 2, "#0000ff": 3}
    with pytest.raises(PipelineError, match="does not list the masks' '0'"):
        run(models[4], data, **{"data.label_map": colours})
    report = run(models[4], data, **{"data.label_map": colours | {"#000000": 255}})
    meant = [np.uint8([255, 0, 2, 3])[x] for x in masks]
    assert miou(report) == pytest.approx(reference(predicted(tmp_path / "out", masks), meant))


def test_colours_are_refused_for_masks_that_hold_numbers(run, models, masks, tmp_path):
    with pytest.raises(PipelineError, match="names colours, but the masks hold numbers"):
        run(models[4], saved(tmp_path / "d", masks[:4]), **{"data.label_map": HEX})


def test_splits_come_from_lists_and_leave_out_images_without_masks(masks, tmp_path):
    def names(root):
        splits = with_masks(Source(str(root), "", None), set()).open(tmp_path)
        files = {name: split.labels("image").values for name, split in splits.items()}
        return {name: [x["path"][-5] for x in own] for name, own in files.items()}, splits

    voc = saved(tmp_path / "voc", masks[:4], **FORMS["VOC"])
    saved(voc, masks[:5], image="JPEGImages/{}.png", mask="SegmentationObject/{}.png")
    (lists := voc / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("0\r\n2\r\n", "utf-8-sig")
    (lists / "val.txt").write_text("1\n3\n4")
    found, splits = names(voc)
    assert (found["train"], found["val"]) == (["0", "2"], ["1", "3"])
    assert splits["val"].notes == ["Images without a mask were left out, 1 in all: '4.png'."]
    contest = saved(tmp_path / "c", masks[:2], image="train/{}.png", mask="train_masks/{}.png")
    saved(contest, masks[:2], image="test/{}.png", mask="../unused/{}.png")
    assert names(contest)[0] == {"train": ["0", "1"]}


def test_coco_polygons(run, models, tmp_path):
    random, boxes, meant = np.random.default_rng(0), [], []
    for number in range(32):
        meant.append(mask := np.zeros((40, 48), np.uint8))
        for kind, left in ((1 + number % 3, 2), (1 + number // 3 % 3, 26)):
            top, right, bottom = (
                int(x) for x in random.integers((0, left + 8, 20), (10, left + 20, 40))
            )
            mask[top:bottom, left:right] = kind
            outline = [[left, top, right, top, right, bottom, left, bottom]]
            boxes.append({"image_id": number, "category_id": 9 - kind, "segmentation": outline})
    data = saved(tmp_path / "d", meant, mask="../unused/{}.png")
    content = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(32)],
        "categories": [{"id": 9 - n, "name": NAMES[n].title()} for n in (1, 2, 3)],
        "annotations": boxes,
    }
    (data / "instances.json").write_text(json.dumps(content))
    report = run(models[4], data)
    assert 0.8 < miou(report) == pytest.approx(reference(predicted(tmp_path / "out", meant), meant))
    content["categories"][0]["name"] = "rot"
    (data / "instances.json").write_text(json.dumps(content))
    with pytest.raises(PipelineError, match="cannot match the categories 'rot'"):
        run(models[4], data)


def test_both_forms_of_run_lengths():
    mask = np.zeros((40, 6), bool)
    mask[3:39, 1] = mask[5:8, 2] = mask[:2, 4] = True
    for counts in ([43, 36, 6, 3, 72, 2, 78], "[1T16oNR2O6"):
        np.testing.assert_array_equal(_inside({"counts": counts, "size": [40, 6]}, (40, 6)), mask)


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_lost_class_fails_and_the_gallery_shows_where(is_labelled, run, models, masks, tmp_path):
    data, script = saved(tmp_path / "d", masks), tmp_path / "shift.py"
    script.write_text(SHIFTING)
    settings = {"task": "semantic-segmentation", "data.labels": "auto" if is_labelled else "none"}
    old = run(models[4], data, output=tmp_path / "old", **settings)
    settings |= {"user_script": str(script), "passes": [{"shift": {"by": [0, 0, 0, -4.5]}}]}
    new = run(models[4], data, baseline=tmp_path / "old", **settings)
    assert (old.verdict, new.own_verdict, new.baseline.verdict) == ("pass", "fail", "fail")
    assert pipeline.compare(tmp_path / "old", tmp_path / "out").regressed
    assert [x.name for x in new.differences.ious if not x.after] == ["blue"] * is_labelled
    preview = json.loads((tmp_path / "out/previews.json").read_text())[new.differences.flips[0].key]
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(preview["changed_pixels"]))))
    if is_labelled:
        mask = masks[int(preview["caption"].removesuffix(".png"))]
        np.testing.assert_array_equal(shown, predicted(tmp_path / "old", [mask])[0] == 3)
    assert shown.any() and preview["changed_pixels"] in (tmp_path / "out/report.html").read_text()


def test_a_stray_class_that_vanishes_hides_no_loss_of_the_others(run, models, masks, tmp_path):
    # The masks know no blue, so its IoU of 0 lowers fp32's mean, and not the final model's.
    data = saved(tmp_path / "d", masks, lambda x: Image.fromarray(x % 3))
    (script := tmp_path / "shift.py").write_text(SHIFTING)
    passes = [{"shift": {"by": [0, -1.8, -1.8, -4.5]}}]
    report = run(models[4], data, user_script=str(script), passes=passes)
    lost = sum(x.before - x.after for x in report.differences.ious if x.name != "blue")
    assert miou(report, -1) > miou(report) and lost > 0.1
    assert (report.goals[0].verdict, report.goals[0].measured.value) == (
        "fail",
        pytest.approx(lost / 4),
    )


def test_a_stray_class_that_appears_costs_what_it_costs_the_mean():
    mask = np.arange(100) % 2
    rows = (evidence(confusion(said, mask, 3), None) for said in (mask, np.r_[2, mask[1:]]))
    before, after = (MeanIou(row[np.newaxis]) for row in rows)
    assert before.fall_to(after, np.arange(1)) == pytest.approx(1 - (0.98 + 1 + 0) / 3)


def test_init_predict_and_package(cli, models, masks, tmp_path):
    data = saved(tmp_path / "d", masks)
    assert cli("init", models[4], "--data", data, "--output", "r.yaml")[0] == 0
    assert "task: semantic-segmentation" in (tmp_path / "r.yaml").read_text()
    assert cli("run", "r.yaml", "--output", "out", "--set", "latency.runs=1")[0] == 0
    assert cli("package", "out", "--output", "packed")[0] == 0
    assert 'pipeline_tag: "image-segmentation"' in (tmp_path / "packed/README.md").read_text()
    (result,) = json.loads(cli("predict", "packed", data / "images/0.png", "--json")[1])
    assert np.mean(result == masks[0]) > 0.9
    assert "background" in cli("predict", "packed", data / "images/0.png")[1]


@pytest.fixture(scope="module")
def unet():
    torch.manual_seed(0)
    return train(UNet(4, (8, 16)), 40, 32, 2e-2)


class Foreground(nn.Module):
    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, x):
        logits = self.unet(x)
        return logits[:, 1:].amax(1, keepdim=True) - logits[:, :1]


def test_a_live_unet_is_judged_by_its_masks(run, unet, tmp_path):
    images, meant = batch(np.random.default_rng(1), 120, 32)
    meant[:, :3] = -100
    data = {"train": DataLoader(TensorDataset(images[:20], meant[:20]), 4)}
    data["val"] = DataLoader(TensorDataset(images[20:], meant[20:]), 8, shuffle=True)
    report = run(unet, data, passes=["quantize"])
    said = unet(images[20:]).argmax(1)
    assert miou(report) == pytest.approx(reference(said, meant[20:], -100), abs=1e-4)
    assert report.goals[0].name == "max_drop" and abs(report.goals[0].measured.value) < 0.01
    (result,) = pipeline_runtime.load(tmp_path / "out").predict([images[20].numpy()])
    assert result.shape == (32, 32) and np.mean(result == said[0].numpy()) > 0.95


class RoundsOtherwise(nn.Module):
    def forward(self, images):
        return (
            images + torch.tensor([0, 0 if torch.compiler.is_exporting() else 1e-6])[:, None, None]
        )


@pytest.mark.parametrize("tied", [1, pytest.param(128, marks=pytest.mark.slow)])
def test_only_more_than_a_few_tied_pixels_set_the_export_apart_from_pytorch(tied, run):
    meant = torch.randint(2, (4, 128, 128), generator=torch.Generator().manual_seed(0))
    images = torch.stack([1.0 - meant, 1.0 * meant], 1)
    images[:, :, 0, :tied] = 0.5
    report = run(RoundsOtherwise(), TensorDataset(images, meant), task="semantic-segmentation")
    assert any("differs from PyTorch" in x for x in report.warnings) == (tied > 1)


LOADERS = {
    "floats in a dict": lambda x, y: {"name": "a", "image": x, "mask": y[None].float()},
    "a class beside it": lambda x, y: (x, 3, y),
    "a picture": lambda x, y: (x, Image.fromarray(y.numpy())),
    "soft edges": lambda x, y: {"x": x, "lesion": (y + torch.rand(32, 32) / 100) / 1.01},
}


@pytest.mark.parametrize(
    "form", [pytest.param(x, marks=[pytest.mark.slow] * bool(n)) for n, x in enumerate(LOADERS)]
)
def test_a_single_channel_with_masks_from_any_loader(form, run, unet):
    images, meant = batch(np.random.default_rng(1), 40, 32)
    model, rows = Foreground(unet), [*map(LOADERS[form], images, meant > 0)]
    report = run(model, {"train": rows[:2], "val": rows})
    assert miou(report) == pytest.approx(reference(model(images) > 0, (meant > 0).long()), abs=1e-4)


@pytest.mark.slow
def test_a_model_that_gives_pictures_is_no_segmenter(run):
    images = torch.rand(40, 3, 8, 8)
    report = run(nn.Conv2d(3, 3, 1), TensorDataset(images, images.flip(1)))
    assert report.task == "image-classification" and "were not used" in report.warnings[0]


@pytest.mark.slow
def test_a_segformer_folder(run, masks, tmp_path):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_attention_heads": [1, 2]}
    sizes |= {"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    config = hf.SegformerConfig(num_encoder_blocks=2, num_labels=4, decoder_hidden_size=32, **sizes)
    model = train(hf.SegformerForSemanticSegmentation(config), 40, 32)
    processor = hf.SegformerImageProcessor(size={"height": 32, "width": 32}, do_reduce_labels=True)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "m")
    images = [Image.fromarray(COLOURS[x]) for x in masks]
    outputs = model(**processor(images, return_tensors="pt"))
    said = processor.post_process_semantic_segmentation(outputs, [x.shape for x in masks])
    wanted = pytest.approx(reference(said, [np.where(x, x - 1, 255) for x in masks]), abs=1e-4)
    data = saved(tmp_path / "d", masks, image="val/images/{}.png", mask="val/masks/{}.png")
    saved(data, [x[::-1] for x in masks], image="train/{}.png", mask="../unused/{}.png")
    assert miou(run(tmp_path / "m", data, passes=["quantize"])) == wanted
    live = hf.SegformerForSemanticSegmentation.from_pretrained(tmp_path / "m")
    for as_mask in (Image.fromarray, np.array):
        pairs = [*zip(images, map(as_mask, masks), strict=True)]
        assert miou(run(live, {"train": pairs[:2], "val": pairs})) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("is_live", [True, False])
def test_torchvisions_models(is_live, run, masks, tmp_path):
    from torchvision.models import segmentation
    from torchvision.models._utils import IntermediateLayerGetter

    torch.manual_seed(0)
    name = "deeplabv3_mobilenet_v3_large"
    model = getattr(segmentation, name)(weights_backbone=None, num_classes=4, aux_loss=True)
    if is_live:
        layers = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8))
        backbone = IntermediateLayerGetter(layers, {"0": "aux", "1": "out"})
        model = segmentation.FCN(backbone, nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 1))
    process = segmentation.DeepLabV3_MobileNet_V3_Large_Weights.DEFAULT.transforms()
    masks = [*masks[:2], masks[2].T]
    inputs = [process(Image.fromarray(COLOURS[x]))[None] for x in masks]
    with torch.no_grad():
        for layer in model.modules():
            layer.momentum = 1
        model(torch.cat([inputs[0], inputs[0].flip(1)]))
        outputs = [model.eval()(x)["out"] for x in inputs]
    said = [
        nn.functional.interpolate(y, x.shape, mode="bilinear").argmax(1)
        for x, y in zip(masks, outputs, strict=True)
    ]
    data = saved(tmp_path / "d", masks, image="val/images/{}.png", mask="val/masks/{}.png")
    saved(data, masks[:1], image="train/{}.png", mask="../unused/{}.png")
    torch.save(model.state_dict(), weights := tmp_path / "weights.pt")
    report = run(model, data) if is_live else run(f"torchvision/{name}", data, weights=str(weights))
    assert miou(report) == pytest.approx(reference(said, masks), abs=1e-3)
    assert [x.name for x in report.outputs] == (["out", "aux"] if is_live else ["logits"])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_images(run, models, tmp_path):
    def peak(count):
        random = np.random.default_rng(count)
        some = (np.asarray(picture(random, (256, 256))[1]) for _ in range(count))
        data = saved(tmp_path / str(count), some)
        tracemalloc.start()
        run(models[4], data)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(4)
    # 150 more masks would take 10 MB, even at one byte for a pixel.
    assert peak(220) - peak(70) < 3e6
