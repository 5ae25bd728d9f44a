"""A folder for a model hub."""

import json
import re

import numpy as np
import onnx
import pytest
import yaml

from pipeline.graph import files
from tests.small import Small


@pytest.fixture
def small(tmp_path):
    (tmp_path / "secret-project").mkdir()
    return Small(tmp_path / "secret-project")


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def run_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(re.search("```python(.*?)```", (folder / "README.md").read_text(), re.S)[1], scope := {})
    return scope["outputs"]


def test_a_package_has_the_model_and_its_verdict_and_nothing_private(
    small, cli, tmp_path, monkeypatch
):
    model = onnx.load(small.model / "model.onnx")
    model.doc_string = model.graph.node[0].doc_string = f"File {small.folder}/train.py"
    onnx.save(model, small.model / "model.onnx")
    config = {"_name_or_path": "secret-project", "part": {"vocab_file": f"{small.folder}/v.txt"}}
    (small.model / "config.json").write_text(json.dumps(config | {"label2id": {"log_file": 0}}))
    report = small.run(passes=["quantize"], build_for=["portable"], goals={"max_drop": 100})
    (small.folder / "out/notes.txt").write_text("mine")
    code, out, _ = cli("package", small.folder / "out", "--output", "hub")
    found = contents(tmp_path / "hub")
    assert (code, report.verdict in out) == (0, True)
    assert {*found} == {
        *("README.md", "config.json", "preprocessor_config.json", "onnx/model_quantized.onnx")
    }
    assert not [name for name, content in found.items() if b"secret-project" in content]
    config = json.loads(found["config.json"])
    assert (config["label2id"], config["transformers.js_config"]) == (
        {"log_file": 0},
        {"dtype": "q8"},
    )
    _, header, card = found["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(header) == {"pipeline_tag": "image-classification", "tags": ["onnx"]}
    for words in (f"**{report.verdict}**", "Top-1", "Speed-up over fp32", "ONNX Runtime 1."):
        assert words in card
    assert run_card(tmp_path / "hub", monkeypatch)[0].shape == (1, 6)

    assert cli("package", small.folder / "out", "--output", "old", "--provider", "portable")[0] == 0
    assert "standard operators only" in (tmp_path / "old/README.md").read_text()


def test_a_large_models_weights_are_named_as_transformers_js_expects(
    small, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_SINGLE_FILE_BYTES", 0)
    small.run(passes=["optimize"])
    assert cli("package", small.folder / "out", "--output", "hub")[0] == 0
    assert sorted(contents(tmp_path / "hub/onnx")) == ["model.onnx", "model.onnx_data"]
    assert np.isfinite(run_card(tmp_path / "hub", monkeypatch)[0]).all()


def test_a_failed_run_is_packaged_only_on_request(small, cli, tmp_path):
    small.run(goals={"max_size_mb": 1e-6})
    code, _, err = cli("package", small.folder / "out", "--output", "hub")
    assert (code, "--allow-failed" in err, (tmp_path / "hub").exists()) == (2, True, False)
    assert cli("package", small.folder / "out", "--output", "hub", "--allow-failed")[0] == 0
    assert "**fail**" in (tmp_path / "hub/README.md").read_text()


def test_mistakes_are_named_and_nothing_is_lost(small, cli, tmp_path):
    out = small.folder / "out"
    report, before = small.run(), contents(out)

    def refusal(*words):
        code, _, err = cli("package", *words)
        assert (code, (tmp_path / "hub").exists()) == (2, False)
        return " ".join(err.split())

    assert "is not empty" in refusal(out, "--output", out)
    assert "is not empty" in refusal(out, "--output", out / "model.onnx")
    assert "no model for 'web'" in refusal(out, "--output", "hub", "--provider", "web")
    assert "is not a folder" in refusal("nowhere", "--output", "hub")
    assert contents(out) == before
    (out / "model.onnx").write_bytes(before["model.onnx"] + b"\x32\x00")
    assert "not the one that its report judged" in refusal(out, "--output", "hub")
    (out / "model.onnx").unlink()
    assert "lacks 'model.onnx'" in refusal(out, "--output", "hub")

    (out / "model.onnx").write_bytes(before["model.onnx"])
    stored = json.loads(before["report.json"]) | {"files": [*report.files, "../script.py"]}
    (out / "report.json").write_text(json.dumps(stored))
    assert cli("package", out, "--output", "hub")[0] == 0
    assert not list(tmp_path.rglob("script.py"))
