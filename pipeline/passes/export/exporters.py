"""PyTorch's two ONNX exporters, behind one interface."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar
from unittest.mock import patch

import onnx_ir as ir
import torch
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from pipeline.graph.edit import operand
from pipeline.graph.files import load_model, raise_opset
from pipeline.graph.names import record_folded_norms
from pipeline.passes.export.dynamic_sizes import DynamicStrides
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature

_LAYERS = ("MatMul", "Gemm", "Conv")

Edge = tuple[str, int]
"""An axis, and a size on either side of a branch in the model's code."""
_FAR = {"batch": 33, "sequence": 1024}
"""Sizes to try where the exporter cannot tell at which one the code branches."""


@dataclass(frozen=True)
class Trace:
    model: ir.Model
    edges: Sequence[Edge] = ()


class Exporter(ABC):
    name: ClassVar[str]
    sees_branches: ClassVar[bool]
    """Whether it notices where the model's code branches on a size or a value."""
    longest_check: ClassVar[int]
    """The most tokens worth a check, of a model that takes more."""

    @abstractmethod
    def trace(
        self, module: Any, inputs: list[Any], signature: Signature, outputs: list[str], opset: int
    ) -> Trace: ...


class TorchExport(Exporter):
    name, sees_branches, longest_check = "torch.export", True, 1024

    def trace(
        self, module: Any, inputs: list[Any], signature: Signature, outputs: list[str], opset: int
    ) -> Trace:
        axes = [dict.fromkeys(free, torch.export.Dim.AUTO) for free in _dynamic_axes(signature)]
        program = torch.onnx.export(
            module,
            tuple(inputs),
            input_names=signature.names,
            output_names=outputs,
            dynamic_shapes=(tuple(axes),),
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
        names = _name_dynamic_axes(program.model.graph, signature)
        scopes = (n.metadata_props.get("namespace", "").split("/") for n in program.model.graph)
        _name_layers(program.model, [s[-2].partition(":")[0] if s[1:] else "" for s in scopes])
        return Trace(program.model, list(_edges(program.exported_program, names)))


def _dynamic_axes(signature: Signature) -> list[dict[int, str]]:
    return [
        {index: axis for index, axis in enumerate(spec.shape) if isinstance(axis, str)}
        for spec in signature.inputs
    ]


def _name_dynamic_axes(graph: ir.Graph, signature: Signature) -> dict[str, str]:
    """Give the exporter's symbols readable names, and return the signature's name for each."""
    names: dict[str, str] = {}
    axes: dict[str, str] = {}
    for value, free in zip(graph.inputs, _dynamic_axes(signature), strict=True):
        assert value.shape is not None
        for index, axis in free.items():
            if value.shape.is_static(index):
                raise PipelineError(
                    f"the model's code fixes axis {index} ({axis}) of {value.name!r} "
                    f"to {value.shape[index]}"
                )
            if (symbol := str(value.shape[index])) not in names:
                # Two lengths that the model does not tie together must not share a name.
                independent = axis == "sequence" and axis in names.values()
                names[symbol], axes[symbol] = f"{value.name}_{axis}" if independent else axis, axis
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])
    return axes


def _edges(program: Any, axes: dict[str, str]) -> Iterator[Edge]:
    """Yield the sizes around each branch on a size, which narrows its range but is not in ONNX."""
    for symbol, bounds in program.range_constraints.items():
        if axis := axes.get(str(symbol)):
            if bounds.lower == bounds.upper and axis in _FAR:
                # The code read it as a plain number, as ``len(x)`` does.
                yield axis, _FAR[axis]
            if bounds.lower > 2:
                yield axis, int(bounds.lower) - 1
            if bounds.upper.is_Integer:
                yield from ((axis, int(bounds.upper) + beyond) for beyond in (0, 1))


def _name_layers(model: ir.Model, modules: Sequence[str]) -> None:
    """Name each linear layer and convolution after its PyTorch module, for reports."""
    taken, norms = set(), {}
    for node, module in zip(model.graph, modules, strict=True):
        name = module.removeprefix("model.")
        weighted = any(value is not None and value.is_initializer() for value in node.inputs)
        if node.op_type in _LAYERS and weighted and name and name not in taken:
            node.name = name
            if (own := _owner_before_folding(node)) and own not in taken:
                node.name, norms[own] = own, name
            taken |= {name, node.name}
    record_folded_norms(model, norms)


def _owner_before_folding(node: ir.Node) -> str | None:
    """Return the layer's own module, if the exporter folded a batch normalization into it.

    Such a node takes the normalization's scope, and only its weight keeps the layer's name.
    """
    operator = node.metadata_props.get("namespace", "").rpartition("/")[2]
    owner, _, kind = str(operand(node, 1).name).removeprefix("model.").rpartition(".")
    return owner if "batch_norm" in operator and kind == "weight" else None


class TorchScript(Exporter):
    """The exporter that records one call, and so takes code that ``torch.export`` cannot follow."""

    name, sees_branches, longest_check = "TorchScript tracing", False, 4096
    _NEWEST_OPSET = 20

    def trace(
        self, module: Any, inputs: list[Any], signature: Signature, outputs: list[str], opset: int
    ) -> Trace:
        with (
            TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            DynamicStrides(),
            # A failure would print the whole graph, from C++.
            patch.object(torch._C, "_jit_onnx_log"),
        ):
            torch.onnx.export(
                module,
                tuple(inputs),
                path := str(Path(folder, "model.onnx")),
                input_names=signature.names,
                output_names=outputs,
                dynamic_axes=dict(zip(signature.names, _dynamic_axes(signature), strict=True)),
                opset_version=min(opset, self._NEWEST_OPSET),
                dynamo=False,
            )
            model = ir.external_data.load_to_model(load_model(Path(path)))
        if unused := set(signature.names) - {value.name for value in model.graph.inputs}:
            raise PipelineError(f"the trace does not read the input {min(unused)!r}")
        # A layer that is called twice gets two copies of its weight.
        DeduplicateHashedInitializersPass()(model)
        scopes = (str(node.name).split("/")[1:-1] for node in model.graph)
        _name_layers(model, [".".join(scope) for scope in scopes])
        raise_opset(model, opset)
        return Trace(model, [("batch", _FAR["batch"])])
