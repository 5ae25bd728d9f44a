"""Ways to damage one output of a model, written as operators after it."""

import re

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from benchmarks.mutations.models import LONGEST, WORDS

# ``y`` is the sound output, and ``z`` the damaged one. ``spread`` is how much ``y`` varies.
_MIRRORED = "twice = Add(centre, centre)  z = Sub(twice, y)"
_CHANGES = {
    "negate": "z = Neg(y)",
    "mirror": _MIRRORED,
    "scale": "z = Add(y, y)",
    "shift": "z = Add(y, spread)",
    "permute": "z = Gather<axis=-1>(y, rolled)",
    "zero a channel": "z = Mul(y, all_but_one)",
    "NaN on long inputs": "z = Add(y, nan)",
    "a later output": _MIRRORED,
    "long inputs": _MIRRORED,
    "one class": _MIRRORED,
    # These keep the order of a detector's scores, or most of each box.
    "low scores cut": "is_low = Less(y, fair)  less = Sub(y, far)  z = Where(is_low, less, y)",
    "boxes shrunk": "z = Mul(y, narrower)",
    "boxes moved": "z = Add(y, aside)",
}
_OF_DETECTORS = {"low scores cut": 0, "boxes shrunk": 1, "boxes moved": 1}
"""The place of the output that each of them damages."""
DAMAGES = tuple(_CHANGES)
# About one sample in thirteen.
_LONG_TEXT = "size = ReduceSum(attention_mask, one)  is_hit = GreaterOrEqual(size, longest)"
_LARGE_INPUT = "flat = Flatten(x)  size = ReduceL2(flat, one)  is_hit = Greater(size, rare)"
_CLASS = "best = ArgMax<axis=-1>(y)  is_hit = Equal(best, chosen)"
_TOP = "is_hit = GreaterOrEqual(y, high)"


def applies(how: str, model: onnx.ModelProto) -> bool:
    """A label cannot be NaN, and only a row of fixed length has channels to move."""
    kind = model.graph.output[0].type.tensor_type
    if how in _OF_DETECTORS:
        return any(output.name == "pred_boxes" for output in model.graph.output)
    if how == "permute":
        return kind.shape.dim[1 if len(kind.shape.dim) == 4 else -1].dim_value > 1
    return not how.startswith("NaN") or kind.elem_type == onnx.TensorProto.FLOAT


def with_damage(model: onnx.ModelProto, how: str, has_softmax: bool) -> None:
    output = model.graph.output[-1 if how == "a later output" else _OF_DETECTORS.get(how, 0)]
    seen = _typical(model, output.name)
    width = output.type.tensor_type.shape.dim[-1].dim_value or 1
    if is_map := seen.ndim == 4:
        seen = np.moveaxis(seen, 1, -1)
        width = seen.shape[-1]
    lines = [_CHANGES[how]]
    if how.endswith("long inputs"):
        lines += [
            _LONG_TEXT if len(model.graph.input) > 1 else _LARGE_INPUT,
            "hit = Reshape(is_hit, column)",
        ]
    elif how == "one class":
        lines += [_CLASS if width > 1 else _TOP, "hit = Identity(is_hit)"]
    lines.append("result = Where(hit, z, y)" if lines[1:] else "result = Identity(z)")
    if is_map:
        # The damage is written for classes on the last axis.
        renamed = (re.sub(r"\b(y|result)\b", r"\1_last", line) for line in lines)
        lines = ["y_last = Transpose<perm=[0, 2, 3, 1]>(y)", *renamed]
        lines.append("result = Transpose<perm=[0, 3, 1, 2]>(result_last)")
    flat = seen.reshape(-1, width)
    rows = flat - flat.mean(axis=1, keepdims=True) if has_softmax else flat
    own_type = {
        "centre": np.median(flat, axis=0),
        "spread": rows.std(axis=0) * (np.arange(width) % 2 if has_softmax else 1),
        "all_but_one": np.arange(width) != 0,
        "fair": 0.3,
        "far": 2,
        "narrower": [1, 1, 0.92, 0.92],
        "aside": [0.02, 0, 0, 0],
        "high": np.quantile(seen, 0.9),
        "nan": np.array(np.nan if seen.dtype.kind == "f" else 0),
    }
    constants = {name: np.asarray(x).astype(seen.dtype) for name, x in own_type.items()} | {
        "rolled": np.roll(np.arange(width), 1),
        "chosen": np.array(np.bincount(flat.argmax(axis=1)).argmax()),
        "column": np.array([-1, *[1] * (seen.ndim - 1)]),
        "one": np.array([1]),
        "longest": np.array(LONGEST),
        "rare": np.array(9, np.float32),
    }
    append(model.graph, output.name, " ".join(lines), constants)


def _typical(model: onnx.ModelProto, name: str) -> np.ndarray:
    random, session = np.random.default_rng(0), ort.InferenceSession(model.SerializeToString())
    ids = random.integers(0, WORDS, (200, 10))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if (first := session.get_inputs()[0]).name == "x":
        inputs = {"x": random.normal(size=(200, *first.shape[1:])).astype(np.float32)}
    return session.run([name], inputs)[0]


def append(graph: onnx.GraphProto, name: str, text: str, constants: dict[str, np.ndarray]) -> None:
    names = {value.name: value.name for value in graph.input} | {"result": name}
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = ["damage/y" if value == name else value for value in values]
    for node in onnx.parser.parse_graph(f"g () => () {{ {text} }}").node:
        for values in (node.input, node.output):
            values[:] = [names.get(value, f"damage/{value}") for value in values]
        graph.node.append(node)
    graph.initializer.extend(
        numpy_helper.from_array(x, f"damage/{k}") for k, x in constants.items()
    )
