"""Tracing a PyTorch module, and checking the result at shapes that were not traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from pipeline.core.batching import Arrays, repeat_to
from pipeline.core.errors import PipelineError, summary
from pipeline.core.signature import Signature
from pipeline.core.verbosity import quiet_streams
from pipeline.graph.files import save_model
from pipeline.graph.probe import relative_error
from pipeline.models.spec import TorchModel
from pipeline.passes.export import ExportResult
from pipeline.runtime.session import Session

_TOLERANCE = 1e-3
# torch.export takes an axis of length 1 for a constant.
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3)

Check = tuple[Arrays, Arrays]
"""Inputs, and PyTorch's outputs for them."""


class _Flat(torch.nn.Module):
    """Takes tensors by position and returns them in a tuple, as an ONNX graph does."""

    def __init__(self, source: TorchModel) -> None:
        super().__init__()
        self.model, self._source = source.module, source

    def named(self, *tensors: Any) -> dict[str, Any]:
        return self._source.call(dict(zip(self._source.example, tensors, strict=True)))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self.named(*tensors).values())


def export_module(
    source: TorchModel, signature: Signature, opset: int, target: Path
) -> list[Check]:
    """Saves the model, and returns what it must give."""
    module = _Flat(source).eval()
    example = {name: tensor.detach().numpy() for name, tensor in source.example.items()}
    traced = _tensors(repeat_to(example, _TRACED_BATCH))
    model = _trace(module, traced, signature, opset)
    dynamic = _name_dynamic_axes(model, signature)
    _name_layers(model)
    # Stack traces would put this machine's paths in the model.
    ClearMetadataAndDocStringPass()(model)
    save_model(model, target)
    return [_check(module, example, dynamic, batch) for batch in _CHECKED_BATCHES]


def _tensors(arrays: Arrays) -> list[Any]:
    return [torch.tensor(array) for array in arrays.values()]


def _trace(module: _Flat, inputs: list[Any], signature: Signature, opset: int) -> ir.Model:
    axes = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if type(size) is str}
        for spec in signature.inputs
    ]
    try:
        with torch.no_grad():
            outputs = list(module.named(*inputs))
        # A failed trace prints its partial graph.
        with quiet_streams():
            program = torch.onnx.export(
                module,
                tuple(inputs),
                input_names=[spec.name for spec in signature.inputs],
                output_names=outputs,
                dynamic_shapes=(tuple(axes),),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        raise PipelineError(
            f"export failed at batch size {_TRACED_BATCH}: {summary(error.__cause__ or error)}"
        ) from error
    return program.model


def _name_dynamic_axes(model: ir.Model, signature: Signature) -> dict[str, list[int]]:
    """Give the exporter's symbols readable names, and return the lengths that stayed dynamic."""
    graph = model.graph
    names: dict[str, str] = {}
    dynamic: dict[str, list[int]] = {}
    for spec, value in zip(signature.inputs, graph.inputs, strict=True):
        assert value.shape is not None
        axes = [axis for axis in range(len(spec.shape)) if value.shape.is_dynamic(axis)]
        if "batch" in spec.shape and (axis := spec.shape.index("batch")) not in axes:
            raise PipelineError(
                f"export: the model's code fixes axis {axis} (batch) of {spec.name!r} "
                f"to {value.shape[axis]}, so it would not run at other batch sizes"
            )
        dynamic[spec.name] = [axis for axis in axes if spec.shape[axis] == "sequence"]
        for axis in axes:
            symbol, name = str(value.shape[axis]), str(spec.shape[axis])
            if symbol not in names:
                # Two lengths that the model does not tie together must not share a name.
                independent = name == "sequence" and name in names.values()
                names[symbol] = f"{spec.name}_{name}" if independent else name
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])
    return dynamic


def _name_layers(model: ir.Model) -> None:
    """Name each linear layer and convolution after its PyTorch module, for reports."""
    taken = set()
    for node in model.graph:
        scopes = node.metadata_props.get("namespace", "").split("/")
        name = scopes[-2].partition(":")[0].removeprefix("model.") if len(scopes) > 1 else ""
        weighted = any(value is not None and value.is_initializer() for value in node.inputs)
        if node.op_type in ("MatMul", "Gemm", "Conv") and weighted and name and name not in taken:
            node.name = name
            taken.add(name)


def _check(module: _Flat, example: Arrays, dynamic: dict[str, list[int]], batch: int) -> Check:
    random, inputs = np.random.default_rng(batch), {}
    for name, array in repeat_to(example, batch).items():
        for axis in dynamic[name]:
            array = array.take(range(max(1, array.shape[axis] - batch)), axis)
        if array.dtype.kind == "f":
            # Identical samples would hide a graph that mixes them up.
            array = array * random.uniform(0.5, 1.5, array.shape).astype(array.dtype)
        inputs[name] = array
    with _running(inputs), torch.no_grad():
        return inputs, {k: v.numpy() for k, v in module.named(*_tensors(inputs)).items()}


def verify(checks: list[Check], session: Session) -> ExportResult:
    errors = []
    for inputs, expected in checks:
        with _running(inputs):
            errors.append(relative_error(expected, session.run(inputs)))
        if errors[-1] > _TOLERANCE:
            raise PipelineError(
                f"export: with its batch axis or length changed ({_shapes(inputs)}), the ONNX "
                f"model differs from PyTorch by {errors[-1]:.2g} of the largest output"
            )
    return ExportResult(max_error=max(errors), checked_shapes=[_shapes(x) for x, _ in checks])


def _shapes(inputs: Arrays) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in inputs.items()}


@contextmanager
def _running(inputs: Arrays) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        raise PipelineError(
            f"export: the model does not run with its batch axis or length changed "
            f"({_shapes(inputs)}): {summary(failure)}"
        ) from failure
