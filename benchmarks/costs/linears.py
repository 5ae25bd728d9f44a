"""Stacks of linear layers in float and in int8."""

from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.costs.network import Network, write_form
from pipeline.passes.quantize.work import Work, row_work

_WIDTHS = (8, 16, 32, 64, 128, 256, 512, 768, 2304)


class _Stack(Network):
    def __init__(self, random: np.random.Generator) -> None:
        super().__init__(random)
        first, second = self._one_of(*_WIDTHS[:-1]), self._one_of(*_WIDTHS)
        self.layers = list(pairwise([first, *[second, first] * 2]))
        self.rows = int(np.clip(2**26 // (first * second), 128, 4096))
        self.shape, x, self.names = (1, self.rows, first), "x", []
        for inputs, outputs in self.layers:
            self.names.append(x := self._op("MatMul", x, self._weight((inputs, outputs), inputs)))
            x = self._op("Add", x, self._weight((outputs,), 1))
        self._result = self._op("Identity", x)


def forms(folder: Path, random: np.random.Generator) -> list[Work]:
    stack, found = _Stack(random), []
    stack.save(folder)
    for side in (0, 1):
        write_form(folder, side, () if side else stack.names)
        totals: Work = defaultdict(float)
        for layer in stack.layers:
            for unit, amount in row_work(*layer).items():
                totals[unit, side] += stack.rows * amount
        found.append(totals)
    return found
