"""Pruning removes what costs least, and leaves a graph that computes the rest."""

import numpy as np
import pytest

from pipeline.passes.prune import Prune
from pipeline.passes.prune.budget import choose
from tests.graphs import graph, ints, normal, operators, outputs, snr_db
from tests.passes.training.support import applied

SEEN, UNSEEN = normal(128, 12, 32), normal(16, 12, 32, seed=2)


def network(body, **weights):
    text = f"g (float[n, 12, 32] x) => (float[n, 12, 32] y) {{ {body} }}"
    return graph(text, opset=23, **weights)


@pytest.fixture
def pruned(tmp_path):
    def pruned(source, keep, x=SEEN):
        model, result = applied(Prune(keep=keep), tmp_path, x, source)
        with np.errstate(divide="ignore"):
            snr = snr_db(*(outputs(m, x=UNSEEN)[0] - UNSEEN for m in (source, model)))
        return model, {layer.name: layer.after for layer in result.layers} or result.declined, snr

    return pruned


def faint(rows, *loud):
    """A last projection that hardly reads any rows but these."""
    weight = normal(rows, 32, seed=3) * 1e-4
    for window in loud:
        weight[window] *= 1e3
    return weight


def test_neurons_that_others_repeat_go_and_those_stand_in_for_them(pruned):
    up = np.tile(normal(32, 64, seed=4) / 6, 8)
    body = "a = MatMul(x, up)  b = Gelu(a)  [mlp] c = MatMul(b, down)  y = Add(x, c)"
    model, left, snr = pruned(network(body, up=up, down=(512, 32)), keep=0.97)
    assert 64 <= left["mlp"] < 512 and left["mlp"] % 16 == 0
    assert sorted(tuple(w.dims) for w in model.graph.initializer if len(w.dims) == 2) == [
        (32, left["mlp"]),
        (left["mlp"], 32),
    ]
    assert snr > 35


@pytest.mark.parametrize(
    "first",
    [
        "a = MatMul(x, gate)  b = MatMul(x, up)",
        "both = MatMul(x, merged)  a, b = Split<axis=-1, num_outputs=2>(both)",
    ],
    ids=["apart", "merged"],
)
def test_a_gated_mlp_loses_the_same_neurons_on_both_sides(pruned, first):
    body = f"""{first}  s = Sigmoid(a)  t = Mul(a, s)  u = Mul(t, b)
        [mlp] c = MatMul(u, down)  y = Add(c, x)"""
    shapes = {"gate": (32, 512), "up": (32, 512)} if "gate" in first else {"merged": (32, 1024)}
    _, left, snr = pruned(network(body, down=faint(512, slice(5, 500, 9)), **shapes), keep=0.8)
    assert left["mlp"] < 256
    assert snr > 35


@pytest.mark.parametrize("bias", [(1, 8, 12, 12), (12, 12)], ids=["for each head", "shared"])
def test_heads_go_whole_with_their_position_bias(pruned, bias):
    body = """a = MatMul(x, qkv)  b = Add(a, offsets)  q, k, v = Split<axis=-1>(b, thirds)
        c = Attention<q_num_heads=8, kv_num_heads=8, scale=0.2>(q, k, v, bias)
        d = Reshape(c, rows)  [heads] e = MatMul(d, out)  f = Reshape(e, tokens)  y = Add(x, f)"""
    shapes = {"thirds": ints(256, 256, 256), "rows": ints(-1, 256), "tokens": ints(-1, 12, 32)}
    out = faint(256, slice(32, 64), slice(192, 224))
    source = network(body, qkv=(32, 768), offsets=(768,), bias=bias, out=out, **shapes)
    model, left, snr = pruned(source, keep=0.9)
    assert 2 <= left["heads"] < 6
    assert (operators(model)["Attention"], operators(model)["MatMul"]) == (1, 2)
    assert snr > 35


def test_a_layer_that_adds_only_a_constant_goes_whole(pruned):
    body = """a = MatMul(x, u1)  b = Relu(a)  [idle] c = MatMul(b, d1)  d = Add(c, shift)
        e = Add(x, d)  f = MatMul(e, u2)  h = Relu(f)  [busy] i = MatMul(h, d2)  y = Add(e, i)"""
    weights = {"u1": (32, 64), "d1": faint(64), "shift": (32,), "u2": (32, 64), "d2": (64, 32)}
    model, left, snr = pruned(network(body, **weights), keep=0.55)
    assert left == {"idle": 0, "busy": 64}
    assert operators(model) == {"MatMul": 2, "Relu": 1, "Add": 2}
    assert snr > 50


@pytest.mark.parametrize(
    ("middle", "end", "rows", "reason"),
    [
        ("Softmax(a)", "Add(c, x)", 128, "found no MLP"),
        ("Relu(a)", "Add(c, x)", 8, "needs 32 or more samples"),
        ("Relu(a)", "Softsign(c)", 128, "no gradient can cross 'Softsign'"),
        ("Relu(a)  m = ReduceMax(b)", "Add(c, m)", 128, "found no MLP"),
        ("Log(a)", "Add(c, x)", 128, "found no MLP"),
        ("Pow(a, large)", "Add(c, x)", 128, "not finite"),
    ],
    ids=["mixed", "few samples", "no gradient", "read elsewhere", "unknown", "overflow"],
)
def test_other_graphs_stay_as_they_are(tmp_path, middle, end, rows, reason):
    body = f"a = MatMul(x, up)  b = {middle}  c = MatMul(b, down)  y = {end}"
    source = network(body, up=(32, 64), down=(64, 32), large=np.float32(60))
    model, result = applied(Prune(), tmp_path, SEEN[:rows], source)
    assert reason in result.declined
    assert operators(model) == operators(source)


def test_the_time_goes_where_it_saves_most_error():
    times, errors = [[10, 6, 0], [10, 5, 2]], [[0, 4, 5], [0, 3, 20]]
    assert [choose(times, errors, allowed) for allowed in (21, 15.5, 11.5, 6, 1)] == [
        [0, 0],
        [0, 1],
        [2, 0],
        [2, 1],
        [2, 2],
    ]
