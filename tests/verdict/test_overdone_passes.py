"""The passes that do less work, taken so far that they damage a trained model."""

import pytest

pytestmark = pytest.mark.slow

OVERDONE = {
    "pruned": [{"prune": {"keep": 0.05}}],
    "pruned and hardly distilled": [{"prune": {"keep": 0.05}}, {"distill": {"samples": 160}}],
    "merged": [{"reduce_tokens": {"keep": [2, 2]}}, {"prune": {"keep": 0.3}}],
}


@pytest.mark.parametrize("labels", ["auto", "none"])
@pytest.mark.parametrize("how", OVERDONE)
def test_an_overdone_pass_fails(run, how, labels):
    report = run({"labels": labels}, passes=["optimize", *OVERDONE[how], "quantize"])
    assert report.stages[-1].metrics["agreement"].value < 0.9
    assert report.verdict == "fail"


@pytest.mark.parametrize("labels", ["auto", "none"])
def test_a_little_pruning_does_not_fail(run, labels):
    passes = ["optimize", {"prune": {"keep": 0.95}}, {"distill": {"samples": 640}}, "quantize"]
    report = run({"labels": labels}, passes=passes)
    assert report.stages[2].size_bytes < report.stages[1].size_bytes
    assert report.verdict != "fail"
