"""Four bits, scales for each block, and the rotation, on small graphs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.core.quant_spec import QuantSpec
from pipeline.graph.probe import run_probes
from pipeline.passes.quantize import Quantize, QuantizeResult
from pipeline.passes.quantize.algorithms.range_search import block_scales
from pipeline.passes.quantize.algorithms.rotation import rotate_stream
from pipeline.passes.quantize.algorithms.rounding import minmax_scales, round_to_nearest, spread
from pipeline.passes.quantize.mixed_precision import neediest
from pipeline.targets import TARGETS
from tests.graphs import graph, normal, operators, outputs, snr_db
from tests.quantizing import fidelity, quantized, stored_bytes  # noqa: F401

WIDTH, LAYERS = 64, 5
# A few channels are far larger than the rest, as in a trained transformer.
SPIKES = np.where(np.arange(WIDTH) % 32 == 3, 12, 1).astype(np.float32)
ROWS, UNSEEN = normal(32, 24, WIDTH) * SPIKES, normal(4, 24, WIDTH, seed=2) * SPIKES


def stack(norm="LayerNormalization", post_norm=False, end="y = Identity(z)", **changed):
    """Gated blocks on a residual stream, and a last normalization."""
    lines, weights = ["s0 = Add(x, position)"], {"position": (WIDTH,)}
    for i in range(LAYERS + 1):
        offset = f", b{i}" * (norm == "LayerNormalization")
        lines.append(f"{'z' if i == LAYERS else f'n{i}'} = {norm}(s{i}, g{i}{offset})")
        weights |= {f"g{i}": 1 + normal(WIDTH, seed=i) / 4, f"b{i}": (WIDTH,)}
    for i in range(LAYERS):
        block = f"""[gate{i}] a{i} = MatMul(n{i}, u{i})  t{i} = Tanh(a{i})
            [up{i}] c{i} = MatMul(n{i}, v{i})  m{i} = Mul(t{i}, c{i})
            [down{i}] d{i} = MatMul(m{i}, w{i})  e{i} = Add(d{i}, o{i})
            s{i + 1} = Add({"n" if post_norm else "s"}{i}, e{i})"""
        lines[i + 1] += f"\n{block}"
        weights |= {f"{name}{i}": (WIDTH, WIDTH) for name in "uvw"} | {f"o{i}": (WIDTH,)}
    shape = f"float[n, t, {WIDTH}]"
    body = "\n".join([*lines, end])
    model = graph(f"g ({shape} x) => ({shape} y) {{ {body} }}", 23, **weights | changed)
    model.ir_version = 11
    return model


def rotated(source):
    model = ir.from_proto(source)
    return rotate_stream(model, *run_probes(model, [{"x": ROWS[:1]}])), model


@pytest.mark.parametrize("norm", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize(
    ("end", "matmuls"),
    [("y = MatMul(z, head)", 1), ("y = Identity(z)", 2), ("r = Relu(s2)  y = MatMul(r, head)", 2)],
)
def test_a_rotation_changes_no_output(norm, end, matmuls):
    source = stack(norm, end=end, head=(WIDTH, WIDTH))
    source = ir.to_proto(ir.passes.common.RemoveUnusedNodesPass()(ir.from_proto(source)).model)
    before, (expected,) = operators(source)["MatMul"], outputs(source, x=UNSEEN)
    is_done, model = rotated(source)
    assert is_done == ("s2" not in end) and operators(model)["MatMul"] == before + is_done * matmuls
    assert snr_db(expected, outputs(model, x=UNSEEN)[0] + 1e-9) > 90


def test_a_rotation_declines_where_each_norm_feeds_the_stream():
    is_done, model = rotated(source := stack(post_norm=True))
    assert not is_done and operators(model) == operators(source)


def test_four_bits(quantized):  # noqa: F811
    source = stack(end="[head] y = MatMul(z, head)", head=(WIDTH, WIDTH))
    model, details = quantized(source, [ROWS], bits=4)
    plain, _ = quantized(source, mode="dynamic", bits=4)
    assert fidelity(source, model, UNSEEN) > fidelity(source, plain, UNSEEN) + 2 > 20
    types = {layer["name"]: layer["weight_type"] for layer in details["layers"]}
    assert types.pop("head") == "uint8" and [*types.values()].count("uint4") >= 0.75 * len(types)
    assert stored_bytes(plain) < 0.21 * stored_bytes(source)
    result = QuantizeResult(**details)
    steps = dict(result.steps())
    assert result.precision("fp32") == "int4" and "per-block" in steps["int4"]
    assert steps["rotation"].endswith(f"{LAYERS + 1} normalizations")
    (one,), (all_,) = outputs(model, x=UNSEEN[:1]), outputs(model, x=UNSEEN)
    assert snr_db(one + 1e-9, all_[:1]) > 60


def test_the_layer_that_does_most_harm_keeps_eight_bits(quantized):  # noqa: F811
    source = stack(**{f"w{i}": normal(WIDTH, WIDTH, seed=i) / 999 for i in (0, 1, 2, 4)})
    _, details = quantized(source, [ROWS], bits=4)
    wide = {layer["name"] for layer in details["layers"] if layer["weight_type"] == "uint8"}
    assert wide == {"gate3", "up3", "down3"}


def test_eight_bits_go_by_harm_for_each_weight():
    sizes = {"huge": 50, "small": 2, "middle": 10, **dict.fromkeys("abcd", 10)}
    assert neediest({name: size * 1.0 for name, size in sizes.items()}, sizes) == []
    harms = {"huge": 9000, "small": 2000, "middle": 9000, **dict.fromkeys("abcd", 1)}
    assert neediest(harms, sizes) == ["small", "middle"]


def test_block_scales_use_all_sixteen_levels():
    spec, matrix = QuantSpec(4, granularity="block", block_size=32), normal(1, 64, 40)
    matrix[0, :32, 0] = 0

    def restored(scales):
        return round_to_nearest(matrix, scales, spec) * spread(scales, 64)

    scales = block_scales(matrix, spec, None)
    assert len(np.unique(round_to_nearest(matrix, scales, spec))) == 16
    assert (scales == scales.astype(np.float16)).all()
    plain = snr_db(matrix, restored(minmax_scales(matrix, spec)))
    assert snr_db(matrix, restored(scales)) > plain + 1


def test_a_recipe_can_ask_for_blocks(quantized):  # noqa: F811
    source = stack()
    model, details = quantized(source, [ROWS], activations={"down*": "per_block"})
    assert operators(model)["MatMulNBits"] == LAYERS and fidelity(source, model, UNSEEN) > 30
    assert not details["rotated_norms"]


def test_smoothing_passes_through_a_gate(quantized):  # noqa: F811
    uneven = np.geomspace(1 / 30, 30, WIDTH, dtype=np.float32)
    source = stack(v0=normal(WIDTH, WIDTH) * uneven / 8, w0=normal(WIDTH, WIDTH) / uneven[:, None])
    model, details = quantized(source, [ROWS], mode="static")
    assert next(x for x in details["layers"] if x["name"] == "down0")["smoothed"]
    assert operators(model)["Mul"] == LAYERS and fidelity(source, model, UNSEEN) > 25


def test_a_width_without_blocks_gets_int8(quantized):  # noqa: F811
    text = (
        "g (float[n, 24] x) => (float[n, 24] y) { a = MatMul(x, u)  b = MatMul(a, v) y = Relu(b) }"
    )
    _, details = quantized(graph(text, u=(24, 48), v=(48, 24)), [normal(600, 24)], bits=4)
    assert [layer["weight_type"] for layer in details["layers"]] == ["int8", "uint4"]


def test_four_bits_for_other_targets(quantized):  # noqa: F811
    source = stack()
    model, _ = quantized(source, [ROWS], bits=4, target="cuda")
    nodes = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    assert {onnx.helper.get_node_attr_value(node, "bits") for node in nodes} >= {4}
    assert {len(node.input) for node in nodes} == {3} and fidelity(source, model, UNSEEN) > 20
    form, (warning,) = Quantize(bits=4).for_target(TARGETS["tensorrt"])
    assert form.bits == 8 and "bits" in warning


@pytest.mark.parametrize("other", [{"mode": "static"}, {"per_channel": False}, {"symmetric": True}])
def test_four_bits_refuse_other_forms(other):
    with pytest.raises(ValueError, match="cannot go with bits: 4"):
        Quantize(bits=4, **other)


def test_a_tied_head_loses_its_inputs_mean(quantized):  # noqa: F811
    """As in GPT-2, two channels hold a huge constant, which the softmax never sees."""
    text = """g (int64[n, t] x) => (float[n, t, 200] y) {
        e = Gather(table, x)  z = LayerNormalization(e, gain, offset)
        turned = Transpose(table)  y = MatMul(z, turned) }"""
    table, ids = normal(200, WIDTH), np.arange(600).reshape(4, -1) % 200
    weights = {"gain": np.ones(WIDTH, "f"), "offset": (SPIKES - 1) * 20}
    source = graph(text, table=table, **weights)
    model, _ = quantized(source, [ids], bits=4)
    (exact,), (rounded,) = outputs(source, x=ids), outputs(model, x=ids)
    mean = exact.mean(axis=(0, 1))
    assert snr_db(exact - mean, rounded - mean) > 35 and stored_bytes(model) < 2 * table.size
