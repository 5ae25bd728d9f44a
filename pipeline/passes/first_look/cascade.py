"""Both looks in one graph. The network is the body of a loop that turns once or twice:

    images, rows = resize(input), all rows
    for turn in 0, 1:
        scores[rows] = network(images), rescaled in turn 0
        rows = those whose best score leads by less than the margin; stop if there are none
        images = input[rows]

So the weights are stored and loaded once, the runtime fuses the same nodes for both sizes, and no
kernel is given an empty batch. An ``If`` would read the weights from outside its branch, where the
runtime's blocked convolutions do not look for them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from pipeline.evaluate.profile import LOOKS
from pipeline.graph.edit import Builder, ints
from pipeline.graph.files import tidy

Form = Literal["logits", "log_probabilities", "probabilities"]

_FLOAT, _INT, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Rule:
    """When the first look answers, and with what. By default it always does, with its scores."""

    margin: float = -np.inf
    form: Form = "logits"
    scale: float = 1
    offset: float = 0


def cascade(
    original: ir.Model, network: ir.Model, axes: Sequence[int], sides: Sequence[int], rule: Rule
) -> ir.Model:
    """Return a model with the interface of ``original``. ``network`` takes both sizes."""
    model = network.clone()
    ends = *original.graph.inputs, *original.graph.outputs
    image, output = (ir.Value(name=end.name, type=end.type, shape=end.shape) for end in ends)
    body, shape = model.graph, model.graph.outputs[0].shape
    assert shape
    _make_body(body, image, rule)
    loop = ir.node("Loop", [None] * 5, {"body": body}, num_outputs=3, name=LOOKS)
    last = ir.node("Cast", loop.outputs[-1:], {"to": output.dtype or _FLOAT}, outputs=[output])
    model.graph = ir.Graph(
        [image], [output], nodes=[loop, last], opset_imports=body.opset_imports, name=LOOKS
    )
    b = Builder(loop)
    count = b.op("Shape", image, end=1)
    starts = (
        b.constant(np.int64(2)),
        b.constant(np.True_),
        b.op("Resize", image, None, None, ints(*sides), mode="linear", axes=list(axes)),
        b.op("Range", np.int64(0), b.op("Squeeze", count), np.int64(1)),
        b.op("ConstantOfShape", b.op("Concat", count, np.array(shape[1:], np.int64), axis=0)),
    )
    for index, value in enumerate(starts):
        loop.replace_input_with(index, value)
    tidy(model)
    return model


def _make_body(graph: ir.Graph, image: ir.Value, rule: Rule) -> None:
    """Turn the network's graph into the loop's body. ``image`` is the input at its full size."""
    (images,), (output,) = graph.inputs, graph.outputs
    images.name, output.name = f"{LOOKS}/images", f"{LOOKS}/output"
    turn, goes_on = ir.val(f"{LOOKS}/turn", _INT, []), ir.val(f"{LOOKS}/goes_on", _BOOL, [])
    rows, scores = ir.val(f"{LOOKS}/rows", _INT, [None]), ir.val(f"{LOOKS}/all", _FLOAT, [None] * 2)
    graph.append(end := ir.node("Identity", [output]))
    b = Builder(end)

    own = logits = b.op("Cast", output, to=_FLOAT)
    if rule.form == "probabilities":
        logits = b.op("Log", b.op("Max", own, np.float32(LEAST_PROBABILITY)))
    rescaled = b.op("Add", b.op("Mul", logits, np.float32(rule.scale)), np.float32(rule.offset))
    if rule.form != "logits":
        rescaled = b.op("Softmax" if rule.form == "probabilities" else "LogSoftmax", rescaled)
    is_first = b.op("Equal", turn, np.int64(0))
    answers = b.op("Where", is_first, rescaled, own)
    updated = b.op("ScatterND", scores, b.op("Unsqueeze", rows, ints(1)), answers)

    two = b.node("TopK", [logits, ints(2)], 2).outputs[0]
    lead = b.op("Sub", *(b.op("Gather", two, np.int64(place), axis=1) for place in (0, 1)))
    # A lead that is NaN gets the second look.
    is_close = b.op("Not", b.op("GreaterOrEqual", lead, np.float32(rule.margin)))
    left = b.op("Compress", rows, b.op("And", is_close, is_first), axis=0)
    has_any = b.op("Greater", b.op("Size", left), np.int64(0))

    graph.inputs[:] = [turn, goes_on, images, rows, scores]
    graph.outputs[:] = [has_any, b.op("Gather", image, left), left, updated]
    for value, carried in zip(graph.outputs, graph.inputs[1:], strict=True):
        value.type = carried.type
