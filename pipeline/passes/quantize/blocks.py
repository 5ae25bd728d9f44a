"""Which linear layers get a scale for each block of their weights and input, and how many bits.

On many tokens, that kernel takes about twice as long as the others. On one it is the fastest, and
it is always the most exact.
"""

from collections import defaultdict

import onnx_ir as ir

from pipeline.graph.edit import is_op, nodes_behind
from pipeline.passes.quantize.activations import ActivationPlan
from pipeline.passes.quantize.layers.folding import origin
from pipeline.passes.quantize.layers.linear import LinearLayer
from pipeline.passes.quantize.plan import Plan
from pipeline_runtime.generation.rules import ENCODED, PAST

# The sizes that all of CUDA's MatMulNBits kernels take.
_INPUTS, _OUTPUTS = 64, 8


def is_decoder(graph: ir.Graph) -> bool:
    return any(str(value.name).startswith(PAST) for value in graph.inputs)


def reads_prompts(graph: ir.Graph) -> bool:
    """Tell whether a decoder reads whole prompts. One with an encoder takes tokens one by one."""
    return is_decoder(graph) and all(value.name != ENCODED for value in graph.inputs)


def unfit_for_blocks(plan: Plan, layer: LinearLayer) -> str | None:
    """Say why a target without integer arithmetic should only store a layer as int8, if so."""
    is_decoding = is_decoder(plan.model.graph) and _follows_tokens(layer)
    if plan.config.bits == 8 and not is_decoding:
        return "float16 is faster on many rows"
    if layer.width % _INPUTS or layer.matrix.shape[-1] % _OUTPUTS:
        return f"the kernels take multiples of {_INPUTS} inputs and of {_OUTPUTS} outputs"
    return None


def give_blocks(plan: Plan, calibrated: bool) -> None:
    graph, config, groups = plan.model.graph, plan.config, defaultdict(list)
    has_prompts, generates = reads_prompts(graph), is_decoder(graph)
    for linear in plan.linears:
        groups[origin(linear.layer.input)].append(linear)
    for group in groups.values():
        asked, width = {x.asked_scheme for x in group} - {None}, group[0].layer.width
        # Nothing may smooth a tied weight's input.
        is_tied = any(linear.tie for linear in group)
        wide = config.in_blocks(width, finest=is_tied or config.bits < 8)
        if wide is None or (asked and "per_block" not in asked):
            continue
        is_open = not asked and config.bits == 8
        if is_open and not (generates and _follows_tokens(group[0].layer)):
            continue
        for linear in group:
            if is_open and has_prompts and calibrated and not is_tied and config.has_blocks:
                linear.in_blocks, linear.rounding = wide, "gptq"
                continue
            is_narrow = config.bits < 8 and not (linear.tie or linear.layer.is_head)
            linear.weights = (is_narrow and config.in_blocks(width, config.bits)) or wide
            linear.rounding = "gptq" if is_narrow else "nearest"
            linear.input = ActivationPlan.per_block(wide) if config.has_blocks else linear.input


def _follows_tokens(layer: LinearLayer) -> bool:
    """Tell whether a layer's input comes from the tokens, and not only from the encoder."""
    nodes = nodes_behind([layer.input], lambda node: not is_op(node, "Shape"))
    return any(value and value.name == "input_ids" for node in nodes for value in node.inputs)
