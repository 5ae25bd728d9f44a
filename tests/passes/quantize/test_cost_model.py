"""Which convolutions stay in float because int8 would be slower."""

import numpy as np
import pytest

from pipeline.graph.files import from_proto
from pipeline.graph.probe import run_probes
from pipeline.passes.quantize.cost_model import slower_in_int8
from pipeline.passes.quantize.emit import fused
from pipeline.targets.costs import AMX, AVX2, X86
from tests.graphs import graph, ints, normal, operators, outputs
from tests.quantizing import executed, fidelity, kernel, quantized  # noqa: F401


def chain(side, width, *layers):
    """Each layer is the shape of a kernel."""
    body, weights = "", {}
    for index, shape in enumerate(layers):
        pads, weights[f"w{index}"] = [shape[-1] // 2] * 4, kernel(*shape, seed=index)
        options = f"group={width // shape[1]}, pads={pads}"
        body += f"[layer{index}] c{index} = Conv<{options}>(x{index or ''}, w{index})"
        body += f"  x{index + 1} = Relu(c{index})  "
    shape = f"float[n, {width}, {side}, {side}]"
    text = f"g ({shape} x) => ({shape} y) {{ {body} y = Identity(x{len(layers)}) }}"
    return graph(text, **weights), normal(2, width, side, side)


DENSE, NARROW = (80, 80, 3, 3), (80, 5, 3, 3)


@pytest.mark.parametrize(
    ("side", "layers", "options", "slow"),
    [
        (40, [DENSE, DENSE], {}, []),
        (56, [NARROW] * 5, {}, [0, 1, 2, 3, 4]),
        (40, [DENSE, DENSE, NARROW, NARROW], {}, [2, 3]),
        (56, [NARROW] * 5, {"mode": "static"}, []),
        (56, [NARROW] * 5, {"target": "portable"}, []),
        (8, [NARROW] * 5, {}, []),
    ],
    ids=["dense", "narrow groups", "both", "static", "no costs", "only overhead"],
)
def test_layers_that_would_be_slower_compute_in_float(quantized, side, layers, options, slow):  # noqa: F811
    source, x = chain(side, 80, *layers)
    model, result = quantized(source, [x], min_snr_db=0, **options)
    assert result["slow_layers"] == [f"layer{index}" for index in slow]
    in_float = [layer["name"] for layer in result["layers"] if layer["computes_in"] == "float"]
    assert in_float == result["slow_layers"]
    assert {layer["weight_type"] for layer in result["layers"]} == {"int8"}
    assert fidelity(source, model, x) > 25


def test_shuffles_between_integer_convolutions_stay_in_float(quantized, tmp_path):  # noqa: F811
    text = """g (float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y) {
        a = Conv(x, w)  b = Reshape(a, cells)  c = Transpose<perm=[0, 2, 1, 3]>(b)
        d = Reshape(c, rows)  e = Transpose<perm=[0, 2, 1]>(d)  f = Reshape(e, image)
        y = Conv(f, w)
    }"""
    shapes = {"cells": ints(48, 2, 6, 2), "rows": ints(8, 36, 4), "image": ints(1, 8, 12, 12)}
    source, x = graph(text, w=kernel(8, 8, 1, 1), **shapes), normal(1, 8, 12, 12)
    model, _ = quantized(source, [x], min_snr_db=0)
    ran = executed(model, tmp_path)
    assert (ran["QLinearConv"], ran["Mul"], operators(model)["Div"]) == (2, 1, 1)
    assert fidelity(source, model, x) > 30


def test_a_small_layer_that_reads_pixels_is_kept_exact(quantized):  # noqa: F811
    text = """g (float[n, 4, 6] x) => (float[n, 6, 256] y) {
        p = Transpose<perm=[0, 2, 1]>(x)  [stem] a = MatMul(p, w)  b = Tanh(a)  y = MatMul(b, v)
    }"""
    _, result = quantized(graph(text, w=(4, 256), v=(256, 256)), [normal(100, 4, 6)])
    assert result["left_in_float"] == {
        "a small layer that reads the pixels is kept exact": ["stem"]
    }
    source, asked = graph(text, w=(4, 256), v=(256, 256)), {"stem": "static"}
    assert not quantized(source, [normal(100, 4, 6)], activations=asked)[1]["left_in_float"]
    _, result = quantized(
        graph(text.replace("6, 256", "6, 8"), w=(4, 256), v=(256, 8)), [normal(100, 4, 6)]
    )
    assert "stem" in {layer["name"] for layer in result["layers"]}


def test_attention_may_reach_beyond_what_calibration_saw(quantized):  # noqa: F811
    text = """g (float[n, 16, 16] x) => (float[n, 16, 16] y) {
        a = Attention<q_num_heads=2, kv_num_heads=2, scale=0.1>(x, x, x)  y = MatMul(a, w)
    }"""
    source, seen = graph(text, 23, w=(16, 16)), np.sign(normal(64, 16, 16))
    source.ir_version = 11
    model, _ = quantized(source, [seen], mode="static")
    wider = np.full((1, 16, 16), 1.3, np.float32) * np.sign(normal(16))
    assert fidelity(source, model, wider) > 30


@pytest.mark.parametrize(("other", "has_headroom"), [("up", True), ("gate", False)])
def test_only_a_product_of_two_projections_gets_headroom(quantized, other, has_headroom):  # noqa: F811
    text = f"""g (float[n, 32] x) => (float[n, 16] y) {{
        gate, up = Split<axis=-1, num_outputs=2>(x)
        open = Relu(gate)  gated = Mul(open, {other})  y = MatMul(gated, w)
    }}"""
    source, seen = graph(text, 21, w=(16, 16)), np.sign(normal(1024, 32))
    model, _ = quantized(source, [seen], mode="static")
    assert (fidelity(source, model, 1.08 * seen[:8]) > 30) == has_headroom


@pytest.mark.parametrize(
    ("width", "inputs", "groups"), [(64, 8, 4), (40, 8, 1), (64, 32, 2), (24, 3, 8), (56, 8, 7)]
)
def test_merging_narrow_groups_changes_no_result(quantized, monkeypatch, width, inputs, groups):  # noqa: F811
    source, x = chain(8, width, (width, inputs, 3, 3))
    model, _ = quantized(source, [x], min_snr_db=0)
    (layer,) = (node for node in model.graph.node if node.op_type == "Conv")
    assert next(a.i for a in layer.attribute if a.name == "group") == groups
    monkeypatch.setattr(fused, "merge_narrow_groups", lambda convolutions: None)
    unmerged, _ = quantized(source, [x], min_snr_db=0)
    np.testing.assert_array_equal(outputs(model, x=4 * x)[0], outputs(unmerged, x=4 * x)[0])


@pytest.mark.parametrize(
    ("rows", "options", "slow"),
    [(9000, {}, ["narrow"]), (50, {}, []), (9000, {"activations": {"narrow": "static"}}, [])],
    ids=["many rows", "only overhead", "asked for"],
)
def test_a_linear_layer_too_narrow_to_gain_computes_in_float(quantized, rows, options, slow):  # noqa: F811
    text = """g (float[n, t, 8] x) => (float[n, t, 128] y) {
        [narrow] a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)  d = Tanh(c)  y = MatMul(d, w)
    }"""
    source, x = graph(text, u=(8, 16), v=(16, 128), w=(128, 128)), normal(1, rows, 8)
    model, result = quantized(source, [x], min_snr_db=0, **options)
    assert result["slow_layers"] == slow
    assert fidelity(source, model, x) > 25


def test_a_gain_on_one_cpu_does_not_make_up_for_a_loss_on_another():
    source, x = chain(56, 80, *[NARROW] * 5)
    model = from_proto(source)
    (probe,) = run_probes(model, [{"x": x[:1]}])
    layers = [node for node in model.graph if node.op_type == "Conv"]
    slow = [slower_in_int8(model.graph, layers, probe, cpus) for cpus in ([AMX], [AVX2], X86)]
    assert slow == [[], layers, layers]
