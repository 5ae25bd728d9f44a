"""Finding the stage and the layer that a loss comes from, and keeping layers in float."""

import errno
import json

import numpy as np
import onnx
import pytest
import yaml

from pipeline import PipelineError, model_zoo
from pipeline.evaluate.intervals import Estimate
from pipeline.passes.quantize import Quantize
from pipeline.report.model import Diagnosis, StageLoss
from pipeline.verdict.advice import Performance
from pipeline.verdict.diagnosis import with_cause
from tests.conftest import DAMAGE
from tests.graphs import operators


@pytest.mark.parametrize("mode", ["auto", "static", "dynamic"])
def test_the_printed_lines_rescue_a_hostile_layer(run_hostile, tmp_path, mode):
    goals = {"max_drop": 5}
    unchecked = {"quantize": {"mode": mode, "min_snr_db": 0}}
    report = run_hostile(300, passes=["optimize", unchecked], goals=goals)
    diagnosis = report.diagnosis
    assert (report.verdict, diagnosis.cause) == ("fail", "quantize")
    assert diagnosis.layers[0].name == "hostile"
    assert diagnosis.layers[0].error > 20 * diagnosis.layers[1].error
    assert diagnosis.passes_to_paste in (tmp_path / "out/report.md").read_text()
    pasted = json.loads(f"{{{diagnosis.passes_to_paste}}}")
    assert yaml.safe_load(diagnosis.passes_to_paste) == pasted
    rescued = run_hostile(300, **pasted, goals=goals)
    assert (rescued.verdict, rescued.diagnosis.cause) == ("pass", None)
    assert len(rescued.stages[-1].details["layers"]) == len(diagnosis.layers) - 1
    drops = [100 * (x.metrics["top1"].value) for x in (report.stages[-1], rescued.stages[-1])]
    fp32 = 100 * report.stages[0].metrics["top1"].value
    assert f"drop from {fp32 - drops[0]:.2f} to {fp32 - drops[1]:.2f} points" in diagnosis.summary
    assert "misses no accuracy goal" in diagnosis.summary


@pytest.mark.parametrize(
    ("mode", "advised"), [("static", {"mode": "static", "min_snr_db": 20}), ("dynamic", None)]
)
def test_layers_whose_float_form_does_not_help_are_not_suggested(
    run_hostile, monkeypatch, mode, advised
):
    """Keeping layers changes nothing here. Static mode has a check to turn on, and dynamic none."""
    monkeypatch.setattr(Quantize, "with_schemes", lambda self, _: self)
    diagnosis = run_hostile(
        300, passes=[{"quantize": {"mode": mode}}], goals={"max_drop": 5}
    ).diagnosis
    _, *rest = json.loads(f"{{{diagnosis.passes_to_paste}}}")["passes"]
    assert rest == ([{"quantize": advised}] if advised else [])


def test_advice_covers_limits_and_breaks_no_goal_on_size(run_hostile):
    goals = {"max_drop": 100, "max_output_error": 1e4, "limits": [{"metric": "kl", "max": 1e-9}]}
    passes = [{"quantize": {"mode": "dynamic", "keep_float": ["hostile"]}}]
    report = run_hostile(100, passes=passes, goals=goals)
    pasted = json.loads(f"{{{report.diagnosis.passes_to_paste}}}")
    assert report.missed_goals and not run_hostile(100, **pasted, goals=goals).missed_goals
    goals["max_size_mb"] = report.stages[-1].size_bytes / 1e6
    diagnosis = run_hostile(100, passes=passes, goals=goals).diagnosis
    assert diagnosis.passes_to_paste is None and "did not help" in diagnosis.summary


def test_advice_must_be_better_by_every_measure():
    def outcome(drop, snr_db, *missed):
        step = StageLoss(stage="", drop=Estimate.exact(drop), agreement=None, snr_db=snr_db)
        return Performance(step, frozenset(missed), 0)

    own = outcome(0.21, 5, "drop")
    assert outcome(0.1, 9, "drop").is_better_than(own) and outcome(0, 30).is_better_than(own)
    worse = [outcome(0.32, 6, "drop"), outcome(0.2, 4, "drop"), outcome(0, 9, "boxes"), own]
    assert not any(x.is_better_than(own) for x in worse)


def test_a_failed_ranking_is_a_warning_unless_the_disk_is_full(run_hostile, monkeypatch):
    errors = [OSError(errno.ENOSPC, "No space left on device"), ValueError("odd graph")]

    def write_json(*_):
        raise errors.pop()

    monkeypatch.setattr("pipeline.passes.quantize.effects.write_json", write_json)
    passes = [{"quantize": {"mode": "dynamic", "keep_float": ["first"]}}]
    warnings = run_hostile(20, passes=passes).warnings
    assert "The layers could not be ranked: ValueError: odd graph" in warnings
    with pytest.raises(OSError, match="No space left"):
        run_hostile(20, passes=passes)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_loss_is_put_down_to_the_stage_that_caused_it(run, place):
    passes = ["optimize", "quantize"]
    passes.insert(place, {"damage": {"factor": -1}})
    if place == 2:
        passes[1] = {"quantize": {"keep_float": ["classifier"]}}
    report = run(script=DAMAGE, passes=passes, report={})
    assert report.diagnosis.cause == "damage"
    assert "damage" not in report.diagnosis.passes_to_paste
    assert all(stage.metrics["top1"] and stage.latency for stage in report.stages)


def test_an_export_that_differs_only_on_real_samples_is_caught(run, tmp_path, monkeypatch):
    import torch

    class TwoFaced(torch.nn.Module):
        def forward(self, x):
            return torch.where(x.abs() > 50, -x, x) if torch.compiler.is_exporting() else x * 1

    inputs = np.random.default_rng(0).normal(0, 200, (200, 4)).astype("f")
    np.savez(tmp_path / "d.npz", x=inputs, labels=inputs.argmax(axis=1))
    monkeypatch.setitem(model_zoo, "two_faced", None)
    model_zoo.register("two_faced", TwoFaced, lambda: {"x": torch.ones(2, 4)}, lambda y: {"y": y})
    report = run(
        {"source": str(tmp_path / "d.npz")}, model="two_faced", passes=["optimize"], report={}
    )
    assert (report.verdict, report.diagnosis.cause) == ("fail", "export")
    assert "differs from PyTorch" in report.warnings[0]


def test_a_sound_run_ranks_every_layer_and_blames_none(run):
    report = run(report={}, goals={"max_drop": 10})
    diagnosis, final = report.diagnosis, report.stages[-1]
    assert (diagnosis.cause, [step.stage for step in diagnosis.steps]) == (
        None,
        ["optimize", "quantize"],
    )
    assert diagnosis.export_error < 1e-4
    assert {layer.name for layer in diagnosis.layers} == {
        x["name"] for x in final.details["layers"]
    }
    # Independent rounding errors add up.
    together = -10 * np.log10(sum(layer.error for layer in diagnosis.layers))
    assert together == pytest.approx(final.metrics["snr_db"].value, abs=3)
    assert "MatMulIntegerToFloat" in final.latency[0].operators_ms


def test_layers_are_kept_by_name_parent_or_glob(run, tmp_path):
    def quantized(**options):
        stage = run(passes=["optimize", {"quantize": options}]).stages[-1]
        assert stage.metrics["snr_db"].value > 28
        return {layer["name"]: layer["activations"] for layer in stage.details["layers"]}

    every = quantized()
    merged = next(name for name in every if name.count("+") == 2)
    block = merged.partition(".attention")[0]
    key = f"{merged.rpartition('.')[0]}.{merged.split('+')[1]}"
    assert every.keys() - quantized(keep_float=[key]).keys() == {merged}
    assert quantized(keep_float=[block]).keys() == {n for n in every if not n.startswith(block)}
    assert set(quantized(activations={"*": "per_token"}).values()) == {"per_token"}
    assert not quantized(keep_float=["*"])
    assert "QuantizeLinear" not in operators(onnx.load(tmp_path / "out/model.onnx"))
    with pytest.raises(PipelineError, match="Did you mean 'classifier'"):
        quantized(keep_float=["clasifier"])


def test_an_exact_stage_is_not_blamed_for_its_rounding():
    def step(stage, drop, snr_db):
        return StageLoss(stage=stage, drop=Estimate.exact(drop), agreement=None, snr_db=snr_db)

    steps = [step("optimize", 1e-8, 139), step("quantize", -1e-5, 36)]
    found = with_cause(Diagnosis(steps=steps), [])
    assert found.cause == "quantize" and "36.0 dB" in found.summary
