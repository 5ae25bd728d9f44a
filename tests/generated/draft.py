"""A graph being written at some opset, and the inputs that it takes."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from tests.graphs import ints, outputs

_OPSETS = (11, 13, 14, 17, 18, 20, 20, 23, 23)
# The opset from which an operator's axes are an input.
_AXES_AS_INPUT = {
    "Unsqueeze": 13,
    "Squeeze": 13,
    "ReduceSum": 13,
    "ReduceMean": 18,
    "ReduceMax": 18,
}


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    makers: dict
    lengths: dict
    """The usual size of each dynamic axis but the batch."""
    per_token: set
    """The outputs that mean nothing where the input ``mask`` is zero."""
    undoable: set
    """The rewrites that can learn only by running the model that they must leave it alone."""
    fixed_batch: int | None

    def inputs(self, batch, longer_by=0, seed=0):
        """Each dynamic axis grows by another multiple of ``longer_by``."""
        random = np.random.default_rng([seed, batch])
        sizes = {axis: n + longer_by * (i + 1) for i, (axis, n) in enumerate(self.lengths.items())}
        made, batch = {}, self.fixed_batch or batch
        for name, make in self.makers.items():
            made[name] = make(random, {"batch": batch, **sizes}, made)
        return made

    def batches(self, count, longer_by, seed):
        runs = count // (self.fixed_batch or count)
        return [self.inputs(count, longer_by, seed=1000 * seed + run) for run in range(runs)]

    @property
    def sample_shapes(self):
        return {name: array.shape[1:] for name, array in self.inputs(1).items()}

    def outputs(self, model, batches):
        session, runs = ort.InferenceSession(model.SerializeToString()), defaultdict(list)
        for inputs in batches:
            for output, y in zip(self.model.graph.output, session.run(None, inputs), strict=True):
                runs[output.name].append(
                    y[inputs["mask"] != 0] if output.name in self.per_token else y
                )
        return {name: np.concatenate(arrays) for name, arrays in runs.items()}


class Draft:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.choose(*_OPSETS)
        self.lengths, self.undoable = {}, set()
        self._fixed_batch = self.choose(*[None] * 8, 1, 2)
        self.tap_rate = self.choose(0, 0, 0.03, 0.1)
        self.spells_out, self._has_names = self.chance(0.3), self.chance(0.7)
        self._numbers, self._nodes, self._weights = count(), [], []
        self._inputs, self._makers, self._outputs, self._per_token = [], {}, [], set()

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def input(self, name, shape, dtype=np.float32, make=None):
        """``make`` takes a generator, the shape and the inputs before this one."""

        def maker(random, sizes, made):
            sized = [sizes.get(axis, axis) for axis in shape]
            array = make(random, sized, made) if make else random.standard_normal(sized)
            return array.astype(dtype)

        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        declared = [self._fixed_batch or axis if axis == "batch" else axis for axis in shape]
        self._inputs.append(helper.make_tensor_value_info(name, kind, declared))
        self._makers[name] = maker
        return name

    def output(self, value, per_token=False):
        if value not in (*self._outputs, *self._makers):
            self._outputs.append(value)
            if "mask" in self._makers and per_token:
                self._per_token.add(value)

    def constant(self, array):
        array = np.asarray(array, np.float32 if type(array) is float else None)
        if self.spells_out and array.size <= 8:
            return self.op("Constant", value=numpy_helper.from_array(array))
        self._weights.append(numpy_helper.from_array(array, f"w{next(self._numbers)}"))
        return self._weights[-1].name

    def op(self, op_type, *inputs, results=1, **attributes):
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT[op_type]:
            inputs = (*inputs, ints(*attributes.pop("axes")))
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        names = [f"v{next(self._numbers)}" for _ in range(results)]
        name = f"net.{names[0]}.{op_type}" if self._has_names else None
        self._nodes.append(helper.make_node(op_type, inputs, names, name, **attributes))
        return names if results > 1 else names[0]

    def subgraph(self, build, inputs=(), kinds=None):
        """``build`` returns the results, which are float tensors unless ``kinds`` has types."""
        outer, self._nodes = self._nodes, []
        results = build()
        kinds = kinds or [helper.make_tensor_type_proto(TensorProto.FLOAT, None)] * len(results)
        typed = list(map(helper.make_value_info, results, kinds))
        nodes, self._nodes = self._nodes, outer
        return helper.make_graph(nodes, f"body{next(self._numbers)}", inputs, typed)

    def tap(self, value, per_token=False):
        """Now and then, the value is also an output, or has another reader."""
        if self.chance(self.tap_rate):
            way = self.choose("output", "reader", "shape", "branch")
            result = value
            if way == "reader":
                result = self.op("Tanh", value)
            elif way == "shape":
                result = self.op("Cast", self.op("Shape", value), to=TensorProto.FLOAT)
            elif way == "branch":
                size = self.op("Size", next(iter(self._makers)))
                then, other = (
                    self.subgraph(lambda kind=kind: [self.op(kind, value)])
                    for kind in ("Neg", "Abs")
                )
                is_large = self.op("Greater", size, np.int64(200))
                result = self.op("If", is_large, then_branch=then, else_branch=other)
            if not per_token and way != "shape":
                self.undoable.add("remove_padding")
            self.output(result, per_token and way != "shape")
        return value

    def split(self, value, widths, axis):
        if self.opset < 13:
            return self.op("Split", value, results=len(widths), axis=axis, split=widths)
        return self.op("Split", value, ints(*widths), results=len(widths), axis=axis)

    def weight(self, inputs, width):
        return self.normal(inputs, width, scale=inputs**-0.5)

    def linear(self, x, inputs, width, weight=None, per_token=True):
        if weight is None:
            weight = self.weight(inputs, width)
            if self.chance(0.15):
                weight = self.op("Transpose", weight.T)
        y = self.tap(self.op("MatMul", x, weight), per_token)
        if self.chance(0.8):
            terms = y, self.normal(width, scale=0.3)
            y = self.tap(self.op("Add", *self.choose(terms, terms[::-1])), per_token)
        return y

    def gemm(self, x, inputs, width):
        weight, options = self.weight(inputs, width), {"transB": self.choose(0, 1)}
        if self.chance(0.4):
            options |= {"alpha": self.choose(0.5, -1.25), "beta": self.choose(0.0, 2.0)}
        if self.chance(0.1):
            x, options["transA"] = self.op("Transpose", x), 1
        shapes = self.choose([], [(width,)], [(width,)], [(1, width)], [(1,)], [(1, 1)])
        biases = [self.normal(*shape, scale=0.3) for shape in shapes]
        weight = weight.T if options["transB"] else weight
        return self.tap(self.op("Gemm", x, weight, *biases, **options))

    def dense(self, x, inputs, width):
        """A layer on ``[batch, inputs]``."""
        if self.chance(0.6):
            return self.gemm(x, inputs, width)
        return self.linear(x, inputs, width, per_token=False)

    def norm(self, x, width):
        gain, offset = np.exp(self.normal(width, scale=0.3)), self.normal(width, scale=0.3)
        if self.opset >= 23 and self.chance(0.3):
            return self.op("RMSNormalization", x, gain)
        if self.opset >= 17 and self.chance(0.8):
            return self.op("LayerNormalization", x, gain, *self.choose([offset], [offset], []))
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        variance = self.op("ReduceMean", self.op("Pow", centred, 2.0), axes=[-1])
        unit = self.op("Div", centred, self.op("Sqrt", self.op("Add", variance, 1e-5)))
        return self.op("Add", self.op("Mul", unit, gain), offset)

    def activation(self, x, *kinds):
        kind = self.choose(*kinds or ("Relu", "Gelu", "Gelu", "Tanh", "SiLU", "HardSwish"))
        if kind == "Gelu" and self.opset < 20:
            gate = self.op("Add", self.op("Erf", self.op("Div", x, 2**0.5)), 1.0)
            return self.op("Mul", self.op("Mul", x, gate), 0.5)
        if kind == "HardSwish" and self.spells_out:
            gate = self.op("Clip", self.op("Add", x, 3.0), 0.0, 6.0)
            return self.op("Div", self.op("Mul", x, gate), 6.0)
        if kind == "HardSwish" and self.opset < 14:
            return self.op("Mul", x, self.op("HardSigmoid", x, alpha=1 / 6))
        if kind == "SiLU":
            return self.op("Mul", x, self.op("Sigmoid", x))
        return self.op("Clip", x, 0.0, 6.0) if kind == "Relu6" else self.op(kind, x)

    def finish(self):
        untyped = [onnx.ValueInfoProto(name=name) for name in self._outputs]
        graph = helper.make_graph(self._nodes, "g", self._inputs, untyped, self._weights)
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
        case = Case(
            model, self._makers, self.lengths, self._per_token, self.undoable, self._fixed_batch
        )
        for output, y in zip(model.graph.output, outputs(model, **case.inputs(2)), strict=True):
            output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None] * y.ndim))
        if self.chance(0.6):
            model.CopyFrom(onnx.shape_inference.infer_shapes(model))
        return case
