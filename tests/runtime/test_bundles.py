"""A folder runs with the runtime alone, or says what it needs. Older folders still open."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import pipeline
import pipeline_runtime
from pipeline import PipelineError
from pipeline.recipe.load import shipped_scripts
from tests import speech
from tests.generating import Generating
from tests.serve.test_predict import FLIPPING, TEXTS, text_run
from tests.small import Small, picture

ALONE = """
import importlib.metadata, json, sys
absent = "pipeline torch transformers datasets onnx scipy pyarrow pandas rich huggingface_hub"
absent += " pydantic"
sys.modules.update(dict.fromkeys(absent.split()))
importlib.metadata.distributions = lambda **_: ()
from pipeline_runtime import PipelineError, load
def result(folder, item):
    try:
        return load(folder).predict([item])[0]
    except PipelineError as error:
        return str(error)
print(json.dumps([result(*case) for case in json.loads(sys.argv[1])]))
"""


def alone(*cases):
    """Predict in a process in which the full package and its libraries cannot be imported."""
    command = [sys.executable, "-c", ALONE, json.dumps(cases, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


def without_its_manifest(folder):
    """Make it as the first release wrote it."""
    report = json.loads((folder / "report.json").read_text())
    for file in folder.glob("pipeline*.json"):
        report["files"].remove(file.name)
        file.unlink()
    (folder / "report.json").write_text(json.dumps(report))


def test_each_modality_runs_with_the_runtime_alone(small, tmp_path, cli):
    hooks = {"pre_process": "imagenet_pre_process", "post_process": "imagenet_post_process"}
    small.run(hooks, user_script=str(shipped_scripts()["imagenet.py"]), output=str(tmp_path / "a"))
    _, texts = text_run(small, small.text_model(), [{"text": text} for text in TEXTS])
    assert cli("package", texts, "--output", tmp_path / "hub", "--allow-failed")[0] == 0
    (sound := tmp_path / "sound").mkdir()
    speech.run(sound, speech.listener(sound / "m"), speech.record(sound / "a", range(8)))
    cases = [(tmp_path / "a", small.path(0)), (texts, "good day"), (tmp_path / "hub", "good day")]
    cases += [(sound / "out", next((sound / "a").rglob("*.wav")))]
    assert alone(*cases) == [pipeline.load(folder).predict([x])[0] for folder, x in cases]
    assert pipeline.load is pipeline_runtime.load


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_generation_runs_with_the_runtime_alone(tmp_path, kind):
    model = Generating(tmp_path, kind)
    model.run(passes=["export"], output="out")
    (text,) = alone((tmp_path / "out", "aaa1 aaa2"))
    assert text.strip() == model.greedy("aaa1 aaa2").strip()


def test_a_folder_that_needs_more_says_what_to_install(small, tmp_path):
    (tmp_path / "beside.py").touch()
    small.run({"pre_process": "flipped"}, FLIPPING, output=str(tmp_path / "hooked"))
    small.run(output=str(tmp_path / "old"))
    without_its_manifest(tmp_path / "old")
    config = {
        "image_processor_type": "EfficientNetImageProcessor",
        "size": 4,
        "rescale_offset": True,
    }
    (small.model / "preprocessor_config.json").write_text(json.dumps(config))
    report = small.run()
    said = alone(*((tmp_path / name, small.path(0)) for name in ("hooked", "old", "out")))
    for message, cause in zip(said, ("'flipped'", "earlier release", "transformers"), strict=True):
        assert cause in message and "install pipeline-onnx" in message
    results = pipeline.load(tmp_path / "out").predict(map(picture, range(12)))
    assert sorted(int(x[0]["label"]) for x in results) == sorted(report.samples.final.predictions)


def test_a_changed_copy_of_a_shipped_script_is_still_needed(small, tmp_path):
    (script := tmp_path / "user_scripts/imagenet.py").parent.mkdir()
    script.write_text(shipped_scripts()["imagenet.py"].read_text().replace("argmax", "argmin"))
    small.run({"post_process": "imagenet_post_process"}, user_script=str(script))
    (result,) = pipeline.load(tmp_path / "out", user_script=script).predict([picture(0)])
    assert result[0]["score"] == min(item["score"] for item in result)
    with pytest.raises(PipelineError, match="name that script"):
        pipeline.load(tmp_path / "out")


def test_a_folder_without_a_manifest_opens_and_packages(small, tmp_path, cli):
    _, out = text_run(
        small, small.text_model(), [{"text": text} for text in TEXTS], data={"max_length": 9}
    )
    expected = pipeline.load(out).predict(TEXTS)
    without_its_manifest(out)
    before = sorted(out.iterdir())
    assert pipeline.load(out).predict(TEXTS) == expected and sorted(out.iterdir()) == before
    assert cli("package", out, "--output", tmp_path / "hub", "--allow-failed")[0] == 0
    assert alone((tmp_path / "hub", TEXTS[0])) == expected[:1]


def test_a_package_of_version_1_opens(small, tmp_path, cli):
    small.run()
    assert cli("package", tmp_path / "out", "--output", tmp_path / "hub", "--allow-failed")[0] == 0
    expected = pipeline.load(tmp_path / "hub").predict([picture(0)])
    stored = Path(__file__).parents[1] / "stored/pipeline-v1.json"
    (tmp_path / "hub/pipeline.json").write_bytes(stored.read_bytes())
    assert pipeline.load(tmp_path / "hub").predict([picture(0)]) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": 3}, "newer release"),
        ({"graphs": {"model": "../model.onnx"}}, "damaged: graphs.model"),
        ({"graphs": {"model": "other.onnx"}}, "holds no other.onnx"),
        ({"subfolders": [".."]}, "damaged: subfolders"),
        ({"batching": "another"}, "damaged: batching"),
        ({"standing": 9}, "damaged: standing"),
        ({"preprocessing": {"tokenizer": {"file": "../a.json"}}}, "damaged: .*tokenizer.file"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_named(small, change, message):
    small.run()
    file = small.folder / "out/pipeline.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(PipelineError, match=message):
        pipeline.load(file.parent)


def test_a_spare_key_is_ignored_and_a_damaged_tokenizer_is_named_by_load(small):
    _, out = text_run(small, small.text_model(), [{"text": text} for text in TEXTS])
    expected, file = pipeline.load(out).predict(TEXTS), out / "pipeline.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"runner": "single_call"}))
    assert pipeline.load(out).predict(TEXTS) == expected
    (out / pipeline.load(out).adapter.manifest.preprocessing.tokenizer.file).write_text("{")
    with pytest.raises(PipelineError, match=r"cannot read \w+\.json"):
        pipeline.load(out)


def test_both_distributions_ask_for_the_same_releases():
    root = Path(__file__).parents[2]
    full, slim = (
        tomllib.loads((x / "pyproject.toml").read_text())["project"]
        for x in (root, root / "runtime")
    )
    assert {*slim["dependencies"], *slim["optional-dependencies"]["cpu"]} <= {*full["dependencies"]}
    assert slim["version"] == full["version"]
