"""Timing that knows when other work got in its way. The system's counters are given."""

from types import SimpleNamespace

import pytest

from pipeline.evaluate import machine as counters
from tests.small import Small


@pytest.fixture
def machine(monkeypatch):
    """Four cores. Each reading of the counters is ``step`` seconds after the last."""
    state = SimpleNamespace(now=0, step=2, others=0, stolen=0)

    def cpu_times(percpu):
        state.now += state.step
        used = {"user": state.now * (1 + state.others) / 4, "steal": state.now * state.stolen / 4}
        return [SimpleNamespace(**used)] * 4 + [SimpleNamespace(user=state.now)]

    def clock():
        return state.now

    monkeypatch.setattr(counters, "psutil", SimpleNamespace(cpu_times=cpu_times))
    monkeypatch.setattr(counters, "os", SimpleNamespace(sched_getaffinity=lambda _: range(4)))
    monkeypatch.setattr(counters, "time", SimpleNamespace(perf_counter=clock, process_time=clock))
    monkeypatch.setattr(counters, "default_threads", lambda: 4)
    return state


@pytest.mark.parametrize(
    ("load", "threads", "cores"),
    [({}, 4, 0), ({"others": 1}, 4, 1), ({"stolen": 0.5}, 4, 0.5), ({"others": 1}, 2, 0)],
)
def test_only_the_cores_that_the_model_needed_count(machine, load, threads, cores):
    vars(machine).update(load)
    assert counters.Disturbance(threads).cores() == cores


@pytest.mark.parametrize(
    ("others", "step", "warns"), [(1, 2, True), (0, 2, False), (1, 0.1, False)]
)
def test_the_report_warns(machine, tmp_path, others, step, warns):
    machine.others, machine.step = others, step
    report = Small(tmp_path).run(threads=4)
    assert any("disturbed the timing" in text for text in report.warnings) == warns
