"""Trying each opset from the wanted one up, until one has all that the graph needs."""

from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

from pipeline.graph.files import load_model, save_model, tidy
from pipeline.graph.probe import open_session
from pipeline.passes.lower_opset import LowerOpsetResult
from pipeline.passes.lower_opset.operators import SPELLINGS
from pipeline_runtime.errors import PipelineError, summary

# Since opset 18, these alone have changed the meaning of what they already took.
_REDEFINED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}
_LAST_KNOWN = 25


def lower_opset(source: Path, wanted: int, target: Path) -> LowerOpsetResult:
    model, obstacles, spelled = load_model(source), list[str](), Counter[str]()
    if model.functions:
        InlinePass()(model)
    for opset in range(wanted, model.opset_imports.get("", 0)):
        try:
            spelled = _lower(lowered := model.clone(), opset)
            open_session(lowered, [], optimize=False)
        except PipelineError as error:
            reason = summary(error).removeprefix("PipelineError: ")
            obstacles, spelled = [f"at opset {opset}, {reason}"], Counter()
        else:
            model = lowered
            break
    save_model(model, target)
    return LowerOpsetResult(spelled_out=spelled, obstacles=obstacles)


def _lower(model: ir.Model, opset: int) -> Counter[str]:
    own, spelled = model.opset_imports[""], Counter[str]()
    if own > _LAST_KNOWN:
        raise PipelineError(f"operators of opset {own} may mean something else")
    for node in [node for node in model.graph.all_nodes() if node.domain == ""]:
        if onnx.defs.has(node.op_type, opset):
            _drop_later_attributes(node, own, opset)
        elif node.op_type in SPELLINGS:
            SPELLINGS[node.op_type](node)
            spelled[node.op_type] += 1
        else:
            raise PipelineError(f"there is no {node.op_type}")
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    tidy(model)
    RemoveUnusedOpsetsPass()(model)
    return spelled


def _drop_later_attributes(node: ir.Node, own: int, opset: int) -> None:
    if opset < _REDEFINED.get(node.op_type, 0) <= own:
        raise PipelineError(f"{node.op_type} means something else")
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, own))
    for name in node.attributes.keys() - old.attributes.keys():
        default = new.attributes[name].default_value
        if not default.type or node.attributes[name].value != onnx.helper.get_attribute_value(
            default
        ):
            raise PipelineError(f"{node.op_type} has no {name}")
        del node.attributes[name]
    node.version = None
