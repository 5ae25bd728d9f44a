"""Wherever a weight sits, it is quantized, or the report says how much stayed float and why."""

import numpy as np
import onnx
import pytest

from pipeline.passes.quantize import SMALL_CONSTANTS, QuantizeResult
from tests.graphs import graph, ints, normal, operators, outputs, snr_db
from tests.quantizing import IMAGES, SAME, UNSEEN, fidelity, kernel, network
from tests.quantizing import quantized as quantized

X, FRESH = normal(16, 40, 64), normal(3, 40, 64, seed=2)
W = normal(64, 64, seed=3) / 8
HALF, DOUBLE = W.astype(np.float16), W.astype(np.float64)
BRANCH = "() => (float[n, t, 64] {0}) {{ {0} = {1} }}"

# A body, its weights, and whether an integer kernel takes them.
PLACES = {
    "behind a Cast": ("v = Cast<to=1>(w)  y = MatMul(x, v)", {"w": HALF}, True),
    "behind a Transpose and a Cast": (
        "t = Transpose(w)  v = Cast<to=1>(t)  y = MatMul(x, v)",
        {"w": DOUBLE},
        True,
    ),
    "behind a Reshape": (
        "r = Reshape(w, size)  v = Identity(r)  y = MatMul(x, v)",
        {"w": W.ravel(), "size": ints(64, 64)},
        True,
    ),
    "in halves": (
        "u, v = Split<num_outputs=2>(w)  h = MatMul(x, u)  y = MatMul(h, v)",
        {"w": np.r_[W, W.T]},
        True,
    ),
    "on the left": (
        "t = Transpose<perm=[0, 2, 1]>(x)  p = MatMul(w, t)  y = Transpose<perm=[0, 2, 1]>(p)",
        {"w": W},
        False,
    ),
    "in an Einsum": ('y = Einsum<equation="ntk,ok->nto">(x, w)', {"w": W}, False),
    "with a batch axis": ("y = MatMul(x, w)", {"w": W[None]}, False),
    "in float16": (
        "h = Cast<to=10>(x)  p = MatMul(h, w)  y = Cast<to=1>(p)",
        {"w": HALF},
        False,
    ),
    "in double": (
        "h = Cast<to=11>(x)  p = MatMul(h, w)  y = Cast<to=1>(p)",
        {"w": DOUBLE},
        False,
    ),
    "read in a branch": (
        f"""s = ReduceMax<keepdims=0>(x)  c = Cast<to=9>(s)
        y = If<then_branch=a {BRANCH.format("p", "MatMul(x, w)")},
               else_branch=b {BRANCH.format("q", "Neg(x)")}>(c)""",
        {"w": W},
        False,
    ),
}


def rows(body, opset=20, batch="n", **weights):
    text = f"g (float[{batch}, t, 64] x) => (float[{batch}, t, 64] y) {{ {body} }}"
    return graph(text, opset, **weights)


def float_bytes(body):
    inner = (a.g for node in body.node for a in node.attribute if a.HasField("g"))
    arrays = map(onnx.numpy_helper.to_array, body.initializer)
    return sum(x.nbytes for x in arrays if x.dtype.kind == "f") + sum(map(float_bytes, inner))


def assert_is_int8(source, model, details, x=FRESH):
    assert fidelity(source, model, x) > 30
    assert details["float_bytes"] == {SMALL_CONSTANTS: float_bytes(model.graph)}
    assert details["int8_bytes"] >= 4096 and not details["left_in_float"]


@pytest.mark.parametrize("place", PLACES)
def test_a_weight_is_found_wherever_it_sits(quantized, place):
    body, weights, has_kernel = PLACES[place]
    source = rows(body, **weights)
    model, details = quantized(source, [X])
    assert_is_int8(source, model, details)
    assert {x["computes_in"] for x in details["layers"]} == {"int8" if has_kernel else "float"}


def test_a_weight_in_a_loops_body(quantized):
    body = """y = Loop<body=b (int64 i, bool go, float[n, t, 64] h) => (bool on, float[n, t, 64] z)
        { on = Identity(go)  z = MatMul(h, inner) }>(turns, "", x)"""
    source = rows(body, turns=np.int64(2))
    source.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(W, "inner"))
    assert_is_int8(source, *quantized(source, [X]))


def test_a_constant_node_in_a_function(quantized):
    source, make = rows("y = own.Dense(x)"), onnx.helper.make_node
    nodes = [
        make("Constant", [], ["w"], value=onnx.numpy_helper.from_array(W)),
        make("MatMul", ["a", "w"], ["b"]),
    ]
    dense = onnx.helper.make_function("own", "Dense", ["a"], ["b"], nodes, source.opset_import)
    source.functions.append(dense)
    source.opset_import.append(onnx.helper.make_opsetid("own", 1))
    model, details = quantized(source, [X])
    assert_is_int8(source, model, details)
    assert operators(model)["MatMulIntegerToFloat"] == 1


def recurrent(kind, gates, batch):
    body = f"""t = Transpose<perm=[1, 0, 2]>(x)
        [cell] h = {kind}<hidden_size=64, direction="bidirectional">(t, w, r)
        s = ReduceSum<keepdims=0>(h, one)  y = Transpose<perm=[1, 0, 2]>(s)"""
    w, r = (normal(2, gates * 64, 64, seed=seed) / 12 for seed in (4, 5))
    return rows(body, batch=batch, w=w, r=r, one=ints(1))


@pytest.mark.parametrize(
    ("kind", "gates", "batch", "kernels"),
    [("LSTM", 4, 1, 1), ("LSTM", 4, "n", 0), ("GRU", 3, 1, 0)],
)
def test_recurrent_layers(quantized, kind, gates, batch, kernels):
    source = recurrent(kind, gates, batch)
    model, details = quantized(source, X[:4, None])
    assert_is_int8(source, model, details, FRESH[:1])
    assert operators(model)["DynamicQuantizeLSTM"] == kernels
    for node in (node for node in model.graph.node if node.op_type == "DynamicQuantizeLSTM"):
        (weight,) = (x for x in model.graph.initializer if x.name == node.input[1])
        pairs = onnx.numpy_helper.to_array(weight).astype(int).reshape(2, 32, 2, -1)
        assert np.abs(pairs.sum(axis=2)).max() <= 128


@pytest.mark.parametrize(
    "options",
    [{"keep_float": ["cell"]}, {"operators": ["MatMul"]}, {"target": "tensorrt"}],
    ids=str,
)
def test_a_choice_of_float_is_kept_and_counted(quantized, options):
    _, details = quantized(recurrent("LSTM", 4, 1), X[:2, None], **options)
    ((reason, names),) = details["left_in_float"].items()
    assert (names, details["float_bytes"][reason]) == (["cell"], 2 * 2 * 256 * 64 * 4)


def test_what_is_no_layers_weight_is_counted_and_warned_of(quantized):
    body = "p = MatMul(x, w)  [shift] y = Add(p, table)"
    _, details = quantized(rows(body, w=W, table=normal(40, 64)), [X])
    result = QuantizeResult(**details)
    (warning,) = result.warnings("quantize")
    assert "10,240 bytes" in warning and "shift" in warning and "Add reads" in warning
    assert any("10,240 bytes" in text for _, text in result.steps())


def test_numbers_in_attributes_are_counted(quantized):
    source = graph("g (float[n, 64] x) => (float[n, 64] y) { y = Neg(x) }")
    options = {"domain": "ai.onnx.ml", "coefficients": W.ravel().tolist(), "targets": 64}
    source.graph.node[0].CopyFrom(onnx.helper.make_node("LinearRegressor", ["x"], ["y"], **options))
    source.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    ((reason, size),) = quantized(source, [X[0]])[1]["float_bytes"].items()
    assert "LinearRegressor" in reason and size == W.nbytes


def test_a_model_from_quantization_aware_training_gets_its_own_integers(quantized):
    body = """q = QuantizeLinear(u, scale, middle)  w = DequantizeLinear(q, scale, middle)
        [conv] y = Conv(x, w)"""
    source = network(body, scale=np.float32(0.004), middle=np.int8(0))
    model, details = quantized(source)
    np.testing.assert_array_equal(outputs(model, x=UNSEEN), outputs(source, x=UNSEEN))
    assert details["left_in_float"] == {"it is already quantized": ["conv"]}
    assert details["int8_bytes"] > 500 > sum(details["float_bytes"].values())


@pytest.mark.parametrize(("opset", "computes_in"), [(9, "float"), (11, "int8"), (17, "int8")])
def test_an_opset_that_cannot_be_raised(quantized, monkeypatch, opset, computes_in):
    monkeypatch.setattr("pipeline.passes.quantize.planner.raised_copy", lambda *_: None)
    body = (
        f"c = Conv{SAME}(x, wide)  r = Relu(c)  e = Conv(r, back)  f = Flatten(e)  y = MatMul(f, w)"
    )
    weights = {"wide": kernel(32, 8, 3, 3), "back": kernel(4, 32, 3, 3), "w": (400, 32)}
    source = network(body, opset, result="n, 32", **weights)
    model, details = quantized(source, [normal(64, 8, 12, 12)])
    assert model.opset_import[0].version == details["old_opset"] == opset
    assert [layer["computes_in"] for layer in details["layers"]] == [computes_in] * 3
    assert fidelity(source, model) > 28


@pytest.mark.parametrize("pads", [0, 1])
def test_pooling_that_overhangs_the_edge(quantized, pads):
    window = f"kernel_shape=[3, 3], strides=[2, 2], pads={[pads] * 4}"
    body = f"""c = Conv{SAME}(x, u)  r = Relu(c)
        p = AveragePool<{window}, ceil_mode=1, count_include_pad=1>(r)  y = Conv(p, v)"""
    source = network(body, 17)
    assert fidelity(source, quantized(source, min_snr_db=0)[0]) > 32


@pytest.mark.parametrize("mode", ["auto", "static"])
@pytest.mark.parametrize("end", ["y = Identity(j)", "y = Conv(j, apart)"])
def test_unlike_ranges_share_no_scale(quantized, mode, end):
    body = f"""c = Conv{SAME}(x, u)  r = Relu(c)  boxes = Conv(r, large)  scores = Conv(r, v)
        j = Concat<axis=1>(boxes, scores)  {end}"""
    apart = np.diag(np.repeat([1 / 300, 1], 8)).astype("f")[..., None, None]
    source = network(body, large=300 * kernel(8, 8, 1, 1), apart=apart)
    model, details = quantized(source, [IMAGES], mode, min_snr_db=0)
    assert not details["left_in_float"]
    assert snr_db(*(outputs(m, x=UNSEEN)[0][:, 8:] for m in (source, model))) > 25
