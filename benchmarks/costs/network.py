"""Building a random network, and quantizing a part of it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.core.artifact import MODEL_FILE, Artifact
from pipeline.core.cache import Cache
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.graph.files import save_model
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.apply import carry_out
from pipeline.passes.quantize.planner import make_plan
from pipeline_runtime.batching import Arrays, Batch


class Network:
    shape: tuple[int, ...]
    _result: str

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def save(self, folder: Path) -> Arrays:
        """With one sample, which it returns."""
        make, kind = onnx.helper, onnx.TensorProto.FLOAT
        ends = (("x", self.shape), (self._result, [None] * len(self.shape)))
        source, result = (make.make_tensor_value_info(name, kind, shape) for name, shape in ends)
        graph = make.make_graph(self._nodes, "blocks", [source], [result], self._weights)
        opsets = [make.make_opsetid("", 21)]
        onnx.save(make.make_model(graph, opset_imports=opsets, ir_version=10), folder / MODEL_FILE)
        sample = {"x": self._random.standard_normal(self.shape, np.float32)}
        write_batches(folder, [Batch(sample, [None])])
        return sample

    def _one_of(self, *choices: Any) -> Any:
        return choices[self._random.integers(len(choices))]

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"n{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _weight(self, shape: tuple[int, ...], inputs: int) -> str:
        weight = self._random.standard_normal(shape, np.float32) / np.float32(inputs**0.5)
        self._weights.append(onnx.numpy_helper.from_array(weight, name := f"w{len(self._nodes)}"))
        return name


def write_form(folder: Path, number: int, in_float: Iterable[str]) -> None:
    plan = make_plan(Artifact("fp32", folder), Quantize(), calibrated=True)
    plan.keep_float(in_float, "to be timed")
    for convolution in plan.convolutions:
        convolution.rounding = "nearest"
    for linear in plan.linears:
        linear.asked_scheme = "static"
    carry_out(plan, Data(Store(folder)), Cache(folder))
    save_model(plan.model, folder / f"{number}.onnx")
