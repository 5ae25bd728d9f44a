"""The plan, and the algorithms as it applies them to any kind of layer."""

from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from pipeline.core.cache import Cache
from pipeline.core.quant_spec import QuantSpec
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.algorithms.gptq import gptq
from pipeline.passes.quantize.algorithms.rounding import minmax_scales, round_to_nearest, spread
from pipeline.passes.quantize.apply import carry_out
from pipeline.passes.quantize.calibration.covariance import Moments
from pipeline.passes.quantize.sensitivity import SensitivityModel
from pipeline.targets import TARGETS
from pipeline.targets.kernels import Kernels
from tests.graphs import as_proto, graph, normal, operators, outputs, snr_db
from tests.quantizing import IMAGES, fidelity, planned, residual, stored
from tests.quantizing import quantized as quantized

MIXING = normal(8, 64, seed=5)


def correlated(rows, seed):
    """64 channels that vary mostly along 8 directions."""
    return normal(rows, 8, seed=seed) @ MIXING + 0.3 * normal(rows, 64, seed=seed + 1)


ROWS = correlated(2000, 1)
SEEN, UNSEEN = ROWS.reshape(4, 500, 64), correlated(200, 3)[np.newaxis]


def two_layers():
    """The first is smoothed into the norm, and takes the smoothing of the second."""
    text = """g (float[n, t, 64] x) => (float[n, t, 64] y) {
        h = LayerNormalization(x, gain, offset)  [first] p = MatMul(h, u)  r = Relu(p)
        [second] y = MatMul(r, w) }"""
    gain = np.geomspace(1, 100, 64, dtype="f")
    u, w = normal(64, 64) / gain[:, None] * gain, normal(64, 64, seed=2) / gain[:, None]
    return graph(text, gain=gain, offset=(64,), u=u, w=w)


def written(plan, folder, x=SEEN):
    layers = carry_out(plan, stored(folder, [x]), Cache(folder))
    return as_proto(plan.model), layers


@pytest.mark.parametrize(
    ("spec", "dtype", "largest", "middle"),
    [
        (QuantSpec(), "int8", 127, 0),
        (QuantSpec(bits=7, signed=False), "uint8", 63, 64),
        (QuantSpec(bits=4, signed=False), "uint8", 7, 8),
        (QuantSpec(bits=16), "int16", 32767, 0),
    ],
)
def test_a_spec_knows_its_levels(spec, dtype, largest, middle):
    assert (spec.dtype, spec.largest, spec.middle) == (dtype, largest, middle)
    assert (spec.scale(-largest, 1), spec.zero_point(-largest, 1)) == (1, middle)
    uneven, lowest = replace(spec, symmetric=False), middle - largest - 1
    assert (uneven.scale(-3, 2 * largest - 2), uneven.zero_point(-3, 1)) == (1, lowest + 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: QuantSpec(bits=32),
        lambda: QuantSpec(granularity="block"),
        lambda: Kernels(emitter="qdq_inputs"),
        lambda: Kernels(emitter="weight_only", per_token=None),
    ],
)
def test_what_no_emitter_could_write_is_refused(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.parametrize(
    "spec",
    [
        QuantSpec(pair_limit=128),
        QuantSpec(bits=4),
        QuantSpec(bits=4, granularity="tensor"),
        QuantSpec(bits=4, granularity="block", block_size=16),
    ],
    ids=lambda spec: f"{spec.bits} bits by {spec.granularity}",
)
def test_gptq_beats_nearest_rounding_on_a_matrix(spec):
    # Blocks of unlike sizes, so that an error carried in the wrong block's units shows.
    sizes = np.repeat([1, 3, 0.5, 2], 16).astype("f")[:, None]
    matrix, covariance = (normal(64, 48) * sizes)[None], np.cov(ROWS.T, dtype="f")[None]
    moments = Moments(np.zeros((1, 1, 64)), ROWS.var(axis=0)[None, None], len(ROWS), covariance)
    scales = minmax_scales(matrix, spec)
    ours, nearest = gptq(matrix, scales, spec, moments), round_to_nearest(matrix, scales, spec)
    assert ours.dtype == np.int8 and np.abs(ours).max() == -spec.lowest
    assert ours.max() <= spec.largest
    assert np.abs(ours[0, ::2].astype(int) + ours[0, 1::2]).max() <= (
        spec.pair_limit or -2 * spec.lowest
    )
    exact, each = UNSEEN @ matrix, spread(scales, 64)
    assert snr_db(exact, UNSEEN @ (ours * each)) > snr_db(exact, UNSEEN @ (nearest * each)) + 11


@pytest.mark.parametrize(
    ("options", "gain_db"),
    [
        ({"target": "cuda", "bits": 4}, 8),
        ({"activation_type": "uint16"}, 2.5),
        ({"reduce_range": True}, 3.5),
    ],
    ids=str,
)
def test_a_plan_can_give_linear_layers_gptq(tmp_path, options, gain_db):
    def fidelity_with(rounding):
        (folder := tmp_path / rounding).mkdir()
        plan = planned(two_layers(), folder, **options)
        for linear in plan.linears:
            assert linear.rounding == "nearest" or "bits" in options
            linear.rounding = rounding
        model, layers = written(plan, folder)
        assert [layer.smoothed for layer in layers] == [True, True]
        return fidelity(two_layers(), model, UNSEEN)

    assert fidelity_with("gptq") > fidelity_with("nearest") + gain_db


def test_the_diagnosis_measures_the_plan_that_it_is_given(tmp_path):
    plan = planned(two_layers(), tmp_path, target="cuda", bits=4)
    plan.linears[1].rounding = "gptq"
    plan.keep_float(["first"], "a test says so")
    measured = SensitivityModel(plan, stored(tmp_path, [SEEN]), Cache(tmp_path))
    assert measured.variants == [("second", "float")]
    rounded = measured.with_rounded([("second", "float")])

    (folder := tmp_path / "again").mkdir()
    plan = planned(two_layers(), folder, target="cuda", bits=4, keep_float=["first"])
    plan.linears[1].rounding = "gptq"
    model, _ = written(plan, folder)
    alike = snr_db(outputs(model, x=UNSEEN)[0], rounded.run({"x": UNSEEN})["y"] + 1e-9)
    assert alike > fidelity(two_layers(), model, UNSEEN) + 20


def test_the_diagnosis_leaves_a_shared_weight_unclipped_too(quantized, tmp_path):
    body = " ".join(f"[l{i}] p{i} = MatMul(h{i}, w)  h{i + 1} = Tanh(p{i})" for i in range(4))
    text = f"g (float[n, t, 64] x) => (float[n, t, 64] h4) {{ h0 = Tanh(x) {body} }}"
    source = graph(text, w=(64, 64))
    model, _ = quantized(source, [SEEN], "static", keep_float=["l[123]"])
    plan = planned(source, tmp_path, mode="static")
    measured = SensitivityModel(plan, stored(tmp_path, [SEEN]), Cache(tmp_path), [("l0", "static")])
    rounded = measured.with_rounded(measured.variants)
    alike = snr_db(outputs(model, x=UNSEEN)[0], rounded.run({"x": UNSEEN})["h4"] + 1e-9)
    assert alike > fidelity(source, model, UNSEEN) + 20


def test_a_plan_can_keep_a_layer_in_float_for_a_reason_of_its_own(tmp_path):
    plan = planned(two_layers(), tmp_path)
    plan.keep_float(["second"], "it is weak")
    model, layers = written(plan, tmp_path)
    assert [layer.name for layer in layers] == ["first"]
    assert plan.left_in_float == {"it is weak": ["second"]}
    assert (operators(model)["MatMulIntegerToFloat"], operators(model)["MatMul"]) == (1, 1)
    assert fidelity(two_layers(), model, UNSEEN) > 37


def test_a_plan_can_round_convolutions_to_the_nearest_level(tmp_path):
    plan = planned(residual(), tmp_path)
    for convolution in plan.convolutions:
        convolution.rounding = "nearest"
    assert fidelity(residual(), written(plan, tmp_path, IMAGES)[0]) > 48


def test_kernels_say_which_layers_and_which_form(quantized, monkeypatch):
    kernels = Kernels(emitter="qdq", per_token=None, missing={"convolution": "it has none"})
    monkeypatch.setattr(TARGETS["cpu"], "kernels", kernels)
    assert list(quantized(residual())[1]["left_in_float"]) == ["it has none"]
    model, details = quantized(two_layers(), [SEEN])
    assert (details["mode"], {node.domain for node in model.graph.node}) == ("static", {""})
    with pytest.raises(ValidationError, match="no such kernel"):
        Quantize(mode="dynamic")
