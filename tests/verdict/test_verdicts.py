"""Verdicts on models that are not plain classifiers."""

import numpy as np
import onnx
import pytest

from pipeline import PipelineError
from tests.graphs import graph, normal


@pytest.fixture
def run_graph(run, tmp_path):
    def run_graph(body, weight, labels=None, data=None, **sections):
        text = f"g (float[n, 8] x) => (float[n, {weight.shape[1]}] y) {{ p = MatMul(x, w) {body} }}"
        bias = np.array([100, 0, 0, 0], "f")
        onnx.save(graph(text, w=weight, b=bias), tmp_path / "m.onnx")
        np.savez(
            tmp_path / "d.npz", x=normal(600, 8), **({} if labels is None else {"labels": labels})
        )
        data = {"source": str(tmp_path / "d.npz"), "evaluation": {"size": 500}, **(data or {})}
        return run(data, model=str(tmp_path / "m.onnx"), **sections)

    return run_graph


def test_a_model_that_only_gives_nan_is_refused(run_graph):
    with pytest.raises(PipelineError, match="all NaN"):
        run_graph("a = Abs(p)  n = Neg(a)  y = Log(n)", normal(8, 4))


def test_quantities_are_not_judged_by_their_largest_alone(run_graph):
    script = """
    import onnx

    @Registry.register_pass
    def damage(model):
        weight = model.graph.initializer[0]
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * -3, "w"))
    """
    few = {"evaluation": {"size": 100}}
    assert run_graph("y = Add(p, b)", normal(8, 4), data=few).verdict == "pass"
    report = run_graph("y = Add(p, b)", normal(8, 4), data=few, script=script, passes=["damage"])
    assert report.stages[-1].metrics["agreement"].value == 1
    assert report.verdict == "fail"


def test_one_logit_and_a_threshold_make_a_classifier(run_graph):
    weight = normal(8, 1, seed=2)
    labels = (normal(600, 8) @ weight > 0).ravel().astype(int)
    script = "Registry.register_post_process('positive')(lambda output: output > 0)"
    data = {"post_process": "positive"}
    report = run_graph("y = Identity(p)", weight, labels, data, script=script, passes=["export"])
    assert (report.verdict, report.stages[0].metrics["top1"].value) == ("pass", 1)
