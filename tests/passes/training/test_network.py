"""An ONNX graph in torch gives what ONNX Runtime gives, and gradients where it can."""

import numpy as np
import onnx
import pytest
import torch

from pipeline.graph.files import from_proto
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.training.network import Network
from pipeline.passes.training.operators import OPERATORS
from tests.graphs import graph, ints, normal, outputs

CPU = torch.device("cpu")
X = normal(2, 4, 6, 6)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{"kernel": (4, 2, 3, 3), "four": (4,), "six": (6,), "matrix": (6, 6), "table": (48, 6)},
    **{"positive": 1 + normal(4) ** 2, "half": np.float32(0.5), "two": np.float32(2)},
    **{"one": ints(1), "last": ints(-1), "ends": ints(0, -1), "far": ints(2**62, -2)},
    **{"parts": ints(1, 3), "pads": ints(0, 0, 1, 2, 0, 1, 0, 3), "flat": ints(-1, 6)},
    **{"tokens": ints(0, -1, 6), "wider": ints(3, 1, 1, 1, 1), "mask": (24, 24)},
    **{"picks": RANDOM.integers(-6, 6, (2, 4, 6, 2)), "zero": np.uint8(100)},
    **{
        "bias": (6,),
        "scale": np.float32(0.01),
        "zeros": np.int8([0, 1, 2, 3]),
        "scales": np.float32([0.1] * 6),
    },
    **{"levels": RANDOM.integers(-60, 60, (6, 6), np.int8), "steps": ints(2, 1)},
    **{"blocks": RANDOM.integers(0, 256, (6, 1, 8), np.uint8)},
}
UNARY = (
    *("Neg", "Abs", "Reciprocal", "Exp", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu"),
    *('Gelu<approximate="tanh">', "Elu", "LeakyRelu<alpha=0.2>", "Softplus", "Mish", "HardSwish"),
    *("HardSigmoid", "Softmax<axis=1>", "LogSoftmax", "GlobalAveragePool", "LpNormalization"),
    *("Identity", "Cast<to=1>", "Flatten<axis=3>", "Transpose", "Transpose<perm=[0,2,3,1]>"),
    *("ReduceSum", "com.microsoft.QuickGelu", "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>"),
    "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>",
    "MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>",
)
BODIES = [
    *(f"y = {name}(x)" for name in UNARY),
    *(f"y = {name}(x, six)" for name in ("Add", "Sub", "Mul", "Div", "Sum", "Min", "Max", "PRelu")),
    *(f"y = Reduce{name}<keepdims=0>(x, ends)" for name in ("Sum", "Mean", "Max", "L2")),
    "a = Pow(x, two)  b = Sqrt(a)  y = Log(b)",
    "a = Greater(x, half)  y = Where(a, shifted, six)",
    "y = Clip(x, , half)",
    "y = MatMul(x, matrix)",
    'y = Einsum<equation="abcd,de->aecb">(x, matrix)',
    "a = Reshape(x, flat)  y = Gemm<transA=1, alpha=2.0, beta=0.5>(a, table, six)",
    "a = Reshape(x, tokens)  y = Attention<q_num_heads=2, kv_num_heads=2>(a, a, a, mask)",
    "y = Conv<group=2, strides=[2,1], pads=[0,1,2,1], dilations=[1,2]>(x, kernel, four)",
    "y = LayerNormalization<epsilon=0.1>(x, six, six)",
    "y = RMSNormalization(x, six)",
    "y = BatchNormalization(x, four, four, four, positive)",
    "y = InstanceNormalization(x, four, positive)",
    "a = Shape(x)  b = Neg(x)  y = Reshape(b, a)",
    "a = Unsqueeze(x, ends)  y = Squeeze(a, last)",
    "y = Expand(x, wider)",
    "a, b = Split<axis=1>(x, parts)  y = Concat<axis=1>(b, a)",
    "a, y = Split<axis=-1, num_outputs=2>(x)",
    "y = Slice(x, ends, far, parts, steps)",
    "y = Pad(x, pads, half)",
    "y = Gather<axis=-2>(x, ends)",
    "y = GatherElements<axis=3>(x, picks)",
    "a = QuantizeLinear(x, positive, zeros)  y = DequantizeLinear(a, positive, zeros)",
    "a = QuantizeLinear(x, scale, zero)"
    "  y = com.microsoft.MatMulIntegerToFloat(a, levels, scale, scales, zero, , six)",
    "y = com.microsoft.MatMulNBits<K=6, N=6, bits=4, block_size=16>(x, blocks, scales)",
]


def model_of(body):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    model = graph(f"g (float[n, 4, 6, 6] x) => (float[] y) {{ {body} }}", opset=23, **used)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def in_torch(model):
    """Return the network and its output."""
    network = Network(from_proto(model), CPU, trains=True)
    (end,) = network.model.graph.outputs
    return network, network.run({"x": X}, [end])[end]


@pytest.mark.parametrize("body", BODIES)
def test_an_operator_gives_the_runtimes_result_and_passes_a_gradient(body):
    model = model_of("shifted = Add(x, bias)  " + body.replace("(x", "(shifted"))
    network, result = in_torch(model)
    network.check({"x": X})
    assert result.requires_grad
    np.testing.assert_allclose(result.detach(), outputs(model, x=X)[0], rtol=1e-3, atol=1e-4)


def test_every_operator_is_tested():
    tested = {node.op_type for body in BODIES for node in model_of(body).graph.node}
    assert tested >= {name.rpartition(".")[2] for name in OPERATORS}


@pytest.mark.parametrize(
    "body",
    [
        "a = Softsign(x)  y = MatMul(a, matrix)",
        "a = MatMul(x, matrix)  b = Softsign(a)  c = Greater(b, half)  y = Where(c, a, x)",
    ],
    ids=["before every weight", "in a choice"],
)
def test_another_operator_runs_where_no_gradient_has_to_cross_it(body):
    network, result = in_torch(model := model_of(body))
    network.check({"x": X})
    result.sum().backward()
    assert network.weights[0].tensor.grad.any()
    np.testing.assert_allclose(result.detach(), outputs(model, x=X)[0], atol=1e-5)


@pytest.mark.parametrize("last", ["Softsign(a)", 'Pad<mode="edge">(a, pads)'])
def test_an_operator_in_the_gradients_way_is_named(last):
    network, _ = in_torch(model_of(f"a = MatMul(x, matrix)  y = {last}"))
    with pytest.raises(Decline, match=f"no gradient can cross '{last[:3]}"):
        network.check({"x": X})


def test_tables_masks_and_tied_weights_are_not_trained():
    body = """a = Add(x, mask)  b = MatMul(a, matrix)  c = Gather(table, one)  d = Add(b, c)
        e = Transpose(table)  y = MatMul(d, e)"""
    model = graph(
        f"g (float[n, 4, 6, 6] x) => (float[] y) {{ {body} }}",
        **{"mask": (6, 6), "matrix": (6, 6), "table": (48, 6), "one": ints(1)},
    )
    assert [weight.value.name for weight in in_torch(model)[0].weights] == ["matrix"]


@pytest.mark.parametrize("sign", [1, -1])
def test_trained_int8_weights_cannot_overflow_the_kernels_pairs(sign):
    levels = RANDOM.integers(-64, 65, (4, 4, 3, 3), np.int8)
    levels[0, :2, 0, 0] = 127 * sign, 0
    text = "g (float[n, 4, 6, 6] x) => (float[] y) { w = DequantizeLinear(q, s)  y = Conv(x, w) }"
    (weight,) = in_torch(graph(text, q=levels, s=np.float32(1)))[0].weights
    weight.tensor.data += sign * 1000
    weight.confine()
    weight.write_back()
    moved = weight.value.const_value.numpy()
    assert moved.dtype == np.int8
    assert (sign * (moved.astype(int) - levels)).mean() > 20
    pairs = np.moveaxis(moved, 1, -1).reshape(-1, 2).astype(int)
    assert np.abs(pairs.sum(axis=1)).max() <= 128
