"""Against a baseline, on few samples."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from pipeline import compare
from tests.graphs import normal
from tests.judging import INPUTS, WEIGHTS, Judged

LABELS = (INPUTS @ WEIGHTS["four"]).argmax(1)
STORED = Path(__file__).parents[1] / "stored"
NUDGED = "a = MatMul(x, four)  logits = Add(a, {})"


@pytest.fixture
def gated(tmp_path, cli):
    nudges = {"slight": np.float32([1e-4, 0, 0, 0]), "worse": np.float32([1.2, 0, 0, 0])}
    model = Judged(tmp_path, "float[n, 4] logits", "logits = MatMul(x, four)", **nudges)

    def gated(size, swapped, *flags, rows=slice(None)):
        model.run(None, LABELS[:400], INPUTS[:400], size, output=str(tmp_path / "old"))
        recipe = model.recipe(swapped, LABELS[:400][rows], INPUTS[:400][rows], size)
        (tmp_path / "r.json").write_text(json.dumps(recipe))
        code, out, _ = cli("run", "r.json", "--baseline", "old", "--junit", "j.xml", *flags)
        return code, int(ElementTree.parse("j.xml").getroot().get("failures")), out

    return gated


@pytest.mark.parametrize("size", [20, 50, 100])
def test_unchanged_is_green_and_regressed_is_red(gated, cli, size):
    for swapped in (None, NUDGED.format("slight")):
        code, failures, out = gated(size, swapped, "--gate")
        assert (code, failures, "GATE GREEN" in out) == (0, 0, True)
        assert cli("compare", "old", "out", "--strict")[0] == 0
    code, failures, out = gated(size, NUDGED.format("worse"), "--gate")
    assert (code, failures > 0, "GATE RED" in out) == (1, True, True)
    assert cli("compare", "old", "out", "--gate")[0] == 1


def test_without_the_flag_a_measured_miss_is_not_a_failure(gated):
    assert gated(20, NUDGED.format("worse"))[:2] == (3, 0)
    assert gated(20, None, "--strict")[:2] == (3, 0)


def test_a_gate_that_cannot_tell_is_not_green(gated, cli):
    assert gated(400, None, "--gate", rows=slice(3))[:2] == (3, 1)
    code, _, err = cli("run", "r.json", "--gate")
    assert (code, "--baseline" in err) == (2, True)


def test_the_same_predictions_do_not_excuse_a_ruined_output(tmp_path):
    body = "logits = MatMul(x, four)  a = MatMul(x, wide)  z = {}(a)"
    model = Judged(tmp_path, "float[n, 4] logits, float[n, 48] z", body.format("Abs"))
    old = model.run(None, LABELS, size=50)
    assert compare(old, model.run(body.format("Neg"), LABELS, size=50)).verdict == "fail"
    retrained = model.run(None, LABELS, size=50, model=model.saved(body.format("Neg")))
    assert (compare(old, retrained).verdict, compare(old, retrained).regressed) == (
        "inconclusive",
        True,
    )


@pytest.mark.parametrize("is_labelled", [False, True])
def test_a_regressor_in_another_unit_is_a_regression(tmp_path, is_labelled):
    body = "a = MatMul(x, one)  y = Mul(a, {})"
    factors = {"same": np.float32(1), "near": np.float32(1.001), "far": np.float32(100)}
    model = Judged(tmp_path, "float[n, 1] y", body.format("same"), **factors)
    labels = (INPUTS @ WEIGHTS["one"]).ravel() + normal(700) if is_labelled else None
    old, near, far = (
        model.run(None, labels, size=60, model=model.saved(body.format(f))) for f in factors
    )
    assert (compare(old, near).verdict, compare(old, far).verdict) == ("pass", "fail")


def test_a_regressor_that_a_release_took_for_a_classifier_still_has_its_baseline(tmp_path):
    """The stored report is of this same model and these rows."""
    model = Judged(tmp_path, "float[n, 1] y", "y = MatMul(x, one)")
    old = STORED / "report-v1-regressor.json"
    report = model.run(size=40, baseline=old)
    assert (report.task, report.baseline.verdict) == ("regression", "pass")
    assert report.baseline.shared_samples == 40
    assert (
        model.run("a = MatMul(x, one)  y = Add(a, a)", size=40, baseline=old).baseline.verdict
        == "fail"
    )


def test_probabilities_that_keep_their_order_may_still_be_a_regression(tmp_path):
    body = "a = MatMul(x, one)  b = Add(a, {})  y = Sigmoid(b)"
    model = Judged(
        tmp_path, "float[n, 1] y", body.format("none"), none=np.float32(0), low=np.float32(-9)
    )
    labels = (INPUTS @ WEIGHTS["one"] > 0).ravel().astype(int)
    old = model.run(None, labels, size=100)
    new = model.run(None, labels, size=100, model=model.saved(body.format("low")))
    assert compare(old, new).verdict == "fail"


def test_an_output_that_has_gone_is_a_regression(tmp_path):
    body = "logits = MatMul(x, four)  z = Abs(logits)"
    old = Judged(tmp_path, "float[n, 4] logits, float[n, 4] z", body).run(None, LABELS, size=50)
    comparison = compare(
        old, Judged(tmp_path, "float[n, 4] logits", body).run(None, LABELS, size=50)
    )
    assert (comparison.verdict, "no output 'z'" in comparison.summary) == ("fail", True)


def test_an_old_report_passes_no_other_graph_on_its_cosine(tmp_path):
    model = Judged(tmp_path, "float[n, 1] y", "a = MatMul(x, one)  y = Add(a, a)")
    comparison = model.run(size=40, baseline=STORED / "report-v1-regressor.json").baseline
    assert (comparison.verdict, comparison.regressed) == ("inconclusive", None)


def test_compare_judges_every_providers_model(tmp_path):
    model = Judged(tmp_path, "float[n, 4] logits", "logits = MatMul(x, four)")
    old = model.run(None, LABELS, build_for=["portable"])
    ruined = model.run("a = MatMul(x, four)  logits = Neg(a)", LABELS, build_for=["portable"])
    new = old.model_copy(update={"other_providers": ruined.other_providers})
    assert compare(old, old).verdict == "pass"
    assert (compare(old, new).verdict, compare(old, new).regressed) == ("fail", True)
    assert compare(old, new).summary.startswith("portable: ")
