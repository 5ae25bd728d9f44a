"""Every layout of the same digits gives the tiny ViT its real accuracy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import pytest

import pipeline
from pipeline import PipelineError
from tests.conftest import NAMES
from tests.hub import serving
from tests.small import Small

VIT_RECIPE = Path(__file__).parents[2] / "recipes/vit-base.json"
FP32_ONLY = ["export"]


def top1(report):
    return report.stages[0].metrics["top1"]


def test_parquet_folder_and_file(run, hub_layout):
    folder = run({"source": str(hub_layout)}, passes=FP32_ONLY)
    assert (folder.data.evaluation.split, folder.data.label_match) == ("validation", "name")
    file = run({"source": str(hub_layout / "data/test-00000-of-00001.parquet")}, passes=FP32_ONLY)
    assert min(top1(folder).value, top1(file).value) > 0.85


@pytest.mark.parametrize("streaming", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_hub_route(tmp_path, tiny_vit, hub_layout, shared_cache, streaming):
    command = [sys.executable, "-m", "pipeline", "run", VIT_RECIPE, "--samples=50"]
    command += [f"--cache={shared_cache}", f"--set=model={tiny_vit}", "--set=latency.runs=3"]
    command += [f"--set=data.streaming={streaming}", f"--set=data.seed={int(streaming)}"]
    with serving("timm/mini-imagenet", hub_layout) as address:
        environment = {**os.environ, "HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home")}
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "outputs/vit-base/report.json").read_text())
    assert not report["data"]["fallback"]
    assert report["data"]["calibration"] == {"split": "train", "n": 128}
    assert report["data"]["evaluation"] == {"split": "test", "n": 50}
    assert report["stages"][-1]["metrics"]["top1"]["value"] > 0.85


@pytest.mark.parametrize(
    ("kind", "status", "advice"),
    [("", 403, "Ask for access"), ("", 401, "hf auth login"), ("resolve", 403, "Ask for access")],
)
def test_a_refusal_by_the_hub_says_what_to_do(tmp_path, monkeypatch, kind, status, advice):
    (root := tmp_path / "hub").mkdir()
    (root / "train.csv").write_text("text\na")
    with serving("owner/closed", root, {kind: status}) as address:
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "files"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        with pytest.raises(PipelineError, match=f"owner/closed.*refused .*{status}.*{advice}"):
            Small(tmp_path).inputs({"source": "owner/closed"})


def test_a_stream_sorted_by_class_yields_every_class(run, hub_layout):
    script = """
    import datasets

    @Registry.register_dataset
    def stream(source, split):
        return datasets.load_dataset(source, split=split, streaming=True)

    @Registry.register_metric
    def classes(predictions, labels):
        return len(set(labels))
    """
    data = {"source": str(hub_layout), "dataset": "stream", "evaluation": {"size": 10}}
    report = run(data, script, metrics=["classes"], passes=FP32_ONLY)
    assert report.stages[0].metrics["classes"].value == 10


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_divided_and_cast(run, tmp_path, pixels, digits, save):
    save(tmp_path / "d.npz", pixel_values=pixels[-150:].astype(np.float64), labels=digits[1][-150:])
    report = run({"source": str(tmp_path / "d.npz")})
    assert (report.data.calibration.n, report.data.evaluation.n) == (64, 86)
    assert "Only 86 of 100" in report.warnings[0]
    assert top1(report).value > 0.85


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((4, 3, 16, 16))}, "'pixel_values'; it holds 'images'"),
        (
            {"pixel_values": np.zeros((4, 16, 16, 3))},
            r"\[16, 16, 3\]; the model takes \[3, 16, 16\]",
        ),
        ({"pixel_values": np.zeros((4, 3, 16, 16)), "labels": np.zeros(3)}, "axis 0"),
        ({"pixel_values": np.zeros((4, 3, 16, 16))}, "also a calibration sample"),
    ],
)
def test_unusable_npz(run, tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(PipelineError, match=message):
        run({"source": str(tmp_path / "d.npz")})


def test_samples_in_both_splits_are_not_evaluated(run, tmp_path, pixels, digits):
    (tmp_path / "data").mkdir()
    for name, rows in (("train", slice(0, 20)), ("test", slice(15, 45))):
        np.savez(tmp_path / f"data/{name}.npz", pixel_values=pixels[rows], labels=digits[1][rows])
    report = run({"source": str(tmp_path / "data")})
    assert top1(report).n == 25
    assert any("5 evaluation samples were left out" in warning for warning in report.warnings)


def test_a_saved_dataset_with_its_own_column_names(run, tmp_path, digits):
    columns = {"photo": digits[0][-60:], "Digit": [NAMES[label] for label in digits[1][-60:]]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    report = run({"source": str(tmp_path / "saved"), "label_column": "Digit"}, passes=FP32_ONLY)
    assert top1(report).value > 0.8


def test_unlabelled_images_are_judged_on_agreement(run, image_folder):
    report = run({"source": str(image_folder / "train/one")})
    assert set(report.stages[-1].metrics) == {"agreement", "kl", "cosine", "snr_db"}
    assert [(goal.name, goal.limit) for goal in report.goals] == [("min_agreement", 0.95)]
    assert report.summary.startswith("Top-1 was not measured")
    strict = run({"source": str(image_folder / "train/one")}, goals={"min_agreement": 99.9})
    assert strict.verdict == "inconclusive"


def test_the_declared_fallback_is_stated_in_every_report(cli, tmp_path, tiny_vit, shared_cache):
    flags = [f"--set=model={tiny_vit}", "--set=latency.runs=3", "--set=goals.max_drop=100"]
    code, out, err = cli("run", VIT_RECIPE, "--cache", shared_cache, "--samples", 20, *flags)
    assert code == 0
    assert "cannot be reached" in err.splitlines()[0]
    files = [
        (tmp_path / "outputs/vit-base" / name).read_text() for name in ("report.json", "report.md")
    ]
    for text in (out, *files):
        assert "calibrated on the built-in sample" in text
        assert "top-1 was not measured" in text
    report = json.loads(files[0])
    assert report["verdict"] == "inconclusive"
    assert report["stages"][-1]["metrics"]["agreement"]["n"] == 20
    assert not any("top1" in stage["metrics"] for stage in report["stages"])


def test_no_fallback_unless_declared_and_none_under_data(run, tmp_path):
    with pytest.raises(PipelineError, match=r"data\.source: 'timm/mini-imagenet'"):
        run({"source": "timm/mini-imagenet"})
    with pytest.raises(PipelineError, match="does not exist"):
        pipeline.run(
            VIT_RECIPE, data=tmp_path / "gone", output=tmp_path / "o", cache=tmp_path / "c"
        )
