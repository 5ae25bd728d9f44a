"""Giving two forms of a model the same random numbers, so that their outputs can be compared.

A random operator becomes a window on a fixed table of draws. The window starts at a checksum of
the call's inputs, so each sample has noise of its own, and gets it again in every run.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from pipeline.graph.edit import Builder, attribute, ints, is_op, operand, optional_operand, replace
from pipeline.graph.files import tidy
from pipeline_runtime.sessions.session import NOISE_INPUT

_NORMAL = ("RandomNormal", "RandomNormalLike")
_TABLED = (*_NORMAL, "RandomUniform", "RandomUniformLike", "Bernoulli")
# A prime, so that no two rows of a tensor repeat each other.
_TABLE_LENGTH = 65_537
_OPSET_OF_RANGE = 11


def is_random(model: ir.Model) -> bool:
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    return any(_draws(node) for body in bodies for node in body.all_nodes())


def _draws(node: ir.Node) -> bool:
    if is_op(node, "Dropout") and (training := optional_operand(node, 2)):
        tensor = None if training.is_graph_input() else ir.convenience.get_const_tensor(training)
        return tensor is None or bool(tensor.numpy())
    return is_op(node, *_TABLED, "Multinomial")


def with_fixed_noise(model: ir.Model) -> ir.Model:
    """Return a copy whose random numbers repeat, or the model itself if it draws none."""
    if not is_random(model):
        return model
    model = model.clone()
    InlinePass()(model)
    start = ir.val(NOISE_INPUT, ir.DataType.INT64, [])
    for number, node in enumerate([*filter(_draws, model.graph.all_nodes())]):
        # In a loop's body, a table would give each turn the same numbers.
        is_tabled = node.op_type in _TABLED and node.graph is model.graph
        if is_tabled and model.opset_imports[""] >= _OPSET_OF_RANGE:
            replace(node.outputs[0], _from_table(node, number, start))
        else:
            # Two new sessions then agree for as long as they draw equally many.
            seed = number + 1 if node.op_type == "Dropout" else float(number + 1)
            node.attributes["seed"] = ir.convenience.convert_attribute("seed", seed)
    if start.uses():
        model.graph.inputs.append(start)
    tidy(model)
    return model


def _from_table(node: ir.Node, seed: int, start: ir.Value) -> ir.Value:
    random, op = np.random.default_rng(seed), Builder(node).op
    if node.op_type in _NORMAL:
        table = random.normal(
            attribute(node, "mean", 0), attribute(node, "scale", 1), _TABLE_LENGTH
        )
    else:
        table = random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _TABLE_LENGTH)
    sizes = ints(*attribute(node, "shape", ()))
    shape = op("Shape", operand(node, 0)) if node.inputs else sizes
    size = op("Size", operand(node, 0)) if node.inputs else sizes.prod()
    places = op("Range", start, op("Add", start, size), np.int64(1))
    drawn = op("Gather", table.astype(np.float32), op("Mod", places, np.int64(_TABLE_LENGTH)))
    noise = op("Reshape", drawn, shape)
    if node.op_type == "Bernoulli":
        noise = op("Less", noise, op("Cast", operand(node, 0), to=ir.DataType.FLOAT))
    like = node.inputs and (node.outputs[0].dtype or operand(node, 0).dtype)
    return op("Cast", noise, to=int(attribute(node, "dtype", like or ir.DataType.FLOAT)))
