"""The search for the fastest model within the goals."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import pipeline
from pipeline import PipelineError, tune
from pipeline.data.store import arrays_digest
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import ModelComparison
from pipeline.evaluate.samples import case_key
from pipeline.recipe.goals import Goals
from pipeline.tune import trials
from pipeline.tune.budget import assess, drop_per_kl
from pipeline.tune.layers import ladder
from pipeline_runtime.signature import Signature

GOALS = {"max_drop": 5}


@pytest.fixture
def searched(monkeypatch):
    """The samples that candidates are judged on."""
    seen, start = set(), trials.Trials.__init__

    def watched(self, *arguments):
        start(self, *arguments)
        seen.update(arrays_digest(sample.arrays) for sample in self.scorer.data.store)

    monkeypatch.setattr(trials.Trials, "__init__", watched)
    return seen


def assert_verdict_is_unseen(report, searched):
    assert len(searched) > 100
    assert not {case_key([key]) for key in searched} & {*report.samples.keys}


def test_a_hostile_layer_is_found_and_the_others_stay_int8(run_hostile, searched, tmp_path):
    report = run_hostile(tune={}, goals=GOALS)
    assert_verdict_is_unseen(report, searched)
    assert not any("used the calibration" in warning for warning in report.warnings)
    details = report.stages[-1].details
    assert (report.verdict, report.search.meets_goals) == ("pass", True)
    assert details["left_in_float"]["the recipe keeps it in float"] == ["hostile"]
    assert {layer["name"] for layer in details["layers"]} == {"first", "second", "fourth", "head"}
    own, *others = report.search.candidates
    assert (own.outcome, own.n < others[-1].n) == ("dropped", True)
    assert 'circle class="chosen"' in (tmp_path / "out/report.html").read_text()
    assert "| chosen |" in (tmp_path / "out/report.md").read_text()

    plain = json.loads((tmp_path / "out/tuned.json").read_text())
    assert "tune" not in plain
    again = pipeline.run(plain, output=tmp_path / "again", cache=tmp_path / "empty")
    assert again.search is None
    assert again.provenance.model == report.provenance.model


def test_with_no_rows_to_spare_the_search_takes_the_calibration_ones(run_hostile, searched):
    report = run_hostile(tune={}, goals=GOALS, samples=5000)
    assert_verdict_is_unseen(report, searched)
    assert any("used the calibration" in warning for warning in report.warnings)


@pytest.mark.parametrize("goal", [{"max_size_mb": 0.001}, {"min_speedup": 1e6}])
def test_goals_that_cannot_be_met_give_the_safest_model(run_hostile, goal):
    report = run_hostile(tune={}, goals=GOALS | goal, latency={"runs": 6})
    chosen = next(item for item in report.search.candidates if item.outcome == "chosen")
    assert (report.verdict, report.search.meets_goals) == ("fail", False)
    assert chosen.loss == min(item.loss for item in report.search.candidates)
    assert any("kept the safest" in warning for warning in report.warnings)


def test_a_search_out_of_time_falls_back_on_float(run_hostile, monkeypatch):
    timed, time_in_turn = [], tune.time_in_turn

    def watched(sessions, *arguments):
        timed.extend(sessions[1:])
        return time_in_turn(sessions, *arguments)

    monkeypatch.setattr(tune, "time_in_turn", watched)
    report = run_hostile(tune={"minutes": 1e-9}, goals=GOALS)
    assert len(timed) == len(report.search.candidates) == 2
    assert "time limit" in report.search.summary
    assert (report.verdict, report.stages[-1].precision) == ("pass", "fp32")


def test_an_interrupted_search_resumes(run_hostile, monkeypatch, tmp_path):
    cache, assess = tmp_path / "cache", trials.assess

    def interrupted(*arguments):
        if len(list(cache.glob("quantize/*/"))) > 1:
            raise KeyboardInterrupt
        return assess(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials, "assess", interrupted)
        run_hostile(tune={}, goals=GOALS, cache=str(cache))
    built = {path: path.stat().st_ino for path in cache.glob("*/*/manifest.json")}
    assert run_hostile(tune={}, goals=GOALS, cache=str(cache)).verdict == "pass"
    assert built == {path: path.stat().st_ino for path in built}
    assert len(list(cache.glob("calibration/*/"))) == len(list(cache.glob("plans/*/"))) == 1


def test_a_larger_budget_buys_fewer_tokens(run):
    def fewest_tokens(max_drop):
        # The default limit on the outputs' error would bind before the larger budget does.
        report = run(tune={"samples": 128}, goals={"max_drop": max_drop, "max_output_error": 90})
        meeting = [item for item in report.search.candidates if item.outcome in ("meets", "chosen")]
        passes = (p for item in meeting for p in item.passes if isinstance(p, dict))
        return min(
            (p["reduce_tokens"]["keep"][0] for p in passes if "reduce_tokens" in p), default=17
        )

    assert fewest_tokens(60) < fewest_tokens(0.5)


def test_the_ladder_ends_in_float_and_mends_the_worst_layer_first():
    errors = {
        "a": {"static": 100, "per_token": 90, "float": 0},
        "b": {"static": 8, "per_token": 1, "float": 0},
    }
    rungs = [(*rung.values(), error) for rung, error in ladder(errors)]
    assert rungs == [
        ("static", "static", 108),
        ("float", "static", 8),
        ("float", "per_token", 1),
        ("float", "float", 0),
    ]


def test_a_search_needs_a_quantizer(run):
    with pytest.raises(PipelineError, match="needs a 'quantize' pass"):
        run(tune=True, passes=["optimize"])


@pytest.mark.parametrize(
    "limit",
    [{"metric": "kl", "max": 0.01}, {"metric": "main", "of": "change", "min": -0.05}],
    ids=["kl", "change"],
)
def test_a_limit_on_accuracy_guides_the_search(run_hostile, limit):
    report = run_hostile(tune={}, goals={"max_drop": 100, "limits": [limit]})
    assert report.search.candidates[0].outcome == "dropped"
    assert (report.verdict, report.search.meets_goals) == ("pass", True)
    assert "of its limit" in report.search.loss_title


@pytest.mark.parametrize("metric", ["size_bytes", "latency_p90"])
def test_a_limit_on_cost_that_cannot_be_met_is_seen_by_the_search(run_hostile, metric):
    report = run_hostile(tune={}, goals=GOALS | {"limits": [{"metric": metric, "max": 1e-9}]})
    assert not report.search.meets_goals


@pytest.mark.parametrize(("classes", "spread"), [(2, 3), (10, 4), (300, 2)])
def test_the_drop_for_each_unit_of_kl_is_the_models_own(classes, spread):
    """Labels are drawn from the model's probabilities, and the drop under noise is counted."""
    random = np.random.default_rng(0)
    logits = spread * random.standard_normal((4_000_000 // classes, classes), np.float32)
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    noisy = logits + random.uniform(-1, 1, logits.shape)
    drop = np.mean(logits.argmax(1) == labels) - np.mean(noisy.argmax(1) == labels)
    p, log_q = softmax(logits, 1), log_softmax(noisy, 1)
    kl = np.mean((p * (np.log(p) - log_q)).sum(1))
    assert drop_per_kl(logits[:400]) * kl == pytest.approx(drop, rel=0.3)


def test_a_few_changed_answers_do_not_decide_what_the_search_builds_on():
    final = {k: Estimate.exact(x) for k, x in {"kl": 0.001, "snr_db": 30, "cosine": 1}.items()}
    drop = Estimate(value=0.01, low=0.004, high=0.02, n=384)
    risk = assess(
        ModelComparison({}, final, drop, 0), Goals(), Signature(inputs=()), True, factor=0.4
    )
    assert (risk.budget_fraction, risk.steady_fraction) == pytest.approx((0.7, 0.05))
