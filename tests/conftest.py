"""A tiny ViT trained on scikit-learn's digits, and that data in each supported layout."""

import os

# Tests never reach the network: the hub is a closed local port unless a test serves one.
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:9"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A core for each worker, or its sessions' threads would spin on the other's.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(os.getppid()))
    os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})

from textwrap import dedent

import numpy as np
import onnx
import pytest
from PIL import Image

import pipeline
from tests.graphs import hostile_network

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TRAINING_ROWS = 1200
QUICK = {"runs": 3, "warmup": 1}
DAMAGE = """
import numpy as np, onnx

@Registry.register_pass()
def damage(model, factor):
    head = next(w for w in model.graph.initializer if list(w.dims) in ([10, 64], [64, 10]))
    values = onnx.numpy_helper.to_array(head) * np.float32(factor)
    head.CopyFrom(onnx.numpy_helper.from_array(values, head.name))
    return model
"""


@pytest.fixture(scope="session")
def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    pixels = (data.images[order] * 255 / 16).astype(np.uint8)
    return [Image.fromarray(image) for image in pixels], data.target[order]


@pytest.fixture(scope="session")
def processor():
    from transformers import ViTImageProcessor

    # Not ImageNet's statistics, so that preprocessing from anywhere else costs accuracy.
    size = {"height": 16, "width": 16}
    return ViTImageProcessor(size=size, image_mean=[0.3] * 3, image_std=[0.9] * 3)


@pytest.fixture(scope="session")
def pixels(digits, processor):
    return np.stack(processor([image.convert("RGB") for image in digits[0]])["pixel_values"])


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory, digits, processor, pixels):
    import torch
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    config = ViTConfig(
        image_size=16,
        patch_size=4,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
        id2label=dict(enumerate(NAMES)),
    )
    model = ViTForImageClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    inputs, labels = torch.from_numpy(pixels), torch.from_numpy(digits[1])
    for _ in range(300):
        rows = torch.randint(TRAINING_ROWS, (64,))
        optimizer.zero_grad()
        model(inputs[rows], labels=labels[rows]).loss.backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("tiny-vit")
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory, digits):
    root = tmp_path_factory.mktemp("digits")
    for index, (image, label) in enumerate(zip(*digits, strict=True)):
        folder = root / ("train" if index < TRAINING_ROWS else "val") / NAMES[label]
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def hub_layout(tmp_path_factory, digits):
    """As on the hub: parquet shards sorted by class, whose order is not the model's."""
    import datasets

    root = tmp_path_factory.mktemp("hub") / "mini-digits"
    (root / "data").mkdir(parents=True)
    names = sorted(NAMES)
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=names)}
    spans = {"train": range(1000), "validation": range(1000, 1200), "test": range(1200, 1797)}
    for split, span in spans.items():
        rows = sorted(span, key=lambda row: NAMES[digits[1][row]])
        columns = {
            "image": [digits[0][row] for row in rows],
            "label": [names.index(NAMES[digits[1][row]]) for row in rows],
        }
        dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
        dataset.to_parquet(root / "data" / f"{split}-00000-of-00001.parquet", batch_size=100)
    return root


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run(tmp_path, tiny_vit, image_folder, shared_cache):
    """Runs the tiny ViT on the digits. Keywords replace sections; ``data`` is merged."""

    def run(data=None, script=None, baseline=None, **sections):
        sizes = {"calibration": {"size": 64}, "evaluation": {"size": 100}}
        recipe = {
            "model": str(tiny_vit),
            "data": {"source": str(image_folder), **sizes, **(data or {})},
            "latency": QUICK,
            "report": {"diagnose": "never"},
            "output": str(tmp_path / "out"),
            "cache": str(shared_cache),
            **sections,
        }
        if script:
            recipe["user_script"] = str(tmp_path / "script.py")
            (tmp_path / "script.py").write_text("from pipeline import *\n" + dedent(script))
        return pipeline.run(recipe, baseline=baseline)

    return run


@pytest.fixture(scope="session")
def hostile_files(tmp_path_factory):
    folder, (model, inputs, labels) = tmp_path_factory.mktemp("hostile"), hostile_network()
    onnx.save(model, folder / "m.onnx")
    np.savez(folder / "d.npz", x=inputs, labels=labels)
    return folder


@pytest.fixture
def run_hostile(run, hostile_files):
    """Runs a small classifier, one of whose layers cannot survive int8."""

    def run_hostile(samples=500, **sections):
        sizes = {"calibration": {"size": 128}, "evaluation": {"size": samples}, "batch_size": 32}
        data = {"source": str(hostile_files / "d.npz"), **sizes}
        return run(data, model=str(hostile_files / "m.onnx"), report={}, **sections)

    return run_hostile


@pytest.fixture
def recipe_file(tmp_path, tiny_vit, image_folder, shared_cache):
    (tmp_path / "damage.py").write_text("from pipeline import Registry\n" + DAMAGE)
    (tmp_path / "tiny.yaml").write_text(f"""
        model: {tiny_vit}
        user_script: damage.py
        cache: {shared_cache}
        data: {{source: {image_folder}, calibration: {{size: 64}}, evaluation: {{size: 100}}}}
        latency: {{runs: 3}}
    """)
    return tmp_path / "tiny.yaml"


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """The command, in this process: returns its exit code, standard output and standard error."""
    from pipeline.cli import main

    def cli(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["pipeline", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return cli
