"""The layers that say where things are compute in float."""

import numpy as np
import pytest

from tests.graphs import graph, ints, normal, outputs
from tests.quantizing import quantized as quantized

WIDTH, TOKENS = 64, 24
SEEN, FRESH = np.split(normal(48, TOKENS, WIDTH), [32])
NORMS = {
    "fused": "z = LayerNormalization(m, gain)",
    "spelled out": """mean = ReduceMean(m, last)  d = Sub(m, mean)  dd = Mul(d, d)
        variance = ReduceMean(dd, last)  root = Sqrt(variance)  z = Div(d, root)""",
    "none": "z = Identity(m)",
}


def detector(norm="fused", boxes="pred_boxes", term="position"):
    """DETR's form: queries and keys read ``x + position``, and values read ``x``."""
    ends = f"float[n, {TOKENS}, {WIDTH}] x) => (float[n, {TOKENS}, 4] {boxes}"
    text = f"""g ({ends}) {{
        [values] v = MatMul(x, wv)  p = Add(x, {term})
        [queries] q = MatMul(p, wq)  [keys] k = MatMul(p, wk)
        t = Transpose<perm=[0, 2, 1]>(k)  s = MatMul(q, t)  w = Softmax(s)  a = MatMul(w, v)
        [up] h = MatMul(a, up)  r = Relu(h)  [down] o = MatMul(r, down)  m = Add(a, o)
        {NORMS[norm]}
        [hidden] b = MatMul(z, wb)  c = Relu(b)  [out] e = MatMul(c, we)  {boxes} = Sigmoid(e)
    }}"""
    square = {name: normal(WIDTH, WIDTH, seed=i) / 12 for i, name in enumerate(("wq", "wk", "wv"))}
    shapes = {"up": (WIDTH, 256), "down": (256, WIDTH), "wb": (WIDTH, WIDTH), "we": (WIDTH, 4)}
    others = {"position": normal(TOKENS, WIDTH), "gain": np.ones(WIDTH, "f"), "last": ints(-1)}
    return graph(text, **square, **shapes, **others)


def in_int8(details):
    return {layer["name"] for layer in details["layers"] if layer["computes_in"] == "int8"}


@pytest.mark.parametrize("norm", ["fused", "spelled out"])
@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_positions_and_boxes_are_not_rounded(quantized, norm, target):
    _, details = quantized(detector(norm), [SEEN], target=target, min_snr_db=0)
    assert in_int8(details) == {"values", "up", "down"}
    assert details["left_in_float"]["a layer that computes boxes is kept exact"] == ["hidden"]


def test_boxes_move_less_than_where_a_recipe_asks_for_those_layers_in_int8(quantized):
    source = detector()

    def moved(**options):
        model, details = quantized(source, [SEEN], min_snr_db=0, **options)
        shifts = outputs(model, x=FRESH)[0] - outputs(source, x=FRESH)[0]
        return np.median(np.abs(shifts)), in_int8(details)

    asked = dict.fromkeys(("queries", "keys", "hidden"), "static")
    (ours, _), (theirs, layers) = moved(), moved(activations=asked)
    assert layers >= asked.keys()
    assert ours < 0.8 * theirs


@pytest.mark.parametrize(
    ("changes", "rounded"),
    [
        ({"term": "v"}, {"queries", "keys"}),
        ({"boxes": "scores"}, {"hidden"}),
        ({"norm": "none"}, {"hidden"}),
    ],
    ids=["a residual sum", "no detector", "no end to the head"],
)
def test_layers_that_only_look_alike_are_rounded(quantized, changes, rounded):
    _, details = quantized(detector(**changes), [SEEN], min_snr_db=0)
    assert in_int8(details) == {"values", "up", "down"} | rounded
