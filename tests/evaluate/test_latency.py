"""Taking turns on a machine whose cache holds one model at a time. The clock is given."""

from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.evaluate import latency
from pipeline.evaluate.options import LatencyOptions

BATCHES = [{"x": np.full((1, 1), n)} for n in range(3)]


@pytest.fixture
def measure(monkeypatch):
    """Models take their milliseconds, and twice as long until they have run five times in a row."""
    state = SimpleNamespace(now=0, calls=[])
    monkeypatch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(latency, "profile", lambda *_: SimpleNamespace())

    def session(ms):
        def call():
            state.now += ms / (1000 if state.calls[-5:] == [ms] * 5 else 500)
            state.calls.append(ms)

        settings = SimpleNamespace(provider="cpu")
        return SimpleNamespace(
            calls_to_time=lambda batches: [call] * len(batches), threads=1, settings=settings
        )

    def measure(*times, **options):
        sessions = [*map(session, times)]
        return latency.measure_latency(sessions, BATCHES, LatencyOptions(**options)), state.calls

    return measure


def test_a_quick_model_is_timed_once_it_has_settled(measure):
    (slow, quick), calls = measure(100, 1, runs=9)
    assert (quick.p50_ms, quick.cold.p50_ms) == pytest.approx((1, 2))
    assert (quick.speedup.value, quick.cold.speedup.value) == pytest.approx((200, 100))
    assert slow.runs == quick.runs == 9 and calls.count(100) == 2 + 9


@pytest.mark.parametrize(("times", "warmup"), [((100, 50), 2), ((2, 1), 0)])
def test_slow_models_and_those_without_a_warmup_run_once_a_turn(measure, times, warmup):
    (first, second), calls = measure(*times, runs=4, warmup=warmup)
    assert first.cold is second.cold is None and calls == [*times] * (warmup + 4)


def test_settling_counts_against_the_time_for_all_runs(measure):
    (first, second), calls = measure(2, 3)
    assert sum(calls) < 5000 and first.runs == second.runs > 50


def test_a_model_that_varies_in_work_is_not_judged_by_its_easy_inputs():
    both_looks = np.where(np.arange(200) % 4, 5, 15)
    times = np.array([np.full(200, 10), both_looks, np.full(200, 15)]) / 1000
    fp32, own = latency.summarize(times, "cpu", 1, varied=[1])
    assert (own.p50_ms, own.mean_ms, own.worst_case.p50_ms) == pytest.approx((5, 7.5, 15))
    assert own.speedup.low < own.speedup.value == pytest.approx(4 / 3)
    assert own.speedup.high < 1.5 and fp32.mean_ms is fp32.worst_case is None
