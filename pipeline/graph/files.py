"""Loading, tidying and saving whole models."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.core.errors import PipelineError
from pipeline.core.signature import TensorSpec

# Weights inside the ONNX file are copied several times over on every save and load.
_SINGLE_FILE_BYTES = 256 * 2**20


def load_model(path: Path) -> ir.Model:
    return ir.load(path, format="protobuf")


def external_files(model: ir.Model, path: Path) -> list[Path]:
    """The files that hold the model's weights, which must be whole and lie in its folder."""
    ends: dict[str, int] = {}
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            location = os.fspath(tensor.location)
            ends[location] = max(ends.get(location, 0), (tensor.offset or 0) + tensor.nbytes)
    for location, end in ends.items():
        file = path.parent / location
        if not Path(os.path.realpath(file)).is_relative_to(path.parent.resolve()):
            fault = "lies outside its folder. Copy the file there, and save the model again"
        elif not file.is_file():
            fault = "is missing"
        elif file.stat().st_size < end:
            fault = f"is cut short: it has {file.stat().st_size:,} of {end:,} bytes"
        elif file.stat().st_nlink > 1:
            fault = "is a hard link, and so could be any file on the disk. Use a copy"
        else:
            continue
        raise PipelineError(f"model: {path} keeps weights in {location!r}, which {fault}")
    return sorted(path.parent / location for location in ends)


def _tensors(model: ir.Model) -> Iterator[object]:
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (body, *body.subgraphs()):
            yield from (value.const_value for value in graph.initializers.values())
        for attribute in (a for node in body.all_nodes() for a in node.attributes.values()):
            is_list = attribute.type == ir.AttributeType.TENSORS
            yield from attribute.value if is_list else [attribute.value]


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def unmap_weights(model: ir.Model) -> None:
    """Give back the pages of external weights that have been read. They return when read again."""
    for value in model.graph.initializers.values():
        mapping = getattr(value.const_value, "raw", None)
        if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def save_model(model: ir.Model, path: Path) -> None:
    """One file up to 256 MiB; beyond that the weights go in ``<name>.data``."""
    if weight_bytes(model) > _SINGLE_FILE_BYTES:
        ir.save(model, path, external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path)


def tidy(model: ir.Model) -> None:
    """Drop what an edit left unused, and restore order and unique names."""
    for step in (common.RemoveUnusedNodesPass, common.TopologicalSortPass, common.NameFixPass):
        step()(model)


def raise_opset(model: ir.Model, version: int) -> bool:
    """Whether the model now has at least this opset. Nodes may have been replaced."""
    from onnxscript.version_converter import convert_version

    if model.opset_imports.get("", 0) < version:
        with suppress(RuntimeError):
            convert_version(model, version, fallback=True)
        model.ir_version = max(model.ir_version, 11 if version > 22 else 10)
    return model.opset_imports.get("", 0) >= version


def input_spec(value: ir.Value) -> TensorSpec:
    if not value.shape or value.dtype is None:
        raise PipelineError(f"model: input {value.name!r} must be a tensor with a batch axis")
    shape = [
        axis if isinstance(axis, int) and axis > 0 else str(getattr(axis, "value", None) or "any")
        for axis in value.shape
    ]
    return TensorSpec(name=str(value.name), dtype=str(value.dtype.numpy()), shape=tuple(shape))
