"""A detector of red, green and blue squares, in each form, and a COCO folder for it."""

import json

import numpy as np
import onnx
from PIL import Image

import pipeline
from tests.graphs import graph

NAMES = ["red", "green", "blue"]
CATEGORIES = [{"id": 7, "name": "Blue"}, {"id": 3, "name": "red"}, {"id": 5, "name": "green"}]
F = np.float32
# It reads a grid of 4×4 cells, and has two anchors in each, one a little larger and less sure.
_TRUNK = """
    cells = AveragePool<kernel_shape=[8, 8], strides=[8, 8]>(images)  flat = Reshape(cells, by_cell)
    rows = Transpose<perm=[0, 2, 1]>(flat)  colour = MatMul(rows, w)  sure = Add(colour, bias)
    one = ReduceSum(sure, last)  none = Mul(one, zero)  near = Add(none, grid)"""
_ANCHORS = """
    less = Sub(sure, half)  both = Concat<axis=1>(sure, less)  chances = Sigmoid(both)
    wider = Add(near, margin)  places = Concat<axis=1>(near, wider)"""
_FORMS = {
    "v8": (
        "float[n, 7, 32] output0",
        _ANCHORS + " z = Concat<axis=2>(places, chances)  output0 = Transpose<perm=[0, 2, 1]>(z)",
    ),
    "v5": (
        "float[n, 32, 8] output0",
        _ANCHORS + " any = ReduceMax(chances, last)  which = Div(chances, any)"
        " output0 = Concat<axis=2>(places, any, which)",
    ),
    "end-to-end": (
        "float[n, 16, 6] output0",
        "chances = Sigmoid(sure)  best = ReduceMax(chances, last)  ends = MatMul(near, corners)"
        " which = ArgMax<axis=2>(chances)  number = Cast<to=1>(which)"
        " output0 = Concat<axis=2>(ends, best, number)",
    ),
    "sigmoid": (
        "float[n, 16, 3] logits, float[n, 16, 4] pred_boxes",
        "logits = Identity(sure)  pred_boxes = Div(near, side)",
    ),
    "softmax": (
        "float[n, 16, 4] logits, float[n, 16, 4] pred_boxes",
        "logits = Concat<axis=2>(sure, none)  pred_boxes = Div(near, side)",
    ),
}
FORMS = list(_FORMS)
SWAP = """
import onnx
from pipeline import Registry
Registry.register_pass("swap")(lambda model, file: onnx.load(file))
"""


def detector(folder, form="v8", names=NAMES, gain=(1, 1, 1), bias=-3.0):
    outputs, head = _FORMS[form]
    constants = {
        "w": (15 * np.eye(3, dtype=F) - 5) * np.array(gain, F),
        "grid": np.array([[8 * x + 4, 8 * y + 4, 8, 8] for y in range(4) for x in range(4)], F),
        "corners": np.array([[2, 0, 2, 0], [0, 2, 0, 2], [-1, 0, 1, 0], [0, -1, 0, 1]], F) / 2,
        "margin": np.array([0, 0, 0.5, 0.5], F),
        **{
            k: np.array(x, F) for k, x in {"bias": bias, "zero": 0, "half": 0.5, "side": 32}.items()
        },
        **{"by_cell": np.array([0, 3, 16]), "last": np.array([-1])},
    }
    text = f"g (float[n, 3, 32, 32] images) => ({outputs}) {{ {_TRUNK} {head} }}"
    model = graph(text, **{name: x for name, x in constants.items() if name in text})
    folder.mkdir(exist_ok=True)
    if "logits" in outputs:
        processor = {"image_processor_type": "RTDetrImageProcessor", "size": [32, 32]}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    elif names:
        model.metadata_props.add(key="names", value=str(dict(enumerate(names))))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def write_split(images, file, count=40, seed=0, heights=(32, 64)):
    """Squares on the grid, also after letterboxing. The first image has no object."""
    random, listed, objects = np.random.default_rng(seed), [], []
    for folder in (images, file.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        height = heights[number % len(heights)]
        pixels = np.full((height, 64, 3), 100 + number + 50 * seed, np.uint8)
        for cell in random.permutation(height // 4)[: 3 * bool(number)].tolist():
            top, left, colour = 16 * (cell // 4), 16 * (cell % 4), random.integers(3)
            pixels[top : top + 16, left : left + 16] = np.eye(3)[colour] * random.integers(130, 256)
            box = {"bbox": [left, top, 16, 16], "area": 256, "iscrowd": 0, "segmentation": [[1, 2]]}
            ids = {"id": len(objects) + 1, "image_id": number, "category_id": [3, 5, 7][colour]}
            objects.append(ids | box)
        Image.fromarray(pixels).save(images / f"{number}.png")
        listed.append({"id": number, "file_name": f"{number}.png", "width": 64, "height": height})
    content = {"images": listed, "annotations": objects, "categories": CATEGORIES}
    file.write_text(json.dumps(content))
    return content


def write_coco(root, **options):
    for seed, split in enumerate(("val2017", "train2017")):
        file = root / "annotations" / f"instances_{split}.json"
        write_split(root / split, file, 8 if seed else 40, seed, **options)
    return root


def recipe(folder, model, source, swapped=None, data=None, **sections):
    (folder / "swap.py").write_text(SWAP)
    return {
        "model": str(model),
        "user_script": str(folder / "swap.py"),
        "data": {"source": str(source), **(data or {})},
        "passes": [{"swap": {"file": str(swapped)}}] if swapped else ["export"],
        "latency": {"runs": 1, "warmup": 0},
        "report": {"diagnose": "never"},
        "output": str(folder / "out"),
        "cache": str(folder / "cache"),
        **sections,
    }


def run(*arguments, baseline=None, **sections):
    return pipeline.run(recipe(*arguments, **sections), baseline=baseline)
