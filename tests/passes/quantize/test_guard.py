"""The check on calibration samples, and the layers that it keeps in float."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from pydantic import ValidationError

from pipeline.evaluate.distance import Noise
from pipeline.passes.quantize import Quantize, QuantizeResult
from pipeline.passes.quantize.guard import fallback
from pipeline.passes.quantize.guard.outputs import paired_queries
from pipeline.passes.quantize.ranking import Suspects
from pipeline.targets import TARGETS
from tests.graphs import graph, hostile_network, ints, normal, outputs, snr_db
from tests.quantizing import SAME, UNSEEN, fidelity, kernel, network
from tests.quantizing import quantized as quantized

HOSTILE, ROWS, _ = hostile_network()
BATCHES, FRESH = np.split(ROWS[:640], 20), ROWS[1000:]


def test_a_weak_layer_stays_in_float_and_the_report_says_so(quantized):
    model, details = quantized(HOSTILE, BATCHES)
    assert details["left_in_float"] == {"it does not survive int8": ["hostile"]}
    assert len(details["layers"]) == 4
    assert fidelity(HOSTILE, model, FRESH) > 25
    assert "hostile" in next(QuantizeResult(**details).warnings("quantize"))
    assert quantized(HOSTILE, BATCHES)[0] == model


@pytest.mark.parametrize(
    "options", [{"min_snr_db": 0}, {"mode": "static"}, {"activations": {"*": "static"}}], ids=str
)
def test_a_recipes_own_choice_is_not_second_guessed(quantized, options):
    assert len(quantized(HOSTILE, BATCHES, **options)[1]["layers"]) == 5


@pytest.mark.parametrize("target", [name for name in TARGETS.built_in if name != "cuda"])
def test_every_target_that_rounds_activations_keeps_the_weak_layer_in_float(quantized, target):
    model, details = quantized(HOSTILE, BATCHES, target=target)
    assert details["weak_layers"] == ["hostile"]
    assert fidelity(HOSTILE, model, FRESH) > 25


def test_a_recipe_can_set_the_floor(quantized):
    model, _ = quantized(HOSTILE, BATCHES, "static", min_snr_db=33)
    assert fidelity(HOSTILE, model, FRESH) > 33
    with pytest.raises(ValidationError, match="no calibration data"):
        Quantize(mode="dynamic", min_snr_db=20)


def test_a_large_model_that_passes_narrowly_is_built_again_with_gptq(quantized, monkeypatch):
    monkeypatch.setattr("pipeline.core.artifact.Artifact.is_small", False)
    source = graph("g (float[n, t, 64] x) => (float[n, t, 32] y) { y = MatMul(x, w) }", w=(64, 32))
    # GPTQ gains where inputs are correlated.
    rows = normal(40, 100, 8) @ normal(8, 64, seed=2)
    plain, details = quantized(source, [rows[:32]])
    assert not details["is_refined"]
    noise = fidelity(source, plain, rows[32:])
    refined, details = quantized(source, [rows[:32]], min_snr_db=round(noise - 4))
    assert details["is_refined"] and not details["weak_layers"]
    assert fidelity(source, refined, rows[32:]) > noise + 1


def ending_in(body, result, **weights):
    """The hostile network, whose output is now ``h4``."""
    source = onnx.ModelProto()
    source.CopyFrom(HOSTILE)
    source.graph.node[-1].output[0] = "h4"
    end = graph(f"g (float[n, 4] h4) => ({result} y) {{ {body} }}", **weights).graph
    source.graph.node.extend(end.node)
    source.graph.initializer.extend(end.initializer)
    source.graph.output[0].CopyFrom(end.output[0])
    return source


ENDS = {
    "an offset": ("y = Add(h4, k)", "float[n, 4]", {"k": np.float32(3000)}),
    "large channels": (
        "big = Mul(x, k)  y = Concat<axis=1>(big, h4)",
        "float[n, 36]",
        {"k": np.float32(1000)},
    ),
    "a label": ("y = ArgMax<axis=1, keepdims=0>(h4)", "int64[n]", {}),
    "noise": ("z = RandomNormalLike<scale=0.5>(h4)  y = Add(h4, z)", "float[n, 4]", {}),
    "a varying length": (
        "is = Greater(h4, k)  at = NonZero(is)  t = Transpose(at)  y = GatherND(h4, t)",
        "float[m]",
        {"k": np.float32(0)},
    ),
    "the best two": ("v, y = TopK(h4, k)", "int64[n, 2]", {"k": ints(2)}),
}


@pytest.mark.parametrize("end", ENDS)
def test_no_kind_of_output_hides_the_weak_layer_or_condemns_the_others(quantized, end):
    body, result, weights = ENDS[end]
    assert quantized(ending_in(body, result, **weights), BATCHES)[1]["weak_layers"] == ["hostile"]


def test_a_layer_whose_activations_alone_are_weak_keeps_int8_weights(quantized):
    """One convolution writes two small channels among large ones."""
    head = kernel(32, 32, 1, 1) * np.where(np.arange(32) < 2, 1, 300).astype("f").reshape(
        -1, 1, 1, 1
    )
    body = f"[body] c = Conv{SAME}(x, wide)  r = Relu(c)  [head] y = Conv(r, head)"
    source = network(body, wide=kernel(32, 8, 3, 3), head=head)
    model, details = quantized(source, np.split(normal(64, 8, 12, 12), 4))
    assert details["weak_layers"] == ["head"]
    assert {x["name"]: x["computes_in"] for x in details["layers"]} == {
        "body": "int8",
        "head": "float",
    }
    assert snr_db(*(outputs(m, x=UNSEEN)[0][:, :2] for m in (source, model))) > 28


@pytest.mark.parametrize("end", ["Identity", "Tanh", "Softmax"])
def test_an_error_that_every_sample_shares_is_subtracted(quantized, end):
    """Every sample reads the table's first row, whose rounding is as large as their differences."""
    body = f"""row = Gather(table, first)  a = MatMul(x, u)  h = Add(a, row)
        b = MatMul(h, v)  c = Add(b, bias)  y = {end}(c)"""
    table, v = normal(64, 64, seed=5), normal(64, 32, seed=6) / 16
    table[0, 0], v[0] = 8, 0
    weights = {"u": normal(64, 64) / 80, "v": v, "bias": (32,), "table": table, "first": ints(0)}
    source = graph(f"g (float[n, 64] x) => (float[n, 32] y) {{ {body} }}", **weights)
    batches, fresh = np.split(normal(256, 64, seed=7), 8), normal(200, 64, seed=8)
    expected = outputs(source, x=fresh)[0]

    def against_variation(model):
        return snr_db(*(y - expected.mean(0) for y in (expected, outputs(model, x=fresh)[0])))

    model, details = quantized(source, batches)
    assert details["weak_layers"] == []
    assert against_variation(quantized(source, batches, min_snr_db=0)[0]) < 17
    assert against_variation(model) > 21
    assert [node.op_type for node in model.graph.node[-2:]] == ["Sub", end]


def test_a_narrow_pass_is_repeated_on_samples_unseen_in_calibration(quantized, monkeypatch):
    """With few rows, ranges and GPTQ fit the calibration samples better than any others."""
    body = "a = Conv(x, u)  r = Relu(a)  c = Conv(r, v)  y = Flatten(c)"
    weights = {"u": kernel(256, 256, 1, 1), "v": kernel(32, 256, 1, 1)}
    source = graph(f"g (float[n, 256, 1, 1] x) => (float[n, 32] y) {{ {body} }}", **weights)
    seen, fresh = np.split(normal(256, 256, 1, 1), [64])
    unchecked, _ = quantized(source, np.split(seen, 64), min_snr_db=0)
    flattered = fidelity(source, unchecked, seen[:32])
    assert fidelity(source, unchecked, fresh) < flattered - 1
    floor = {"min_snr_db": float(flattered - 5.4)}
    assert quantized(source, np.split(seen, 64), **floor)[1]["weak_layers"]
    monkeypatch.setattr(fallback, "_IF_SMALL", replace(fallback._IF_SMALL, clear_pass=1))
    assert not quantized(source, np.split(seen, 64), **floor)[1]["weak_layers"]


def test_a_small_models_last_build_takes_its_ranges_from_all_the_samples(quantized):
    """The largest inputs are among the check's samples, which the search for layers withholds."""
    body = f"[body] a = Conv{SAME}(x, u)  r = Relu(a)  [head] y = Conv(r, head)"
    head = kernel(32, 32, 1, 1) * np.float32([1] * 2 + [300] * 30).reshape(-1, 1, 1, 1)
    source, x = network(body, u=kernel(32, 8, 3, 3), head=head), normal(64, 8, 12, 12)
    x[:32] *= 1.3
    model, details = quantized(source, np.split(x, 4))
    assert details["weak_layers"] == ["head"]
    assert fidelity(source, model, 1.6 * UNSEEN) > 30


def test_tiny_probabilities_are_not_held_to_their_own_size():
    chances = np.abs(normal(32, 6)).clip(max=1) * np.float32([1, 1, 1, 1, 1e-3, 1e-6])
    assert Noise([chances], 0.01).multiples([chances + 1e-3]).max() < 1
    assert Noise([-chances], 0.01).multiples([1e-3 - chances]).max() > 1


@pytest.mark.parametrize(("trials", "most"), [(100, 2), (6, 100)])
def test_the_search_is_short_and_bounded(trials, most):
    noise, measured = np.full(200, 0.002), []
    noise[[17, 150]] = 5

    def measure(layers):
        measured.append(layers)
        return noise[list(layers)].sum(keepdims=True)

    taken = Suspects(range(200), measure, trials).take_until(1)
    assert {17, 150} <= set(taken) and len(taken) <= most
    assert len(measured) <= min(trials + 1, 33)


def test_small_weights_make_room_for_large_ones_that_are_as_noisy():
    sizes = np.geomspace(1e3, 1e6, 48)
    noise = np.random.default_rng(0).uniform(0.01, 0.05, 48)

    def share(layers):
        return sizes[list(layers)].sum() / sizes.sum()

    suspects = Suspects(range(48), lambda x: noise[list(x)].sum(keepdims=True), 10, share)
    taken = suspects.take_until(noise.sum() / 2)
    assert noise[taken].sum() >= noise.sum() / 2 and share(taken) < 0.1


def test_a_detectors_queries_are_paired_and_its_idle_ones_left_out():
    logits = np.array([[[0, 0, 9], [9, 0, 0], [0, 9, 0]]], "f")
    boxes = np.arange(12, dtype="f").reshape(1, 3, 4) / 12
    expected = {"logits": logits, "pred_boxes": boxes, "other": boxes}
    turned = {name: x[:, ::-1] + np.float32(0.01) for name, x in expected.items()}
    paired = paired_queries(expected, turned)
    assert paired["pred_boxes"] == pytest.approx(boxes[0, 1:] + 0.01)
    assert paired["logits"] == pytest.approx(logits[0, 1:] + 0.01)
    assert paired["other"] is turned["other"]
    assert paired_queries({"logits": logits}, turned) is turned
