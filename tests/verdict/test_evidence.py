"""Data that cannot pass a model, and goals that cannot be judged."""

import numpy as np
import pytest

import pipeline
from pipeline import compare
from tests.judging import INPUTS, WEIGHTS, Judged

LABELS = (INPUTS @ WEIGHTS["four"]).argmax(1)
REPEATING = """
@Registry.register_dataloader
def repeating(samples):
    return [({"x": [x["x"] for x, _ in samples[:4]]}, [y for _, y in samples[:4]])] * 125
"""


@pytest.fixture
def model(tmp_path):
    return Judged(tmp_path, "float[n, 4] logits", "logits = MatMul(x, four)")


def test_enough_evidence_passes(model):
    assert model.run(labels=LABELS).verdict == "pass"


def test_copies_count_once(model):
    report = model.run(None, np.tile(LABELS[:4], 125), np.tile(INPUTS[:4], (125, 1)))
    assert (report.verdict, report.data.evaluation.n) == ("inconclusive", 4)
    assert f"{report.data.repeats} evaluation samples are copies" in report.warnings[1]
    with (model.folder / "swap.py").open("a") as script:
        script.write(REPEATING)
    report = model.run(labels=LABELS, data={"dataloader": "repeating"})
    assert (report.verdict, report.data.evaluation.n) == ("inconclusive", 4)


@pytest.mark.parametrize(
    ("is_labelled", "words"), [(True, "the same label"), (False, "the same answer")]
)
def test_one_class_passes_nothing(model, is_labelled, words):
    rows = np.concatenate([INPUTS[LABELS == 0] * scale for scale in (1, 2, 3, 4, 5)], dtype="f")
    report = model.run(None, np.zeros(len(rows), int) if is_labelled else None, rows)
    assert (report.verdict, words in report.summary) == ("inconclusive", True)


def test_a_model_that_always_gives_the_commonest_class_passes_nothing(tmp_path):
    body = "a = MatMul(x, four)  logits = Add(a, bias)"
    model = Judged(tmp_path, "float[n, 4] logits", body, bias=np.array([99, 0, 0, 0], "f"))
    report = model.run(labels=(np.arange(700) % 10 == 0).astype(int))
    assert report.verdict == "inconclusive"
    assert "always giving the same answer scores 90.0%" in report.summary


@pytest.mark.parametrize(
    ("ones", "words"), [(0, "every sample has the same label"), (10, "the rarer label has only")]
)
@pytest.mark.parametrize("task", ["click-prediction", "regression"])
def test_a_ranking_needs_enough_of_both_labels(tmp_path, task, ones, words):
    model = Judged(tmp_path, "float[n, 1] y", "y = MatMul(x, one)")
    ranks = (-INPUTS @ WEIGHTS["one"]).ravel().argsort().argsort()
    report = model.run(labels=(ranks < ones).astype(int), task=task)
    assert (report.verdict, words in report.summary) == ("inconclusive", True)


def test_a_few_samples_pass_no_continuous_output(tmp_path):
    report = Judged(tmp_path, "float[n, 1] y", "y = MatMul(x, one)").run(size=8)
    assert (report.verdict, "8 different samples are too few" in report.summary) == (
        "inconclusive",
        True,
    )


def test_a_goal_that_was_set_is_judged_or_named(model):
    assert model.run().verdict == "pass"
    report = model.run(goals={"max_drop": 1})
    assert (report.verdict, "max_drop cannot be judged" in report.summary) == ("inconclusive", True)
    goals = {"min_agreement": 95, "min_cosine": 99, "max_growth": 5}
    warnings = " ".join(model.run(labels=LABELS, goals=goals).warnings)
    assert [name for name in goals if f"goals.{name} " not in warnings] == []


def test_runs_that_share_few_samples_are_not_compared(model):
    old = model.run(None, LABELS[:340], INPUTS[:340])
    for new in (
        model.run(None, LABELS[337:], INPUTS[337:]),
        model.run(None, LABELS[:340], INPUTS[:340], size=3),
    ):
        comparison = compare(old, new)
        assert (comparison.verdict, comparison.regressed) == ("inconclusive", None)
        assert "too few to tell" in comparison.summary


def test_a_constant_output_passes_nothing(tmp_path):
    model = Judged(
        tmp_path, "float[n, 4] y", "a = MatMul(x, four)  y = Mul(a, zero)", zero=np.float32(0)
    )
    report = model.run()
    assert (report.verdict, "the same answer" in report.summary) == ("inconclusive", True)


def test_a_reports_recipe_gives_its_verdict_again(model):
    report = model.run()
    assert pipeline.run(report.recipe).goals == report.goals
