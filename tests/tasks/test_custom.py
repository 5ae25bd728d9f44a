"""A user's metric reads any labels and can be the goal. One that is never called is an error."""

import numpy as np
import onnx
import pytest

import pipeline
import pipeline_runtime
from pipeline import PipelineError
from pipeline.evaluate.dense_hooks import dense_statistics
from pipeline.evaluate.metrics import estimate
from pipeline.hooks.hook import Hook
from pipeline.report.gate import gate

SCRIPT = """
import numpy as np, onnx
from pipeline import Registry

@Registry.register_metric
def error(predictions, labels):
    return np.abs(predictions.reshape(labels.shape) - labels).mean()

@Registry.register_metric
def log_error(predictions, labels):
    with np.errstate(invalid="ignore"):
        return np.abs(np.log(0.05 - np.median(predictions)))

@Registry.register_metric
def dice(predictions, labels):
    predictions[labels == 255] = 0
    labels[labels == 255] = 0
    return 2 * (predictions * labels).sum() / (predictions.sum() + labels.sum())

@Registry.register_metric
def named(predictions, labels):
    return np.mean([x["sign"] == "+-"[int(y < 0)] for y, x in zip(predictions, labels)])

@Registry.register_metric
def largest(predictions, labels):
    return labels.max()

@Registry.register_post_process
def total(output):
    return output.sum(axis=(1, 2, 3))

@Registry.register_pre_process
def signed(rows):
    for row in rows:
        yield row, {"sign": "+-"[int(row["x"].sum() < 0)]}

@Registry.register_pass
def nudge(model):
    bias = next(x for x in model.graph.initializer if x.name == "bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([0.1]), "bias"))
"""
X = np.random.default_rng(0).normal(size=(80, 1, 12, 12)).astype(np.float32)
DEPTHS = X + np.random.default_rng(1).normal(0, 0.1, X.shape).astype(np.float32)


@pytest.fixture
def run(tmp_path, shared_cache):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[batch, 1, 12, 12] x) => (float[batch, 1, 12, 12] y)
        <float[1, 1, 1, 1] weight = {1}, float[1] bias = {0}> { y = Conv(x, weight, bias) }""")
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(metric, labels=None, is_loader=False, bias=0, **overrides):
        model.graph.initializer[1].float_data[0] = bias
        onnx.save(model, tmp_path / "model.onnx")
        arrays = {"x": X} | ({} if labels is None else {"labels": labels})
        np.savez(tmp_path / "val.npz", **arrays)
        np.savez(tmp_path / "train.npz", **{name: -x[:2] for name, x in arrays.items()})
        rows = [*zip(*arrays.values(), strict=True)]
        recipe = {
            "model": str(tmp_path / "model.onnx"),
            "user_script": str(tmp_path / "script.py"),
            "metrics": [metric],
            "passes": ["export"],
            "latency": {"runs": 1},
            "report": {"diagnose": "never"},
        }
        data = {"train": rows[:2], "val": rows} if is_loader else str(tmp_path)
        places = {"output": tmp_path / "out", "cache": shared_cache}
        return pipeline.run(recipe, data=data, overrides=overrides, **places)

    return run


@pytest.mark.parametrize("is_loader", [False, True])
def test_a_metric_on_depth_maps_is_the_goal(is_loader, run, tmp_path):
    goal = {"goals.limits": [{"metric": "error", "of": "change", "max": 0.01}]}
    report = run("error", DEPTHS, is_loader, **goal)
    assert (report.task, report.verdict) == ("custom", "pass")
    assert report.stages[0].metrics["error"].value == pytest.approx(np.abs(X - DEPTHS).mean())
    assert "not measured" not in (tmp_path / "out/report.md").read_text()
    np.testing.assert_array_equal(pipeline_runtime.load(tmp_path / "out").predict([X[0]]), X[:1])
    worse = run("error", DEPTHS, is_loader, passes=["nudge"], **goal)
    assert worse.missed_goals == {"max_error_change": "fail"}


def test_a_metric_on_masks_gets_classes_and_may_change_them(run):
    masks = (DEPTHS[:, 0] > 0).astype(np.int16)
    masks[:, 0] = 255
    report = run("dice", masks, **{"goals.limits": [{"metric": "dice", "min": 0.99}]})
    said, meant = X[:, 0, 1:] > 0, masks[:, 1:]
    wanted = 2 * (said * meant).sum() / (said.sum() + meant.sum())
    assert report.stages[0].metrics["dice"].value == pytest.approx(wanted)
    assert (report.task, report.missed_goals) == ("semantic-segmentation", {"min_dice": "fail"})


def test_labels_of_any_form_beside_a_post_process(run):
    hooks = {"data.pre_process": "signed", "data.post_process": "total"}
    assert run("named", task="custom", **hooks).stages[0].metrics["named"].value == 1


@pytest.mark.parametrize(
    ("labels", "overrides"),
    [
        (None, {}),
        (DEPTHS, {"data.labels": "none"}),
        (None, {"task": "semantic-segmentation"}),
    ],
)
def test_a_metric_that_is_never_called_is_an_error(labels, overrides, run):
    with pytest.raises(PipelineError, match=r"hook 'error' at .* would never be called, because"):
        run("error", labels, **overrides)


def test_a_metric_on_an_output_that_holds_no_predictions_is_an_error(tmp_path, shared_cache):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[batch, 12] x) => (float[batch, 12] embedding) { embedding = Relu(x) }""")
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "script.py").write_text(SCRIPT)
    recipe = {"model": str(tmp_path / "model.onnx"), "user_script": str(tmp_path / "script.py")}
    recipe |= {"metrics": ["largest"], "passes": ["export"]}
    data = [*zip(X[:, 0, 0], np.arange(80) % 2, strict=True)]
    with pytest.raises(PipelineError, match="never be called, because the first output was not"):
        pipeline.run(recipe, data=data, output=tmp_path / "out", cache=shared_cache)


@pytest.mark.slow
def test_a_classifier_keeps_its_task_unless_its_labels_are_no_classes(tmp_path, shared_cache):
    import torch

    (tmp_path / "script.py").write_text(SCRIPT)
    settings = {"user_script": str(tmp_path / "script.py"), "metrics": ["largest"]}
    settings |= {"passes": ["export"], "latency.runs": 1, "report.diagnose": "never"}
    rows, places = X[:, 0, 0], {"output": tmp_path / "out", "cache": shared_cache}
    for labels, task, largest in (
        (np.eye(3)[np.arange(80) % 3], "tensors", 2),
        (np.full((80, 5), 0.25), "custom", 0.25),
    ):
        data = [*zip(rows, labels, strict=True)]
        report = pipeline.run(torch.nn.Linear(12, 3), data=data, overrides=settings, **places)
        assert (report.task, report.stages[0].metrics["largest"].value) == (task, largest)


def test_the_interval_of_a_mean_is_the_usual_one_for_arrays_of_unlike_shapes():
    def mean(predictions, labels):
        assert [x.shape for x in predictions] == [x.shape for x in labels]
        return np.mean([x.mean() for x in labels])

    widths = []
    for seed in range(10):
        values = np.random.default_rng(seed).normal(size=205)
        maps = [np.full((8, 8 + index % 3), x) for index, x in enumerate(values)]
        found = estimate(
            dense_statistics([Hook("m", mean)], zip(maps, maps, strict=True), True)["m"]
        )
        assert (found.value, found.n) == (pytest.approx(values.mean()), 205)
        widths.append(found.high - found.low)
    # Student's t for 20 groups is 2.09.
    assert np.mean(widths) == pytest.approx(2 * 2.09 / 205**0.5, rel=0.12)


def test_a_metric_that_is_nan_for_the_final_model_fails_its_limit(run, tmp_path):
    goal = {"goals.limits": [{"metric": "log_error", "of": "change", "max": 0.01}]}
    report = run("log_error", DEPTHS, passes=["nudge"], **goal)
    assert report.missed_goals == {"max_log_error_change": "fail"}
    assert "log_error" not in report.stages[-1].metrics and "NaN" in report.summary


def test_a_metric_that_is_the_goal_is_held_against_a_baseline(run):
    goal = {"goals.limits": [{"metric": "error", "of": "change", "max": 0.01}]}
    old = run("error", DEPTHS, **goal)
    retrained = run("error", DEPTHS, bias=0.1, **goal)
    found = pipeline.compare(old, retrained)
    assert (retrained.verdict, found.verdict, found.regressed) == ("pass", "fail", True)
    assert pipeline.compare(retrained, old).verdict == pipeline.compare(old, old).verdict == "pass"


def test_a_gate_accepts_the_baselines_miss_and_no_larger_one(run):
    goal = {"goals.limits": [{"metric": "error", "max": np.abs(X - DEPTHS).mean().item() - 1e-5}]}
    old, worse = (run("error", DEPTHS, bias=bias, **goal) for bias in (0, 0.01))
    assert old.missed_goals == worse.missed_goals == {"max_error": "inconclusive"}
    colour, reason = gate(pipeline.compare(old, old))
    assert (colour, "'max_error'" in reason) == ("green", True)
    assert gate(pipeline.compare(old, worse))[0] == "red"
