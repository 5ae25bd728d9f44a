"""Kills, Ctrl-C, full disks, damage and other runs: the next run gives the same model."""

import json
import shutil
import signal

import numpy as np
import onnx
import pytest

from pipeline.report.folder import read_report
from tests.faulty_process import Command
from tests.graphs import hostile_network

RECIPE = {
    "model": "../m.onnx",
    "data": {"source": "../d.npz", "calibration": {"size": 16}, "evaluation": {"size": 130}},
    "latency": {"runs": 1, "warmup": 0},
    "report": {"diagnose": "never"},
    "goals": {"max_drop": 100},
    "threads": 1,
    "output": "out",
}
EARLIER = ["--set", "passes=[export]", "--set", "build_for=[tensorrt]", "--set", "cache=../earlier"]


class Project:
    def __init__(self, root):
        self.root = root
        model, inputs, labels = hostile_network(samples=200)
        onnx.save(model, root / "m.onnx")
        np.savez(root / "d.npz", x=inputs, labels=labels)
        (root / "start").mkdir()
        (root / "start/r.json").write_text(json.dumps(RECIPE))
        assert Command(root / "start", "run", "r.json", *EARLIER).wait().code == 0
        (root / "start/out/notes.txt").write_text("mine")
        self.earlier = files(root / "start/out")
        self.finished = self.fresh("finished")
        self.steps = run(self.finished).wait().steps
        self.expected = result(self.finished)

    def fresh(self, name):
        """A folder with an empty cache, and the output of a run that made another model."""
        shutil.rmtree(self.root / name, ignore_errors=True)
        return shutil.copytree(self.root / "start", self.root / name)

    def recovers(self, folder):
        again = run(folder).wait()
        assert again.code == 0, again.printed
        assert result(folder) == self.expected
        assert files(folder / "out").keys() == files(self.finished / "out").keys()
        assert not list(folder.glob("cache/*/*.draft"))
        return again

    def is_wholly_old_or_new(self, folder):
        read_report(folder / "out")
        visible = {name: x for name, x in files(folder / "out").items() if name[0] != "."}
        return visible == self.earlier or result(folder) == self.expected


def run(folder, *flags, **fault):
    return Command(folder, "run", "r.json", *flags, **fault)


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def result(folder):
    report = read_report(folder / "out")
    model, notes = ((folder / "out" / name).read_bytes() for name in ("model.onnx", "notes.txt"))
    return model, notes, report.provenance, report.samples, report.stages[-1].metrics


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_at_any_step_is_recovered(project, kills):
    for step in np.random.default_rng(kills).integers(1, project.steps * 0.95, kills).tolist():
        folder = project.fresh("killed")
        assert run(folder, signal=signal.SIGKILL, step=step).wait().code == -signal.SIGKILL
        assert project.is_wholly_old_or_new(folder), step
        project.recovers(folder)


@pytest.mark.parametrize("every", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_the_output_folder_changes_all_at_once(project, every):
    outcomes = set()
    for step in range(every, 1000, every):
        folder = project.fresh("replaced")
        cached = ["--cache", project.finished / "cache"]
        killed = run(folder, *cached, signal=signal.SIGKILL, step=step, within="out/").wait()
        if killed.code == 0:
            break
        assert project.is_wholly_old_or_new(folder), step
        outcomes.add(is_old := (folder / "out/tensorrt/model.onnx").exists())
        assert (folder / "out/tensorrt/report.md").exists() == is_old
    assert outcomes == {True, False}


@pytest.mark.parametrize(("number", "share"), [(signal.SIGINT, 0.2), (signal.SIGTERM, 0.6)])
def test_an_interrupt_exits_cleanly(project, number, share):
    folder = project.fresh("stopped")
    stopped = run(folder, signal=number, step=int(project.steps * share)).wait()
    assert stopped.code == 128 + number
    assert stopped.printed.splitlines()[-1].startswith("Stopped.")
    assert "Traceback" not in stopped.printed
    assert files(folder / "out") == project.earlier
    assert not [*folder.glob("cache/*/*.draft"), *folder.glob("cache/**/*.lock")]


def test_an_evaluation_resumes_after_its_last_shard(project):
    folder = project.fresh("resumed")
    run(folder, signal=signal.SIGKILL, step=45, within="cache/outputs/").wait()
    done = {file: file.stat().st_mtime_ns for file in folder.glob("cache/outputs/*/arrays.bin")}
    done = {file: date for file, date in done.items() if not file.parent.suffix}
    project.recovers(folder)
    assert 0 < len(done) < 3 < len(list(folder.glob("cache/outputs/*/arrays.bin")))
    assert {file: file.stat().st_mtime_ns for file in done} == done


@pytest.mark.parametrize(("place", "largest"), [("cache", 3000), ("cache", 20_000), ("out", 9000)])
def test_a_full_disk_is_named_and_costs_nothing(project, place, largest):
    folder, within = project.fresh("full"), "cache/" if place == "cache" else "out/.pipeline"
    failed = run(folder, largest_file=largest, within=within).wait()
    assert failed.code == 2
    assert failed.printed.splitlines()[-1].startswith(f"error: cannot write to {folder / place}: ")
    assert files(folder / "out") == project.earlier
    project.recovers(folder)


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_damage_to_any_cached_file_is_repaired(project, damage):
    folder, random = project.fresh("damaged"), np.random.default_rng(len(damage))
    shutil.copytree(project.finished / "cache", folder / "cache")
    for entry in sorted(folder.glob("cache/*/*/")):
        file = random.choice(sorted(entry.iterdir()))
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content if damage == "flip" else content[: len(content) // 2])
        if damage == "remove":
            file.unlink()
    assert "quantize: cached" not in project.recovers(folder).printed


def test_runs_share_a_cache_and_an_output_folder_while_it_is_pruned(project):
    folder = project.fresh("shared")
    runs = [run(folder), run(folder)]
    for _ in range(3):
        assert Command(folder, "cache", "prune").wait().code == 0
    assert [command.wait().code for command in runs] == [0, 0], [r.printed for r in runs]
    assert result(folder) == project.expected
