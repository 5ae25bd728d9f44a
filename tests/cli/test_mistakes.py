"""A careless user's commands: each gives one message or works, and nothing is lost."""

import json
import logging
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import ExitStack

import pytest

import pipeline
from pipeline import PipelineError
from pipeline.core.verbosity import quiet_libraries
from pipeline.recipe.load import load_recipe
from tests.small import Small


@pytest.fixture
def small(tmp_path):
    small = Small(tmp_path)
    (tmp_path / "r.json").write_text(json.dumps(small.recipe()))
    return small


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run --markdown r.json r.json", "r.json would be overwritten"),
        ("run r.json --provider gpu", "Did you mean 'cuda'"),
        ("run r.json --set user_script=images", "is a folder"),
        ("run r.json --set model=model.pt", "this file in weights"),
        ("run r.json --baseline ~nobody-at-all/x", "cannot read the report"),
        ("cache list --cache ~nobody-at-all", "is not a folder"),
        ("init model --data model.pt", "is not a csv"),
    ],
)
def test_one_message(cli, small, command, words):
    (small.folder / "model.pt").touch()
    before = (small.folder / "r.json").read_text()
    code, _, err = cli(*command.split())
    assert (code, words in err, err.count("\n")) == (2, True, 1), err
    assert (small.folder / "r.json").read_text() == before


def test_a_model_that_does_not_fit_its_task_or_config(small, tiny_vit):
    with pytest.raises(PipelineError, match="needs a text model"):
        small.run(model=str(tiny_vit), task="fill-mask")
    data = {"source": None, "made_up": {}}
    with pytest.raises(PipelineError, match="needs two outputs"):
        small.run(data, model=str(small.text_model(per_token=True)), task="question-answering")

    copy = shutil.copytree(tiny_vit, small.folder / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"id2label": {"0": "a", "1": "b"}}))
    with pytest.raises(PipelineError, match=r"'classifier\.weight' do not have the shapes"):
        small.run(data, model=str(copy))
    (small.model / "config.json").write_text('{"id2label": ["cat"]}')
    with pytest.raises(PipelineError, match=r"id2label in .*config\.json"):
        small.run()


def test_what_lies_around_changes_no_result(small):
    first = small.run(passes=["quantize"])
    for model in small.folder.glob("cache/*/*/model.onnx"):
        shutil.copy(model, f"{model}.bak")
    for name in ("out", "cache"):
        shutil.copytree(small.folder / name, small.images / f"another-{name}")
    (small.folder / "out/.pipeline-staging").mkdir()
    (small.folder / "out/.pipeline-staging/plan.json").touch()
    for index in range(20):
        shutil.copy(small.folder / "out/report.json", small.images / f"another-out/{index}.json")
    again = small.run(passes=["quantize"])
    assert (again.files, again.samples) == (first.files, first.samples)
    assert again.stages[-1].size_bytes == first.stages[-1].size_bytes


def test_a_comparison_leaves_another_tools_folder_alone(small):
    report, folder = small.run(), small.folder / "mine"
    folder.mkdir()
    for name in ("comparison.json", "report.md"):
        (folder / name).write_text('{"mine": 1}')
    with pytest.raises(PipelineError, match="no earlier comparison wrote"):
        pipeline.compare(report, report, output=folder)
    assert {file.read_text() for file in folder.iterdir()} == {'{"mine": 1}'}


def test_a_baseline_needs_none_of_the_paths_that_it_records(small):
    small.run()
    stored = json.loads((small.folder / "out/report.json").read_text())
    stored["recipe"]["output"] = f"/{'a' * 300}/out"
    (small.folder / "old.json").write_text(json.dumps(stored))
    assert pipeline.compare(small.folder / "old.json", small.folder / "out").changes == []


def test_a_first_recipe_for_an_output_folder_writes_elsewhere(cli, small):
    small.run(output=str(small.folder / "outputs/net"))
    assert cli("init", "outputs/net", "--data", "images")[0] == 0
    assert load_recipe("net.yaml", {}).output == str(small.folder / "outputs/net-next")


def test_a_recipe_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"{model: vit-base, data: {source: a/b}}")
    os.close(writing)
    assert load_recipe(f"/dev/fd/{reading}", {}).data.source == "a/b"
    os.close(reading)


def test_overlapping_runs_give_a_program_its_logs_back(caplog):
    def are_heard():
        caplog.clear()
        for name in ("timm.layers", "onnxscript", "mine"):
            logging.getLogger(name).warning("a word")
        return [record.name for record in caplog.records]

    before, first, second = warnings.showwarning, ExitStack(), ExitStack()
    for run in (first, second):
        run.enter_context(quiet_libraries())
    first.close()
    assert (are_heard(), warnings.showwarning == before) == (["mine"], False)
    second.close()
    assert (are_heard(), warnings.showwarning) == (["timm.layers", "onnxscript", "mine"], before)


def test_a_library_that_loads_during_a_run_is_quiet_only_until_it_ends():
    code = """
import logging, os
from pipeline.core.verbosity import quiet_libraries
with quiet_libraries():
    import huggingface_hub.utils.logging, torch
    logs = [logging.getLogger(name) for name in ("huggingface_hub.files", "torch.fx.tracing")]
    for log in logs:
        log.warning("during")
assert not {"TORCH_LOGS", "HF_HUB_VERBOSITY"} & set(os.environ)
for log in logs:
    log.warning("after")"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert [line.split()[-1] for line in result.stderr.splitlines()] == ["after", "after"]
