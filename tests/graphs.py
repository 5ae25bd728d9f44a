"""Small graphs written as ONNX text, and ways to run them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort


def graph(text, opset=20, **weights):
    """A weight given as a shape is filled with seeded random numbers."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]>\n{text}')
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (random.standard_normal(value) / np.sqrt(value[0])).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def ints(*values):
    return np.array(values, np.int64)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def as_proto(model):
    return ir.to_proto(model) if isinstance(model, ir.Model) else model


def outputs(model, **inputs):
    session = ort.InferenceSession(as_proto(model).SerializeToString())
    return session.run(None, inputs)


def operators(model):
    return Counter(node.op_type for node in as_proto(model).graph.node)


def snr_db(expected, actual):
    return 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))
