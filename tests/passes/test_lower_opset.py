"""Newer operators in older ones: the same numbers, or the opset stays."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.passes.lower_opset.apply import lower_opset
from pipeline.passes.quantize.emit.attention import align_keys
from tests.graphs import graph, normal, operators, outputs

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


@pytest.mark.parametrize("keys", [1, 7, 8, 13])
def test_keys_are_padded_to_a_multiple_of_eight_for_cuda(keys):
    mask = np.where(normal(2, 1, 5, keys) > 0, 0, np.float32(-1e30))
    inputs = {"q": JOINED["q"], "k": normal(2, keys, 16), "v": normal(2, keys, 16), "m": mask}
    source = model_of(f"y = Attention<{HEADS}>(q, k, v, m)", inputs)
    model = ir.from_proto(source)
    align_keys(model.graph)
    model.graph.outputs.append(model.graph[-1].inputs[1])
    result, padded = outputs(model, **inputs)
    assert padded.shape[1] == (8 if keys <= 8 else 16)
    np.testing.assert_allclose(result, outputs(source, **inputs)[0], atol=1e-5)


def test_keys_without_a_mask_are_left_alone():
    model = ir.from_proto(model_of(f"y = Attention<{HEADS}>(q, k, v)", JOINED))
    align_keys(model.graph)
    assert operators(model) == {"Attention": 1}
