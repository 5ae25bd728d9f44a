"""Stacks of convolutional blocks in float, in int8 and partly in each."""

from pathlib import Path

import numpy as np

from benchmarks.costs.network import Network, write_form
from pipeline.core.artifact import MODEL_FILE
from pipeline.graph.files import load_model
from pipeline.graph.probe import run_probes
from pipeline.passes.quantize.work import Work, Workload

_WIDTHS = {112: 16, 56: 16, 28: 32, 14: 64, 7: 96}


class _Blocks(Network):
    """Three blocks of one kind, as MobileNet, EfficientNet, RegNet and ResNet have them."""

    def __init__(self, random: np.random.Generator) -> None:
        super().__init__(random)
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

    def _conv(
        self, x: str, inputs: int, outputs: int, size: int, groups: int = 1, stride: int = 1
    ) -> str:
        name = self._weight((outputs, inputs // groups, size, size), inputs // groups * size**2)
        return self._op("Conv", x, name, group=groups, pads=[size // 2] * 4, strides=[stride] * 2)

    def _activated(self, x: str) -> str:
        if self._activation == "SiLU":
            return self._op("Mul", x, self._op("Sigmoid", x))
        return self._op(self._activation, x)

    def _excited(self, x: str, width: int) -> str:
        y = self._op("Relu", self._conv(self._op("GlobalAveragePool", x), width, width // 4, 1))
        return self._op("Mul", x, self._op("Sigmoid", self._conv(y, width // 4, width, 1)))


def forms(folder: Path, random: np.random.Generator) -> list[Work]:
    sample = _Blocks(random).save(folder)
    model, found = load_model(folder / MODEL_FILE), []
    (probe,) = run_probes(model, [sample])
    nodes = [node for node in model.graph if node.op_type == "Conv"]
    for number, share in enumerate((0, 1, 0.5)):
        in_int8 = [node for node in nodes if random.random() < share]
        write_form(folder, number, [str(node.name) for node in nodes if node not in in_int8])
        found.append(Workload(model.graph, probe).total(in_int8))
    return found
