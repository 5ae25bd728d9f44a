"""Pairs only on each layer's input and on the shortcut that is added to it, and float biases.

TensorRT fuses a convolution with the addition, activation and rounding that follow it, and a pair
on its output would stop that.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import is_op, sole_reader
from pipeline.passes.quantize.emit.base import Emitter
from pipeline.passes.quantize.emit.pairs import round_input
from pipeline.passes.quantize.plan import LayerPlan, Plan, QuantizedWeights


class QdqInputsEmitter(Emitter):
    def rounded_results(self, plan: Plan) -> Iterator[tuple[str, ir.Value]]:
        return iter(())

    def _write_region(self, plan: Plan) -> None:
        convolved = {op.output for op in plan.region if is_op(op.node, "Conv") and not op.rectifier}
        for op in plan.region:
            if is_op(op.node, "Conv"):
                round_input(op.node, 0, plan.ranges[op.inputs[0]])
            elif is_op(op.node, "Add"):
                fused = [x for x in op.inputs if x in convolved and sole_reader(x)]
                if fused and len(set(op.inputs)) == 2:
                    shortcut = 1 - op.inputs.index(fused[0])
                    round_input(op.node, shortcut, plan.ranges[op.inputs[shortcut]])

    def _bias(self, plan: LayerPlan[Any], rounded: QuantizedWeights) -> np.ndarray:
        return rounded.bias.astype(np.float32)

    def _is_unfused_if_signed(self, plan: LayerPlan[Any]) -> bool:
        return False
