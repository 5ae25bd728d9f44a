"""Newer operators in older ones: the same numbers, or the opset stays."""

import numpy as np
import onnx
import pytest

from pipeline.passes.lower_opset.apply import lower_opset
from tests.graphs import graph, normal, outputs

JOINED = {"q": normal(2, 5, 16), "k": normal(2, 7, 16, seed=2), "v": normal(2, 7, 16, seed=3)}
SPLIT = {"q": normal(2, 4, 3, 8), "k": normal(2, 2, 3, 8, seed=2), "v": normal(2, 2, 3, 8, seed=3)}
PAST = {"a": normal(2, 2, 4, 8, seed=4), "b": normal(2, 2, 4, 8, seed=5)}
HEADS = "q_num_heads=2, kv_num_heads=2, scale=0.3"
TABLES = {"cos": normal(2, 3, 4, seed=6), "sin": normal(2, 3, 4, seed=7)}
LOOKED_UP = {"cos": normal(9, 4), "sin": normal(9, 4, seed=2), "p": np.arange(6).reshape(2, 3)}


def model_of(body, inputs):
    kinds = {"float32": "float", "int64": "int64", "bool": "bool"}
    named = (f"{kinds[x.dtype.name]}{[*x.shape]} {name}" for name, x in inputs.items())
    results = ", ".join(f"float[] {name}" for name in body.split(" = ")[0].split(", "))
    model = graph(f"g ({', '.join(named)}) => ({results}) {{ {body} }}", 23)
    model.ir_version = 11
    return model


def lowered(folder, source):
    onnx.save(source, folder / "new.onnx")
    result = lower_opset(folder / "new.onnx", 18, folder / "old.onnx")
    return onnx.load(folder / "old.onnx"), result


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("y = Gelu(q)", JOINED),
        ('y = Gelu<approximate="tanh">(q)', JOINED),
        ("y = RMSNormalization<epsilon=0.01>(q, g)", {**JOINED, "g": normal(16)}),
        ("y = RMSNormalization<axis=1>(q, g)", {**JOINED, "g": normal(5, 16)}),
        (f"y = Attention<{HEADS}>(q, k, v)", JOINED),
        (f"y = Attention<{HEADS}>(q, k, v, m)", {**JOINED, "m": normal(2, 1, 5, 7)}),
        ("y = Attention<softcap=0.7>(q, k, v)", SPLIT),
        ("y, c, d = Attention(q, k, v, m, a, b)", {**SPLIT, **PAST, "m": normal(2, 4, 3, 7)}),
        ("y = RotaryEmbedding(q, cos, sin)", {**SPLIT, **TABLES}),
        ("y = RotaryEmbedding<num_heads=2>(q, cos, sin, p)", {"q": normal(2, 3, 16), **LOOKED_UP}),
        ("y = Cast<to=1, saturate=1>(q)", JOINED),
    ],
)
def test_the_numbers_stay_the_same(tmp_path, body, inputs):
    source = model_of(body, inputs)
    model, result = lowered(tmp_path, source)
    assert (model.opset_import[0].version, model.ir_version, result.obstacles) == (18, 8, [])
    for expected, actual in zip(outputs(source, **inputs), outputs(model, **inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("body", "inputs", "opset", "words"),
    [
        ("y = Attention<is_causal=1>(q, k, v)", SPLIT, 23, "causal"),
        ("y = RotaryEmbedding<interleaved=1>(q, cos, sin)", {**SPLIT, **TABLES}, 23, "pairs"),
        ("y = GridSample(q, g)", {**SPLIT, "g": normal(2, 3, 3, 2)}, 20, "means something else"),
        ("y = AveragePool<kernel_shape=[2], dilations=[2]>(q)", JOINED, 19, "has no dilations"),
    ],
)
def test_it_stops_at_the_opset_that_an_operator_needs(tmp_path, body, inputs, opset, words):
    source = model_of(body, inputs)
    model, result = lowered(tmp_path, source)
    assert model.opset_import[0].version == opset
    assert words in next(result.warnings("lower_opset"))
    np.testing.assert_array_equal(outputs(model, **inputs)[0], outputs(source, **inputs)[0])
