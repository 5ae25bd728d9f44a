"""Fits the quantizer's cost model to this machine: ``python -m benchmarks.costs``.

Random stacks of blocks are timed in float, in int8 and partly in each. The prices are the
non-negative ones with the least relative error.
"""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import numpy as np
import onnx
import typer
from scipy.optimize import nnls

from pipeline.core.artifact import MODEL_FILE, Artifact
from pipeline.core.cache import Cache
from pipeline.data.batches import Data
from pipeline.data.store import Batch, Store, write_batches
from pipeline.evaluate.machine import cpu_name
from pipeline.graph.files import load_model, save_model
from pipeline.graph.probe import run_probes
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.apply import carry_out
from pipeline.passes.quantize.cost_model import work
from pipeline.passes.quantize.planner import make_plan
from pipeline.runtime.session import Session

_RUNS = 21
_WIDTHS = {112: 16, 56: 16, 28: 32, 14: 64, 7: 96}


class _Network:
    """Three blocks of one kind, as MobileNet, EfficientNet, RegNet and ResNet have them."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        side, self._activation = self._one_of(*_WIDTHS), self._one_of("Relu", "HardSwish", "SiLU")
        width = _WIDTHS[side] * self._one_of(1, 1, 2, 3) + 8 * self._one_of(0, 1)
        has_stem = side == 112 and self._one_of(True, False)
        self.shape = (1, 3, 224, 224) if has_stem else (1, width, side, side)
        x = self._activated(self._conv("x", 3, width, 3, stride=2)) if has_stem else "x"
        inner, group = width * self._one_of(1, 2, 3, 4), self._one_of(1, 1, 1, 8, 8, 0)
        inner = inner if group == 1 else width
        size, is_excited = self._one_of(3, 5) if group == 1 else 3, self._one_of(True, False)
        for _ in range(3):
            y = self._activated(self._conv(x, width, inner, 1))
            y = self._activated(self._conv(y, inner, inner, size, inner // (group or inner)))
            y = self._excited(y, inner) if is_excited else y
            x = self._op("Add", x, self._conv(y, inner, width, 1))
        self._result = self._op("GlobalAveragePool", x) if self._one_of(True, False) else x

    def save(self, path: Path) -> None:
        make, kind = onnx.helper, onnx.TensorProto.FLOAT
        ends = (("x", self.shape), (self._result, [None] * 4))
        source, result = (make.make_tensor_value_info(name, kind, shape) for name, shape in ends)
        graph = make.make_graph(self._nodes, "blocks", [source], [result], self._weights)
        opsets = [make.make_opsetid("", 21)]
        onnx.save(make.make_model(graph, opset_imports=opsets, ir_version=10), path)

    def _one_of(self, *choices: Any) -> Any:
        return choices[self._random.integers(len(choices))]

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"n{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _conv(
        self, x: str, inputs: int, outputs: int, size: int, groups: int = 1, stride: int = 1
    ) -> str:
        weight = self._random.standard_normal((outputs, inputs // groups, size, size), np.float32)
        weight /= weight[0].size ** 0.5
        self._weights.append(onnx.numpy_helper.from_array(weight, name := f"w{len(self._nodes)}"))
        return self._op("Conv", x, name, group=groups, pads=[size // 2] * 4, strides=[stride] * 2)

    def _activated(self, x: str) -> str:
        if self._activation == "SiLU":
            return self._op("Mul", x, self._op("Sigmoid", x))
        return self._op(self._activation, x)

    def _excited(self, x: str, width: int) -> str:
        y = self._op("Relu", self._conv(self._op("GlobalAveragePool", x), width, width // 4, 1))
        return self._op("Mul", x, self._op("Sigmoid", self._conv(y, width // 4, width, 1)))


def _forms(folder: Path, random: np.random.Generator) -> list[dict[tuple[str, int], float]]:
    """Writes a network as ``0.onnx``, ``1.onnx`` and ``2.onnx``, and returns the work of each."""
    network = _Network(random)
    network.save(folder / MODEL_FILE)
    sample = {"x": random.standard_normal(network.shape, np.float32)}
    write_batches(folder, [Batch(sample, [None])])
    model, found = load_model(folder / MODEL_FILE), []
    (probe,) = run_probes(model, [sample])
    nodes = [node for node in model.graph if node.op_type == "Conv"]
    for number, share in enumerate((0, 1, 0.5)):
        choices = {node: random.random(1) < share for node in nodes}
        plan = make_plan(Artifact("fp32", folder), Quantize(), calibrated=True)
        plan.keep_float([str(node.name) for node in nodes if not choices[node]], "to be timed")
        for convolution in plan.convolutions:
            convolution.rounding = "nearest"
        carry_out(plan, Data(Store(folder)), Cache(folder))
        save_model(plan.model, folder / f"{number}.onnx")
        totals: dict[tuple[str, int], float] = defaultdict(float)
        for unit, *amounts in work(model.graph, choices, probe):
            for side, amount in enumerate(amounts):
                totals[unit, side] += amount.item()
        found.append(totals)
    return found


def main(networks: int = 100) -> None:
    random, rows, times = np.random.default_rng(0), [], list[float]()
    # The first network is timed beside every other, and shows how the machine drifts.
    pace, paces = None, []
    for _ in range(networks):
        with TemporaryDirectory() as name:
            folder = Path(name)
            rows += _forms(folder, random)
            sessions = [Session(folder / f"{number}.onnx", threads=2) for number in range(3)]
            calls = [session.call_to_time(Store(folder)[0].arrays) for session in sessions]
        pace = pace or calls[0]
        seconds = np.array(
            [[timeit(call, number=1) for call in (pace, *calls)] for _ in range(_RUNS)]
        )
        paces.append(np.median(seconds[:, 0]))
        times += [*np.median(seconds[:, 1:] / seconds[:, :1], axis=0)]
    units = sorted({unit for row in rows for unit, _ in row})
    table = np.array([[row[unit, side] for unit in units for side in (0, 1)] + [1] for row in rows])
    table /= 1e9 * np.median(paces) * np.array(times)[:, np.newaxis]
    sizes = np.maximum(table.max(axis=0), 1e-30)
    prices = nnls(table / sizes, np.ones(len(rows)))[0] / sizes
    for unit, in_float, in_int8 in zip(units, prices[::2], prices[1::2], strict=False):
        print(f'    "{unit}": ({in_float:.3g}, {in_int8:.3g}),')
    errors = (table @ prices).reshape(-1, 3)
    off = np.median(np.abs(errors[:, 1:] / errors[:, :1] - 1))
    print(f"{cpu_name()}: the ratio of two forms' times is off by {off:.0%} in the median.")


if __name__ == "__main__":
    typer.run(main)
