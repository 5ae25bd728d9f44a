import platform
import re
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from pydantic import ValidationError

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.quant_spec import QuantSpec
from pipeline.graph.edit import constant, produced_by
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.algorithms import rounding
from pipeline.passes.quantize.algorithms.range_search import search_range
from pipeline.passes.quantize.apply import carry_out
from pipeline.passes.quantize.calibration import covariance
from pipeline.passes.quantize.calibration.histogram import Histogram
from pipeline.passes.quantize.planner import make_plan
from pipeline.passes.quantize.sensitivity import SensitivityModel
from tests.graphs import graph, ints, normal, operators, outputs, snr_db
from tests.quantizing import (
    IMAGES,
    UNSEEN,
    executed,
    fidelity,
    network,
    peak_bytes,
    planned,
    residual,
    stored,
    stored_bytes,
)
from tests.quantizing import quantized as quantized

ROWS, NEW_ROWS = normal(8, 100, 64), normal(2, 50, 64, seed=2)
IDS = np.arange(1000).reshape(10, 100) % 500
IMAGE_LAYER = "g (float[n, 8, h, w] x) => (float[n, 8, h, w] y) { y = Conv(x, v) }"
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CALIBRATIONS = ["minmax", "percentile", "entropy"]


def linear():
    text = "g (float[n, t, 64] x) => (float[n, t, 32] y) { p = MatMul(x, w)  y = Add(p, b) }"
    return graph(text, w=(64, 32), b=(32,))


def outlying():
    """Three channels are a hundred times the others, and their weights as much smaller."""
    text = """g (float[n, t, 64] x) => (float[n, t, 32] y) {
        h = LayerNormalization(x, gain, offset)  y = MatMul(h, w) }"""
    gain = np.where(np.arange(64) < 3, 100, 1).astype("f")
    return graph(text, gain=gain, offset=(64,), w=normal(64, 32) / gain[:, None])


def embedding():
    return graph("g (int64[n, t] x) => (float[n, t, 64] y) { y = Gather(w, x) }", w=(500, 64))


def tied():
    text = """g (int64[n, t] x) => (float[n, t, 500] y) {
        e = Gather(w, x)  h = LayerNormalization(e, gain)  t = Transpose(w)  y = MatMul(h, t) }"""
    return graph(text, w=(500, 64), gain=(64,))


def nodes(model, op_type):
    return [node for node in ir.from_proto(model).graph if node.op_type == op_type]


def constants(node):
    return [constant(value) for value in node.inputs]


def integer_weights(model):
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    return [array for array in arrays if array.ndim > 1 and array.itemsize == 1]


def weight_scales(model):
    graph = ir.from_proto(model).graph
    if "Gather" in operators(model):
        return [constant(v) for name, v in graph.initializers.items() if "row_scales" in name]
    places = {"DequantizeLinear": (0, 1), "MatMulIntegerToFloat": (1, 3)}
    pairs = ([constants(n)[i] for i in places[n.op_type]] for n in graph if n.op_type in places)
    return [scale for values, scale in pairs if values is not None]


MODELS = {"linear": (outlying, ROWS, NEW_ROWS), "convolutions": (residual, IMAGES, UNSEEN)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tensorrt", "mode": "dynamic"}, 'mode: "dynamic" cannot go with target'),
        ({"target": "tensorrt", "symmetric": False}, "symmetric: false cannot go with target"),
        ({"target": "tensorrt", "activation_type": "uint8"}, "symmetric int8 only"),
        ({"target": "tensorrt", "operators": ["Gather"]}, "one of MatMul, Gemm, Conv"),
        ({"target": "cuda", "mode": "static"}, "computes in float16"),
        ({"target": "cuda", "per_channel": False}, "per_channel: false"),
        ({"mode": "dynamic", "calibration": "entropy"}, "at run time"),
        ({"mode": "dynamic", "activation_type": "uint16"}, "at run time"),
        ({"activation_type": "int8", "weight_type": "uint8"}, "no kernel"),
        ({"symmetric": True, "activations": {"a": "per_token"}}, "imply mode 'static'"),
        ({"operators": ["Softmax"]}, "'MatMul'"),
    ],
)
def test_impossible_combinations_are_refused(options, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        Quantize(**options)


@pytest.mark.parametrize("kind", MODELS)
def test_tensorrt_gets_signed_symmetric_standard_operators(quantized, kind):
    build, seen, unseen = MODELS[kind]
    model, details = quantized(build(), [seen], target="tensorrt")
    assert (details["mode"], details["target"]) == ("static", "tensorrt")
    assert {entry.domain for entry in model.opset_import} == {""}
    for node in nodes(model, "QuantizeLinear") + nodes(model, "DequantizeLinear"):
        _, scale, zero_point = constants(node)
        assert zero_point.dtype == np.int8 and not zero_point.any() and (scale > 0).all()
    for node in nodes(model, "Conv") + nodes(model, "MatMul"):
        assert all(produced_by(value, "DequantizeLinear") for value in node.inputs[:2])
        assert all(bias.dtype == np.float32 for bias in constants(node)[2:])
    assert fidelity(build(), model, unseen) > 32


def test_tensorrt_rounds_inputs_and_shortcuts_and_keeps_rectifiers(quantized):
    model, _ = quantized(residual(), target="tensorrt")
    counts = operators(model)
    assert (counts["QuantizeLinear"], counts["Relu"], counts["Clip"]) == (4, 2, 1)
    (add,) = nodes(model, "Add")
    assert [value.producer().op_type for value in add.inputs] == ["Conv", "DequantizeLinear"]


def test_tensorrt_leaves_embeddings_in_float(quantized):
    model, details = quantized(tied(), [IDS], target="tensorrt")
    assert list(details["left_in_float"].values()) == [["w"]]
    assert "Cast" not in operators(model)
    assert fidelity(tied(), model, IDS) > 36


@pytest.mark.parametrize("mode", ["auto", "dynamic"])
def test_cuda_rounds_only_the_weights(quantized, mode):
    model, details = quantized(linear(), [ROWS], mode, target="cuda")
    assert set(operators(model)) == {"Cast", "Mul", "MatMul", "Add"}
    (layer,) = details["layers"]
    assert (details["target"], layer["activations"], layer["computes_in"]) == (
        "cuda",
        "float",
        "float",
    )
    assert stored_bytes(model) < stored_bytes(linear()) / 2
    assert fidelity(linear(), model, NEW_ROWS) > 43


def test_cudas_blocks_have_scales_that_float16_holds(quantized):
    model, _ = quantized(linear(), [ROWS], target="cuda", bits=4)
    _, _, scales = constants(nodes(model, "MatMulNBits")[0])
    np.testing.assert_array_equal(scales, scales.astype(np.float16))


@pytest.mark.parametrize("mode", ["auto", "dynamic"])
def test_cudas_weights_survive_outlying_channels(quantized, mode):
    model, _ = quantized(outlying(), [ROWS], mode, target="cuda")
    assert fidelity(outlying(), model, NEW_ROWS) > 43


def test_cuda_keeps_only_the_smallest_convolutions_exact(quantized):
    text = """g (float[n, 8, 6, 6] x) => (float[n, 256, 4, 4] y) {
        [small] a = Conv(x, u)  [large] y = Conv(a, v) }"""
    source, x = graph(text, u=(160, 8, 1, 1), v=(256, 160, 3, 3)), normal(8, 8, 6, 6)
    model, details = quantized(source, [x], target="cuda")
    assert details["left_in_float"] == {"a small convolution is kept exact": ["small"]}
    assert [layer["name"] for layer in details["layers"]] == ["large"]
    assert fidelity(source, model, x) > 40


@pytest.mark.parametrize(
    "options", [{"target": "cuda"}, {"weight_type": "uint8", "per_channel": False}]
)
def test_a_tied_weight_is_still_stored_once(quantized, options):
    model, _ = quantized(tied(), [IDS], **options)
    assert stored_bytes(model) < stored_bytes(tied()) / 3
    assert fidelity(tied(), model, IDS) > 30


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_activation_types_and_symmetry(quantized, tmp_path, kind, dtype):
    build, seen, unseen = MODELS[kind]
    wide, limits = dtype.endswith("16"), np.iinfo(dtype)
    for symmetric in (False, True):
        model, details = quantized(build(), [seen], activation_type=dtype, symmetric=symmetric)
        assert {node.domain for node in model.graph.node} == {""}
        zero_points = np.array([constants(node)[2] for node in nodes(model, "QuantizeLinear")])
        assert zero_points.dtype == dtype
        if symmetric or kind == "convolutions":
            assert (zero_points == (limits.min + limits.max + 1) // 2).all() == symmetric
        assert fidelity(build(), model, unseen) > (39 if wide else 32)
        fused = executed(model, tmp_path)
        in_integers = fused["QLinearConv"] + fused["MatMulIntegerToFloat"]
        said = Counter(layer["computes_in"] for layer in details["layers"])
        assert in_integers == said["int8"] + (0 if IS_X86 else said["float on x86"])
        assert said["float"] == (said.total() if wide else 0)
        assert said["float on x86"] == (dtype == "int8" and kind == "convolutions")


@pytest.mark.parametrize(
    "end",
    [
        "y = Reshape(c, same)",
        "y = Transpose<perm=[0, 1, 3, 2]>(c)",
        "p = MaxPool<kernel_shape=[2, 2]>(c)  y = Reshape(p, same)",
        "r = Reshape(c, same)  e = Conv(c, v)  y = Sub(r, e)",
    ],
)
@pytest.mark.parametrize("listed", [None, ["Conv"]])
def test_a_signed_tensor_can_be_rearranged_at_a_new_opset(quantized, tmp_path, end, listed):
    source = network(f"c = Conv(x, u, b)  {end}", opset=23, same=ints(0, 0, 0, 0))
    model, details = quantized(source, activation_type="int8", operators=listed)
    said = Counter(layer["computes_in"] for layer in details["layers"])
    assert executed(model, tmp_path)["QLinearConv"] == (said["int8"] if IS_X86 else said.total())
    assert fidelity(source, model) > 31


WEIGHTED = {
    "auto": (linear, ROWS, "auto"),
    "static": (linear, ROWS, "static"),
    "dynamic": (linear, ROWS, "dynamic"),
    "convolutions": (residual, IMAGES, "auto"),
    "embedding": (embedding, IDS, "dynamic"),
}


@pytest.mark.parametrize("kind", WEIGHTED)
@pytest.mark.parametrize(
    ("dtype", "per_channel", "reduce_range"),
    [("uint8", True, False), ("int8", False, False), ("int8", True, True), ("uint8", False, True)],
)
def test_weight_options(quantized, kind, dtype, per_channel, reduce_range):
    build, x, mode = WEIGHTED[kind]
    options = {"weight_type": dtype, "per_channel": per_channel, "reduce_range": reduce_range}
    model, details = quantized(build(), [x], mode, **options)
    largest, found = 63 if reduce_range else 127, integer_weights(model)
    assert len(found) == len(details["layers"])
    for array in found:
        assert array.dtype == dtype
        sizes = np.abs(array.astype(int) - (largest + 1 if dtype == "uint8" else 0))
        assert 0.6 * largest < sizes.max() <= largest
    assert {scale.size > 1 for scale in weight_scales(model)} == {per_channel}
    assert fidelity(build(), model, x) > 31


def test_signed_activations_do_not_saturate_on_the_cpu(quantized):
    text = "g (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, w) }"
    source = graph(text, w=1 + 0.01 * normal(64, 32))
    x = np.random.default_rng(0).uniform(0.95, 1, (800, 64)).astype("f")
    for options in ({"target": "tensorrt"}, {"weight_type": "uint8"}, {"per_channel": False}):
        assert fidelity(source, quantized(source, [x], min_snr_db=0, **options)[0], x) > 65


@pytest.mark.parametrize("symmetric", [False, True])
def test_each_method_takes_its_own_range(symmetric):
    values, histogram = normal(2**16, 16), Histogram()
    values[0, :3] = -20, 30, np.nan
    histogram.observe(values)
    spec = QuantSpec(symmetric=symmetric, granularity="tensor")
    minmax, percentile, entropy = (search_range(histogram, spec, m) for m in CALIBRATIONS)
    assert minmax == (-20, 30)
    expected = np.nanpercentile(values, [0.0005, 99.9995])
    if symmetric:
        expected = np.nanpercentile(np.abs(values), 99.999) * np.array([-1, 1])
    np.testing.assert_allclose(percentile, expected, rtol=0.05)
    assert -15 < entropy[0] < -3 and 3 < entropy[1] < 15


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_calibration_methods_keep_the_negative_side(quantized, kind):
    # With so few rows a linear layer is not smoothed, so the range is that of the input itself.
    text = "g (float[n, 512] x) => (float[n, 8] y) { y = MatMul(x, w) }"
    source, shape = graph(text, w=(512, 8)), (500, 512)
    if kind == "convolution":
        source, shape = graph(IMAGE_LAYER, v=(8, 8, 1, 1)), (2, 8, 128, 128)
    x = normal(*shape) - 1
    spiked = x.copy()
    spiked.flat[0] = 40
    ends = {}
    for method in CALIBRATIONS:
        model, _ = quantized(source, [spiked], activation_type="int8", calibration=method)
        _, scale, zero_point = constants(nodes(model, "QuantizeLinear")[0])
        ends[method] = scale * (np.array([-128, 127]) - zero_point)
        assert ends[method][0] < -4
        assert fidelity(source, model, x[:4]) > 25
    np.testing.assert_allclose(ends["minmax"], [x.min(), 40], atol=0.1)
    assert ends["percentile"][1] < 5 and ends["entropy"][1] < 30


@pytest.mark.parametrize("method", CALIBRATIONS)
def test_calibration_methods_see_the_smoothed_tensor(quantized, method):
    model, details = quantized(outlying(), [ROWS], calibration=method)
    assert details["layers"][0]["smoothed"]
    assert fidelity(outlying(), model, NEW_ROWS) > 32


def test_histograms_do_not_grow_with_the_samples(quantized):
    def peak(count):
        return peak_bytes(lambda: quantized(linear(), [ROWS] * count, calibration="percentile"))

    peak(1)
    assert peak(32) < 1.5 * peak(2)


def test_only_the_listed_operators_are_quantized(quantized, tmp_path):
    text = """g (int64[n, t] x) => (float[n, 64] y) {
        e = Gather(w, x)  [inner] h = MatMul(e, u)  m = ReduceMean<axes=[1], keepdims=0>(h)
        [last] y = Gemm(m, v) }"""
    source = graph(text, opset=17, w=(500, 64), u=(64, 64), v=(64, 64))
    for operator, name in (("Gather", "w"), ("MatMul", "inner"), ("Gemm", "last")):
        model, details = quantized(source, [IDS], "static", operators=[operator])
        assert [layer["name"] for layer in details["layers"]] == [name]
        (others,) = details["left_in_float"].values()
        assert {name, *others} == {"w", "inner", "last"}
        assert fidelity(source, model, IDS) > 35
    model, _ = quantized(residual(), operators=["Conv"])
    fused = executed(model, tmp_path)
    assert (fused["QLinearConv"], fused["QLinearAdd"]) == (3, 0)
    assert fidelity(residual(), model) > 52


@pytest.mark.parametrize(
    ("build", "x", "options"),
    [
        (outlying, ROWS, {"target": "cuda", "bits": 4}),
        (outlying, ROWS, {"target": "tensorrt", "calibration": "percentile"}),
        (outlying, ROWS, {"activation_type": "uint16", "per_channel": False}),
        (embedding, IDS, {"weight_type": "uint8", "per_channel": False, "reduce_range": True}),
        (lambda: network("[c] y = Conv(x, u, b)"), IMAGES, {"target": "tensorrt"}),
    ],
)
def test_the_diagnosis_measures_the_layer_that_is_written(quantized, tmp_path, build, x, options):
    source = build()
    source.graph.node[-1].name = "layer"
    model, details = quantized(source, [x], **options)
    plan = planned(source, tmp_path, **options)
    measured = SensitivityModel(plan, stored(tmp_path, [x]), Cache(tmp_path))
    assert measured.variants == [(one["name"], one["activations"]) for one in details["layers"]]
    rounded = measured.with_rounded(measured.variants)
    alike = snr_db(outputs(model, x=x)[0], rounded.run({"x": x})["y"] + 1e-9)
    assert alike > fidelity(source, model, x) + 20


def test_one_smoothed_weight_is_alive_at_a_time(tmp_path):
    depth, gain = 32, np.geomspace(1, 30, 256, dtype="f")
    body = " ".join(f"p{i} = MatMul(h{i}, w{i})  h{i + 1} = Relu(p{i})" for i in range(depth))
    weight = np.diag(gain), np.diag(1 / gain)
    text = f"g (float[n, 256] x) => (float[n, 256] h{depth}) {{ h0 = Relu(x) {body} }}"
    source = graph(text, **{f"w{i}": weight[i % 2] for i in range(depth)})
    size = stored_bytes(source)
    onnx.save(source, tmp_path / "model.onnx", save_as_external_data=True)
    parent, data = Artifact("fp32", tmp_path), stored(tmp_path, [normal(512, 256)])
    options, layers = Quantize(mode="static"), []
    cache = Cache(tmp_path)

    def work():
        layers[:] = carry_out(make_plan(parent, options, calibrated=True), data, cache)

    # Such narrow layers have sampled rows as large as their weights, so those are cached first.
    work()
    assert peak_bytes(work) < 0.75 * size
    assert sum(layer.smoothed for layer in layers) >= depth // 2


def test_working_in_parts_changes_no_weight(quantized, monkeypatch):
    def results():
        cases = (tied(), IDS), (embedding(), IDS), (residual(), IMAGES)
        return [w for model, x in cases for w in integer_weights(quantized(model, [x])[0])]

    whole = results()
    monkeypatch.setattr(rounding, "_SLAB_ELEMENTS", 1)
    monkeypatch.setattr(covariance, "_ROUND_BYTES", 1)
    np.testing.assert_equal(results(), whole)
