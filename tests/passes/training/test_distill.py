"""Distillation brings a changed model back to fp32, repeatably, and never makes it worse."""

import numpy as np
import pytest

from pipeline.passes.distill import Distill
from pipeline.passes.distill.trainer import Trainer
from pipeline.passes.training.augment import varied
from pipeline_runtime.signature import Signature, TensorSpec
from tests.graphs import graph, normal, outputs, snr_db
from tests.passes.training.support import applied

SEEN, UNSEEN = normal(256, 16), normal(64, 16, seed=2)
TEXT = """g (float[n, 16] x) => (float[n, 4] y) {
    a = MatMul(x, up)  b = LayerNormalization(a, gain)  c = Tanh(b)  y = MatMul(c, down)
}"""


def network(damage=0.0):
    up = (normal(16, 32, seed=3) + damage * normal(16, 32, seed=4)) / 4
    return graph(TEXT, up=up, gain=np.ones(32, np.float32), down=(32, 4))


FP32, DAMAGED = network(), network(0.2)


def closeness(model):
    return snr_db(*(outputs(m, x=UNSEEN)[0] for m in (FP32, model)))


def distilled(folder, **options):
    return applied(Distill(**{"samples": 800, "rate": 0.02} | options), folder, SEEN, FP32, DAMAGED)


def test_it_wins_back_what_was_lost_on_samples_that_it_has_not_seen(tmp_path):
    model, result = distilled(tmp_path)
    assert closeness(model) > closeness(DAMAGED) + 6
    assert (result.samples, result.different, result.held_out) == (800, 224, 32)
    assert result.after < result.before / 4


def test_a_run_that_was_killed_resumes_and_gives_the_same_bytes(tmp_path, monkeypatch):
    whole, _ = distilled(tmp_path / "whole")
    steps, step = [], Trainer._step

    def counted(self, number, progress):
        steps.append(number)
        if len(steps) == 30:
            raise KeyboardInterrupt
        step(self, number, progress)

    monkeypatch.setattr(Trainer, "_step", counted)
    with pytest.raises(KeyboardInterrupt):
        distilled(tmp_path)
    assert len([*tmp_path.glob("cache/checkpoints/*/state.pt")]) == 1
    resumed, _ = distilled(tmp_path)
    assert steps[29:31] == [29, 28]
    assert resumed == whole != distilled(tmp_path / "other", seed=1)[0]
    assert not [*tmp_path.glob("cache/checkpoints/*/")]


def test_training_that_only_harms_stops_early_and_leaves_the_model(tmp_path):
    model, result = distilled(tmp_path, rate=1000.0, samples=1600)
    assert "no closer to fp32" in result.declined
    assert (model, result.samples) == (DAMAGED, 800)


def test_held_out_samples_are_never_trained_on(tmp_path):
    other = np.r_[SEEN[:224], normal(32, 16, seed=7)]
    options = Distill(samples=128 * 4, rate=0.005)
    first, second = (
        applied(options, tmp_path / name, x, FP32, DAMAGED)
        for name, x in (("a", SEEN), ("b", other))
    )
    assert first[0] == second[0] != DAMAGED
    assert first[1].after != second[1].after


@pytest.mark.parametrize(
    ("stages", "reason"),
    [((FP32,), "no earlier pass has moved"), ((FP32, FP32), "gives fp32's outputs already")],
)
def test_an_unchanged_model_is_not_trained(tmp_path, stages, reason):
    assert reason in applied(Distill(), tmp_path, SEEN, *stages)[1].declined


def test_spliced_texts_keep_their_special_tokens_and_padding():
    signature = Signature(inputs=(TensorSpec(name="input_ids", dtype="int64", shape=("n", "s")),))
    first, second = (
        {"input_ids": np.array([ids]), "attention_mask": np.array([ids]).clip(max=1)}
        for ids in ([1, 10, 11, 2, 12, 13, 2, 0], [1, 20, 21, 22, 2])
    )
    random = np.random.default_rng(0)
    made = np.concatenate(
        [varied(first, second, signature, random)["input_ids"] for _ in range(50)]
    )
    assert (made[:, [0, 3, 6, 7]] == [1, 2, 2, 0]).all()
    assert {(20, 21, 12, 13), (10, 11, 21, 22)} < {*map(tuple, made[:, [1, 2, 4, 5]])}
