import numpy as np
import pytest

from pipeline import PipelineError
from pipeline.passes.quantize.algorithms.range_search import clipped_scales
from pipeline.passes.quantize.algorithms.rounding import minmax_scales, round_to_nearest
from tests.graphs import graph, ints, normal, operators, outputs, snr_db
from tests.quantizing import DEFAULTS, executed, fidelity, peak_bytes, stored_bytes
from tests.quantizing import quantized as quantized

MODES = ["auto", "static", "dynamic"]
LINEAR = "g (float[n, t, 64] x) => (float[n, t, 32] y) { p = MatMul(x, w)  y = Add(p, b) }"


def rounded(weight, input_variance=None):
    """The integers and their scales."""
    matrix, spec = weight[np.newaxis], DEFAULTS.weights
    scales = minmax_scales(matrix, spec)
    if input_variance is not None:
        scales = clipped_scales(matrix, scales, spec, input_variance.reshape(1, 1, -1))
    return round_to_nearest(matrix, scales, spec)[0], scales[0]


@pytest.mark.parametrize("seed", range(8))
def test_no_pair_of_weights_can_overflow_sixteen_bits(seed):
    random = np.random.default_rng(seed)
    weight = random.standard_t(3, (random.integers(1, 90), 17)).astype(np.float32) + seed % 3 - 1
    weight[:, 0] = 0
    values, scales = rounded(weight, random.random(len(weight)) if seed % 2 else None)
    pairs = np.pad(values.astype(int), [(0, len(weight) % 2), (0, 0)]).reshape(-1, 2, 17)
    assert 255 * pairs.clip(min=0).sum(axis=1).max() <= 2**15 - 1
    assert 255 * pairs.clip(max=0).sum(axis=1).min() >= -(2**15)
    assert snr_db(weight, values * scales) > 30


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (7, 63), (40, 1030)])
def test_the_kernel_equals_an_int32_reference_at_the_extremes(rows, depth):
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], (depth, 24), p=[0.3, 0.7])
    # Opposite signs in a pair keep the full range; columns with like signs must give some up.
    signs[:, :12] = np.where(np.arange(depth) % 2, 1, -1)[:, None]
    weight, _ = rounded((signs * random.uniform(0.95, 1, signs.shape)).astype("f"))
    assert np.abs(weight).max() == 127
    x = random.integers(250, 256, (rows, depth), np.uint8)
    model = graph("g (uint8[n, k] x) => (int32[n, 24] y) { y = MatMulInteger(x, w) }", w=weight)
    np.testing.assert_array_equal(outputs(model, x=x)[0], x.astype(np.int32) @ weight)


@pytest.mark.parametrize("mode", MODES)
def test_large_activations_times_large_weights(quantized, mode):
    source = graph(LINEAR, w=1 + 0.01 * normal(64, 32), b=(32,))
    x = np.random.default_rng(0).uniform(0.95, 1, (8, 100, 64)).astype("f")
    assert fidelity(source, quantized(source, [x], mode)[0], x) > 60


@pytest.mark.parametrize("mode", MODES)
def test_gemm_with_a_transposed_oblong_weight(quantized, mode):
    text = """g (float[n, 64] x) => (float[n, 10] y) {
        y = Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, b) }"""
    source = graph(text, opset=13, w=(10, 64), b=(10,))
    model, details = quantized(source, [normal(600, 64)], mode)
    assert len(details["layers"]) == 1
    assert fidelity(source, model, normal(9, 64, seed=2)) > 35
    assert fidelity(source, model, normal(1, 64, seed=3)) > 34


@pytest.mark.parametrize("mode", MODES)
def test_tiny_weights_leave_a_large_bias_whole(quantized, mode):
    source = graph(LINEAR, w=1e-7 * normal(64, 32), b=np.full(32, 5, "f"))
    model, _ = quantized(source, [normal(8, 100, 64)], mode)
    np.testing.assert_allclose(outputs(model, x=normal(2, 3, 64))[0], 5, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_a_sample_does_not_depend_on_its_companions(quantized, mode):
    text = """g (float[n, t, 64] x) => (float[n, t, 32] y) {
        h = MatMul(x, u)  a = Gelu(h)  y = MatMul(a, w) }"""
    model, _ = quantized(graph(text, u=(64, 96), w=(96, 32)), [normal(8, 100, 64)], mode)
    alone = normal(1, 5, 64, seed=2)
    beside = np.concatenate([1000 * normal(1, 5, 64), alone, np.zeros_like(alone)])
    result = outputs(model, x=beside)[0]
    np.testing.assert_allclose(result[1:2], outputs(model, x=alone)[0], atol=1e-6)
    assert np.isfinite(result).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_sentence_gives_the_same_alone_padded_and_beside_an_outlier(quantized, mode):
    """A sentence's first channel is 0 at its padding."""
    text = """g (float[n, t, 64] x) => (float[n, 32] y) {
        mark = Gather<axis=2>(x, first)  is_padding = Equal(mark, zero)
        row = Unsqueeze(is_padding, one)  mask = Where(row, low, zero)
        q = MatMul(x, u)  k = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(q, k)  z = Add(s, mask)
        p = Softmax(z)  mixed = MatMul(p, x)  h = Gather<axis=1>(mixed, first)
        y = MatMul(h, w) }"""
    numbers = {"first": np.int64(0), "one": ints(1), "zero": np.float32(0)}
    source = graph(text, u=normal(64, 64) / 64, w=(64, 32), low=np.finfo("f").min, **numbers)
    model, _ = quantized(source, [normal(8, 100, 64)], mode)
    alone, batch = normal(1, 5, 64, seed=2), 1000 * normal(2, 9, 64)
    batch[0, :5], batch[0, 5:, 0] = alone, 0
    for x in (batch[:1], batch):
        np.testing.assert_allclose(
            outputs(model, x=x)[0][:1], outputs(model, x=alone)[0], atol=1e-6
        )


def test_static_mode_writes_standard_operators_only(quantized):
    model, _ = quantized(graph(LINEAR, w=(64, 32), b=(32,)), [normal(8, 100, 64)], "static")
    assert set(operators(model)) == {"QuantizeLinear", "DequantizeLinear", "MatMul", "Add"}
    assert {entry.domain for entry in model.opset_import} == {""}


@pytest.mark.parametrize("shape", ["n, 64", "2, 64", "n, 5, 64", "2, 5, 64"])
@pytest.mark.parametrize("options", [{}, {"mode": "static"}, {"target": "tensorrt"}], ids=str)
def test_a_linear_layer_runs_in_integers_at_any_rank_and_at_fixed_shapes(
    quantized, tmp_path, shape, options
):
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ p = MatMul(x, w)  y = Add(p, b) }}"
    source, x = graph(text, opset=23, w=(64, 64), b=(64,)), normal(2, 5, 64)
    x = x if "5" in shape else x[:, 0]
    model, _ = quantized(source, [x], **options)
    assert executed(model, tmp_path)["MatMulIntegerToFloat"] == 1
    assert fidelity(source, model, x) > 36


def test_each_layer_gets_the_scheme_that_its_input_needs(quantized):
    source, even = graph(LINEAR, w=(64, 32), b=(32,)), normal(8, 100, 64)
    spiky = even.copy()
    spiky[:, 0] *= 50
    assert quantized(source, [even])[1]["layers"][0]["activations"] == "static"
    model, details = quantized(source, [spiky])
    assert details["layers"][0]["activations"] == "per_token"
    assert fidelity(source, model, even) > 38


NORMS = {
    "operator": "h = LayerNormalization(x, gain, offset)",
    "spelled out": "m = Mul(x, gain)  h = Add(m, offset)",
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("mode", ["auto", "static"])
def test_outlier_channels_are_smoothed_into_the_norm(quantized, norm, mode):
    gain, offset, weight = np.ones(64, "f"), np.zeros(64, "f"), normal(64, 32)
    gain[:3], offset[5], weight[:3] = 100, 300, weight[:3] / 100
    weight[5] /= 300
    text = f"g (float[n, t, 64] x) => (float[n, t, 32] y) {{ {NORMS[norm]}  y = MatMul(h, w) }}"
    source, x = graph(text, gain=gain, offset=offset, w=weight), normal(2, 50, 64, seed=2)
    model, _ = quantized(source, [normal(8, 100, 64)], mode)
    assert operators(model)["Mul"] == operators(source)["Mul"]
    assert fidelity(source, model, x) > 33
    assert fidelity(source, quantized(source, [], "dynamic")[0], x) < 15


def test_smoothing_leaves_a_norm_alone_when_something_else_reads_it(quantized):
    text = """g (float[n, t, 64] x) => (float[n, t, 32] y, float[n, t, 64] z) {
        h = LayerNormalization(x, gain, offset)  y = MatMul(h, w)  z = Neg(h) }"""
    gain = np.where(np.arange(64) < 3, 100, 1).astype("f")
    source = graph(text, gain=gain, offset=(64,), w=normal(64, 32) / gain[:, None])
    model, _ = quantized(source, [normal(8, 100, 64)])
    x = normal(2, 50, 64, seed=2)
    np.testing.assert_array_equal(outputs(model, x=x)[1], outputs(source, x=x)[1])
    assert fidelity(source, model, x) > 38


@pytest.mark.parametrize("every", [1, 20])
def test_a_mul_and_a_static_scale_are_preferred_to_a_scale_for_each_token(quantized, every):
    """As after a normalization that the residual stream reads too."""
    weight, x = normal(64, 32), normal(10, 100, 64)
    weight[:3], x[:, ::every, :3] = weight[:3] / 60, x[:, ::every, :3] * 60
    source = graph(LINEAR, w=weight, b=(32,))
    model, details = quantized(source, [x[:8]])
    assert [(x["activations"], x["smoothed"]) for x in details["layers"]] == [("static", True)]
    assert fidelity(source, model, x[8:]) > 32


def test_smoothing_folds_through_attention_on_packed_tokens(quantized):
    text = """g (float[n, 100, 64] x) => (float[?, 32] y) {
        rows = Flatten<axis=2>(x)  v = MatMul(rows, u)  values = Gather(v, places)
        a = Attention<q_num_heads=2, kv_num_heads=2, scale=1.0>(x, x, values)
        flat = Flatten<axis=2>(a)  packed = Gather(flat, kept)  y = MatMul(packed, w) }"""
    first, second = normal(64, 64), normal(64, 32, seed=2)
    first[:, :3], second[:3] = first[:, :3] * 200, second[:3] / 200
    indices = {"places": np.arange(800).reshape(8, 100), "kept": np.arange(700)}
    source = graph(text, opset=23, u=first, w=second, **indices)
    model, details = quantized(source, [normal(8, 100, 64)], "static")
    assert details["layers"][1]["smoothed"]
    assert "Mul" not in operators(model)
    assert fidelity(source, model, normal(8, 100, 64, seed=3)) > 31


@pytest.mark.parametrize(
    "middle", ["a = Relu(v)", "a = Attention<q_num_heads=2, kv_num_heads=2, scale=1.0>(x, x, v)"]
)
def test_smoothing_folds_into_an_earlier_layer(quantized, middle):
    text = f"""g (float[n, t, 64] x) => (float[n, t, 32] y) {{
        p = MatMul(x, u)  rest, v = Split<axis=-1>(p, widths)  {middle}  y = MatMul(a, w) }}"""
    first, second = normal(64, 80), normal(64, 32, seed=2)
    first[:, 16:19], second[:3] = first[:, 16:19] * 200, second[:3] / 200
    source = graph(text, opset=23, u=first, w=second, widths=ints(16, 64))
    model, details = quantized(source, [normal(8, 100, 64)], "static")
    assert details["layers"][1]["smoothed"]
    assert "Mul" not in operators(model)
    assert fidelity(source, model, normal(2, 50, 64, seed=3)) > 31


def test_bias_correction_cancels_the_mean_error(quantized):
    source = graph(LINEAR, w=(64, 32), b=(32,))
    x = normal(8, 500, 64) + 4
    error = outputs(quantized(source, [x])[0], x=x)[0] - outputs(source, x=x)[0]
    assert np.abs(error.mean(axis=(0, 1))).max() < 0.1 * error.std()


def test_calibration_takes_batches_of_any_length_and_keeps_the_negative_side(quantized):
    source = graph(LINEAR, w=(64, 32), b=(32,))
    batches = [-np.abs(normal(size, length, 64)) for size, length in ((2, 300), (5, 7), (1, 1))]
    assert fidelity(source, quantized(source, batches, "static")[0], batches[1]) > 42


def test_memory_does_not_grow_with_the_calibration_samples(quantized):
    source, x = graph(LINEAR, w=(64, 32), b=(32,)), normal(8, 100, 64)
    _, few, many = (peak_bytes(lambda n=n: quantized(source, [x] * (n // 8))) for n in (8, 16, 512))
    assert many < 1.5 * few


def test_nan_at_some_positions_is_ignored_and_nan_everywhere_is_named(quantized):
    source, x = graph(LINEAR, w=(64, 32), b=(32,)), normal(8, 100, 64)
    x[:, 90:] = np.nan
    assert fidelity(source, quantized(source, [x])[0], x[:, :90]) > 36
    with pytest.raises(PipelineError, match="tensor 'x' is NaN"):
        quantized(source, [x[:, 90:]])


def test_what_stays_in_float_is_listed_with_the_reason(quantized):
    text = """g (float[n, 2, 8, 8] x) => (float[n, 2] y) {
        c = Conv(x, k)  f = Flatten(c)  h = MatMul(f, u)  y = MatMul(h, head) }"""
    _, details = quantized(graph(text, k=(4, 2, 1, 1), u=(256, 64), head=(64, 2)), [], "dynamic")
    assert len(details["layers"]) == 1
    assert len(details["left_in_float"].pop("a small output layer is kept exact")) == 1
    assert ["convolution" in reason for reason in details["left_in_float"]] == [True]


def test_embeddings_get_a_scale_for_each_row(quantized):
    embedding = normal(500, 64) * np.logspace(-3, 3, 500, dtype="f")[:, None]
    source = graph("g (int64[n, t] x) => (float[n, t, 64] y) { y = Gather(w, x) }", w=embedding)
    model, _ = quantized(source, [], "dynamic")
    assert stored_bytes(model) < embedding.nbytes / 3.7
    assert min(fidelity(source, model, ints(row)[None]) for row in (0, 250, 499)) > 41


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("head", ["t = Transpose(w)  y = MatMul(h, t)", "y = MatMul(h, copy)"])
def test_a_tied_weight_is_stored_once(quantized, mode, head):
    text = f"""g (int64[n, t] x) => (float[n, t, 500] y) {{
        e = Gather(w, x)  h = LayerNormalization(e, gain)  {head} }}"""
    embedding, ids = normal(500, 64), np.arange(1000).reshape(10, 100) % 500
    source = graph(text, w=embedding, copy=embedding.T, gain=(64,))
    model, _ = quantized(source, [ids], mode)
    assert stored_bytes(model) < embedding.nbytes / 3
    assert fidelity(source, model, ids) > 31


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "masking", ["b = Where(m, zero, low)  z = Add(s, b)", "z = Where(m, s, low)"]
)
def test_the_lowest_float_as_a_mask_spoils_no_scale(quantized, mode, masking):
    text = f"""g (float[n, 16, 16] x) => (float[n, 16, 16] y) {{
        s = MatMul(x, u)  {masking}  p = Softmax(z)  y = MatMul(p, w) }}"""
    mask, low = np.arange(16) < 9, np.finfo("f").min
    source = graph(text, u=(16, 16), w=np.eye(16, dtype="f"), m=mask, zero=np.float32(0), low=low)
    model, _ = quantized(source, [normal(64, 16, 16)], mode)
    assert fidelity(source, model, normal(3, 16, 16)) > 38
    assert np.abs(outputs(model, x=normal(3, 16, 16))[0][..., 9:]).max() < 1e-6


@pytest.mark.parametrize(
    "options", [{}, {"mode": "static"}, {"mode": "dynamic"}, {"target": "cuda"}], ids=str
)
def test_a_weight_that_many_layers_share_is_stored_once(quantized, options):
    body = " ".join(
        f"n{i} = LayerNormalization(h{i}, gain)  p{i} = MatMul(n{i}, w)  h{i + 1} = Add(h{i}, p{i})"
        for i in range(6)
    )
    text = f"g (float[n, t, 256] x) => (float[n, t, 256] h6) {{ h0 = Tanh(x) {body} }}"
    source, x = graph(text, w=(256, 256), gain=np.exp(normal(256) / 4)), normal(6, 100, 256)
    model, details = quantized(source, [x], **options)
    assert len(details["layers"]) == 6
    assert stored_bytes(model) < stored_bytes(source) / 2
    assert fidelity(source, model, x) > 33


def test_an_embedding_that_is_also_read_in_float_gets_no_second_copy(quantized):
    text = """g (int64[n, t] x) => (float[n, t, 500] y) {
        e = Gather(w, x)  t = Transpose(w)  y = MatMul(e, t) }"""
    source = graph(text, w=(500, 20))
    model, details = quantized(source, [], "dynamic", operators=["Gather"])
    assert stored_bytes(model) == stored_bytes(source)
    assert ["w"] in details["left_in_float"].values()


def test_a_linear_layer_whose_shape_is_read_leaves_no_float_weight(quantized):
    text = """g (float[n, t, 64] x) => (float[n, t, 32] y) {
        p = MatMul(x, w)  h = Add(p, b)  size = Shape(p)  y = Reshape(h, size) }"""
    source = graph(text, w=(64, 32), b=(32,))
    model, _ = quantized(source, [], "dynamic")
    assert stored_bytes(model) < stored_bytes(source) / 3
    assert fidelity(source, model, normal(2, 3, 64)) > 38


@pytest.mark.parametrize(("mode", "joined"), [("auto", 0), ("static", 1)])
def test_a_residual_is_kept_from_the_runtime_s_slow_normalization(
    quantized, tmp_path, mode, joined
):
    text = """g (float[n, 50, 64] x) => (float[n, 50, 64] y) <float[n, 50, 64] sum> {
        h = MatMul(x, w)  a = Tanh(h)  sum = Add(a, x)  y = LayerNormalization(sum, gain, b) }"""
    source = graph(text, w=(64, 64), gain=(64,), b=(64,))
    model, _ = quantized(source, [normal(16, 50, 64)], mode)
    assert executed(model, tmp_path)["SkipLayerNormalization"] == joined
    assert fidelity(source, model, normal(2, 50, 64, seed=2)) > 40
