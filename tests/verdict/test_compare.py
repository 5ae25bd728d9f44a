"""Comparing runs: pairing, verdicts and causes."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import pipeline
from pipeline import PipelineError, Report, compare
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import Timing
from tests.conftest import DAMAGE, NAMES
from tests.graphs import graph, normal

EVERYTHING = {"evaluation": {"size": 597}}
IMAGENET_STATISTICS = """
import numpy as np

def wrong(row):
    pixels = np.asarray(row["image"].convert("RGB").resize((16, 16))) / 255
    return {"pixel_values": ((pixels - 0.8) / 0.2).transpose(2, 0, 1)}, row["label"]

Registry.register_pre_process("lazy")(lambda rows: map(wrong, rows.shuffle(seed=1)))
Registry.register_pre_process("eager")(lambda rows: [wrong(row) for row in rows.shuffle(seed=1)])
Registry.register_pre_process("hidden")(lambda rows: sorted(map(wrong, rows), key=lambda s: s[1]))
"""


@pytest.fixture
def old(run, tmp_path, tmp_path_factory):
    """As a team commits it: the report alone. One run serves every test."""
    if not (shared := tmp_path_factory.getbasetemp() / "baseline").exists():
        run(output=str(shared))
    shutil.copytree(shared, tmp_path / "old")
    return Path(shutil.copy(tmp_path / "old/report.json", tmp_path / "baseline.json"))


def kinds(comparison):
    return {change.kind for change in comparison.changes}


def test_a_run_compared_with_itself_passes(cli, run, old, tmp_path):
    assert old.stat().st_size < 25_000
    code, out, _ = cli("compare", old, tmp_path / "old", "--strict")
    assert code == 0
    assert "PASS" in out
    assert "Nothing changed" in out
    again = run(baseline=old, goals={"max_slowdown": 0, "max_growth": 0}).baseline
    assert [goal.verdict for goal in again.goals] == ["pass"] * 3


def test_another_model_passes_on_few_samples_only_if_its_predictions_are_the_same(run, old):
    new = run(passes=["export"])
    assert "larger" in compare(old, new).warnings[-1]
    comparison = compare(old := run(passes=["optimize"]), new)
    assert (comparison.verdict, comparison.differences.changed) == ("pass", 0)
    content = new.model_dump()
    final = content["samples"]["final"]
    final["predictions"][final["evidence"].index([0])] += 1
    comparison = compare(old, new := Report.model_validate(content))
    assert (comparison.verdict, comparison.regressed) == ("inconclusive", False)
    assert comparison.goals[0].samples_needed > 300
    assert compare(old, new, overrides={"goals.max_drop": 9}).verdict == "pass"


def test_a_damaged_head_is_traced_to_its_weights(cli, run, old, tmp_path, tiny_vit):
    folder = shutil.copytree(tiny_vit, tmp_path / "retrained")
    weights = load_file(folder / "model.safetensors")
    weights["classifier.weight"][3:5] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    report = run(model=str(folder), baseline=old)
    comparison = report.baseline
    assert (report.verdict, comparison.cause) == ("fail", "weights")
    assert "1 of" in comparison.explanation
    assert "'classifier'" in comparison.explanation
    assert {item.name for item in comparison.differences.classes[:2]} == {"three", "four"}
    code, out, _ = cli("compare", old, tmp_path / "out")
    assert code == 1
    assert "classifier" in out
    assert "data:image/jpeg" in (tmp_path / "outputs/comparison/report.html").read_text()


@pytest.mark.parametrize("hook", ["lazy", "eager"])
def test_a_wrong_normalization_is_traced_to_preprocessing(run, old, hook):
    report = run({"pre_process": hook}, IMAGENET_STATISTICS, baseline=old)
    assert (report.baseline.verdict, report.baseline.cause) == ("fail", "preprocessing")
    assert report.baseline.shared_samples == 100
    assert kinds(report.baseline) == {"recipe", "data", "hooks"}
    assert not any("another label" in change.text for change in report.baseline.changes)
    assert "Check the normalization" in report.warnings[0]


def test_samples_that_cannot_be_traced_are_not_paired_by_guesswork(run, old):
    with pytest.raises(PipelineError, match="yields each sample as it goes"):
        run({"pre_process": "hidden"}, IMAGENET_STATISTICS, baseline=old)


def test_a_shuffled_label_map_is_traced_to_the_labels(run, old):
    shuffled = dict(zip(NAMES[3:], [*NAMES[4:], NAMES[3]], strict=True))
    report = run({"label_map": shuffled}, baseline=old, goals={"max_drop": 10})
    assert (report.baseline.verdict, report.baseline.cause) == ("fail", "labels")
    assert report.goals[0].verdict == "inconclusive"
    assert "labels look shuffled" in report.goals[0].summary
    assert report.goals[0].proves_nothing


def test_a_damaging_pass_is_not_blamed_on_the_model(run, old):
    passes = ["optimize", {"damage": {"factor": -1}}, "quantize"]
    comparison = compare(old, run(script=DAMAGE, passes=passes, report={}))
    assert (comparison.verdict, comparison.cause) == ("fail", "passes")
    assert "the damage stage" in comparison.explanation
    assert "weights" not in kinds(comparison)


def test_samples_pair_by_content_whatever_their_place(run, old, tmp_path, image_folder):
    moved = shutil.copytree(image_folder, tmp_path / "moved")
    for file in moved.glob("val/*/*.png"):
        file.rename(file.with_stem(f"copy {file.stem[::-1]}"))
    comparison = compare(old, run({"source": str(moved), "batch_size": 7, **EVERYTHING}))
    assert (comparison.shared_samples, comparison.differences.changed) == (100, 0)
    assert "100 samples that the runs share" in comparison.warnings[0]


def test_runs_with_no_sample_in_common_are_refused(run, old, tmp_path):
    swapped = {
        "calibration": {"split": "val", "size": 64},
        "evaluation": {"split": "train", "size": 9},
    }
    with pytest.raises(PipelineError, match="none of the 9 evaluation samples"):
        run(swapped, baseline=old)
    assert not (tmp_path / "out").exists()


def slower_copy(old, **environment):
    content = json.loads(old.read_bytes())
    for timing in content["stages"][-1]["latency"]:
        timing["speedup"] = {"value": 2, "low": 1.9, "high": 2.1, "n": 50}
    before = Report.model_validate(content)
    for timing in content["stages"][-1]["latency"]:
        timing["speedup"] = {"value": 1, "low": 0.95, "high": 1.05, "n": 50}
    content["provenance"]["model"] = "another"
    content["environment"] |= environment
    return before, Report.model_validate(content)


def test_latency_is_judged_only_on_the_same_hardware(old):
    goals = {"goals.max_slowdown": 20, "goals.max_drop": 10}
    same = compare(*slower_copy(old), overrides=goals)
    assert (same.verdict, same.goals[-1].measured.value) == ("fail", pytest.approx(1))
    other = compare(*slower_copy(old, cpu="Another CPU"), overrides=goals)
    assert (other.verdict, kinds(other)) == ("pass", {"machine"})
    assert "different hardware" in other.warnings[0]


@pytest.mark.parametrize(("cold", "slowdown"), [(None, 1), (2, -1 / 3)])
def test_a_settled_time_is_not_held_against_a_cold_one(old, cold, slowdown):
    def timed(report, settled, cold):
        def at(speedup):
            return {"speedup": Estimate.exact(speedup, 50)}

        (timing,) = report.stages[-1].latency
        first = cold and Timing(p50_ms=1, **at(cold))
        report.stages[-1].latency[0] = timing.model_copy(update=at(settled) | {"cold": first})
        return report

    before, after = slower_copy(old)
    goals = {"goals.max_slowdown": 20, "goals.max_drop": 10}
    found = compare(timed(before, 2, cold), timed(after, 3, 1), overrides=goals)
    assert found.goals[-1].measured.value == pytest.approx(slowdown)


def test_unlabelled_outputs_are_compared_by_their_direction(run, tmp_path):
    inputs, weight = normal(400, 8), normal(8, 300, seed=1)
    np.savez(tmp_path / "d.npz", x=inputs)
    reports = []
    for noise in (0, 0.02, 0.5):
        changed = weight + np.float32(noise) * normal(8, 300, seed=2)
        text = "g (float[n, 8] x) => (float[n, 300] y) { y = MatMul(x, w) }"
        onnx.save(graph(text, w=changed), tmp_path / "m.onnx")
        data = {"source": str(tmp_path / "d.npz"), "evaluation": {"size": 300}}
        model = {"model": str(tmp_path / "m.onnx"), "task": "embeddings", "passes": ["export"]}
        reports.append(run(data, **model))
    near, far = (compare(reports[0], report) for report in reports[1:])
    assert (near.verdict, far.verdict, far.cause) == ("pass", "fail", "weights")
    assert far.goals[0].measured.value == pytest.approx(1 / np.hypot(1, 0.5), abs=0.015)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read the report"),
        ("", "is not a run's report"),
        ("[1]", "is not a run's report"),
        ('{"schema_version": 2}', "newer release"),
        ('{"old": {}, "new": {}}', "is a comparison"),
    ],
)
def test_a_bad_baseline_is_named(cli, recipe_file, tmp_path, content, words):
    if content is not None:
        (tmp_path / "bad.json").write_text(content)
    for command in (
        ["compare", "bad.json", "bad.json"],
        ["run", recipe_file, "--baseline", "bad.json"],
    ):
        code, _, err = cli(*command)
        assert code == 2
        assert words in err
        assert "bad.json" in err


def test_a_comparison_never_overwrites_a_run(old, tmp_path):
    before = (tmp_path / "old/report.html").read_bytes()
    with pytest.raises(PipelineError, match="no earlier comparison wrote"):
        pipeline.compare(old, old, output=tmp_path / "old")
    assert (tmp_path / "old/report.html").read_bytes() == before


def test_a_hook_may_turn_its_rows_into_a_stream(run, old):
    script = """
    import pickle

    @Registry.register_pre_process
    def streamed(rows, processor):
        for row in pickle.loads(pickle.dumps(rows)).to_iterable_dataset():
            yield processor(row["image"]), row["label"]
    """
    assert run({"pre_process": "streamed"}, script, baseline=old).baseline.shared_samples == 100


def test_collected_rows_without_labels_are_not_paired_by_position(run, old):
    with pytest.raises(PipelineError, match="yields each sample as it goes"):
        run({"pre_process": "eager", "labels": "none"}, IMAGENET_STATISTICS, baseline=old)
