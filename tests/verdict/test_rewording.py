"""Verdicts rest on typed facts, so rewording a message changes none of them."""

import json
from pathlib import Path

import pytest

from pipeline import Report, compare
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.output_error import OutputError
from pipeline.evaluate.output_fidelity import OutputFidelity
from pipeline.recipe.goals import Goals
from pipeline.verdict.baseline import changes
from pipeline.verdict.goals import POINTS, failed, judge
from pipeline.verdict.outputs import budget_fraction, judge_output

STORED = Path(__file__).parents[1] / "stored"
REWORDED = "In other words."


def another_model(name):
    content = json.loads((STORED / name).read_bytes())
    content["provenance"]["model"] = "another"
    return content


@pytest.mark.parametrize("doubt", [REWORDED, "that proves nothing"])
@pytest.mark.parametrize(("may_be_useless", "verdict"), [(True, "inconclusive"), (False, "pass")])
@pytest.mark.parametrize("own_drop", [0, 0.05])
def test_a_useless_model_is_known_by_a_field(doubt, may_be_useless, verdict, own_drop):
    drop = Estimate.exact(own_drop, 100)
    goal = judge("max_drop", 1, "Drop", drop, POINTS, doubt=doubt, may_be_useless=may_be_useless)
    new = Report.model_validate(
        another_model("report-v1-samples.json") | {"goals": [goal.model_dump()]}
    )
    assert compare(STORED / "report-v1-samples.json", new).verdict == verdict
    assert failed(goal, REWORDED).proves_nothing == may_be_useless


@pytest.mark.parametrize(("error", "kl", "fraction"), [(0.1, 0.001, 0.25), (0.01, 0.025, 0.5)])
@pytest.mark.parametrize("summary", [REWORDED, "KL"])
def test_an_outputs_use_of_its_limit_follows_what_was_measured(error, kl, fraction, summary):
    errors = OutputError(overall=Estimate.exact(error, 100), worst_channel=0, worst_samples=0)
    output = OutputFidelity(name="y", role="class_scores", error=errors, kl=Estimate.exact(kl, 100))
    goal = judge_output(output, Goals()).model_copy(update={"summary": summary})
    assert budget_fraction(goal) == pytest.approx(fraction)


@pytest.mark.parametrize("text", [REWORDED, "passes"])
@pytest.mark.parametrize("has_other_passes", [True, False])
def test_an_old_baseline_is_explained_by_what_changed(monkeypatch, text, has_other_passes):
    old, new = (another_model("report-v1-outputs.json") for _ in range(2))
    old["provenance"] |= {"model": "first", "export": None}
    old["samples"]["outputs"] = {}
    new["recipe"] |= {"passes": ["export", "float16"]} if has_other_passes else {}
    monkeypatch.setattr(changes, "_arrows", lambda was, now: [text])
    comparison = compare(Report.model_validate(old), Report.model_validate(new))
    assert comparison.verdict == ("pass" if has_other_passes else "inconclusive")
