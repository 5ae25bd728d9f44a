"""The examples of docs/architecture.md: a task, a pass and a target, each from one file."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from pipeline import PipelineError
from tests.graphs import graph, normal, outputs

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
TASK, PASS, TARGET = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
SECOND_GRAPH = """
import shutil
from pipeline import Registry
from pipeline.core.artifact import PassResult
from pipeline.passes.base import Pass

@Registry.register_pass()
class twin(Pass):
    def apply(self, run):
        shutil.copyfile(run.source, run.folder / "twin_model.onnx")
        return PassResult()
"""


@pytest.fixture
def recipe(tmp_path):
    text = "g (float[n, 64] x) => (float[n, 5] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    model, inputs = graph(text, v=(64, 64), w=(64, 5)), normal(400, 64)
    onnx.save(model, tmp_path / "net.onnx")
    np.savez(tmp_path / "rows.npz", x=inputs, labels=outputs(model, x=inputs)[0].argmax(1))
    (tmp_path / "script.py").write_text(TASK + PASS + TARGET)
    return {
        "model": str(tmp_path / "net.onnx"),
        "task": "rating",
        "data": {"source": str(tmp_path / "rows.npz"), "batch_size": 50},
        "passes": ["optimize", {"sparsify": {"below": 0.1}}, "quantize"],
        "build_for": ["older_cpu"],
        "latency": {"runs": 2},
        "report": {"diagnose": "never"},
        "output": str(tmp_path / "out"),
        "cache": str(tmp_path / "cache"),
    }


def assert_all_three_took_effect(out):
    report = pipeline.Report.model_validate_json((out / "report.json").read_bytes())
    first, _, sparse, last = report.stages
    source = onnx.load(out.parent / "net.onnx").graph.initializer
    small = sum(int((abs(onnx.numpy_helper.to_array(w)) < 0.1).sum()) for w in source)
    assert sparse.steps == [("weights set to zero", str(small))]
    assert first.metrics["stars_off"].value == 0
    # More stars off is a loss, although the number rises.
    assert report.goals[0].measured.value == pytest.approx(last.metrics["stars_off"].value)
    assert (report.goals[0].name, report.goals[0].verdict) == ("max_drop", "fail")
    assert "| Stars off |" in (out / "report.md").read_text()
    older = report.other_providers["older_cpu"]
    usual, fewer = ({x["name"] for x in r.stages[1].details["rewrites"]} for r in (report, older))
    assert usual - fewer == {"fuse_attention", "share_cache", "remove_padding"}
    assert older.stages[-1].latency[0].provider == "older_cpu"
    assert (out / "older_cpu/model.onnx").is_file()


@pytest.mark.slow
def test_as_built_ins(recipe, tmp_path):
    package = shutil.copytree(Path(pipeline.__file__).parent, tmp_path / "pipeline")
    for file, text in {
        "tasks/rating": TASK,
        "passes/sparsify": PASS,
        "targets/older": TARGET,
    }.items():
        (package / f"{file}.py").write_text(text)
    (tmp_path / "r.json").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "pipeline"]
    done = subprocess.run([*command, "run", "r.json"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert_all_three_took_effect(tmp_path / "out")
    assert (tmp_path / "cache/sparsify").is_dir()
    schema = subprocess.check_output([*command, "schema"], cwd=tmp_path, text=True)
    assert all(f'"{name}"' in schema for name in ("rating", "below", "older_cpu"))


def test_from_a_script(recipe, tmp_path, cli):
    (tmp_path / "r.json").write_text(json.dumps({**recipe, "user_script": "script.py"}))
    code, out, _ = cli("run", "r.json")
    assert (code, "Stars off" in out) == (1, True)
    assert_all_three_took_effect(tmp_path / "out")
    worse = ["--set", "passes.sparsify.below=0.3", "--output", "worse", "--json"]
    _, out, _ = cli("run", "r.json", "--baseline", "out", *worse)
    assert json.loads(out)["baseline"]["verdict"] == "fail"
    code, _, err = cli("compare", "out", "worse")
    assert (code, "comes from a script" in err) == (2, True)
    with pytest.raises(PipelineError, match="task: 'rating' is not valid"):
        pipeline.run(recipe)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task": "ratin"}, "task: 'ratin' is not valid. Did you mean 'rating'"),
        ({"build_for": ["old_cpu"]}, "build_for: 'old_cpu' is not valid. Did you mean 'older_cpu'"),
        ({"providers": ["gpu"]}, "Did you mean 'cuda'"),
        (
            {"passes": [{"sparsify": {"belo": 1}}]},
            "sparsify.belo: unknown field. Did you mean 'below'",
        ),
        ({"passes": ["float16", "sparsify"]}, "'sparsify' reads float32 weights"),
    ],
)
def test_a_scripts_names_are_checked_like_built_in_ones(recipe, tmp_path, change, words):
    with pytest.raises(PipelineError, match=words):
        pipeline.run({**recipe, "user_script": str(tmp_path / "script.py"), **change})


def test_a_further_graph_reaches_the_output_folder(recipe, tmp_path):
    (tmp_path / "twin.py").write_text(SECOND_GRAPH)
    recipe |= {"task": None, "build_for": [], "user_script": str(tmp_path / "twin.py")}
    report = pipeline.run({**recipe, "passes": ["twin", "quantize"]})
    files = [tmp_path / "out/model.onnx", tmp_path / "out/twin_model.onnx"]
    assert report.stages[-1].size_bytes == sum(file.stat().st_size for file in files)
    assert files[1].stat().st_size == report.stages[0].size_bytes
    pipeline.run({**recipe, "passes": ["export"]})
    assert not files[1].exists()
