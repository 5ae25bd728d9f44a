import numpy as np
import pytest
from scipy import special, stats

from benchmarks.verdicts import MEASURES, false_verdicts, wrong_shares
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.intervals import median, paired_drop, rate, samples_needed
from pipeline.evaluate.metrics import ModelComparison, Scorer, measure_drop
from pipeline.recipe.goals import Goals
from pipeline.tasks import TASKS
from pipeline.verdict.accuracy import judge_drop
from pipeline_runtime.batching import Batch
from pipeline_runtime.signature import Signature
from tests.graphs import normal

MODEL = Signature(inputs=(), class_count=10)


def outcomes(n, lost, gained):
    before, after = np.ones(n, bool), np.ones(n, bool)
    after[:lost], before[n - gained :] = False, False
    return before, after


@pytest.mark.parametrize(("hits", "n"), [(0, 10), (10, 10), (86, 100), (1, 1)])
def test_rates_have_wilson_intervals(hits, n):
    expected = stats.binomtest(hits, n).proportion_ci(method="wilson")
    estimate = rate(np.arange(n) < hits)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-9)


def test_no_difference_still_leaves_doubt():
    estimate = paired_drop(*outcomes(100, 0, 0))
    assert (estimate.low, estimate.value, estimate.high) == pytest.approx(
        (-0.037, 0, 0.037), abs=1e-4
    )


@pytest.mark.parametrize(
    ("n", "lose", "gain"), [(200, 0.01, 0), (1000, 0.02, 0.01), (300, 0.2, 0.1)]
)
def test_the_paired_interval_covers_the_true_drop(n, lose, gain):
    counts = np.random.default_rng(0).multinomial(n, [lose, gain, 1 - lose - gain], size=4000)
    estimates = [paired_drop(*outcomes(n, lost, gained)) for lost, gained, _ in counts]
    coverage = np.mean([e.low <= lose - gain <= e.high for e in estimates])
    # With two losses expected, coverage moves in large steps, and the next one down breaks the
    # bound of the test below.
    assert 0.93 <= coverage <= (0.99 if n * lose > 5 else 0.998)


def test_no_sample_count_fails_a_model_at_the_budget_too_often():
    for n in range(200, 1000, 2):
        fewest = next(k for k in range(n // 100, n) if paired_drop(*outcomes(n, k, 0)).low > 0.01)
        assert stats.binom.sf(fewest - 1, n, 0.01) <= 0.05, n


@pytest.mark.parametrize(
    ("n", "lost", "verdict", "words"),
    [
        (2000, 4, "pass", "within"),
        (100, 0, "inconclusive", "more samples are needed"),
        (100, 2, "inconclusive", "Do not ship"),
        (100, 10, "fail", "beyond"),
    ],
)
def test_verdicts_follow_the_interval(n, lost, verdict, words):
    before, after = outcomes(n, lost, 0)
    comparison = ModelComparison({"top1": rate(before)}, {}, paired_drop(before, after), 0)
    goal = judge_drop(comparison, Goals(), MODEL)
    assert goal.verdict == verdict
    assert words in goal.summary


@pytest.mark.parametrize("n", [200, 400, 1000, 10_000])
@pytest.mark.parametrize("disagreement", [0.01, 0.02, 0.1])
def test_a_drop_exactly_at_the_budget_is_rarely_decided(n, disagreement):
    assert max(false_verdicts(n, disagreement, 0.01, "rate", trials=3000)) <= 0.05


@pytest.mark.parametrize("n", [200, 600])
def test_the_same_holds_for_a_resampled_metric(n):
    assert max(false_verdicts(n, 0.01, 0.01, "stepped", trials=3000)) <= 0.05


@pytest.mark.parametrize(("n", "lost", "gained"), [(100, 0, 0), (400, 6, 4), (300, 9, 2)])
def test_the_samples_said_to_be_needed_decide_the_goal(n, lost, gained):
    def is_decided(size):
        drop = paired_drop(*outcomes(size, lost * size // n, gained * size // n))
        return drop.high <= 0.01 or drop.low > 0.01

    needed = samples_needed(paired_drop(*outcomes(n, lost, gained)), 0.01, has_flips=True)
    assert is_decided(round(needed * 1.3))
    assert not is_decided(needed // 2)


@pytest.mark.parametrize("n", [6, 15, 40, 200])
def test_the_interval_of_a_median_covers_it(n):
    samples = np.random.default_rng(0).exponential(size=(2000, n))
    assert np.mean([e.low <= np.log(2) <= e.high for e in map(median, samples)]) >= 0.94


def test_two_equally_useless_models_do_not_pass():
    wrong = np.zeros(5000, bool)
    comparison = ModelComparison({"top1": rate(wrong)}, {}, paired_drop(wrong, wrong), 0)
    assert judge_drop(comparison, Goals(), MODEL).verdict == "inconclusive"


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_metrics_match_their_definitions(tmp_path, as_probabilities):
    logits = [normal(40, 9), normal(40, 9) + normal(40, 9, seed=2)]
    p, q = (special.softmax(scores, axis=1) for scores in logits)
    labels = np.random.default_rng(0).integers(0, 9, 40)
    stores = []
    for name, scores in zip("ab", (p, q) if as_probabilities else logits, strict=True):
        (tmp_path / name).mkdir()
        parts = np.split(scores, 4)
        write_batches(tmp_path / name, (Batch({"y": part}, [None] * 10) for part in parts))
        stores.append(Store(tmp_path / name))
    write_batches(tmp_path, (Batch({"x": part}, part.tolist()) for part in np.split(labels, 4)))
    final = Scorer(MODEL, Data(Store(tmp_path))).compare(*stores).final
    rank = (q > q[np.arange(40), labels, None]).sum(axis=1)
    assert (final["top1"].value, final["top5"].value) == (np.mean(rank < 1), np.mean(rank < 5))
    assert final["agreement"].value == np.mean(p.argmax(1) == q.argmax(1))
    assert final["kl"].value == pytest.approx(stats.entropy(p, q, axis=1).mean(), rel=1e-4)


def test_outputs_that_collapse_to_a_constant_lose_their_whole_correlation():
    measure, truth = TASKS["embeddings"].main_statistic, np.arange(50.0)
    sound, flat = (measure(np.stack([x, truth], axis=1)) for x in (truth, np.ones(50)))
    assert measure_drop(sound, flat).low == pytest.approx(1)


@pytest.mark.parametrize(
    "name",
    [pytest.param(k, marks=[pytest.mark.slow] * (v.trials < 1000)) for k, v in MEASURES.items()],
)
def test_each_other_measure_is_rarely_decided_at_its_goal(name):
    assert max(wrong_shares(name, 50, min(MEASURES[name].trials, 1000))) <= 0.05
