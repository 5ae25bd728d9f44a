"""Measuring ranges, choosing nodes, and converting them."""

from collections import defaultdict
from pathlib import Path

from onnx_ir.passes.common import LiftConstantsToInitializersPass

from pipeline.data.batches import Data
from pipeline.graph.files import load_model, save_model, tidy
from pipeline.passes.float16 import Float16, Float16Result
from pipeline.passes.float16.convert import convert, convert_ends, half_caches
from pipeline.passes.float16.masks import with_small_masks
from pipeline.passes.float16.ranges import float_values, measure_ranges
from pipeline.passes.float16.selection import select_nodes


def float16(source: Path, options: Float16, data: Data, target: Path) -> Float16Result:
    model = load_model(source)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    tidy(model)
    model, masks = with_small_masks(model, data)
    floats = float_values(model)
    ranges = measure_ranges(model, floats, data)
    chosen, kept = select_nodes(model, floats, ranges, options.keep_float)
    left_in_float = defaultdict(list)
    for node, reason in kept.items():
        left_in_float[reason].append(str(node.name))
    convert(model.graph, chosen, floats)
    if not options.keep_io_types:
        convert_ends(model.graph, [*model.graph.inputs, *model.graph.outputs], ranges)
    elif not options.keep_cache_type:
        convert_ends(model.graph, half_caches(model.graph), ranges)
    # The casts were added at the end, and unused ones are found only in a sorted graph.
    model.graph.sort()
    tidy(model)
    save_model(model, target)
    result = Float16Result(fp16_nodes=len(chosen), masks=masks, left_in_float=left_in_float)
    return result if chosen else result.model_copy(update={"declined": "no node can be float16"})
