"""A model for each provider, fixed shapes, session options and the lines that run a model."""

import json
import os
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import pipeline
from pipeline import PipelineError, Report
from pipeline.evaluate.profile import read_profile
from pipeline.evaluate.settings import fastest_settings
from pipeline.passes import optimize
from pipeline.sessions import Settings, require_target, session_for
from pipeline.targets import TARGETS
from pipeline_runtime.sessions.session import Session
from tests.graphs import graph, ints, normal, operators, outputs
from tests.small import Small

NETWORK = """g (float[n, 64] x) => (float[n, 4] y) {
    [first] a = MatMul(x, w0)  b = Tanh(a)  [second] c = MatMul(b, w1)  d = Tanh(c)
    [head] y = MatMul(d, w2)
}"""
TEXT = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, 4] y) {
    rows = Gather(table, input_ids)  length = Shape<start = 1>(input_ids)
    places = Slice(positions, zero, length)  tokens = Add(rows, places)
    real = Cast<to = 1>(attention_mask)  weights = Unsqueeze(real, two)
    kept = Mul(tokens, weights)  pooled = ReduceSum<keepdims = 0>(kept, one)  y = MatMul(pooled, w)
}"""


@pytest.fixture
def recipe(tmp_path, shared_cache):
    model, inputs = graph(NETWORK, w0=(64, 64), w1=(64, 64), w2=(64, 4)), normal(140, 64)
    onnx.save(model, tmp_path / "net.onnx")
    np.savez(tmp_path / "rows.npz", x=inputs, labels=outputs(model, x=inputs)[0].argmax(1))
    sizes = {"calibration": {"size": 32}, "evaluation": {"size": 100}}
    return {
        "model": str(tmp_path / "net.onnx"),
        "data": {"source": str(tmp_path / "rows.npz"), "batch_size": 16, **sizes},
        "goals": {"max_drop": 20},
        "latency": {"runs": 6},
        "report": {"diagnose": "never"},
        "output": str(tmp_path / "out"),
        "cache": str(shared_cache),
    }


@pytest.fixture
def text_recipe(recipe, tmp_path):
    weights = {"table": (20, 8), "positions": (16, 8), "w": (8, 4)}
    model = graph(TEXT, zero=ints(0), one=ints(1), two=ints(2), **weights)
    onnx.save(model, tmp_path / "net.onnx")
    random = np.random.default_rng(0)
    ids, mask = random.integers(1, 20, (140, 10)), np.arange(10) < random.integers(5, 11, (140, 1))
    labels = outputs(model, input_ids=ids, attention_mask=mask.astype(np.int64))[0].argmax(1)
    np.savez(tmp_path / "rows.npz", input_ids=ids, attention_mask=mask, labels=labels)
    return recipe


def run_snippet(report, monkeypatch):
    monkeypatch.chdir(report.recipe["output"])
    exec(report.usage["onnxruntime"], scope := {})
    return scope


def test_each_provider_gets_its_own_model_and_folder(recipe, tmp_path):
    report = pipeline.run({**recipe, "build_for": ["cuda", "tensorrt"], "report": {}})
    out, (cuda, tensorrt) = tmp_path / "out", report.other_providers.values()
    assert report.verdict == "pass"
    assert [stage.precision for stage in cuda.stages] == [*["fp32"] * 2, *["int8"] * 2, "int8+fp16"]
    assert report.stages[-1].latency[0].products["int8"] >= 2
    assert set(report.stages[-1].latency[0].nodes) == {"cpu"}
    assert Report.model_validate_json((out / "report.json").read_text()) == report
    for name, other in report.other_providers.items():
        assert Report.model_validate_json((out / name / "report.json").read_text()) == other
        assert {file.name for file in (out / name).iterdir()} == set(other.files)
        assert other.stages[-1].metrics["agreement"].value > 0.9
        assert other.execution.measured_on == "cpu"
        assert not any(stage.latency for stage in other.stages)
        assert "remove_padding" not in {r["name"] for r in other.stages[1].details["rewrites"]}
        for page in ("report.md", "report.html"):
            assert "not measured" in (out / name / page).read_text()
            assert f"{name}/model.onnx" in (out / page).read_text()
    weights = onnx.load(out / "cuda/model.onnx").graph.initializer
    assert onnx.TensorProto.INT8 in {weight.data_type for weight in weights}
    assert any("may hide an overflow" in warning for warning in cuda.warnings)
    qdq = onnx.load(out / "tensorrt/model.onnx")
    assert {node.domain for node in qdq.graph.node} == {""}
    assert "QuantizeLinear" in operators(qdq)
    assert "ORT_DISABLE_ALL" in tensorrt.usage["onnxruntime"]
    assert '"trt_int8_enable": True' in tensorrt.usage["onnxruntime"]

    (out / "cuda/notes.txt").write_text("mine")
    pipeline.run(recipe)
    assert not (out / "tensorrt").exists()
    assert [file.name for file in (out / "cuda").iterdir()] == ["notes.txt"]
    (out / "cuda/model.onnx").write_text("mine")
    with pytest.raises(PipelineError, match="no earlier run wrote"):
        pipeline.run({**recipe, "build_for": ["cuda"]})


def test_the_verdict_is_the_worst_and_time_that_was_not_measured_decides_nothing(
    recipe, tmp_path, cli
):
    recipe |= {"build_for": ["cuda"], "goals": {"max_drop": 20, "max_latency_ms": 1e6}}
    (tmp_path / "both.json").write_text(json.dumps(recipe))
    code, out, _ = cli("run", "both.json", "--strict", "--junit", "junit.xml")
    assert code == 3
    assert "INCONCLUSIVE cuda: goals.max_latency_ms cannot be judged" in out
    assert "cuda/model.onnx" in out
    cases = {c.get("name"): c[0].tag for c in ElementTree.parse("junit.xml").iter("testcase")}
    assert cases == {
        "max_drop": "system-out",
        "max_latency_ms (cpu, batch 1)": "system-out",
        "cuda max_drop": "system-out",
        "cuda max_latency_ms (cuda)": "skipped",
    }
    sizes = [(tmp_path / "out" / name / "model.onnx").stat().st_size for name in (".", "cuda")]
    report = pipeline.run({**recipe, "goals": {"max_drop": 20, "max_size_mb": sum(sizes) / 2e6}})
    assert report.verdict == "fail"
    assert {item.own_verdict for item in report.by_provider.values()} == {"pass", "fail"}


def test_each_model_meets_the_baselines_for_its_provider(recipe, tmp_path):
    pipeline.run({**recipe, "build_for": ["cuda"]})
    recipe |= {"build_for": ["cuda", "tensorrt"], "goals": {"max_drop": 20, "max_slowdown": 5}}
    report = pipeline.run(recipe, baseline=tmp_path / "out/report.json")
    cuda, tensorrt = report.other_providers.values()
    assert cuda.baseline.old.final.precision == "int8+fp16"
    assert [(g.name, g.verdict) for g in cuda.baseline.goals] == [
        ("max_drop", "pass"),
        ("max_slowdown", "inconclusive"),
    ]
    assert (report.baseline.verdict, report.verdict) == ("pass", "inconclusive")
    assert tensorrt.baseline is None
    assert any("no model for tensorrt" in warning for warning in report.warnings)


def test_a_gpu_gets_no_lower_precision_than_the_recipe_asks_for(recipe):
    recipe["build_for"] = ["cuda"]
    exact = pipeline.run({**recipe, "passes": ["optimize"]}).other_providers["cuda"]
    assert exact.stages[-1].precision == "fp32"
    static = pipeline.run({**recipe, "passes": [{"quantize": {"mode": "static"}}]})
    assert "cuda: The int8 form for cuda ignores quantize's 'mode'." in static.warnings
    dynamic = pipeline.run({**recipe, "passes": [{"quantize": {"mode": "dynamic"}}]})
    assert dynamic.other_providers["cuda"].stages[-1].name == "float16"
    with pytest.raises(PipelineError, match="must come before 'float16'"):
        pipeline.run({**recipe, "passes": ["float16", "quantize"]})


def test_the_report_names_the_precision_that_ran(recipe):
    report = pipeline.run({**recipe, "passes": [{"quantize": {"target": "cuda"}}]})
    assert report.stages[-1].precision == "int8"
    assert report.stages[-1].latency[0].products == {"fp32": 3}
    assert "On cpu, only the weights are int8: the products ran in fp32." in report.warnings


def test_a_run_that_left_the_gpu_idle_is_not_reported_under_its_name(recipe, tmp_path):
    session = session_for(Path(recipe["model"]), profile_in=tmp_path)
    session.run({"x": normal(1, 64)})
    with pytest.raises(PipelineError, match="took none of the model's nodes"):
        read_profile(session.end_profiling(), TARGETS["cuda"])


def test_a_bound_run_gives_the_same_outputs_each_time(recipe):
    session, inputs = session_for(Path(recipe["model"])), {"x": normal(3, 64)}
    binding = session.bind(inputs)
    session.run_bound(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], session.run(inputs)["y"])


@pytest.mark.parametrize(
    "passes",
    [
        ["optimize", "quantize"],
        [{"float16": {"keep_io_types": False}}],
        ["tune_runtime", "quantize"],
    ],
)
def test_the_reports_lines_run_the_model(recipe, tmp_path, monkeypatch, passes):
    report = pipeline.run({**recipe, "passes": passes, "report": {}})
    scope, settings = run_snippet(report, monkeypatch), report.execution.settings
    assert scope["outputs"][0].shape == (1, 4)
    assert set(report.usage) == {"onnxruntime"}
    assert report.usage["onnxruntime"] in (tmp_path / "out/report.md").read_text()
    assert "ort.InferenceSession" in (tmp_path / "out/report.html").read_text()
    assert bool(report.execution.trials) == ("tune_runtime" in passes)
    if report.execution.trials:
        assert scope["options"].intra_op_num_threads == settings.threads
        assert (scope["options"].execution_mode.name == "ORT_PARALLEL") == settings.parallel


@pytest.mark.parametrize(
    ("vary_threads", "milliseconds", "change"),
    [
        (True, lambda s: 10 - 3 * (s.threads == 1), {"threads": 1}),
        (False, lambda s: 10 - 3 * (s.threads == 1), {}),
        (True, lambda s: 10 - 0.2 * s.parallel, {}),
        (
            True,
            lambda s: 10 - s.parallel - (s.optimization == "basic"),
            {"parallel": True, "optimization": "basic"},
        ),
        (True, lambda s: np.where(s.parallel, np.resize([5, 11], 21), 10), {}),
    ],
    ids=["faster", "threads are set", "narrowly faster", "two gains", "faster by chance"],
)
def test_settings_change_only_on_a_clear_gain(
    recipe, monkeypatch, vary_threads, milliseconds, change
):
    """Real sessions, whose times are given."""

    class Opened(Session):
        def __init__(self, model, settings):
            super().__init__(model, settings.with_backend)
            self.times = np.broadcast_to(milliseconds(settings), 21)

    monkeypatch.setattr("pipeline.evaluate.settings.session_for", Opened)
    monkeypatch.setattr(
        "pipeline.evaluate.settings.time_in_turn", lambda sessions, *_: [s.times for s in sessions]
    )
    start, batches = Settings.suiting("cpu", 2), [{"x": normal(1, 64)}]
    best, trials = fastest_settings(Path(recipe["model"]), start, batches, vary_threads)
    assert best == start.model_copy(update=change)
    assert sum(trial.kept for trial in trials) == len(change)
    assert {trial.settings.optimization for trial in trials} == {"all", "extended", "basic", "off"}


@pytest.mark.parametrize(
    ("options", "length"),
    [({"axes": {"n": 3, "t": 14}}, 14), ({"inputs": {"input_ids": [3, 7]}}, 7)],
)
def test_fixed_shapes_are_fed_to_every_stage(text_recipe, tmp_path, monkeypatch, options, length):
    report = pipeline.run({**text_recipe, "passes": [{"fix_shapes": options}]})
    session = ort.InferenceSession(tmp_path / "out/model.onnx")
    assert [x.shape for x in session.get_inputs()] == [[3, length]] * 2
    assert session.get_outputs()[0].shape == [3, 4]
    assert "Shape" not in operators(onnx.load(tmp_path / "out/model.onnx"))
    reference, final = report.stages
    # Padding changes no prediction. Cutting does, and the same ones for both models.
    assert (reference.metrics["accuracy"].value == 1) == (length > 10)
    assert (final.metrics["agreement"].value, final.metrics["agreement"].n) == (1, 100)
    assert final.metrics["snr_db"].value > 100
    assert [timing.batch_size for timing in final.latency] == [3]
    assert run_snippet(report, monkeypatch)["outputs"][0].shape == (3, 4)


def test_later_passes_are_calibrated_at_the_fixed_shapes(text_recipe):
    passes = [{"fix_shapes": {"axes": {"n": 5, "t": 12}}}, "optimize", "quantize", "float16"]
    final = pipeline.run({**text_recipe, "passes": passes}).stages[-1]
    assert final.precision == "int8+fp16"
    assert final.metrics["snr_db"].value > 30


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"axes": {"batch": 1}}, "'batch' is not among the model's axes"),
        ({"inputs": {"input_idz": [1, 4]}}, "Did you mean 'input_ids'"),
        ({"inputs": {"input_ids": [4]}}, "cannot be"),
        ({"inputs": {"input_ids": [1, 4], "attention_mask": [1, 5]}}, "cannot be"),
        ({"axes": {"t": 17}}, "fix_shapes: the model failed on input_ids"),
        ({}, "either axes or inputs"),
    ],
)
def test_shapes_that_the_model_cannot_take_are_refused(text_recipe, options, words):
    with pytest.raises(PipelineError, match=words):
        pipeline.run({**text_recipe, "passes": [{"fix_shapes": options}]})


@pytest.mark.skipif("GPU_WHEEL" not in os.environ, reason="make check-gpu-wheel runs it")
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
@pytest.mark.parametrize("wheels", [["gpu"], ["gpu", "cpu"], ["cpu", "gpu"]], ids="+".join)
def test_the_gpu_wheel_without_a_gpu_is_refused(recipe, tmp_path, provider, wheels):
    folders = {"gpu": os.environ["GPU_WHEEL"], "cpu": sysconfig.get_path("purelib")}
    (others := tmp_path / "others").mkdir()
    for item in Path(folders["cpu"]).iterdir():
        if not item.name.startswith("onnxruntime"):
            (others / item.name).symlink_to(item)
    path = [*map(folders.get, wheels), others, Path(pipeline.__file__).parents[1]]
    (tmp_path / "r.json").write_text(json.dumps({**recipe, "cache": str(tmp_path / "cache")}))
    done = subprocess.run(
        [
            sys.executable,
            "-S",
            "-m",
            "pipeline",
            "run",
            tmp_path / "r.json",
            "--provider",
            provider,
        ],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert ("did not start" if wheels[0] == "gpu" else "build has no") in done.stderr
    assert ("both installed" in done.stderr) == (len(wheels) == 2)
    assert "pip install 'onnxruntime-gpu[cuda,cudnn]'" in done.stderr
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_on_a_gpu(request, monkeypatch, provider):
    try:
        require_target(TARGETS[provider])
    except PipelineError as error:
        pytest.skip(str(error).partition(". ")[0])
    run = request.getfixturevalue("run")
    report = run(providers=["cpu", provider]).other_providers[provider]
    final = report.stages[-1]
    assert report.execution.measured_on == provider
    assert final.metrics["agreement"].value > 0.95
    assert final.latency[0].nodes[provider]
    assert not final.latency[0].products_elsewhere
    assert run_snippet(report, monkeypatch)["outputs"][0].shape == (1, 10)


def test_a_script_targets_folder_goes_with_a_later_run(tmp_path):
    script = """
        from pipeline.targets.base import Target

        @Registry.register_target("older_cpu")
        class OlderCpu(Target):
            max_opset = 22
    """
    small = Small(tmp_path)
    small.run(script=script, build_for=["older_cpu"])
    assert (tmp_path / "out/older_cpu/model.onnx").is_file()
    small.run()
    assert not (tmp_path / "out/older_cpu").exists()


@pytest.mark.parametrize("skip", [[], ["layer_scale"]])
def test_a_target_adds_a_rewrite_that_is_off_by_default(tmp_path, monkeypatch, skip):
    rewrites = [
        replace(x, is_default=False) if x.name == "layer_scale" else x for x in optimize.REWRITES
    ]
    monkeypatch.setattr(optimize, "REWRITES", rewrites)
    script = """
        from pipeline.targets.base import Target

        @Registry.register_target("fusing")
        class Fusing(Target):
            added_rewrites = ("layer_scale",)
    """
    passes = [{"optimize": {"skip": skip}}]
    report = Small(tmp_path).run(script=script, build_for=["fusing"], passes=passes)
    tried = {
        name: [rewrite["name"] for rewrite in x.stages[-1].details["rewrites"]]
        for name, x in report.by_provider.items()
    }
    assert "fold" in tried["cpu"] and "layer_scale" not in tried["cpu"]
    assert ("layer_scale" in tried["fusing"]) == (not skip)
