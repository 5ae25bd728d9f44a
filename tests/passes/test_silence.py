"""Pooling silence, in graphs that are built by hand. test_whisper.py has real exports."""

import numpy as np
import onnx
import pytest

from pipeline.passes.reduce_tokens.silence import pool_silence
from pipeline_runtime.generation.rules import ENCODER, MERGED_DECODER
from tests.graphs import graph, normal, outputs

HEADS = "<q_num_heads=2, kv_num_heads=2, scale=0.5>"
DECODER = f"""g (float[n, q, 8] input_ids, float[n, t, 8] encoder_hidden_states)
    => (float[n, q, 8] y) {{
    keys = MatMul(encoder_hidden_states, w)
    y = Attention{HEADS}(input_ids, keys, encoder_hidden_states)
}}"""


def pooled(folder, first="Relu(x)", last="Identity(h)", frames=120):
    """All of the padding's tokens are equal, so pooling them loses nothing."""
    text = f"""g (float[n, 4, {frames}] x) => (float[n, 60, 8] y) {{
        a = {first}  b = Conv<strides=[2]>(a, kernel)  c = Transpose<perm=[0, 2, 1]>(b)
        d = Add(c, positions)  e = MatMul(d, w)  f = Attention{HEADS}(d, e, d)
        h = Add(d, f)  y = {last}
    }}"""
    positions = normal(60, 8) * (np.arange(60) < 5)[:, None]
    weights = {"kernel": (8, 4, 2), "w": (8, 8), "positions": positions}
    models = [graph(text, 23, **weights), graph(DECODER, 23, w=(8, 8))]
    models[1].graph.node[0].output[0] = models[1].graph.node[1].input[1] = "present.0.encoder.key"
    paths = {name: folder / f"{name}.onnx" for name in (ENCODER, MERGED_DECODER)}
    for model, path in zip(models, paths.values(), strict=True):
        onnx.save(model, path)
    return pool_silence(paths, 4, folder), models, [*map(onnx.load, paths.values())]


@pytest.mark.parametrize(("sound", "tokens"), [(11, 21), (60, 39), (111, 60), (120, 60)])
def test_pooling_equal_tokens_changes_nothing(tmp_path, sound, tokens):
    result, *pairs = pooled(tmp_path)
    x, found = np.where(np.arange(120) < [[[sound]], [[9]]], normal(2, 4, 120), np.float32(1)), []
    for encoder, decoder in pairs:
        (encoded,) = outputs(encoder, x=x)
        found += outputs(decoder, input_ids=normal(2, 3, 8), encoder_hidden_states=encoded)
    assert (result.tokens, encoded.shape[1]) == (60, tokens)
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"first": "Softmax(x)"}, "do not give equal tokens"),
        ({"last": "Softmax<axis=1>(h)"}, "Softmax reads them"),
        ({"frames": "t"}, "fixed length"),
    ],
)
def test_it_declines(tmp_path, parts, reason):
    result, before, after = pooled(tmp_path, **parts)
    assert reason in result.declined and before == after
