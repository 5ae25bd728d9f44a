"""A folder for a model hub."""

import json
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import yaml

import pipeline
from pipeline import PipelineError
from pipeline.graph import files
from pipeline.recipe.load import shipped_scripts
from pipeline.report.card import Layout, Preparation, model_card
from pipeline.serve import package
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


def test_libraries_logs_are_hidden_while_packaging(small, cli, caplog, monkeypatch):
    small.run()
    library = logging.getLogger("timm")
    monkeypatch.setattr("pipeline.serve.package.complete_the_processor", library.warning)
    assert cli("package", small.folder / "out", "--output", "hub", "--allow-failed")[0] == 0
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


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
        *("README.md", "config.json", "preprocessor_config.json", "onnx/model_quantized.onnx"),
        "pipeline.json",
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


BRIGHTENING = """
    @Registry.register_pre_process
    def brightened(rows, processor, by):
        for row in rows:
            yield processor(row["image"].point(lambda value: value + by)), row["label"]
"""


def test_a_package_prepares_inputs_by_the_runs_hook(small, cli, tmp_path):
    small.run({"pre_process": {"name": "brightened", "by": 60}}, BRIGHTENING)
    out, script, images = small.folder / "out", small.folder / "script.py", [small.path(0)]
    expected = pipeline.load(out, user_script=script).predict(images)
    code, said, _ = cli("package", out, "--output", "bare")
    assert (code, "--user-script" in said) == (0, True)
    assert not {"preprocessor_config.json", "script.py"} & contents(tmp_path / "bare").keys()
    card = (tmp_path / "bare/README.md").read_text()
    assert "the hook 'brightened'" in card and "is not included" in card
    with pytest.raises(PipelineError, match=r"'brightened' of script\.py"):
        pipeline.load(tmp_path / "bare")

    assert cli("package", out, "--output", "hub", "--user-script", script)[0] == 0
    script.write_text(script.read_text().replace("+ by", "- by"))
    code, _, err = cli("package", out, "--output", "other", "--user-script", script)
    assert (code, "may not be as it was" in err) == (2, True)
    shutil.rmtree(out)
    assert not [x for x, content in contents(tmp_path / "hub").items() if b"secret-" in content]
    command = cli("predict", "hub", *images, "--user-script", "hub/script.py", "--json")
    assert (json.loads(command[1]), "may not be" in command[2]) == (expected, False)


def test_a_hook_that_only_calls_the_processor_keeps_it_in_place(small, cli, tmp_path):
    script = str(shipped_scripts()["imagenet.py"])
    report = small.run({"pre_process": "imagenet_pre_process"}, user_script=script)
    assert (
        report.data.fits_processor
        and cli("package", small.folder / "out", "--output", "hub")[0] == 0
    )
    assert (tmp_path / "hub/preprocessor_config.json").exists()
    assert "the hook 'imagenet_pre_process'" in (tmp_path / "hub/README.md").read_text()
    both = (pipeline.load(folder) for folder in (small.folder / "out", tmp_path / "hub"))
    assert next(both).predict([small.path(0)]) == next(both).predict([small.path(0)])


def test_of_two_commands_into_one_folder_one_wins_whole(small, tmp_path):
    small.run()

    def packaged(_):
        try:
            return package.write_package(small.folder / "out", tmp_path / "hub", None, False, None)[
                0
            ]
        except PipelineError as error:
            return "is not empty" in str(error)

    with ThreadPoolExecutor() as threads:
        assert sorted(map(str, threads.map(packaged, range(2)))) == ["True", "inconclusive"]
    assert pipeline.load(tmp_path / "hub").predict([small.path(0)])
    assert not list(tmp_path.rglob(".pipeline*"))


def test_a_stopped_command_leaves_nothing_in_the_way(small, cli, tmp_path, monkeypatch):
    small.run()
    with monkeypatch.context() as broken:
        broken.setattr(package, "model_card", lambda *_: 1 / 0)
        assert cli("package", small.folder / "out", "--output", "hub")[0] == 2
    assert not (tmp_path / "hub").exists()
    # A kill leaves the draft where it was.
    (tmp_path / "hub/.pipeline-package/files/onnx").mkdir(parents=True)
    assert cli("package", small.folder / "out", "--output", "hub")[0] == 0
    assert not list(tmp_path.rglob(".pipeline*"))


@pytest.mark.parametrize(
    ("model", "task", "columns", "base", "tag"),
    [
        ("torchvision/resnet50", "image-classification", [], None, "image-classification"),
        (
            "vit-base",
            "image-embeddings",
            [],
            "google/vit-base-patch16-224",
            "image-feature-extraction",
        ),
        ("owner/t5", "translation", ["en", "de"], "owner/t5", "translation"),
        ("owner/bart", "translation", ["article", "highlights"], "owner/bart", "summarization"),
    ],
)
def test_the_cards_tags_are_the_hubs(small, model, task, columns, base, tag):
    report = small.run()
    data = report.data.model_copy(update={"columns": columns})
    report = report.model_copy(update={"model": model, "task": task, "data": data})
    layout = Layout("onnx", {}, "fp32", report.requirements)
    card = model_card(report, layout, Preparation({}, True, False, None, False, True))
    header = yaml.safe_load(card.split("---\n")[1])
    assert (header.get("base_model"), header["pipeline_tag"]) == (base, tag)
