"""The whole chain on the tiny ViT."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from pipeline import PipelineError, Report
from tests.graphs import operators


def test_the_default_run(run, tmp_path, pixels, digits):
    report = run(
        {"evaluation": {"size": 597}},
        goals={"max_drop": 2},
        latency={"batch_sizes": [1, 4], "runs": 5},
    )
    reference, optimized, final = report.stages
    assert report.verdict == "pass"
    assert reference.metrics["top1"].value > 0.88
    assert final.metrics["top5"].value >= final.metrics["top1"].value
    assert final.metrics["agreement"].value > 0.98
    assert final.metrics["kl"].value < 0.003
    assert all(m.low <= m.value <= m.high and m.n == 597 for m in final.metrics.values())
    assert {r["name"] for r in optimized.details["rewrites"] if r["applied"]} >= {
        *("clean_attention", "fuse_attention", "patch_product"),
        *("read_rows", "single_query", "merge_projections"),
    }
    assert [(t.batch_size, t.runs) for t in final.latency] == [(1, 5), (4, 5)]
    assert all(t.p50_ms <= t.p90_ms <= t.p99_ms and t.speedup for t in final.latency)

    out = tmp_path / "out"
    expected = {
        "model.onnx",
        "config.json",
        "pipeline.json",
        "preprocessor_config.json",
        "previews.json",
    }
    expected |= {"report.json", "report.md", "report.html"}
    assert {path.name for path in out.iterdir()} == set(report.files) == expected
    assert Report.model_validate_json((out / "report.json").read_text()) == report
    assert (out / "model.onnx").stat().st_size == final.size_bytes < reference.size_bytes / 2.5
    session = ort.InferenceSession(out / "model.onnx")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [
        ("pixel_values", ["batch", 3, 16, 16])
    ]
    assert [(x.name, x.shape) for x in session.get_outputs()] == [("logits", ["batch", 10])]
    logits = session.run(None, {"pixel_values": pixels[-597:]})[0]
    assert np.mean(logits.argmax(1) == digits[1][-597:]) == final.metrics["top1"].value


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_the_other_modes(run, tmp_path, mode):
    report = run(passes=["export", "optimize", {"quantize": {"mode": mode}}])
    assert report.stages[-1].metrics["agreement"].value > 0.95
    assert (report.data.calibration is None) == (mode == "dynamic")
    model = onnx.load(tmp_path / "out/model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert ({node.domain for node in model.graph.node} == {""}) == (mode == "static")
    assert "DynamicQuantizeLinear" not in operators(model)


def test_batching_changes_no_metric(run):
    alone, together = (
        run({"batch_size": n}, passes=[{"quantize": {"mode": "dynamic"}}]) for n in (1, 7)
    )
    for name, estimate in alone.stages[-1].metrics.items():
        assert together.stages[-1].metrics[name].value == pytest.approx(estimate.value, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--set", "goals.max_drop=20"], 0, "PASS"),
        (["--samples", 30], 0, "more samples"),
        (["--samples", 30, "--strict"], 3, "INCONCLUSIVE"),
        (["--set", "passes=[{damage: {factor: -1}}, quantize]"], 1, "beyond the goal"),
        (["--set", "passes=[{damage: {factor: .nan}}]"], 1, "NaN"),
        (["--set", "goals.max_dorp=1"], 2, "'max_drop'"),
        (["--set", "nonsense"], 2, "KEY=VALUE"),
    ],
)
def test_exit_codes(cli, recipe_file, flags, code, words):
    actual, out, err = cli("run", recipe_file, *flags)
    assert actual == code
    assert words in (err if code == 2 else out)
    assert "Traceback" not in err


@pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="has CUDA")
def test_a_missing_provider_is_never_timed_on_the_cpu(cli, recipe_file, tmp_path):
    code, _, err = cli("run", recipe_file, "--provider", "cuda")
    assert code == 2
    assert "onnxruntime-gpu" in err
    assert not (tmp_path / "outputs").exists()


def test_the_users_own_files_are_never_overwritten(run, tmp_path, tiny_vit):
    with pytest.raises(PipelineError, match="holds the source model"):
        run(output=str(tiny_vit))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("mine")
    with pytest.raises(PipelineError, match=r"config\.json"):
        run()
    (tmp_path / "out/config.json").rename(tmp_path / "out/notes.txt")
    run()
    before = (tmp_path / "out/report.json").read_text()
    with pytest.raises(PipelineError):
        run({"source": "./gone"})
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert json.loads((tmp_path / "out/report.json").read_text()) == json.loads(before)


def test_users_text_stays_text(cli, recipe_file, tmp_path, tiny_vit):
    name = "[bold]<b>a|b*c*"
    (tmp_path / name).mkdir()
    for file in tiny_vit.iterdir():
        (tmp_path / name / file.name).write_bytes(file.read_bytes())
    _, out, _ = cli("run", recipe_file, "--set", f"model='./{name}'")
    assert name in out
    assert r"[bold]&lt;b&gt;a\|b\*c\*" in (tmp_path / "outputs/tiny/report.md").read_text()
