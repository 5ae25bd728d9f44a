"""The float16 pass. ONNX's reference evaluator stands in for a GPU: it really computes in fp16."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline import PipelineError
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.passes.float16 import Float16
from pipeline.passes.float16.apply import float16
from pipeline.sessions import session_for
from pipeline_runtime.batching import Batch
from tests.graphs import graph, ints, normal, operators, outputs, snr_db

HALF = onnx.TensorProto.FLOAT16
LAYERS = """g (float[n, 16] x) => (float[n, 16] y) {
    [encoder_first] a = MatMul(x, w)  [squash] b = Tanh(a)  [last] y = MatMul(b, v)
}"""


@pytest.fixture
def halve(tmp_path):
    def halve(model, inputs, **options):
        """The converted model, and why each node that stayed in float32 did."""
        onnx.save(model, tmp_path / "source.onnx")
        count = len(next(iter(inputs.values())))
        samples = ({name: x[i : i + 1] for name, x in inputs.items()} for i in range(count))
        write_batches(tmp_path, (Batch(sample, [None]) for sample in samples))
        data, target = Data(Store(tmp_path)), tmp_path / "half.onnx"
        details = float16(tmp_path / "source.onnx", Float16(**options), data, target).model_dump(
            exclude_unset=True
        )
        onnx.checker.check_model(target, full_check=True)
        session_for(target).run(inputs)
        reasons = details["left_in_float"].items()
        return onnx.load(target), {name: why for why, names in reasons for name in names}

    return halve


def in_real_fp16(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)[0]


def assert_close(source, result, inputs):
    assert snr_db(outputs(source, **inputs)[0], in_real_fp16(result, inputs) + 1e-12) > 45


def test_plain_layers_become_half_between_two_casts(halve):
    source, inputs = graph(LAYERS, w=(16, 16), v=(16, 16)), {"x": normal(8, 16)}
    result, kept = halve(source, inputs)
    assert not kept
    assert operators(result)["Cast"] == 2
    assert {weight.data_type for weight in result.graph.initializer} == {HALF}
    assert (result.graph.input, result.graph.output) == (source.graph.input, source.graph.output)
    assert_close(source, result, inputs)


@pytest.mark.parametrize("keep_float", [(), ("encoder_first", "last")])
def test_inputs_and_outputs_can_be_half_too(halve, tmp_path, keep_float):
    source, inputs = graph(LAYERS, w=(16, 16), v=(16, 16)), {"x": normal(8, 16)}
    result, _ = halve(source, inputs, keep_io_types=False, keep_float=keep_float)
    ends = [
        (v.name, v.type.tensor_type.elem_type) for v in (*result.graph.input, *result.graph.output)
    ]
    assert ends == [("x", HALF), ("y", HALF)]
    assert operators(result)["Cast"] == (4 if keep_float else 0)
    actual = session_for(tmp_path / "half.onnx").run(inputs)["y"]
    assert actual.dtype == np.float32
    assert snr_db(outputs(source, **inputs)[0], actual) > 45
    with pytest.raises(PipelineError, match="'x' reaches"):
        halve(source, {"x": inputs["x"] * 1e5}, keep_io_types=False)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("last", {"last"}), ("encoder*", {"encoder_first"}), ("MatMul", {"encoder_first", "last"})],
)
def test_the_recipe_keeps_nodes_in_float(halve, pattern, names):
    source, inputs = graph(LAYERS, w=(16, 16), v=(16, 16)), {"x": normal(8, 16)}
    assert set(halve(source, inputs, keep_float=[pattern])[1]) == names
    with pytest.raises(PipelineError, match="Did you mean 'squash'"):
        halve(source, inputs, keep_float=["sqash"])


def test_one_large_sample_keeps_the_nodes_that_it_overflows(halve):
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        [grow] a = Mul(x, large)  [shrink] b = Div(a, large)  [last] y = MatMul(b, w)
    }"""
    source, inputs = graph(text, large=np.float32(1000), w=(16, 16)), {"x": normal(8, 16)}
    careless, kept = halve(source, inputs)
    assert not kept
    inputs["x"][5] *= 100
    with np.errstate(all="ignore"):
        assert not np.isfinite(in_real_fp16(careless, inputs)).all()
    result, kept = halve(source, inputs)
    assert set(kept) == {"grow", "shrink"}
    assert_close(source, result, inputs)


@pytest.mark.parametrize(
    ("body", "scale", "unsafe"),
    [
        ("[norm] b = LayerNormalization(x, ones)", 500, {"norm"}),
        ("[norm] b = LayerNormalization(x, ones)", 1, set()),
        ("[sum] m = ReduceMean(x, last)  b = Sub(x, m)", 3000, {"sum"}),
        (
            """[square] s = Mul(x, x)  [mean] m = ReduceMean(s, last)  [guard] g = Add(m, tiny)
            [root] r = Sqrt(g)  [divide] b = Div(x, r)""",
            500,
            {"square", "mean", "guard", "root", "divide"},
        ),
        (
            """[length] m = ReduceL2(x, last)  [guard] g = Max(m, tiny)  s = Shape(x)
            [spread] r = Expand(g, s)  [divide] b = Div(x, r)""",
            1,
            {"length", "guard", "spread", "divide"},
        ),
        ("[down] a = Mul(x, tiny)  [up] b = Div(a, tiny)", 1, {"down", "up"}),
        (
            """[scale] a = Mul(x, ones)  i = Cast<to = 7>(a)  b = Cast<to = 1>(i)""",
            3000,
            {"scale"},
        ),
    ],
)
def test_unsafe_nodes_stay_in_float(halve, body, scale, unsafe):
    text = f"g (float[n, 64] x) => (float[n, 8] y) {{ {body}  y = MatMul(b, w) }}"
    constants = {"ones": np.ones(64, "f"), "last": ints(-1), "tiny": np.float32(1e-12)}
    source, inputs = graph(text, w=(64, 8), **constants), {"x": normal(8, 64) * scale}
    inputs["x"][0] = 0
    result, kept = halve(source, inputs)
    assert set(kept) == unsafe
    assert_close(source, result, inputs)


ATTENTION = """g (float[n, 6, 16] x, bool[n, 1, 6, 6] real) => (float[n, 6, 16] y) {
    [mask] m = Where(real, zero, lowest)
    [attend] y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, m)
}"""


def masked(scale=1.0):
    constants = {"zero": np.float32(0), "lowest": np.finfo("f").min}
    source = graph(ATTENTION, opset=23, **constants)
    source.ir_version = 11
    real = np.broadcast_to(np.arange(6) < 4, (4, 1, 6, 6)).copy()
    return source, {"x": normal(4, 6, 16) * np.float32(scale), "real": real}


def test_a_mask_is_shrunk_so_that_attention_can_be_half(halve):
    source, inputs = masked()
    result, kept = halve(source, inputs)
    assert not kept
    assert_close(source, result, inputs)
    other = {**inputs, "x": inputs["x"].copy()}
    other["x"][:, 4:] += 3
    np.testing.assert_array_equal(*(in_real_fp16(result, x)[:, :4] for x in (inputs, other)))


def test_scores_that_no_tensor_shows_keep_attention_in_float(halve):
    source, inputs = masked(scale=100)
    inputs["real"][:] = True
    assert "attention scores" in halve(source, inputs)[1]["attend"]


def test_a_mask_is_left_alone_where_a_smaller_one_would_not_hide_its_tokens(halve):
    source, inputs = masked(scale=300)
    result, kept = halve(source, inputs)
    assert set(kept) == {"mask", "attend"}
    np.testing.assert_array_equal(outputs(result, **inputs), outputs(source, **inputs))


def test_subgraphs_scales_and_qdq_layers_keep_their_types(halve):
    text = """g (float[n, 1, 4, 4] x) => (float[n, 1, 8, 8] y, float[n, 1, 8, 8] large) {
        [resize] large = Resize<mode = "nearest">(x, , scales)
        [choose] a = If(yes) <
            then_branch = t () => (float[n, 1, 8, 8] p) { p = Neg(large) },
            else_branch = e () => (float[n, 1, 8, 8] q) { q = Abs(large) }
        >
        [load] w = DequantizeLinear(stored, step)  [layer] y = MatMul(a, w)
    }"""
    constants = {"scales": np.array([1, 1, 2, 2], "f"), "yes": np.array(True)}
    source = graph(text, stored=np.eye(8, dtype=np.int8), step=np.float32(2), **constants)
    inputs = {"x": normal(3, 1, 4, 4)}
    result, kept = halve(source, inputs)
    assert set(kept) == {"choose", "load", "layer"}
    assert_close(source, result, inputs)
