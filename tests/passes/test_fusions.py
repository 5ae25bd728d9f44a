"""Each fusion keeps the outputs at shapes it was not probed with, and declines where it must."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.graph.edit import Builder, attribute, ints, replace
from pipeline.graph.files import tidy
from pipeline.passes.optimize import REWRITES, Fuse
from pipeline.passes.optimize.apply import Rewriter, optimize
from pipeline.passes.pack_tokens.apply import pack_tokens
from tests.graphs import graph, normal, operators, outputs
from tests.passes.test_rewrites import assert_declined

TEXT = "input_ids", "attention_mask", "types"
# Whole, padded at the end, padded at the start, and with holes.
MASKS = np.array([[1] * 7, [1] * 3 + [0] * 4, [0] * 2 + [1] * 5, [1, 0, 1, 1, 0, 0, 1]])
ENCODING = "embed_norm", "mask_lengths", "project_attention", "skip_norm", "bias_gelu"


def fused(model, names, **inputs):
    """Applies the fusions, checks the numbers, and returns the model and the last record."""
    shapes = {
        name: tuple(n - 2 if n == 7 else n for n in x.shape[1:]) for name, x in inputs.items()
    }
    rewriter = Rewriter(ir.from_proto(model), shapes)
    records = [vars(rewriter.attempt(rewrite)) for rewrite in REWRITES if rewrite.name in names]
    assert not [why for record in records for why in record["declined"] if "undone" in why]
    pairs = zip(outputs(model, **inputs), outputs(rewriter.model, **inputs), strict=True)
    for before, after in pairs:
        np.testing.assert_allclose(after, before, rtol=1e-4, atol=2e-5)
    return rewriter.model, records[-1]


def encoder(
    mask="hidden = Cast<to = 9>(wide)", places="places = Slice(range, zero, length, one)", end=""
):
    """BERT's embeddings and two of its blocks, as ``optimize`` leaves them."""
    block = """
        p{n} = MatMul(x{n}, qkv)  pb{n} = Add(p{n}, qkv_bias)
        q{n}, k{n}, v{n} = Split<axis = -1>(pb{n}, thirds)
        a{n} = Attention<q_num_heads = 2, kv_num_heads = 2, scale = 0.5>(q{n}, k{n}, v{n}, mask)
        o{n} = MatMul(a{n}, out)  ob{n} = Add(o{n}, bias)  g{n} = Gelu(ob{n})
        d{n} = MatMul(g{n}, out)  db{n} = Add(d{n}, bias)  s{n} = Add(db{n}, x{n})
        x{next} = LayerNormalization(s{n}, gain, bias)
    """
    text = f"""g (int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] types)
        => (float[n, t, 8] y) {{
        length = Shape<start = 1>(input_ids)  {places}
        w = Gather(words, input_ids)  s = Gather(segments, types)  p = Gather(positions, places)
        ws = Add(w, s)  all = Add(ws, p)  x0 = LayerNormalization(all, gain, bias)
        real = Cast<to = 9>(attention_mask)  row = Unsqueeze(real, middle)
        rows = Concat<axis = 0>(length, one)  wide = Expand(row, rows)  {mask}
        added = Where(hidden, nothing, low)  mask = Max(added, low)
        {block.format(n=0, next=1)} {block.format(n=1, next=2)}
        {end or "y = Identity(x2)"}
    }}"""
    tables = {"words": (9, 8), "segments": (2, 8), "positions": (200, 8), "out": (8, 8)}
    vectors = {"qkv": (8, 24), "qkv_bias": (24,), "gain": 1 + normal(8) / 4, "bias": (8,)}
    sizes = {"zero": ints(0), "one": ints(1), "middle": ints(1, 2), "thirds": ints(8, 8, 8)}
    numbers = {"nothing": np.float32(0), "low": np.float32(-1e30), "range": np.arange(200)[None]}
    return graph(text, 23, **tables, **vectors, **sizes, **numbers)


def texts():
    random = np.random.default_rng(0)
    arrays = random.integers(9, size=MASKS.shape), MASKS, random.integers(2, size=MASKS.shape)
    return dict(zip(TEXT, arrays, strict=True))


def test_an_encoder_is_right_wherever_its_padding_lies():
    model, _ = fused(encoder(), ENCODING, **texts())
    found = operators(model)
    assert found["Attention"] == found["SkipLayerNormalization"] == found["BiasGelu"] == 2
    assert found["EmbedLayerNormalization"] == 1
    assert not found.keys() & {"Add", "Split", "Gather", "Where", "LayerNormalization"}
    (lengths,) = {node.inputs[3] for node in model.graph if node.op_type == "Attention"}
    model.graph.outputs.append(lengths)
    assert outputs(model, **texts())[-1].tolist() == [7, 3, 5, 4]


def test_a_node_that_reads_the_order_of_tokens_gets_that_order():
    model, record = fused(encoder(end="y = CumSum(x2, one)"), ["mask_lengths"], **texts())
    assert record["applied"] and operators(model)["MultiHeadAttention"] == 2


@pytest.mark.parametrize(
    "mask",
    [
        "hidden = Trilu<upper = 0>(wide)",
        # A window that is longer than any probe.
        "far = Constant<value = int64 {-300}>()  hidden = Trilu(wide, far)",
        "flags = Cast<to = 1>(wide)  less = Sub(nothing, flags)  unit = Cast<to = 1>(one)"
        "  others = Sub(unit, flags)  hidden = Cast<to = 9>(others)",
    ],
    ids=["causal", "window", "inverted"],
)
def test_a_mask_that_is_not_padding_stays_a_mask(mask):
    assert_declined(fused(encoder(mask), ["mask_lengths"], **texts())[1], "does more than hide")
    model, record = fused(encoder(mask), ["mask_lengths", "project_attention"], **texts())
    assert record["applied"] == 2
    assert all(node.inputs[5] for node in model.graph if node.op_type == "Attention")


def test_positions_that_are_computed_are_handed_to_the_operator():
    model, record = fused(
        encoder(places="places = CumSum(attention_mask, one)"), ["embed_norm"], **texts()
    )
    assert record["applied"] == operators(model)["CumSum"] == 1


def test_positions_that_start_later_are_not_taken_for_a_count():
    places = "last = Add(length, one)  places = Slice(range, one, last, one)"
    assert_declined(fused(encoder(places=places), ["embed_norm"], **texts())[1], "neither by an id")


def test_keys_that_are_read_elsewhere_keep_their_projection():
    _, record = fused(encoder(end="y = Add(x2, k1)"), ["project_attention"], **texts())
    assert record["applied"] == 1
    assert [*record["declined"].values()] == [1]


def block(body, opset=23, **weights):
    weights = {"w": (8, 8), "b": (8,), "gain": 1 + normal(8) / 4, **weights}
    return graph(f"g (float[n, t, 8] x) => (float[?, ?, ?] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize("norm", ["LayerNormalization", "RMSNormalization"])
def test_a_sum_that_is_carried_on_comes_from_the_fused_norm(norm):
    body = f"m = MatMul(x, w)  a = Add(b, m)  s = Add(x, a)  z = {norm}(s, gain)  y = Mul(z, s)"
    model, _ = fused(block(body), ["skip_norm"], x=normal(2, 7, 8))
    (_, node, _) = model.graph
    assert [bool(value.name) for value in node.outputs] == [True, False, False, True]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("m = ReduceMean(x, one)  s = Add(x, m)  y = LayerNormalization(s, gain)", "differ"),
        ("m = Mul(x, x)  s = Add(x, m)  y = RMSNormalization<axis = 1>(s, single)", "rows"),
    ],
)
def test_other_sums_and_norms_stay_apart(body, reason):
    model = block(body, one=ints(1), single=np.ones(1, "f"))
    assert_declined(fused(model, ["skip_norm"], x=normal(2, 7, 8))[1], reason)


def test_each_form_of_gelu_takes_its_bias_unless_that_is_read_too():
    body = """a = Add(x, b)  g = Gelu<approximate = "tanh">(a)
        c = Add(g, b)  h = Gelu(c)  y = Mul(h, c)"""
    model, _ = fused(block(body), ["bias_gelu"], x=normal(2, 7, 8))
    assert operators(model) == {"FastGelu": 1, "Add": 1, "Gelu": 1, "Mul": 1}


@pytest.mark.parametrize("axis", [-1, 1])
def test_only_a_norm_of_rows_becomes_rms_normalization(axis):
    body = """p = Pow(x, two)  m = ReduceMean(p, axes)  e = Add(m, tiny)  r = Sqrt(e)
        i = Reciprocal(r)  z = Mul(x, i)  y = Mul(gain, z)"""
    model = block(body, 20, two=np.float32(2), axes=ints(axis), tiny=np.float32(0.1))
    model, record = fused(model, ["rms_norm"], x=normal(2, 7, 8))
    assert (operators(model) == {"RMSNormalization": 1}) == (axis == -1) != bool(record["declined"])


@pytest.mark.parametrize("end", ["y = Add(joined, table)", "y = Relu(joined)"])
def test_a_class_token_is_added_and_not_expanded(end):
    text = f"""g (float[n, 4, 8] x) => (float[n, 5, 8] y) {{
        size = Shape<end = 1>(x)  shape = Concat<axis = 0>(size, ones)  first = Expand(token, shape)
        joined = Concat<axis = 1>(first, x)  {end}
    }}"""
    model = graph(text, ones=ints(1, 1), token=(1, 1, 8), table=(1, 5, 8))
    model, record = fused(model, ["leading_tokens"], x=normal(4, 4, 8))
    assert (
        (operators(model) == {"Pad": 1, "Add": 1}) == ("table" in end) != bool(record["declined"])
    )


@pytest.mark.parametrize(("parts", "shape"), [("n, t, eight", [0, 0, 8]), ("t, n, eight", None)])
def test_a_reshape_gets_a_constant_shape_where_one_says_the_same(parts, shape):
    body = f"""n_ = Shape<end = 1>(x)  t_ = Shape<start = 1, end = 2>(x)
        shape = Concat<axis = 0>({parts.replace("n,", "n_,").replace("t,", "t_,")})
        y = Reshape<allowzero = 1>(x, shape)"""
    model, record = fused(block(body, eight=ints(8)), ["fixed_reshapes"], x=normal(2, 7, 8))
    if shape:
        assert model.graph[0].inputs[1].const_value.numpy().tolist() == shape
    else:
        assert_declined(record, "several of its axes")


def test_a_squares_height_is_not_taken_for_its_width(tmp_path):
    text = """g (float[n, h, w, 8] x) => (float[n, h, w, 8] y) {
        whole = Shape(x)  n_ = Shape<end = 1>(x)  h_ = Shape<start = 1, end = 2>(x)
        w_ = Shape<start = 2, end = 3>(x)  lines = Mul(n_, h_)
        shape = Concat<axis = 0>(lines, w_, eight)  rows = Reshape(x, shape)
        mixed = Softmax<axis = 1>(rows)  y = Reshape(mixed, whole) }"""
    onnx.save(source := graph(text, eight=ints(8)), tmp_path / "in.onnx")
    options, x = Fuse(add=["fixed_reshapes"]), normal(2, 24, 40, 8)
    optimize(tmp_path / "in.onnx", options, {"x": (32, 32, 8)}, tmp_path / "out.onnx")
    found = outputs(onnx.load(tmp_path / "out.onnx"), x=x)
    np.testing.assert_allclose(found, outputs(source, x=x), rtol=1e-5)


def with_standard_packing(model):
    """Spell out the three operators that only CUDA has, by their documented meaning."""
    mask = None
    for node in [*model.graph]:
        op, x = Builder(node).op, node.inputs[0]
        if node.op_type == "RemovePadding":
            lengths = node.inputs[1]
            places = op(
                "Range", np.int64(0), op("Gather", op("Shape", x), np.int64(1)), np.int64(1)
            )
            counts = op("Unsqueeze", op("Cast", lengths, to=ir.DataType.INT64), ints(1))
            mask = op("Less", places, counts)
            rows = op("Transpose", op("NonZero", mask))
            empty = op("Mul", x, np.float32(0))
            replace(node.outputs[0], op("GatherND", x, rows))
        elif node.op_type == "RestorePadding":
            replace(node.outputs[0], op("ScatterND", empty, rows, x))
        elif node.op_type == "PackedAttention":
            options = {name: attribute(node, name) for name in ("num_heads", "scale")}
            whole = op("ScatterND", empty, rows, x)
            mixed = op(
                "Attention", whole, *node.inputs[1:3], lengths, domain=node.domain, **options
            )
            replace(node.outputs[0], op("GatherND", mixed, rows))
    tidy(model)
    return model


def test_packed_tokens_give_the_same_results_and_zeros_for_padding():
    model, _ = fused(encoder(), ENCODING, **texts())
    (expected,) = outputs(model, **texts())
    assert pack_tokens(model) == 2
    found = operators(model)
    assert (found["RemovePadding"], found["RestorePadding"], found["Attention"]) == (1, 1, 0)
    onnx.checker.check_model(ir.to_proto(model))
    (actual,) = outputs(with_standard_packing(model), **texts())
    np.testing.assert_allclose(actual, expected * MASKS[..., np.newaxis], atol=1e-5)


def test_attention_without_lengths_is_not_packed():
    model, _ = fused(encoder("hidden = Trilu(wide)"), ENCODING, **texts())
    before = operators(model)
    assert (pack_tokens(model), operators(model)) == (0, before)
