"""Perceptrons, convolutional networks and recommenders."""

import numpy as np
from onnx import TensorProto, helper

from tests.graphs import ints


def perceptron(d):
    width = d.choose(7, 32, 33, 64)
    x = d.input("x", ["batch", width])
    for _ in range(d.choose(2, 3)):
        way, wider = d.choose("plain", "plain", "gated", "halves", "shared"), d.choose(9, 32, 64)
        x = d.tap(d.norm(x, width)) if d.chance(0.4) else x
        if way == "gated":
            x = d.op("Mul", d.op("Sigmoid", d.dense(x, width, wider)), d.dense(x, width, wider))
        elif way == "halves":
            halves = d.split(d.dense(x, width, 2 * wider), [wider] * 2, -1)
            x = d.op("Add", *(d.dense(d.op("Relu", half), wider, wider) for half in halves))
        elif way == "shared":
            weight, wider = d.constant(d.weight(width, width)), width
            x = d.op("Add", d.dense(x, width, width), d.linear(x, width, width, weight))
            for _ in range(d.choose(1, 4)):
                x = d.op("Add", x, d.op("Tanh", d.linear(x, width, width, weight)))
        else:
            x = d.activation(d.dense(x, width, wider))
        x, width = d.tap(x), wider
    y = d.dense(x, width, d.choose(1, 3, 10))
    d.output(d.op("Sigmoid", y) if d.chance(0.3) else y)


def convolutional(d):
    axes = d.choose([2, 3], [2, 3], [2])
    d.lengths |= {"side": 9} if d.chance(0.5) else {}
    width = d.choose(1, 3, 4)
    x = d.input("x", ["batch", width, "side" if d.lengths else 9, *[8] * (len(axes) - 1)])
    kinds = d.choose(("Relu",), ("Relu6",), ("SiLU",), ("HardSwish", "Relu"), ("LeakyRelu", "Gelu"))

    def conv(y, inputs, outputs, size, group=1, **options):
        depth = inputs // group * size ** len(axes)
        weight = d.normal(outputs, inputs // group, *[size] * len(axes), scale=(2 / depth) ** 0.5)
        weight *= np.exp(d.normal(outputs, *[1] * (weight.ndim - 1), scale=0.4))
        bias = [d.normal(outputs, scale=0.3)] if d.chance(0.8) else []
        if "dilations" not in options and d.chance(0.2):
            options["auto_pad"] = d.choose("SAME_UPPER", "SAME_LOWER")
        else:
            options["pads"] = [size // 2 * options.get("dilations", [1])[0]] * 2 * len(axes)
        if bias and d.spells_out:
            y = d.op("Conv", y, weight, group=group, **options)
            return d.tap(d.op("Add", y, bias[0].reshape(-1, *[1] * len(axes))))
        return d.tap(d.op("Conv", y, weight, *bias, group=group, **options))

    def activated(y):
        return d.tap(d.activation(y, *kinds))

    def pooled(y, keepdims=1):
        if d.chance(0.5):
            return d.op("ReduceMean", y, axes=axes, keepdims=keepdims)
        y = d.op("GlobalAveragePool", y)
        return y if keepdims else d.op("Flatten", y)

    wider = d.choose(6, 8, 15, 16)
    x, width = activated(conv(x, width, wider, 3, strides=[d.choose(1, 2)] * len(axes))), wider
    for _ in range(d.choose(1, 2, 3)):
        way = d.choose("residual", "inverted", "inverted", "grouped", "pool", "branches", "norm")
        if way == "residual":
            inner = activated(conv(x, width, 8, 3, dilations=[d.choose(1, 2)] * len(axes)))
            x = activated(d.tap(d.op("Add", conv(inner, 8, width, 1), x)))
        elif way == "inverted":
            inner = activated(conv(x, width, 16, 1))
            inner = activated(conv(inner, 16, 16, d.choose(3, 5), group=16))
            if d.chance(0.6):
                gate = conv(activated(conv(pooled(inner), 16, 4, 1)), 4, 16, 1)
                inner = d.op("Mul", inner, d.op(d.choose("Sigmoid", "HardSigmoid"), gate))
            x = d.op("Add", x, conv(inner, 16, width, 1))
        elif way == "grouped":
            x, width = activated(conv(x, width, 12, 3, group=2 + width % 2)), 12
        elif way == "pool":
            window = {"kernel_shape": [3] * len(axes), "pads": [1] * 2 * len(axes)}
            x = d.op(d.choose("MaxPool", "AveragePool"), x, **window, strides=[2] * len(axes))
        elif way == "branches":
            x, width = d.op("Concat", x, activated(conv(x, width, 6, 1)), axis=1), width + 6
        else:
            gain, variance = np.exp(d.normal(2, width, scale=0.3))
            numbers = gain, *d.normal(2, width, scale=0.3), variance
            x = activated(d.op("BatchNormalization", conv(x, width, width, 1), *numbers))
        d.tap(x)
    d.output(d.dense(pooled(x, 0), width, 5) if d.chance(0.7) else conv(x, width, 3, 1))


def recommender(d):
    d.opset = max(d.opset, 18)
    rows, width = d.choose(5, 40), d.choose(8, 11)
    lengths = d.input("ids_lengths", [2, "batch"], np.int64, lambda r, s, _: r.integers(4, size=s))
    values = d.input(
        "ids_values",
        ["ids"],
        d.choose(np.int64, np.int32),
        lambda random, _, made: random.integers(rows, size=made["ids_lengths"].sum()),
    )
    dense = d.op("Relu", d.dense(d.input("dense", ["batch", 13]), 13, width))
    parts, start, table = [dense], ints(0), d.constant(d.normal(rows, width))
    for feature in range(2):
        sizes = d.op("Gather", lengths, np.int64(feature))
        end = d.op("Add", start, d.op("ReduceSum", sizes))
        ids, start = d.op("Slice", values, start, end), end
        offsets = d.op("Concat", ints(0), d.op("CumSum", sizes, np.int64(0)), axis=0)
        table = table if d.chance(0.5) else d.constant(d.normal(rows, width))
        looked_up = d.op("Gather", table, ids)
        if d.chance(0.3):
            weights = d.op("Cos", d.op("Cast", ids, to=TensorProto.FLOAT))
            looked_up = d.op("Mul", looked_up, d.op("Unsqueeze", weights, axes=[1]))
        parts.append(d.tap(_bags(d, looked_up, offsets, d.op("Size", sizes), feature)))
    x = d.op("Relu", d.dense(d.op("Concat", *parts, axis=1), 3 * width, 32))
    d.output(d.dense(x, 32, 4))


def _bags(d, rows, offsets, count, number):
    """A loop that pools one bag in each turn, as PyTorch exports ``EmbeddingBag``."""
    mode = d.choose("ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax")
    turn, going, done = (f"{name}{number}" for name in ("turn", "going", "done"))
    flag, index = (
        helper.make_tensor_type_proto(t, []) for t in (TensorProto.BOOL, TensorProto.INT64)
    )
    sequence = helper.make_sequence_type_proto(
        helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    )

    def body():
        edges = [d.op("Add", turn, ints(step)) for step in range(3)]
        start, end = (d.op("Slice", offsets, *edges[at : at + 2]) for at in range(2))
        bag = d.op("Slice", rows, start, end)
        empty, filled = (
            d.subgraph(lambda kind=kind: [d.op(kind, bag, axes=[0])])
            for kind in ("ReduceSum", mode)
        )
        pooled = d.op("If", d.op("Equal", start, end), then_branch=empty, else_branch=filled)
        return [d.op("Identity", going), d.op("SequenceInsert", done, pooled)]

    inputs = list(map(helper.make_value_info, (turn, going, done), (index, flag, sequence)))
    graph = d.subgraph(body, inputs, [flag, sequence])
    pooled = d.op("Loop", count, np.array(True), d.op("SequenceEmpty"), body=graph)
    return d.op("ConcatFromSequence", pooled, axis=0)
