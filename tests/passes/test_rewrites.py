"""Each rewrite keeps the outputs at shapes it was not probed with, and declines where it must."""

from collections import Counter
from copy import deepcopy
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.graph.edit import Builder, replace
from pipeline.passes.optimize import REWRITES, Optimize, Rewrite
from pipeline.passes.optimize.apply import Rewriter, optimize
from pipeline.passes.optimize.rewrite import Outcome
from tests.graphs import as_proto, graph, ints, normal, operators, outputs

(REMOVE_PADDING,) = (rewrite for rewrite in REWRITES if rewrite.name == "remove_padding")


def rewritten(model, *names, **inputs):
    """Applies the rewrites, checks the numbers, and returns the model and the last record."""
    shapes = {name: array.shape[1:] for name, array in inputs.items()}
    rewriter = Rewriter(ir.from_proto(model), shapes)
    records = [vars(rewriter.attempt(rewrite)) for rewrite in REWRITES if rewrite.name in names]
    assert not [why for record in records for why in record["declined"] if "undone" in why]
    onnx.checker.check_model(as_proto(rewriter.model), full_check=True)
    for before, after in zip(
        outputs(model, **inputs), outputs(rewriter.model, **inputs), strict=True
    ):
        np.testing.assert_allclose(after, before, rtol=1e-5, atol=1e-5)
    return rewriter.model, records[-1]


def assert_declined(record, reason):
    assert record["applied"] == 0
    assert [why for why in record["declined"] if reason in why]


def attention(mask="masked = Identity(scaled)", end="y = Identity(block)", extra="", **weights):
    """A pre-norm block with two heads."""
    text = f"""
    g (float[batch, tokens, 8] x {extra}) => (float[?, ?, 8] y) {{
        n = LayerNormalization(x, gain, offset)
        q0 = MatMul(n, wq)  q = Add(q0, bq)  q1 = Reshape(q, heads)
        k0 = MatMul(n, wk)  k = Add(k0, bk)  k1 = Reshape(k, heads)
        v0 = MatMul(n, wv)  v = Add(v0, bv)  v1 = Reshape(v, heads)
        qh = Transpose<perm=[0, 2, 1, 3]>(q1)
        kh = Transpose<perm=[0, 2, 3, 1]>(k1)
        vh = Transpose<perm=[0, 2, 1, 3]>(v1)
        scores = MatMul(qh, kh)
        scaled = Mul(scores, half)
        {mask}
        p = Softmax<axis=-1>(masked)
        bad = IsNaN(p)
        guarded = Where(bad, zero, p)
        mixed = MatMul(guarded, vh)
        rows = Transpose<perm=[0, 2, 1, 3]>(mixed)
        joined = Reshape(rows, width)
        out = MatMul(joined, wo)
        sum = Add(out, x)
        block = Gelu(sum)
        {end}
    }}"""
    defaults = {
        **dict.fromkeys(["wq", "wk", "wv", "wo"], (8, 8)),
        **dict.fromkeys(["bq", "bk", "bv", "gain", "offset"], (8,)),
        "heads": ints(0, 0, 2, 4),
        "width": ints(0, 0, 8),
        "half": np.float32(0.5),
        "zero": np.float32(0),
    }
    return graph(text, **{**defaults, **weights})


def padded(lowest, **options):
    mask = "m = Unsqueeze(keep, axes)  bias = Where(m, zero, lowest)  masked = Add(scaled, bias)"
    extra = ", bool[batch, tokens] keep"
    return attention(mask, extra=extra, axes=ints(1, 2), lowest=np.float32(lowest), **options)


X = normal(5, 12, 8)
KEEP = np.arange(12) < np.array([[12], [3], [0], [7], [1]])
PREPARE = ("fold", "clean_attention", "fuse_attention")
FIRST_TOKEN = {"end": "y = Gather<axis=1>(block, first)", "first": ints(0)}


def test_fold_removes_constant_work_and_identities():
    text = """g (float[n, 20] x) => (float[n, 10] y) {
        t = Transpose(w)  same = Identity(x)  p = MatMul(same, t)  c = Add(b, b)  y = Add(p, c) }"""
    model, _ = rewritten(graph(text, w=(10, 20), b=(10,)), "fold", x=normal(4, 20))
    assert operators(model) in ({"MatMul": 1, "Add": 1}, {"Gemm": 1})


@pytest.mark.parametrize(("shape", "adds"), [((1, 4, 1, 1), 0), ((4, 1, 1), 0), ((4,), 1)])
def test_fold_takes_a_normalization_and_a_bias_for_each_channel_into_convolutions(shape, adds):
    text = """g (float[n, 4, 4, 4] x) => (float[n, 4, 4, 4] y) {
        v = Constant<value=float[4] {1, 2, 3, 4}>()
        c = Conv(x, u)  h = BatchNormalization(c, v, v, v, v)  e = Conv(h, w)  y = Add(b, e) }"""
    source = graph(text, u=(4, 4, 1, 1), w=(4, 4, 1, 1), b=shape)
    model, _ = rewritten(source, "fold", x=normal(2, 4, 4, 4))
    assert operators(model) == Counter(Conv=2, Add=adds)


@pytest.mark.parametrize(
    ("shape", "more", "left"),
    [
        ((1, 4, 1, 1), "y = Identity(h)", {}),
        ((4,), "y = Identity(h)", {"Mul": 2, "Add": 1}),
        ((4, 1, 1), "y = Max(c, h)", {"Mul": 2, "Add": 1, "Max": 1}),
    ],
)
def test_fold_takes_a_frozen_batch_norm_into_its_convolution(shape, more, left):
    text = f"""g (float[n, 4, 4, 4] x) => (float[n, 4, 4, 4] y) {{
        c = Conv<group=2>(x, w, b)  d = Mul(c, s)  e = Add(t, d)  h = Mul(t, e)  {more} }}"""
    source = graph(text, w=(4, 2, 1, 1), b=(4,), s=shape, t=shape)
    model, _ = rewritten(source, "fold", x=normal(2, 4, 4, 4))
    assert operators(model) == {"Conv": 1, **left}


def test_fold_keeps_what_depends_on_a_dynamic_axis():
    text = """g (float[n, m] x) => (float[n, m] y) {
        s = Shape<start=1>(x)  c = Cast<to=1>(s)  y = Div(x, c) }"""
    model, record = rewritten(graph(text), "fold", x=normal(4, 6))
    assert record["applied"] == 0
    np.testing.assert_allclose(outputs(model, x=np.ones((1, 10), "f"))[0], 0.1)


def test_a_mask_that_hides_nothing_and_its_guard_are_removed():
    mask = """shape = Shape(scaled)  m = Expand(yes, shape)
        bias = Where(m, zero, lowest)  masked = Add(scaled, bias)"""
    source = attention(mask, yes=np.array(True), lowest=np.float32(-np.inf))
    model, _ = rewritten(source, "clean_attention", x=X)
    assert not {"Where", "IsNaN", "Expand"} & set(operators(model))


@pytest.mark.parametrize(("start", "fill", "stays"), [(0, 1, False), (-1, 1, True), (0, 0, True)])
def test_a_mask_that_is_made_of_ones_and_positions_is_removed(start, fill, stays):
    mask = """size = Shape<start=3>(scaled)  ones = Expand(fill, wide)
        small = Resize(ones, , , size)  real = Cast<to=9>(small)  count = Squeeze(size)
        end = Add(count, start)  places = Range(start, end, one)  seen = Gather(real, places)
        inside = GreaterOrEqual(places, none)  m = And(inside, seen)
        bias = Where(m, zero, low)  masked = Add(scaled, bias)"""
    whole = {"start": np.array(start), "one": np.array(1), "none": np.array(0), "wide": ints(20)}
    source = attention(mask, fill=np.float32(fill), low=np.float32(-9), **whole)
    model, _ = rewritten(source, "clean_attention", x=X)
    assert ("Resize" in operators(model)) == stays


def test_a_real_mask_stays_and_so_does_a_guard_that_it_needs():
    model, record = rewritten(padded(-np.inf), "clean_attention", x=X, keep=KEEP)
    assert_declined(record, "whole row")
    assert operators(model)["Where"] == 2


def test_attention_is_fused_without_its_transposes():
    model, record = rewritten(attention(), *PREPARE, x=X)
    assert record["applied"] == 1
    assert not {"Softmax", "Transpose", "Reshape"} & set(operators(model))


def test_fused_attention_keeps_masked_tokens_masked():
    model, _ = rewritten(padded(-1e30), *PREPARE, x=X, keep=KEEP)
    assert operators(model)["Attention"] == 1


def test_a_key_that_two_masks_hide_stays_below_one_that_only_one_hides():
    masks = """m = Unsqueeze(keep, axes)  bias = Where(m, zero, lowest)  once = Add(scaled, bias)
        size = Shape<start=2>(scaled)  full = Expand(lowest, size)  later = Trilu(full, one)
        masked = Add(once, later)"""
    numbers = {"axes": ints(1, 2), "lowest": np.finfo("f").min, "one": np.int64(1)}
    source = attention(masks, extra=", bool[batch, tokens] keep", **numbers)
    # Without the NaN guard, which such masks would keep.
    next(n for n in source.graph.node if n.output == ["mixed"]).input[0] = "p"
    assert rewritten(source, *PREPARE, x=X, keep=RAGGED)[1]["applied"] == 1


def test_attention_is_not_fused_when_its_weights_are_an_output():
    source = attention()
    source.graph.output.append(onnx.helper.make_tensor_value_info("p", 1, [None] * 4))
    assert_declined(rewritten(source, *PREPARE, x=X)[1], "attention weights")


def test_attention_is_not_fused_when_heads_are_interleaved():
    source = attention(heads=ints(0, 0, 4, 2))
    for node in source.graph.node:
        if node.op_type == "Transpose" and node.output[0] != "rows":
            node.attribute[0].ints[:] = [0, 3, 2, 1] if node.output[0] == "kh" else [0, 3, 1, 2]
    assert_declined(rewritten(source, *PREPARE, x=X)[1], "plain split")


def patches(attributes="strides=[4, 2]", size="8, 6", end="y = Transpose<perm=[0, 2, 1]>(flat)"):
    text = f"""g (float[n, 3, {size}] x) => (float[n, ?, ?] y) {{
        c = Conv<{attributes}>(x, w, b)  flat = Reshape(c, shape)  {end} }}"""
    return graph(text, w=(5, 3, 4, 2), b=(5,), shape=ints(0, 5, -1))


def test_a_patch_convolution_becomes_a_product():
    model, _ = rewritten(patches(), "patch_product", x=normal(4, 3, 8, 6))
    assert operators(model) == {"Reshape": 2, "Transpose": 1, "MatMul": 1, "Add": 1}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"attributes": "strides=[4, 2], pads=[2, 1, 2, 1]"}, "padded"),
        ({"size": "height, width"}, "not fixed"),
        ({"end": "y = Relu(flat)"}, "as an image"),
    ],
)
def test_other_convolutions_stay(change, reason):
    assert_declined(rewritten(patches(**change), "patch_product", x=normal(4, 3, 8, 6))[1], reason)


@pytest.mark.parametrize("rows", [[0], [-1], [1, 0]])
def test_only_the_rows_that_are_read_are_computed(rows):
    source = attention(end=FIRST_TOKEN["end"], first=ints(*rows))
    model, _ = rewritten(source, *PREPARE, "read_rows", x=X)
    proto = as_proto(model)
    inner = next(node.output[0] for node in proto.graph.node if node.op_type == "Attention")
    proto.graph.output.append(onnx.ValueInfoProto(name=inner))
    assert outputs(proto, x=X)[1].shape == (5, len(rows), 8)


@pytest.mark.parametrize(("start", "applied"), [(-1, 1), (-2, 0)])
def test_a_slice_of_the_last_token_narrows_too(start, applied):
    end = "y = Slice(block, start, stop, axis)"
    source = attention(end=end, start=ints(start), stop=ints(2**63 - 1), axis=ints(1))
    assert rewritten(source, *PREPARE, "read_rows", x=X)[1]["applied"] == applied


def test_narrowed_rows_take_their_part_of_the_mask():
    _, record = rewritten(padded(-1e30, **FIRST_TOKEN), *PREPARE, "read_rows", x=X, keep=KEEP)
    assert record["applied"] == 1


@pytest.mark.parametrize(
    "end",
    [
        "s = Softmax<axis=1>(block)  y = Gather<axis=1>(s, first)",
        "a = Gather<axis=1>(block, first)  y = Add(a, block)",
    ],
)
def test_rows_that_matter_elsewhere_are_all_computed(end):
    _, record = rewritten(attention(end=end, first=ints(0)), "read_rows", x=X)
    assert_declined(record, "other rows")


def test_a_single_query_needs_no_keys_or_values():
    model, record = rewritten(attention(**FIRST_TOKEN), *PREPARE, "read_rows", "single_query", x=X)
    assert record["applied"] == 1
    assert "Attention" not in operators(model)


def test_a_single_query_over_few_or_masked_tokens_stays():
    steps = (*PREPARE, "read_rows", "single_query")
    assert_declined(rewritten(attention(**FIRST_TOKEN), *steps, x=X[:, :4])[1], "too few")
    assert_declined(rewritten(padded(-1e30, **FIRST_TOKEN), *steps, x=X, keep=KEEP)[1], "mask")


def test_projections_of_one_input_merge():
    model, _ = rewritten(attention(), "merge_projections", x=X)
    assert operators(model)["MatMul"] == operators(attention())["MatMul"] - 2


@pytest.mark.parametrize("second", ["b = MatMul(x, w)", "t = Transpose(w)  b = MatMul(x, t)"])
def test_a_shared_weight_is_not_copied_into_a_merge(second):
    text = f"""g (float[n, 4] x) => (float[n, 4] y) {{
        a = MatMul(x, u)  {second}  c = Mul(a, b)  y = MatMul(c, w) }}"""
    _, record = rewritten(graph(text, u=(4, 4), w=(4, 4)), "merge_projections", x=normal(2, 4))
    assert_declined(record, "shared")


SCALED = "g (float[n, 4] x) => (float[n, 4] y) {{ p = MatMul(x, w)  h = Add(p, b)  {} }}"


@pytest.mark.parametrize("end", ["y = Mul(s, h)", "m = Mul(h, s)  y = Add(m, x)"])
def test_a_scale_after_a_layer_goes_into_its_weights(end):
    source = graph(SCALED.format(end), w=(4, 4), b=(4,), s=(4,))
    model, record = rewritten(source, "layer_scale", x=normal(3, 4))
    assert (record["applied"], operators(model)["Mul"]) == (1, 0)


def test_a_scale_stays_where_the_unscaled_result_or_the_weight_is_used_again():
    for end, reasons in (("y = Add(m, h)", 0), ("y = MatMul(m, w)", 1)):
        source = graph(SCALED.format(f"m = Mul(h, s)  {end}"), w=(4, 4), b=(4,), s=(4,))
        _, record = rewritten(source, "layer_scale", x=normal(3, 4))
        assert (record["applied"], len(record["declined"])) == (0, reasons)


def test_a_rewrite_that_changes_the_numbers_is_undone():
    def wrong(model, probes):
        last = model.graph.outputs[0].producer()
        replace(last.outputs[0], Builder(last).op("Mul", last.inputs[0], np.float32(1.001)))
        return Outcome(applied=1)

    rewriter = Rewriter(ir.from_proto(attention()), {"x": (12, 8)})
    assert_declined(
        vars(rewriter.attempt(SimpleNamespace(**vars(Rewrite("wrong")), apply=wrong))),
        "changed the outputs",
    )
    np.testing.assert_array_equal(outputs(rewriter.model, x=X), outputs(attention(), x=X))


# Left padding, holes, a fully masked sample, and right padding.
RAGGED = np.array(
    [
        [*map(int, row)]
        for row in ("000111111111", "110101101000", "0" * 12, "1" * 12, "100000000000")
    ],
    bool,
)


@pytest.mark.parametrize("steps", [(), PREPARE], ids=["plain", "fused"])
@pytest.mark.parametrize("lowest", [-1e4, np.finfo(np.float32).min])
def test_removing_padding_keeps_the_first_token_exact(steps, lowest):
    source = padded(lowest, **FIRST_TOKEN)
    model, record = rewritten(source, *steps, "remove_padding", x=X, keep=RAGGED)
    assert record["applied"] == 1
    proto = as_proto(model)
    packed = next(node.output[0] for node in proto.graph.node if node.op_type == "Gelu")
    proto.graph.output.append(onnx.ValueInfoProto(name=packed))
    # The real tokens, one masked first token, and the fully masked sample.
    assert outputs(proto, x=X, keep=RAGGED)[1].shape == (RAGGED.sum() + 1 + 12, 8)


def test_without_padding_a_padded_position_repeats_the_token_before_it():
    source = padded(-1e30)
    rewriter = Rewriter(ir.from_proto(source), {"x": (12, 8), "keep": (12,)})
    assert vars(rewriter.attempt(REMOVE_PADDING))["applied"] == 1
    before, after = (outputs(model, x=X, keep=RAGGED)[0] for model in (source, rewriter.model))
    np.testing.assert_allclose(after[RAGGED], before[RAGGED], atol=1e-5)
    np.testing.assert_array_equal(after[1, 9:], after[1, [8, 8, 8]])


def test_masked_pooling_still_skips_the_padding():
    end = """real = Cast<to=1>(keep)  column = Unsqueeze(real, last)
        kept = Mul(block, column)  y = ReduceSum(kept, first)"""
    source = padded(-1e30, end=end, last=ints(2), first=ints(1))
    assert rewritten(source, "remove_padding", x=X, keep=RAGGED)[1]["applied"] == 1


def test_padding_stays_when_an_output_depends_on_it():
    source = padded(-1e30, end="y = ReduceMean(block, first)", first=ints(1))
    rewriter = Rewriter(ir.from_proto(source), {"x": (12, 8), "keep": (12,)})
    assert_declined(vars(rewriter.attempt(REMOVE_PADDING)), "changed the outputs")


def cross_attention(lengths, queries="Identity(x)", kv_heads=2, mask=""):
    """Queries from ``x`` over the keys of ``memory``, which ``keep`` masks if it is asked to."""
    source, target = lengths
    text = f"""g (float[n, {target}, 8] x, float[n, {source}, 8] memory, bool[n, {source}] keep)
        => (float[n, ?, 8] y) {{
        q = {queries}  k = MatMul(memory, wk)  v = MatMul(memory, wv)
        row = Unsqueeze(keep, axes)  m = Expand(row, square)
        a = Attention<q_num_heads=2, kv_num_heads={kv_heads}, scale=0.5>(q, k, v {mask})
        y = MatMul(a, wo) }}"""
    weights = {"wk": (8, 4 * kv_heads), "wv": (8, 4 * kv_heads), "wo": (8, 8)}
    return graph(text, 23, axes=ints(1, 2), square=ints(12, 12), **weights)


def test_a_decoder_as_long_as_the_mask_keeps_all_its_tokens():
    source = cross_attention((12, 12), "MatMul(x, wo)", mask=", m")
    assert rewritten(source, "remove_padding", x=X, memory=-X, keep=RAGGED)[1]["applied"] == 1


def test_a_dynamic_length_that_is_one_in_the_sample_is_no_single_query():
    inputs = {"x": X[:, :1], "memory": X, "keep": KEEP}
    assert rewritten(cross_attention(("s", 1)), "single_query", **inputs)[1]["applied"] == 1
    assert rewritten(cross_attention(("s", "t")), "single_query", **inputs)[1]["applied"] == 0


def test_a_single_query_over_grouped_heads_stays():
    source = cross_attention(("s", 1), kv_heads=1)
    _, record = rewritten(source, "single_query", x=X[:, :1], memory=X, keep=KEEP)
    assert_declined(record, "grouped heads")


@pytest.mark.parametrize(
    ("batch", "tokens", "reason"), [(1, 12, "changed the outputs"), (3, 1, "has padding")]
)
def test_padding_is_verified_at_fixed_shapes_too(batch, tokens, reason):
    source = padded(-1e30, end="y = ReduceMean(block, first)", first=ints(1))
    for value in source.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, (batch, tokens), strict=False):
            axis.dim_value = size
    rewriter = Rewriter(ir.from_proto(source), {"x": (tokens, 8), "keep": (tokens,)})
    assert_declined(vars(rewriter.attempt(REMOVE_PADDING)), reason)


def test_a_window_that_holds_every_probed_key_is_not_dropped():
    source = attention(start=ints(-20), stop=ints(2**62), keys=ints(1))
    for name in ("k", "v"):
        at, reshape = next(x for x in enumerate(source.graph.node) if x[1].output == [f"{name}1"])
        reshape.input[0] = f"recent_{name}"
        window = onnx.helper.make_node("Slice", [name, "start", "stop", "keys"], reshape.input[:1])
        source.graph.node.insert(at, window)
    model, record = rewritten(source, *PREPARE, x=X)
    assert record["applied"] == 1
    longer = normal(2, 30, 8)
    np.testing.assert_allclose(outputs(model, x=longer), outputs(source, x=longer), atol=1e-5)


@cache
def exported_bags():
    """One export has an output for each way of pooling: sum, mean and maximum."""
    import torch

    class Bags(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = torch.nn.ModuleList(
                torch.nn.EmbeddingBag(20, 8, include_last_offset=True, mode=mode)
                for mode in ("sum", "mean", "max")
            )

        def forward(self, ids_values, ids_lengths):
            offsets = torch.nn.functional.pad(ids_lengths[0].cumsum(0), (1, 0))
            return [table(ids_values, offsets) for table in self.tables]

    free = torch.export.Dim.DYNAMIC
    example = (torch.arange(5), torch.tensor([[2, 3]]))
    program = torch.onnx.export(Bags().eval(), example, dynamic_shapes=({0: free}, {1: free}))
    return program.model_proto


def bags(mode):
    model, index = deepcopy(exported_bags()), ("sum", "mean", "max").index(mode)
    del model.graph.output[index + 1 :], model.graph.output[:index]
    return model


BAGS = {"ids_values": ints(19, 0, 3, 3, 7, 1), "ids_lengths": ints(0, 4, 0, 0, 1, 1, 0)[None]}


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_are_pooled_without_a_loop_and_reject_foreign_ids(mode):
    model, _ = rewritten(bags(mode), "embedding_bags", **BAGS)
    assert "Loop" not in operators(model)
    nothing = outputs(model, ids_values=ints(), ids_lengths=ints(0, 0)[None])[0]
    np.testing.assert_array_equal(nothing, np.zeros((2, 8)))
    for foreign in (-1, 20):
        with pytest.raises(Exception, match="out of"):
            outputs(model, ids_values=ints(foreign), ids_lengths=ints(1)[None])


def test_bags_pooled_by_maximum_keep_their_loop():
    assert_declined(rewritten(bags("max"), "embedding_bags", **BAGS)[1], "sum or mean")


@pytest.mark.parametrize(
    ("computed", "folds"),
    [
        ("norm = ReduceL2(v, axes)  unit = Div(v, norm)  w = Mul(unit, gain)", True),
        ("w = MatMul(down, up)", False),
    ],
)
def test_a_computed_weight_is_stored_unless_that_enlarges_it(computed, folds):
    text = f"g (float[n, 600] x) => (float[n, 600] y) {{ {computed}  y = MatMul(x, w) }}"
    source = graph(text, v=(600, 600), axes=ints(0), gain=(600,), down=(600, 2), up=(2, 600))
    model, _ = rewritten(source, "fold", x=normal(3, 600))
    assert (operators(model) == {"MatMul": 1}) == folds


def test_a_rewrite_that_is_right_only_for_short_inputs_is_undone(tmp_path, monkeypatch):
    def drop_window(model, probes):
        (window,) = (node for node in model.graph if node.op_type == "Slice")
        replace(window.outputs[0], window.inputs[0])
        return Outcome(applied=1)

    rewrite = SimpleNamespace(**vars(Rewrite("fold")), apply=drop_window)
    monkeypatch.setattr("pipeline.passes.optimize.Optimize.rewrites", [rewrite])
    text = """g (float[n, t] x) => (float[n, 1] y) {
        head = Slice(x, start, end, axes)  y = ReduceSum(head, axes) }"""
    onnx.save(graph(text, start=ints(0), end=ints(64), axes=ints(1)), tmp_path / "in.onnx")
    result = optimize(tmp_path / "in.onnx", Optimize(), {"x": (10,)}, tmp_path / "out.onnx")
    assert_declined(vars(result.rewrites[0]), "changed the outputs")
    assert operators(onnx.load(tmp_path / "out.onnx"))["Slice"] == 1


def test_a_model_that_rejects_synthetic_inputs_is_left_as_it_is(tmp_path):
    text = (
        "g (float[n, 4] x, int64[n, 1] k) => (float[?, ?] y) { s = Sub(k, two)  r = Reshape(s, one)"
    )
    source = graph(text + "  y, at = TopK(x, r) }", two=ints(2), one=ints(1))
    onnx.save(source, tmp_path / "in.onnx")
    paths = tmp_path / "in.onnx", tmp_path / "out.onnx"
    result = optimize(paths[0], Optimize(), {"x": (4,), "k": (1,)}, paths[1])
    assert "synthetic inputs" in result.declined
    assert operators(onnx.load(paths[1])) == operators(source)
    known = [{"x": normal(1, 4), "k": np.array([[3]])}]
    assert not optimize(paths[0], Optimize(), {"x": (4,), "k": (1,)}, paths[1], known).declined


def frames(first="", second="", between="b = Gelu(a)", taps=3):
    text = f"""g (float[n, 64, t] x) => (float[n, ?, 64] y) {{
        start = Gelu(x)  a = Conv{first}(start, w, bias)  {between}
        c = Conv{second}(b, v)  d = Gelu(c)  y = Transpose<perm=[0, 2, 1]>(d)
    }}"""
    numbers = {"half": np.float32(0.5), "one": np.float32(1), "root": np.float32(2**0.5)}
    return graph(text, w=(64, 64, taps), v=(64, 64, 2), bias=(64,), **numbers)


@pytest.mark.parametrize(
    "model",
    [
        frames("<strides=[2]>", "<strides=[2]>"),
        frames("<pads=[2, 1], dilations=[2]>", "<strides=[3]>"),
        frames(
            between="e = Div(a, root) f = Erf(e) g = Add(f, one) h = Mul(a, g) b = Mul(h, half)"
        ),
    ],
)
def test_convolutions_between_gelus_become_products_with_one_transpose(model):
    result, record = rewritten(model, "frame_product", x=normal(2, 64, 23))
    assert (record["applied"], operators(result)["Conv"], operators(result)["Transpose"]) == (
        2,
        0,
        1,
    )
    other = {"x": normal(1, 64, 40)}
    np.testing.assert_allclose(outputs(result, **other), outputs(model, **other), atol=1e-4)


@pytest.mark.parametrize(("activation", "applied"), [("Gelu", 1), ("Relu", 0)])
def test_the_first_convolution_becomes_a_product_before_a_gelu(activation, applied):
    text = f"""g (float[n, 64, t] x) => (float[n, 64, t] y) {{
        a = Conv<pads=[1, 1]>(x, w)  y = {activation}(a) }}"""
    _, record = rewritten(graph(text, w=(64, 64, 3)), "frame_product", x=normal(2, 64, 23))
    assert record["applied"] == applied


def test_a_convolution_stays_after_a_relu_or_where_its_windows_overlap_much():
    model = frames(between="b = Relu(a)", taps=7)
    _, record = rewritten(model, "frame_product", x=normal(2, 64, 23))
    assert_declined(record, "overlap")


def flattened(after="Shape(x)", options=""):
    text = f"""g (float[batch, tokens, 8] x) => (float[?, ?, 8] y) {{
        n = LayerNormalization(x, gain)  shape = Shape(x)  same = Reshape(n, shape)
        flat = Reshape(same, rows)  product = Gemm{options}(flat, w, b)
        wanted = {after}  y = Reshape(product, wanted)
    }}"""
    return graph(text, w=(8, 8), b=(8,), gain=(8,), rows=ints(-1, 8), one=ints(1, -1, 8))


@pytest.mark.parametrize("options", ["", "<transB=1>"])
def test_unflatten(options):
    model, _ = rewritten(flattened(options=options), "unflatten", x=normal(2, 5, 8))
    assert operators(model)["MatMul"] == 1 and not operators(model).keys() & {"Reshape", "Gemm"}


def test_unflatten_declines_where_the_rows_are_regrouped():
    _, record = rewritten(flattened("Identity(one)"), "unflatten", x=normal(2, 5, 8))
    assert_declined(record, "grouped in another way")


@pytest.mark.parametrize(
    ("axes", "keeps", "applied"), [((2, 3), 1, 1), ((-1, -2), 0, 1), ((1,), 1, 0)]
)
def test_global_pooling_is_for_a_mean_over_the_whole_image(axes, keeps, applied):
    text = f"""g (float[n, 4, 6, 6] x) => (float[n, ?] y) {{
        c = Conv(x, w)  mean = ReduceMean<keepdims={keeps}>(c, axes)  y = Flatten(mean)
    }}"""
    source = graph(text, w=(4, 4, 3, 3), axes=ints(*axes))
    model, _ = rewritten(source, "global_pooling", x=normal(2, 4, 6, 6))
    assert operators(model)["GlobalAveragePool"] == applied


def indexed(condition="GreaterOrEqual(queries, none)", keys="Squeeze(length)"):
    """The mask as transformers exports it."""
    mask = f"""size = Shape<end=1>(keep)  length = Shape<start=1>(keep)
        b = Squeeze(size)  t = Squeeze(length)  last = {keys}
        r0 = Range(none, b, one)  r1 = Range(none, t, one)  r2 = Range(none, last, one)
        samples = Unsqueeze(r0, at0)  queries = Unsqueeze(r1, at2)  keys = Unsqueeze(r2, at3)
        pairs = Max(samples, keys)  shape = Shape(pairs)
        i0 = Expand(samples, shape)  i1 = Expand(keys, shape)
        j0 = Unsqueeze(i0, end_axis)  j1 = Unsqueeze(i1, end_axis)  index = Concat<axis=-1>(j0, j1)
        real = GatherND(keep, index)  allowed = {condition}  m = And(allowed, real)
        bias = Where(m, zero, lowest)  masked = Add(scaled, bias)"""
    axes = {"at0": ints(1, 2, 3), "at2": ints(0, 1, 3), "at3": ints(0, 1, 2), "end_axis": ints(-1)}
    numbers = {"none": np.int64(0), "one": np.int64(1), "lowest": np.float32(-1e9)}
    return attention(mask, extra=", bool[batch, tokens] keep", **axes, **numbers)


def test_a_padding_mask_is_broadcast_and_not_indexed():
    holes = KEEP & (np.arange(12) % 3 > 0)
    model, record = rewritten(indexed(), "broadcast_mask", x=X, keep=holes)
    assert record["applied"] == 1
    assert not operators(model).keys() & {"Range", "GatherND", "And"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"condition": "GreaterOrEqual(queries, keys)"}, "more than the padding"),
        ({"keys": "Identity(one)"}, "once at each"),
    ],
    ids=["causal", "first key"],
)
def test_any_other_mask_stays(change, reason):
    assert_declined(rewritten(indexed(**change), "broadcast_mask", x=X, keep=KEEP)[1], reason)
