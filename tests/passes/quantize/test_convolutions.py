import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from pipeline import PipelineError
from pipeline.graph.files import tidy
from pipeline.graph.probe import open_session
from pipeline.passes.quantize.activations import ActivationPlan
from pipeline.passes.quantize.algorithms.equalization import equalize
from pipeline.passes.quantize.algorithms.range_search import search_range
from pipeline.passes.quantize.algorithms.weights import quantize_weights
from pipeline.passes.quantize.calibration.covariance import CovarianceObserver
from pipeline.passes.quantize.calibration.histogram import Histogram
from pipeline.passes.quantize.calibration.region import observe_reach, region_runs
from pipeline.passes.quantize.layers.convolution import Convolution
from pipeline.passes.quantize.layers.region import find_region
from tests.graphs import graph, normal, operators, outputs, snr_db
from tests.quantizing import (
    DEFAULTS,
    DEPTHWISE,
    IMAGES,
    SAME,
    UNSEEN,
    executed,
    fidelity,
    kernel,
    network,
    peak_bytes,
    planned,
    residual,
    stored,
)
from tests.quantizing import quantized as quantized

UNEVEN = np.array([1, 1, 1, 1, 1, 1, 100, 0.5], "f").reshape(8, 1, 1, 1)


def rounded(source, x, folder):
    """The only layer's integers in the shape of its weight, and the whole result."""
    (plan,) = planned(source, folder).convolutions
    plan.input = ActivationPlan(DEFAULTS.static, scale=0.01)
    observer = CovarianceObserver(plan.layer, x.size)
    observer.observe(x)
    result = quantize_weights(plan, observer.result())
    return plan.layer.as_weight(result.values), result


@pytest.mark.parametrize(("opset", "mode"), [(18, "static"), (20, "auto"), (23, "auto")])
def test_a_residual_network_runs_in_integers_throughout(quantized, tmp_path, opset, mode):
    source = residual(opset)
    model, details = quantized(source, mode=mode)
    assert [layer["activations"] for layer in details["layers"]] == ["static"] * 3
    assert {node.domain for node in model.graph.node} == {""}
    fused = executed(model, tmp_path)
    assert (fused["QLinearConv"], fused["QLinearAdd"]) == (3, 1)
    assert (fused["QuantizeLinear"], fused["DequantizeLinear"]) == (1, 1)
    assert fidelity(source, model) > 48


def integer_sums(x, weight, groups):
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.int32), weight.shape[2:], (2, 3))
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    grouped = weight.astype(np.int32).reshape(groups, -1, *weight.shape[1:])
    sums = np.einsum("ngchwij,gocij->ngohw", windows, grouped)
    return sums.reshape(len(x), -1, *sums.shape[3:])


LAYOUTS = {
    "symmetric kernel": (16, 32, 1, 3),
    "symmetric pointwise": (64, 16, 1, 1),
    "four channels": (4, 8, 1, 3),
    "few outputs": (8, 5, 1, 3),
    "image": (3, 64, 1, 7),
    "one channel": (1, 16, 1, 3),
    "odd channels": (5, 7, 1, 3),
    "odd pointwise": (7, 16, 1, 1),
    "six channels": (6, 16, 1, 3),
    "odd and deep": (131, 16, 1, 3),
    "grouped": (16, 32, 2, 3),
    "grouped and odd": (9, 12, 3, 3),
    "channel multiplier": (8, 16, 8, 3),
    "depthwise": (32, 32, 32, 3),
    "depthwise 5x5": (16, 16, 16, 5),
    "depthwise 7x7": (16, 16, 16, 7),
    "depthwise and odd": (7, 7, 7, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_the_kernel_equals_an_int32_reference_at_the_extremes(tmp_path, layout, level):
    channels, width, groups, size = LAYOUTS[layout]
    random = np.random.default_rng(0)
    shape = (width, channels // groups, size, size)
    head = f"g (float[n, c, h, w] x) => (float[n, o, p, q] y) {{ y = Conv<group={groups}>(x, k) }}"
    depth = int(np.prod(shape[1:]))
    # Each pair has opposite signs, so it keeps the full range and any other pairing saturates.
    # The first output's pairs have like signs, so it sits at the limit.
    signs = np.repeat(random.choice([-1, 1], (width, depth)), 2, 1)[:, :depth]
    signs[1:, 1::2] *= -1
    exact = (signs * random.uniform(0.95, 1, signs.shape)).astype("f")
    exact = np.moveaxis(exact.reshape(width, size, size, -1), -1, 1)
    weight, _ = rounded(graph(head, k=exact), normal(4, channels, 9, 9), tmp_path)
    assert np.abs(weight[1:]).max() > 120
    x = random.integers(253, 256, (1, channels, 12, 12), np.uint8)
    sums = integer_sums(x, weight, groups)
    bias = -sums.mean(axis=(0, 2, 3)).astype(np.int32)
    # The output's scale is 64; one saturated pair would be off by hundreds of levels.
    expected = np.rint((sums + bias[:, None, None]) / 64) + 128
    assert np.mean((expected > 0) & (expected < 255)) > 0.9
    text = f"""g (uint8[n, {channels}, 12, 12] x) => (uint8[n, o, p, q] y) {{
        y = QLinearConv<group={groups}>(x, one, zero, k, one, signed, scale, middle, b) }}"""
    numbers = {"one": np.float32(1), "scale": np.float32(64), "signed": np.int8(0)}
    model = graph(text, k=weight, b=bias, zero=np.uint8(0), middle=np.uint8(128), **numbers)
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    actual = ort.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]
    np.testing.assert_array_equal(actual, expected.clip(0, 255))


@pytest.mark.parametrize("seed", range(4))
def test_gptq_never_breaks_the_pair_limit(tmp_path, seed):
    weight = 1 + 0.02 * normal(16, 3 + seed, 3, 3, seed=seed)
    text = "g (float[n, c, h, w] x) => (float[n, o, p, q] y) { y = Conv(x, u) }"
    x = normal(8, 1, 12, 12) * np.linspace(1, 9, 3 + seed, dtype="f")[:, None, None]
    values, _ = rounded(graph(text, u=weight), x, tmp_path)
    rows = np.moveaxis(values, 1, -1).reshape(16, -1).astype(int)
    pairs = np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)]).reshape(16, -1, 2)
    assert np.abs(pairs.sum(axis=2)).max() == 128


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("strides=[2, 1], dilations=[1, 2], pads=[0, 1, 2, 3]", (6, 8, 2, 3)),
        ('group=2, strides=[2, 2], auto_pad="SAME_UPPER"', (6, 4, 3, 3)),
        ('group=8, auto_pad="SAME_LOWER"', (8, 1, 2, 2)),
        ('auto_pad="VALID"', (6, 8, 3, 3)),
    ],
)
def test_patches_times_the_matrix_is_the_convolution(attributes, shape):
    source = network(f"y = Conv<{attributes}>(x, u)", u=kernel(*shape))
    layer = Convolution(ir.from_proto(source).graph[0])
    actual = layer.rows(UNSEEN, UNSEEN.size, np.random.default_rng(0)) @ layer.matrix
    expected = np.moveaxis(outputs(source, x=UNSEEN)[0], 1, -1).reshape(-1, shape[0])
    np.testing.assert_allclose(np.hstack(actual), expected, atol=1e-5)


def test_gptq_and_bias_correction_beat_plain_rounding(tmp_path):
    source = network("y = Conv(x, u, b)")
    x = normal(32, 1, 12, 12) + 0.1 * normal(32, 8, 12, 12) + 3
    layer, exact = Convolution(ir.from_proto(source).graph[0]), outputs(source, x=x)[0]
    values, result = rounded(source, x, tmp_path)
    scales = result.scales.reshape(-1, 1, 1, 1)

    def error(weight, bias):
        model = network("y = Conv(x, u, b)", u=weight * scales, b=bias.astype("f").ravel())
        return outputs(model, x=x)[0] - exact

    plain = error(np.rint(layer.weight / scales), layer.bias)
    ours = error(values, result.bias)
    assert ours.var(axis=(0, 2, 3)).sum() < 0.5 * plain.var(axis=(0, 2, 3)).sum()
    assert np.abs(ours.mean(axis=(0, 2, 3))).max() < 0.1 * ours.std()


@pytest.mark.parametrize("size", [1e-7, 0])
def test_tiny_weights_leave_a_large_bias_whole(quantized, size):
    bias = np.linspace(4.5, 5.5, 8, dtype="f")
    model, _ = quantized(network("y = Conv(x, u, b)", u=size * normal(8, 8, 3, 3), b=bias))
    result = outputs(model, x=UNSEEN)[0]
    assert np.abs(result - bias[:, None, None]).max() < 0.02


def test_a_range_clips_rare_values_on_either_side():
    bulk, histogram = normal(64, 8, 64, 64), Histogram()
    bulk[0, 0, 0, :2] = -9, 9
    histogram.observe(bulk)
    low, high = search_range(histogram, DEFAULTS.static)
    assert -8.5 < low < -4 and 4 < high < 8.5


def test_signed_activations_keep_the_negative_side(quantized):
    source = network("c = Conv(x, u, b)  y = Conv(c, v)", b=np.full(8, -3, "f"))
    model, _ = quantized(source, [-np.abs(IMAGES)])
    assert fidelity(source, model, -np.abs(UNSEEN)) > 42


def equalized(source, folder):
    plan = planned(source, folder)
    model = plan.model
    region = find_region(model.graph, [x.layer for x in plan.convolutions], DEFAULTS)
    changed = equalize(region, observe_reach(model, region, stored(folder, [IMAGES])))
    tidy(model)
    return model, len(changed)


STREAMS = {
    "depthwise": (f"r = Relu(c)  e = Conv{DEPTHWISE}(r, d)  f = Relu(e)", 0),
    "residual": ("r = Relu(c)  e = Conv(r, loop)  s = Add(e, r)  f = LeakyRelu(s)", 0),
    "pooling": ("r = MaxPool<kernel_shape=[2, 2]>(c)  f = AveragePool<kernel_shape=[2, 2]>(r)", 0),
    "gate": ("p = GlobalAveragePool(c)  e = Conv(p, v)  s = Sigmoid(e)  f = Mul(s, c)", 0),
    "through float": ("f = HardSwish(c)", 2),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_equalization_keeps_the_function_and_saves_small_channels(quantized, tmp_path, stream):
    middle, multiplications = STREAMS[stream]
    narrow = kernel(8, 8, 1, 1, seed=3) / UNEVEN.reshape(1, 8, 1, 1)
    body = f"c = Conv(x, u)  {middle}  y = Conv(f, v)"
    source = network(body, u=kernel(8, 8, 3, 3) * UNEVEN, v=narrow, loop=narrow * UNEVEN)
    model, changed = equalized(source, tmp_path)
    assert changed == operators(source)["Conv"]
    assert operators(model)["Mul"] == operators(source)["Mul"] + multiplications
    assert fidelity(source, model) > 100
    assert fidelity(source, quantized(source)[0]) > 25


def test_equalization_keeps_the_ceiling_of_relu6(tmp_path):
    sizes = np.array([9, 9, 0.1, 0.2, 0.5, 0.01, 1, 3], "f").reshape(8, 1, 1, 1)
    body = f"c = Conv(x, u)  r = Clip(c, zero, six)  y = Conv{DEPTHWISE}(r, d)"
    source = network(body, u=kernel(8, 8, 3, 3) * sizes)
    model, changed = equalized(source, tmp_path)
    assert changed == 2
    assert fidelity(source, model, IMAGES) > 100


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, u)  f = Tanh(c)  y = Conv(f, v)",
        "c = Conv(x, u)  f = Concat<axis=1>(c, c)  y = Conv(f, wide)",
        "c = Conv(x, u)  e = Conv(x, single)  f = Add(c, e)  y = Conv(f, v)",
        "c = Conv(x, u)  r = Clip(c, zero, one)  f = Add(r, c)  y = Conv(f, v)",
    ],
)
def test_equalization_declines_where_a_scale_cannot_pass(tmp_path, body):
    others = {"wide": kernel(8, 16, 1, 1), "single": kernel(1, 8, 3, 3), "one": np.float32(1)}
    source = network(body, **others)
    model, changed = equalized(source, tmp_path)
    assert changed == 0
    np.testing.assert_array_equal(outputs(model, x=UNSEEN)[0], outputs(source, x=UNSEEN)[0])


MIDDLES = {
    "ReLU6": "f = Clip(c, zero, six)",
    "two-sided Clip": "low = Neg(six)  f = Clip(c, low, six)",
    "HardSwish": "f = HardSwish(c)",
    "SiLU": "s = Sigmoid(c)  f = Mul(c, s)",
    "squeeze-excite": "p = GlobalAveragePool(c)  e = Conv(p, v)  s = HardSigmoid(e)  f = Mul(c, s)",
    "Concat": "r = Relu(c)  j = Concat<axis=1>(r, c)  f = Conv(j, wide)",
    "input as shortcut": "s = Add(c, x)  f = Relu(s)",
    "shared weight": f"f = Conv{SAME}(c, u, b)",
    "ReLU after pooling": "p = MaxPool<kernel_shape=[2, 2]>(c)  f = Relu(p)",
    "sum with itself": "s = Add(c, c)  f = Relu(s)",
    "mean of channels": "axes = Constant<value_ints=[1]>()  m = ReduceMean(c, axes)  f = Sub(c, m)",
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_whatever_lies_between_convolutions_is_kept(quantized, tmp_path, middle):
    body = f"c = Conv{SAME}(x, u, b)  {MIDDLES[middle]}  y = Conv(f, v)"
    source = network(body, u=3 * kernel(8, 8, 3, 3), wide=kernel(8, 16, 1, 1))
    model, _ = quantized(source)
    assert executed(model, tmp_path)["QLinearConv"] == operators(source)["Conv"]
    assert fidelity(source, model) > 29


@pytest.mark.parametrize(
    "up", ['Resize<mode="linear">(p, , twice)', "ConvTranspose<strides=[2, 2]>(p, t)"]
)
def test_a_unets_join_is_an_integer_one(quantized, tmp_path, up):
    source = network(
        f"""c = Conv{SAME}(x, u, b)  r = Relu(c)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        e = {up}  j = Concat<axis=1>(r, e)  y = Conv(j, wide)""",
        u=kernel(8, 8, 3, 3),
        t=kernel(8, 8, 2, 2),
        twice=np.float32([1, 1, 2, 2]),
        wide=kernel(8, 16, 1, 1),
    )
    model, _ = quantized(source)
    assert executed(model, tmp_path)["QLinearConcat"] == 1
    assert fidelity(source, model) > 29


@pytest.mark.parametrize(("mode", "multiplications"), [("static", 1), ("auto", 2)])
def test_silu_then_squeeze_excite(quantized, tmp_path, mode, multiplications):
    source = network(
        """c = Conv(x, u, b)  s = Sigmoid(c)  a = Mul(c, s)  p = GlobalAveragePool(a)
        e = Conv(p, v)  g = Sigmoid(e)  f = Mul(g, a)  y = Conv(f, d2)""",
        d2=kernel(4, 8, 1, 1),
    )
    model, _ = quantized(source, mode=mode)
    assert {node.domain for node in model.graph.node} == {""}
    fused = executed(model, tmp_path)
    assert (fused["QLinearGlobalAveragePool"], fused["QLinearMul"]) == (1, multiplications)
    assert fidelity(source, model) > 33


def test_a_gate_follows_a_mean_far_beyond_those_of_calibration(quantized):
    """A colour cast hardly widens a map's range, but moves its mean severalfold."""
    body = """c = Conv(x, v)  p = GlobalAveragePool(c)  e = Conv(p, k)  s = Sigmoid(e)
        f = Mul(c, s)  y = Conv(f, v)"""
    source = network(body, k=4 * kernel(8, 8, 1, 1, seed=5))
    model, _ = quantized(source, min_snr_db=0)
    assert fidelity(source, model, 0.6 * UNSEEN + 0.5) > 28


GATED = {
    "SiLU": "s = Sigmoid(c)  f = Mul(s, c)",
    "HardSwish": "f = HardSwish(c)",
    "spelled out": """three = Constant<value_float=3.0>()  a = Add(c, three)
        s = Clip(a, zero, six)  m = Mul(c, s)  f = Div(m, six)""",
    "another slope": "s = HardSigmoid<alpha=0.25, beta=0.4>(c)  f = Mul(c, s)",
}


@pytest.mark.parametrize("activation", GATED)
def test_a_gated_activation_runs_in_integers_and_loses_little_by_it(
    quantized, tmp_path, activation
):
    source = network(
        f"c = Conv(x, u, b)  {GATED[activation]}  y = Conv(f, v)", u=2 * kernel(8, 8, 3, 3)
    )
    model, with_float_gate = (quantized(source, mode=mode)[0] for mode in ("auto", "static"))
    fused = executed(model, tmp_path)
    assert (fused["QuantizeLinear"], fused["QLinearMul"], fused["DequantizeLinear"]) == (1, 1, 1)
    assert fidelity(source, model) > fidelity(source, with_float_gate) - 0.5


def test_a_silu_that_is_read_in_float_stays_in_float(quantized, tmp_path):
    source = network("c = Conv(x, u, b)  s = Sigmoid(c)  y = Mul(c, s)")
    model, _ = quantized(source)
    assert executed(model, tmp_path)["QuickGelu"] == 1
    assert fidelity(source, model) > 34


def test_one_dimension_with_batches_of_different_lengths(quantized):
    text = """g (float[n, 8, t] x) => (float[n, 8, s] y) {
        c = Conv<strides=[2]>(x, u)  r = Relu(c)  y = Conv(r, v) }"""
    source = graph(text, u=kernel(8, 8, 5), v=kernel(8, 8, 3))
    model, details = quantized(source, [normal(4, 8, 300), normal(1, 8, 17)])
    assert len(details["layers"]) == 2
    assert fidelity(source, model, normal(2, 8, 50, seed=2)) > 30


def test_an_inner_tensor_can_also_be_an_output(quantized):
    text = """g (float[n, 8, 12, 12] x) => (float[n, 8, 10, 10] r, float[n, 8, 10, 10] y) {
        c = Conv(x, u)  r = Relu(c)  y = Conv(r, v) }"""
    source = graph(text, u=kernel(8, 8, 3, 3) * UNEVEN, v=kernel(8, 8, 1, 1))
    model, _ = quantized(source)
    assert [output.name for output in model.graph.output] == ["r", "y"]
    for expected, actual in zip(outputs(source, x=UNSEEN), outputs(model, x=UNSEEN), strict=True):
        assert snr_db(expected, actual) > 30


@pytest.mark.parametrize(
    ("body", "mode", "reason"),
    [
        ("y = Conv(x, u)", "dynamic", "needs calibration"),
        ("y = ConvTranspose(x, u)", "auto", "no integer kernel"),
        ("k = ReduceMax<axes=[0]>(x)  y = Conv(x, k)", "auto", "not constant"),
    ],
)
def test_what_stays_in_float_is_exact_and_has_a_reason(quantized, body, mode, reason):
    source = network(body, opset=17)
    model, details = quantized(source, mode=mode)
    assert details["layers"] == []
    assert [reason in text for text in details["left_in_float"]] == [True]
    np.testing.assert_array_equal(outputs(model, x=UNSEEN)[0], outputs(source, x=UNSEEN)[0])


def test_a_lone_convolution_in_a_transformer_stays_in_float(quantized):
    body = "c = Conv(x, v)  h = LayerNormalization(c, gain)  y = MatMul(h, w)"
    model, details = quantized(network(body, gain=(12,), w=(12, 64)))
    assert ["lone convolution" in reason for reason in details["left_in_float"]] == [True]
    assert model.graph.node[0].op_type == "Conv"


def test_a_sample_does_not_depend_on_its_companions(quantized):
    model, _ = quantized(residual())
    beside = np.concatenate([1000 * UNSEEN[1:2], UNSEEN[:1], 0 * UNSEEN[:1]])
    np.testing.assert_array_equal(outputs(model, x=beside)[0][1:2], outputs(model, x=UNSEEN[:1])[0])


@pytest.mark.parametrize("batch", [3, -1], ids=["fixed", "dynamic, as Paddle writes it"])
def test_any_batch_axis_takes_any_calibration_batches(quantized, batch):
    source = residual(batch=batch)
    assert fidelity(source, quantized(source, [IMAGES[:1], IMAGES[1:]])[0]) > 47


def test_the_same_inputs_give_the_same_bytes(quantized):
    first, second = (quantized(residual())[0].SerializeToString() for _ in range(2))
    assert first == second


def test_memory_does_not_grow_with_the_samples(quantized):
    def peak(count):
        source = network("y = Conv(x, u)", u=kernel(64, 8, 3, 3))
        return peak_bytes(lambda: quantized(source, [IMAGES] * count))

    peak(1)
    assert peak(16) < 1.5 * peak(2)


def test_nan_at_some_positions_is_ignored_and_nan_everywhere_is_named(quantized):
    source, x = network("c = Conv(x, u)  y = Conv(c, v)"), IMAGES.copy()
    x[:, :, 0, 0] = np.nan
    assert fidelity(source, quantized(source, [x])[0]) > 30
    with pytest.raises(PipelineError, match="tensor 'x' is NaN"):
        quantized(source, [x * np.nan])


def test_large_maps_are_observed_in_bands_that_move(quantized, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.data.batches._LARGE_SAMPLE", 1000)
    monkeypatch.setattr("pipeline.passes.quantize.calibration.bands._MOST_VALUES", 8 * 12 * 4)
    monkeypatch.setattr("pipeline.passes.quantize.calibration.bands._FEWEST_ROWS", 2)
    source = network("c = Conv(x, v)  y = Conv(c, v)", v=np.eye(8, dtype="f")[..., None, None])
    plan, seen = planned(source, tmp_path), list[np.ndarray]()
    region = find_region(plan.model.graph, [x.layer for x in plan.convolutions], plan.config)
    rows = np.broadcast_to(np.arange(12, dtype="f")[:, None], IMAGES.shape)
    region_runs(plan.model, region, stored(tmp_path, [rows])).show(
        [(region[0].output, seen.append)]
    )
    assert {band.shape for band in seen} == {(1, 8, 3, 12)}
    assert len(np.unique(seen)) == 12
    assert fidelity(residual(), quantized(residual())[0]) > 45


def test_a_convolution_can_be_observed_before_a_sum():
    """As in FastViT's parallel branches. The runtime would fuse the two, and lose the first."""
    body = f"c = Conv{DEPTHWISE}(x, u, b)  e = Conv<group=8>(x, v, b)  s = Add(c, e)  y = Tanh(s)"
    source = network(body, u=(16, 1, 3, 3), v=(16, 1, 1, 1), b=(16,))
    model = ir.from_proto(source)
    c, _, s, _ = (node.outputs[0] for node in model.graph)
    seen = open_session(model, [c, s], optimize=True).run({"x": IMAGES})
    np.testing.assert_allclose(np.tanh(seen["s"]), outputs(source, x=IMAGES)[0], atol=1e-5)
    assert seen["c"].shape == seen["s"].shape
