"""Detectors: their outputs, COCO's metric, matched detections and annotation files."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import pipeline
from pipeline import PipelineError
from pipeline.core.cache import Cache
from pipeline.evaluate.detections import moved_one_way
from pipeline.graph.probe import relative_error
from pipeline.report.folder import read_report
from pipeline.runner.inputs import gather_inputs
from pipeline.runner.request import RunRequest
from pipeline.tasks.detection.average_precision import AveragePrecision, evidence
from pipeline.tasks.matching import match
from pipeline_runtime.predictors.detection import named
from pipeline_runtime.predictors.heads import yolo_classes, yolo_detections
from tests.detectors import FORMS, NAMES, detector, recipe, run, write_coco, write_split
from tests.graphs import graph, ints


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    return detector(tmp_path_factory.mktemp("yolo"))


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr("pipeline.evaluate.intervals._RESAMPLES", 100)


def labels(folder, model, source, **data):
    checked = RunRequest(*[None] * 7).check(recipe(folder, model, source, data=data))
    with checked.hooks() as hooks:
        inputs = gather_inputs(checked.recipe, hooks, False, Cache(folder / "cache"))
    store = inputs.evaluation.data.store
    return dict(zip(store.digests, store.labels, strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_inferred_scored_and_served(form, coco, tmp_path):
    if has_queries := form in ("sigmoid", "softmax"):
        coco = write_coco(tmp_path / "square", heights=[64])
    report = run(tmp_path, detector(tmp_path / "m", form), coco)
    assert (report.task, report.verdict) == ("object-detection", "pass")
    assert report.data.label_match == "name"
    assert report.stages[0].metrics["map"].value == pytest.approx(1)
    assert "0 of 117 detections were lost, and 0 are new" in report.summary
    pixels = np.zeros((64 if has_queries else 32, 64, 3), np.uint8)
    pixels[16:32, 32:48, 2] = 255
    ((found,),) = pipeline.load(tmp_path / "out").predict([Image.fromarray(pixels)])
    assert (found["label"], found["box"]) == ("blue", [32, 16, 48, 32])
    assert 0.99 < found["score"] < 1
    assert json.loads(json.dumps(found)) == found


def library_map(found, truths):
    from faster_coco_eval import COCO, COCOeval_faster

    def sized(box):
        return [*box[:2], box[2] - box[0], box[3] - box[1]]

    objects = [
        {"image_id": image, "bbox": sized(box), "category_id": kind, "iscrowd": int(crowd)}
        for image, truth in enumerate(truths)
        for box, kind, crowd in zip(*truth.values(), strict=True)
    ]
    whole = COCO(
        {
            "images": [{"id": image} for image in range(len(truths))],
            "categories": [{"id": kind} for kind in range(6)],
            "annotations": [{"id": i + 1, "area": 1, **x} for i, x in enumerate(objects)],
        }
    )
    results = [
        {"image_id": image, "bbox": sized(x), "score": x[4], "category_id": int(x[5])}
        for image, rows in enumerate(found)
        for x in rows.tolist()
    ]
    evaluation = COCOeval_faster(whole, whole.loadRes(results), "bbox")
    evaluation.run()
    return list(evaluation.stats[:2])


def test_map_is_the_librarys_on_the_whole_set_and_on_a_resample():
    random, found, truths = np.random.default_rng(0), [], []
    for count in random.integers(0, 7, 50):
        boxes = random.uniform([0, 0, 0.1, 0.1], 0.5, (count, 4)).reshape(-1, 2, 2).cumsum(axis=1)
        boxes, classes = boxes.reshape(-1, 4), random.integers(0, 5, count)
        crowds = random.random(count) < 0.2
        truths.append({"boxes": boxes.tolist(), "classes": classes.tolist(), "crowds": [*crowds]})
        near = np.repeat(np.c_[boxes, np.zeros(count), classes], random.integers(0, 3, count), 0)
        rows = np.r_[near, [[0.1, 0.1, 0.3, 0.3, 0, random.integers(6)]]]
        rows[:, :4] += random.normal(0, 0.015, (len(rows), 4))
        rows[:, 4] = np.sort(random.random(len(rows)))[::-1]
        found.append(rows)
    table = evidence(found, truths)
    both = AveragePrecision(table), AveragePrecision(table, 1)
    for chosen in (np.arange(50), random.integers(0, 50, 50), np.arange(3)):
        expected = library_map([found[i] for i in chosen], [truths[i] for i in chosen])
        assert 0.1 < expected[0] < expected[1] < 1
        assert [statistic.of(chosen) for statistic in both] == pytest.approx(expected, abs=1e-9)


def test_suppression_is_torchvisions():
    import torch
    from torchvision.ops import batched_nms, box_convert

    random = np.random.default_rng(0)
    output = np.c_[random.uniform(40, 60, (300, 4)), random.random((300, 3))].astype(np.float32)
    boxes = box_convert(torch.tensor(output[:, :4]), "cxcywh", "xyxy")
    kept = batched_nms(boxes, *torch.tensor(output[:, 4:]).max(dim=1), 0.7)
    assert 20 < len(kept) < 100
    for layout in (output, output.T):
        found = yolo_detections(layout, np.array([50, 100]), 3)
        assert found[:, :4] * [100, 50, 100, 50] == pytest.approx(boxes[kept].numpy(), abs=1e-4)


def test_a_yolo_file_without_metadata_is_known_by_its_grids():
    image = (1, 3, 640, 640)
    assert yolo_classes(image, (1, 84, 8400)) == yolo_classes(image, (1, 25200, 85)) == 80
    assert yolo_classes(image, (1, 197, 768)) is yolo_classes(image, (1, 84, "n")) is None


def test_one_class_with_objectness_is_not_taken_for_final_rows():
    rows = np.array([[20, 20, 10, 10, 0.9, 1]], np.float32)
    assert yolo_detections(rows, np.array([1, 1]), 1)[0] == pytest.approx([15, 15, 25, 25, 0.9, 0])
    rows[0, 5] = 0
    assert yolo_detections(rows, np.array([1, 1]), 1)[0] == pytest.approx(rows[0])


def test_an_export_may_give_its_queries_in_another_order():
    random = np.random.default_rng(0)
    outputs = {"logits": random.normal(size=(2, 9, 3)), "pred_boxes": random.random((2, 9, 4))}
    turned = {name: x[:, ::-1] for name, x in outputs.items()}
    assert relative_error(outputs, turned) == 0
    assert relative_error(outputs, outputs | {"logits": turned["logits"]}) > 0.3
    assert relative_error({"logits": outputs["logits"]}, turned) > 0.3


def test_two_objects_that_merge_are_not_both_kept():
    pair = [{"label": "a", "score": 0.9, "box": [0, 0, 1, top]} for top in (1, 0.9)]
    assert match(pair, pair[:1]).counts == (1, 1.5)
    assert match(pair, [x | {"label": "b"} for x in pair]).counts == (0, 2)
    assert match(pair, [x | {"score": 0.55} for x in pair]).counts == (2, 2)
    assert "less sure" in moved_one_way([match(pair, [x | {"score": 0.6} for x in pair])] * 20)


def test_lost_detections_fail_and_are_drawn(yolo, coco, tmp_path):
    names = ["<b>red", "green", "blue"]
    model, data = detector(tmp_path / "m", names=names), {"label_map": {"red": "<b>red"}}
    old = run(tmp_path, model, coco, data=data, output=str(tmp_path / "old"))
    blind = detector(tmp_path / "blind", gain=(0, 1, 1))
    report = run(tmp_path, model, coco, blind, data, baseline=tmp_path / "old")
    (goal,) = (goal for goal in report.goals if goal.name == "max_drop")
    counts = report.outputs[0].detections
    assert goal.verdict == "fail" and 0.2 < goal.measured.low < goal.measured.value < 0.34
    assert (counts.kept + counts.lost, counts.new) == (117, 0) and counts.lost > 25
    assert {x["label"] for flip in report.differences.flips for x in flip.lost} == {"<b>red"}
    page = (tmp_path / "out" / "report.html").read_text()
    assert '<rect class="gone"' in page and "<b>red" not in page and "&lt;b&gt;red 0.9" in page
    # The stored rows give the same drop as the outputs did.
    compared = pipeline.compare(tmp_path / "old", tmp_path / "out")
    assert compared.goals[0].measured.value == pytest.approx(goal.measured.value)
    assert compared.differences.flips and read_report(tmp_path / "old").samples == old.samples
    content = json.loads((tmp_path / "old" / "report.json").read_text())
    content["samples"]["final"]["evidence"][1].pop()
    (tmp_path / "old" / "report.json").write_text(json.dumps(content))
    with pytest.raises(PipelineError, match=r"samples\.final\.evidence\.1"):
        pipeline.compare(tmp_path / "old", tmp_path / "out")


def test_scores_that_all_fall_fail_though_map_holds(yolo, coco, tmp_path):
    report = run(tmp_path, yolo, coco, detector(tmp_path / "shy", bias=-7.0))
    assert report.goals[0].measured.value == pytest.approx(0)
    assert report.verdict == "fail" and report.outputs[0].detection_errors.count.value > 0.05


def altered(model, folder, body, **constants):
    """The YOLO model, with ``body`` between its result ``raw`` and its output."""
    whole = onnx.load(model)
    whole.graph.node[-1].output[0] = "raw"
    whole.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node)
    arrays = (np.float32(x).reshape(-1, 1) for x in constants.values())
    whole.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays, constants))
    onnx.save(whole, folder / "altered.onnx")
    return folder / "altered.onnx"


CUT = "low = Less(raw, cut)  scaled = Mul(raw, by)  output0 = Where(low, scaled, raw)"
SCALED, MOVED = "output0 = Mul(raw, by)", "output0 = Add(raw, by)"
HARM = {
    "low scores are cut": (CUT, {"cut": 0.69, "by": [1, 1, 1, 1, 0.3, 0.3, 0.3]}),
    "the lowest scores are cut": (CUT, {"cut": 0.45, "by": [1, 1, 1, 1, 0.3, 0.3, 0.3]}),
    "hidden scores rise": (CUT, {"cut": 0.25, "by": [1, 1, 1, 1, 3, 3, 3]}),
    "boxes shrink by 17%": (SCALED, {"by": [1, 1, 0.83, 0.83, 1, 1, 1]}),
    "boxes widen by 6%": (SCALED, {"by": [1, 1, 1.06, 1, 1, 1, 1]}),
    "boxes move by 5%": (MOVED, {"by": [0, 0.4, 0, 0, 0, 0, 0]}),
}


@pytest.mark.parametrize("labels", ["auto", "none"])
def test_all_that_predict_shows_is_judged(labels, coco, tmp_path):
    # Its scores spread from under the threshold to nearly 1.
    model, data = detector(tmp_path / "m", bias=-7.0), {"labels": labels}
    assert run(tmp_path, model, coco, data=data).verdict == "pass"
    verdicts = {
        how: run(
            tmp_path,
            model,
            coco,
            altered(model, tmp_path, body, **x),
            data,
            cache=str(tmp_path / how),
        )
        for how, (body, x) in HARM.items()
    }
    assert [how for how, report in verdicts.items() if not report.missed_goals] == []


def test_wrong_detections_that_become_other_wrong_ones_do_not_pass(coco, tmp_path):
    root = shutil.copytree(coco, tmp_path / "data")
    for file in root.glob("annotations/*"):
        content = json.loads(file.read_text())
        content["annotations"] = [x for x in content["annotations"] if x["category_id"] != 7]
        file.write_text(json.dumps(content))
    # Only the blue boxes move, and none of them is annotated.
    body = """blue = Slice(raw, six, seven, one_)  is_blue = Greater(blue, half_)
        moved = Add(raw, by)  output0 = Where(is_blue, moved, raw)"""
    model = detector(tmp_path / "m")
    whole = onnx.load(altered(model, tmp_path, body, half_=0.2, by=[3, 3, 0, 0, 0, 0, 0]))
    indices = {"six": 6, "seven": 7, "one_": 1}
    whole.graph.initializer.extend(
        onnx.numpy_helper.from_array(ints(x), k) for k, x in indices.items()
    )
    onnx.save(whole, tmp_path / "altered.onnx")
    report = run(tmp_path, model, root, tmp_path / "altered.onnx")
    assert (report.goals[0].verdict, report.verdict) == ("pass", "fail")


def test_a_score_that_wavers_around_the_threshold_is_no_change():
    def found(score):
        return named(np.array([[0, 0, 1, 1, score, 0]]), None, 0.25)

    assert (
        match(found(0.27), found(0.23)).counts == match(found(0.23), found(0.27)).counts == (1, 1)
    )
    assert (
        match(found(0.4), found(0.23)).counts == match(found(0.27), found(0.1)).counts == (0, 0.5)
    )
    assert match(found(0.23), found(0.1)).counts == (0, 0)


def test_a_crowded_image_keeps_all_its_detections():
    places = np.array([[10 * x, 10 * y, 8, 8, 0.9] for x in range(15) for y in range(10)])
    assert len(yolo_detections(places.T, np.array([160, 160]), 1)) == 150


def test_a_baseline_with_only_its_sure_detections_still_serves(coco, tmp_path):
    model, data = detector(tmp_path / "m", bias=-7.0), {"labels": "none"}
    run(tmp_path, model, coco, data=data)
    content = json.loads((tmp_path / "out/report.json").read_text())
    samples = content["samples"]
    del samples["has_hidden_detections"]
    for side in (samples["reference"], samples["final"]):
        side["predictions"] = [[x for x in xs if x["score"] > 0.5] for xs in side["predictions"]]
    (tmp_path / "old.json").write_text(json.dumps(content))
    assert (
        "The model is the same" in pipeline.compare(tmp_path / "old.json", tmp_path / "out").summary
    )
    blind = run(tmp_path, model, coco, detector(tmp_path / "b", gain=(0, 1, 1), bias=-7.0), data)
    assert pipeline.compare(tmp_path / "old.json", blind).verdict == "fail"


def constant_detector(folder, row, **metadata):
    text = f"""g (float[1, 3, 32, 32] images) => (float[1, 20, {len(row)}] output0) {{
        mean = ReduceMean<keepdims=0>(images)  little = Mul(mean, small)
        output0 = Add(rows, little)
    }}"""
    rows = np.pad(np.float32([[row]]), [(0, 0), (0, 19), (0, 0)])
    model = graph(text, rows=rows, small=np.eye(len(row), dtype=np.float32)[4] / 100)
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(NAMES))), **metadata})
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("scores", "metadata"),
    [
        ([0.8, 1], {"head": "RTDETRDecoder"}),
        ([0, 0.8, 0.1], {"description": "Ultralytics rtdetr-l model trained on coco.yaml"}),
    ],
)
def test_ultralytics_rt_detr_is_read_by_its_metadata(scores, metadata, coco, tmp_path):
    model = constant_detector(tmp_path, [0.5, 0.5, 0.5, 0.25, *scores], **metadata)
    run(tmp_path, model, coco / "val2017")
    ((found,),) = pipeline.load(tmp_path / "out").predict([Image.new("RGB", (400, 200))])
    assert (found["label"], found["box"]) == ("green", [100, 75, 300, 125])


@pytest.mark.parametrize(
    ("metadata", "message"), [({"head": "NewHead"}, "the head 'NewHead'"), ({}, "not in pixels")]
)
def test_boxes_that_cannot_be_read_are_refused(metadata, message, coco, tmp_path):
    model = constant_detector(tmp_path, [0.5, 0.5, 0.5, 0.25, 0.8, 1], **metadata)
    with pytest.raises(PipelineError, match=message):
        run(tmp_path, model, coco / "val2017")


def test_without_labels_detections_are_matched(yolo, coco, tmp_path):
    images, blind = coco / "val2017", detector(tmp_path / "blind", gain=(1, 1, 0.3))
    data = {"calibration": {"size": 1}}
    report = run(tmp_path, yolo, images, data=data, output=str(tmp_path / "old"))
    assert (report.verdict, report.goals[0].name) == ("pass", "min_agreement")
    report = run(tmp_path, yolo, images, blind, data, baseline=tmp_path / "old")
    assert report.own_verdict != "pass" and report.outputs[0].detections.lost > 0
    assert report.baseline.goals[0].measured == report.stages[-1].metrics["agreement"]


def test_a_hook_decodes_any_other_head(coco, tmp_path):
    model = detector(tmp_path / "m", "end-to-end", names=None)
    settings = recipe(tmp_path, model, coco, data={"post_process": "decode"})
    (tmp_path / "swap.py").write_text(
        "from pipeline import Registry\n@Registry.register_post_process\n"
        "def decode(rows):\n    return rows / [32, 32, 32, 32, 1, 1]"
    )
    settings["task"] = "object-detection"
    with pytest.raises(PipelineError, match="it has no class names"):
        pipeline.run(settings)
    settings["data"]["labels"] = "index"
    assert pipeline.run(settings).stages[0].metrics["map"].value == pytest.approx(1)


@pytest.mark.parametrize(
    "step", ["image", "ImageOps.mirror(image)", "ImageOps.fit(image, (32, 32))"]
)
def test_boxes_are_placed_where_a_hook_put_the_image(step, yolo, coco, tmp_path):
    settings = recipe(tmp_path, yolo, coco / "val2017", data={"pre_process": "own"})
    (script := tmp_path / "swap.py").write_text(
        "from pipeline import Registry\nfrom PIL import ImageOps\n@Registry.register_pre_process\n"
        "def own(rows, processor):\n    for image in rows['image']:\n"
        f"        yield processor({step}), None"
    )
    pipeline.run(settings)
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[16:32, 32:48, 2] = 255
    model = pipeline.load(tmp_path / "out", user_script=script)
    if step == "image":
        assert model.predict([pixels])[0][0]["box"] == [32, 16, 48, 32]
        return
    with pytest.raises(PipelineError, match="crops or turns"):
        model.predict([pixels])


LAYOUTS = {
    "roboflow": ("valid", "valid/_annotations.coco.json"),
    "below images": ("images/val", "annotations/val.json"),
    "cvat": ("images/default", "annotations/instances_default.json"),
    "fiftyone": ("validation/data", "validation/labels.json"),
    "label studio": ("images", "result.json"),
    "any name": ("photos", "export.json"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_labels(layout, yolo, coco, tmp_path):
    images, file = (tmp_path / "data" / part for part in LAYOUTS[layout])
    content = write_split(images, file)
    if layout == "roboflow":
        # Its images have the same names as the other split's.
        write_split(tmp_path / "data/train", tmp_path / "data/train" / file.name, 4, seed=1)
        content["categories"] = [{"id": 0, "name": "squares"}, *content["categories"]]
    if layout == "label studio":
        for image in content["images"]:
            image |= {"file_name": f"C:\\upload\\{image['file_name']}", "width": None}
    file.write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")
    found, expected = labels(tmp_path, yolo, tmp_path / "data"), labels(tmp_path, yolo, coco)
    assert len(found) >= 20 and found.items() <= expected.items()
    assert labels(tmp_path, yolo, file).items() <= expected.items()


def test_annotations_of_images_that_were_not_downloaded_are_left_alone(yolo, coco, tmp_path):
    root = shutil.copytree(coco, tmp_path / "data")
    shutil.rmtree(root / "train2017")
    (root / "annotations/captions_val2017.json").write_text('{"images": [{"file_name": "a"}]}')
    assert len(labels(tmp_path, yolo, root)) == 20


def test_darknets_names_for_cocos_classes_match(coco, tmp_path):
    root = shutil.copytree(coco, tmp_path / "data")
    for file in root.glob("annotations/*"):
        file.write_text(file.read_text().replace('"red"', '"couch"'))
    model = detector(tmp_path / "m", names=["sofa", *NAMES[1:]])
    assert labels(tmp_path, model, root) == labels(tmp_path, detector(tmp_path / "n"), coco)


FAULTS = {
    "cut short": (lambda text: text[:900], r"instances_val2017\.json is not a COCO.*JSONDecode"),
    "no boxes": (lambda text: text.replace('"bbox"', '"box"'), r"val2017\.json.* has no 'bbox'"),
    "lost image": (lambda text: text.replace('"3.png', '"gone.png'), r"val2017/gone\.png"),
    "no images": (lambda text: text.replace(".png", ".jpg"), r"no image that .*val2017\.json"),
    "unknown id": (lambda text: text.replace('_id": 7', '_id": 70'), r"val2017\.json.* 70, which"),
    "unknown name": (lambda text: text.replace("green", "teal"), "cannot match the labels 'teal'"),
    "corners": (lambda text: text.replace("16, 16]", "64, 64]"), "reach beyond their image"),
    "turned": (lambda text: text.replace('ght": 32', 'ght": 128'), r"\.png is 64 × 32 when"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_data_is_named(fault, yolo, coco, tmp_path):
    root, (change, message) = shutil.copytree(coco, tmp_path / "data"), FAULTS[fault]
    file = root / "annotations/instances_val2017.json"
    file.write_text(change(file.read_text()))
    with pytest.raises(PipelineError, match=message):
        labels(tmp_path, yolo, root)
    if fault == "lost image":
        assert len(labels(tmp_path, yolo, root, skip_unreadable=True)) == 39


def test_arrays_that_ran_as_a_classifiers_still_run(yolo, tmp_path):
    images = np.random.default_rng(0).random((70, 3, 4, 4), np.float32).repeat(8, 2).repeat(8, 3)
    np.savez(tmp_path / "rows.npz", images=images, labels=np.arange(70) % 2)
    old = {"task": "image-classification", "output": str(tmp_path / "old")}
    assert (
        run(tmp_path, yolo, tmp_path / "rows.npz", data={"labels": "none"}, **old).task
        != (report := run(tmp_path, yolo, tmp_path / "rows.npz", baseline=tmp_path / "old")).task
    )
    assert report.own_verdict == "pass" and report.outputs[0].detections.kept > 100


def test_init_asks_for_a_coco_folder(yolo, cli, tmp_path):
    assert cli("init", yolo, "--output", "r.yaml")[0] == 0
    text = (tmp_path / "r.yaml").read_text()
    assert "object-detection" in text and "COCO annotations" in text


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Detr", "Yolos", "ConditionalDetr", "DeformableDetr", "RTDetr"])
def test_transformers_detectors_predict_what_their_processors_decode(family, coco, tmp_path):
    import torch
    import transformers

    sizes = {"depths": [1] * 4, "hidden_sizes": [16] * 4, "embedding_size": 16}
    stages = ["stage2", "stage3", "stage4"]
    parts = ("encoder", "decoder")
    small = {f"{part}_{k}": v for part in parts for k, v in {"layers": 1, "ffn_dim": 32}.items()}
    small |= {"d_model": 32, "num_queries": 12, "decoder_layers": 2}
    options = {
        "Yolos": {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
        | {"image_size": [96, 128], "num_detection_tokens": 12},
        "RTDetr": small
        | {"backbone_config": transformers.RTDetrResNetConfig(**sizes, out_features=stages)}
        | {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32}
        | {"decoder_in_channels": [32] * 3},
    }.get(family) or small | {
        "backbone_config": transformers.ResNetConfig(**sizes, out_features=stages)
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(id2label=dict(enumerate(NAMES)), **options)
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    # As they start, all queries are alike and none finds anything.
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
        elif re.search(r"class_(embed|labels).*bias", name):
            weight.data[:] = torch.eye(len(weight))[1] * 4
        elif name.endswith("weight"):
            torch.nn.init.ones_(weight)
    size = {"height": 96, "width": 96} if family == "RTDetr" else {"shortest_edge": 96}
    processor = getattr(transformers, f"{family}ImageProcessor")(
        size=size if family == "RTDetr" else size | {"longest_edge": 160}
    )
    for part in (model, processor):
        part.save_pretrained(tmp_path / "m")
    report = run(tmp_path, tmp_path / "m", coco, passes=["optimize"])
    assert report.task == "object-detection" and "map" in report.stages[-1].metrics
    axes = onnx.load(tmp_path / "out/model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [x.dim_param for x in axes[2:]] == (["", ""] if "RT" in family else ["height", "width"])
    image = Image.open(coco / "val2017/2.png").resize((70, 50))
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.5, [(50, 70)])
    (found,) = pipeline.load(tmp_path / "out").predict([image])
    assert len(expected["scores"]) > 0
    # RT-DETR's processor keeps only as many as there are queries.
    assert len(found) == len(expected["scores"]) or family == "RTDetr"
    for score, label, box in zip(*expected.values(), strict=True):
        close = {"score": pytest.approx(score.item(), abs=1e-3), "label": NAMES[label]}
        box = box.numpy().clip(0, [70, 50, 70, 50]).tolist()
        assert close | {"box": pytest.approx(box, abs=0.05)} in found


def test_a_table_with_the_hubs_columns_gives_the_same_labels(yolo, coco, tmp_path):
    import datasets

    content, rows = json.loads((coco / "annotations/instances_val2017.json").read_text()), []
    names = {category["id"]: category["name"] for category in content["categories"]}
    for image in content["images"]:
        own = [x for x in content["annotations"] if x["image_id"] == image["id"]]
        boxes, classes = [x["bbox"] for x in own], [names[x["category_id"]] for x in own]
        picture = Image.open(coco / "val2017" / image["file_name"])
        rows.append(image | {"image": picture, "objects": {"bbox": boxes, "category": classes}})
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    found = labels(tmp_path, yolo, tmp_path / "rows.parquet")
    assert len(found) == 20 and found.items() <= labels(tmp_path, yolo, coco).items()
