"""Changing one thing redoes what depends on it, and nothing else."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from pipeline import model_zoo
from pipeline.core.cache import Cache
from pipeline.core.fingerprint import UNKEYED, source_digest
from pipeline.models.find import find_model

ONE_SHARD = {"evaluation": {"size": 60}}
SCRIPT = """
import helper

@Registry.register_pre_process
def images(dataset, processor, gain=1):
    for row in dataset:
        yield processor(row["image"])["pixel_values"] * gain * helper.GAIN, row["label"]
"""


@pytest.fixture
def redone(run, shared_cache, tmp_path):
    """The stages that a run had to compute, after a first run with a seed of its own."""
    seed = sum(tmp_path.name.encode()) * 1000 + len(list(shared_cache.glob("*/*")))
    (tmp_path / "helper.py").write_text("GAIN = 1")

    def redone(data=None, **sections):
        before = set(shared_cache.glob("*/*/"))
        run(
            {"seed": seed, "pre_process": "images", **ONE_SHARD, **(data or {})}, SCRIPT, **sections
        )
        return sorted(path.parent.name for path in set(shared_cache.glob("*/*/")) - before)

    redone()
    return redone


def test_each_option_redoes_only_its_dependants(redone):
    assert redone() == redone(goals={"max_drop": 3}, latency={"runs": 2}) == []
    assert redone({"evaluation": {"size": 50}}) == [
        "batching",
        "outputs",
        "outputs",
        "ranges",
        "samples",
    ]
    # The first shard is known already.
    redone({"evaluation": {"size": 64}})
    assert redone({"evaluation": {"size": 100}}) == [
        "batching",
        "outputs",
        "outputs",
        "ranges",
        "samples",
    ]
    static = ["export", "optimize", {"quantize": {"mode": "static"}}]
    assert redone(passes=static) == [
        "batching",
        "digests",
        "interface",
        "outputs",
        "plans",
        "quantize",
    ]
    assert set(redone({"calibration": {"size": 20}})) == {
        "batching",
        "calibration",
        "digests",
        "interface",
        "plans",
        "outputs",
        "quantize",
        "ranges",
        "samples",
    }


def test_hook_options_and_helper_modules_are_in_the_key(redone, tmp_path):
    assert "quantize" in redone({"pre_process": {"name": "images", "gain": 2}})
    (tmp_path / "helper.py").write_text("GAIN = 0.25")
    assert "quantize" in redone()


def test_data_is_keyed_by_content(redone, tmp_path, image_folder):
    copy = shutil.copytree(image_folder, tmp_path / "copy")
    assert redone({"source": str(copy)}) == ["samples", "samples"]
    replacement = next((copy / "val/two").iterdir()).read_bytes()
    # The check against PyTorch sees eight of the ten classes, so one of these three.
    for image in (x for name in ("one", "six", "nine") for x in (copy / "val" / name).iterdir()):
        image.write_bytes(replacement)
    assert redone({"source": str(copy)}) == [
        "batching",
        *["outputs"] * 3,
        "ranges",
        "samples",
        "samples",
    ]


def test_new_weights_in_the_same_folder_are_exported_again(redone, tmp_path, tiny_vit):
    copy = shutil.copytree(tiny_vit, tmp_path / "copy")
    assert redone(model=str(copy)) == []
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    stages = redone(model=str(copy), passes=["export"])
    assert stages == [
        "batching",
        "digests",
        "export",
        "interface",
        "outputs",
        "outputs",
        "preprocessing",
        "ranges",
        "signature",
    ]


def test_a_repeated_run_never_imports_torch(run, tmp_path):
    recipe = run().recipe
    code = f"import sys, pipeline; pipeline.run({recipe!r}); print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "False\n", result.stderr


def test_a_failed_or_damaged_entry_is_built_again(tmp_path):
    def fail(folder):
        (folder / "file").write_text("ha")
        raise KeyboardInterrupt

    def build(folder):
        (folder / "file").write_text("whole")

    cache = Cache(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cache.entry("stage", "key", fail)
    file = cache.entry("stage", "key", build) / "file"
    assert cache.entry("stage", "key", fail) == file.parent
    file.write_text("wholl")
    assert (Cache(tmp_path).entry("stage", "key", build) / "file").read_text() == "whole"


SETTINGS = {"scale": np.ones(3)}


class Transform:
    pass


def test_a_hook_is_keyed_by_the_values_it_reads_and_not_by_their_addresses(monkeypatch):
    def make():
        transform = Transform()
        return lambda rows: (transform, SETTINGS)

    hooks = [make(), make()]
    before = source_digest(hooks[0])
    assert source_digest(hooks[1]) == before
    monkeypatch.setitem(SETTINGS, "scale", -np.ones(3))
    assert source_digest(hooks[0]) != before


@pytest.mark.parametrize("name", ["transformers_bert", "dlrm"])
def test_a_zoo_model_is_keyed_by_its_plain_attributes_too(name):
    import torch

    if missing := model_zoo[name].model_fn.missing:
        pytest.skip(missing)
    same, again, changed = (find_model(name) for _ in range(3))
    changed.load().module.offset = torch.ones(2)
    assert same.fingerprint == again.fingerprint != changed.fingerprint
    assert not same.fingerprint.startswith(UNKEYED)
