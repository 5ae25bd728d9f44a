"""A band of each large feature map, cut inside the graph, so that a run never holds them all whole.

ResNet-50's maps for one 800×1333 image take 1.4 GB. A convolution treats all places alike, so a
band that moves from sample to sample shows the same distribution:

    rows  = max(height · most values / size, fewest rows)
    start = clip(height · place − rows / 2, 0, height − rows)
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, ints
from pipeline.graph.files import tidy

PLACE = "pipeline_band_place"
_MOST_VALUES, _FEWEST_ROWS, _PLACES = 2**20, 12, 1024
_GOLDEN = 0.618


def place(run: int) -> np.ndarray:
    """Return where a run's band lies. The places of any first few runs spread evenly."""
    return ints(int((0.5 + run * _GOLDEN) % 1 * _PLACES))


def with_bands(model: ir.Model, names: Sequence[str]) -> tuple[ir.Model, list[str]]:
    """Return a copy of the model that gives only these values' bands, and the bands' names."""
    model = model.clone()
    graph = model.graph
    graph.inputs.append(where := ir.val(PLACE, ir.DataType.INT64, [1]))
    values = {value.name: value for node in graph for value in node.outputs}
    graph.outputs.clear()
    for name in names:
        value = values[name]
        # Straight after its producer, so that the whole map is soon freed.
        band = ir.node("Identity", [value], outputs=[ir.val(f"{name}/band")])
        graph.insert_after(value.producer(), band)  # type: ignore[arg-type]
        op = Builder(band).op
        height = op("Gather", op("Shape", value), ints(2))
        size = op("Add", op("Size", value), ints(1))
        fitting = op("Div", op("Mul", height, ints(_MOST_VALUES)), size)
        rows = op("Min", op("Max", fitting, ints(_FEWEST_ROWS)), height)
        middle = op("Div", op("Mul", height, where), ints(_PLACES))
        start = op("Max", op("Sub", middle, op("Div", rows, ints(2))), ints(0))
        start = op("Min", start, op("Sub", height, rows))
        band.replace_input_with(0, op("Slice", value, start, op("Add", start, rows), ints(2)))
        graph.outputs.append(band.outputs[0])
    tidy(model)
    return model, [str(value.name) for value in graph.outputs]
