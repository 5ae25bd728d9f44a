"""Loading, tidying and saving whole models."""

import json
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.core.paging import page_out
from pipeline.graph.edit import RUNTIME_DOMAIN, attribute, is_op
from pipeline.graph.weights import weight_bytes
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import TensorSpec

S = TypeVar("S")
# Weights inside the ONNX file are copied several times over on every save and load.
_SINGLE_FILE_BYTES = 256 * 2**20
_MAP_OUTPUTS = "pipeline.map_outputs"
_LARGEST_DEFAULT = 4096


def load_model(path: Path) -> ir.Model:
    model = from_proto(onnx.load(path, format="protobuf", load_external_data=False))
    ir.external_data.set_base_dir(model.graph, path.parent)
    return model


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Convert a model to onnx-ir.

    onnx-ir has no map type, so that of an output waits in the metadata for ``save_model``.
    """
    graph, maps = proto.graph, {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if any(
            kind.HasField("map_type") for kind in (value.type, value.type.sequence_type.elem_type)
        ):
            maps[value.name] = value.type.SerializeToString().hex()
            value.ClearField("type")
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    model = ir.serde.deserialize_model(proto)
    if maps:
        model.metadata_props[_MAP_OUTPUTS] = json.dumps(maps)
    return model


def unlist_weights(model: ir.Model) -> None:
    """Remove the weights from the graph's inputs, where older exporters list them.

    Listing them hides that they are constant. Where the largest weight is not listed, the small
    inputs that have a default are real ones.
    """
    graph = model.graph
    sizes = {
        v: v.const_value.size for v in graph.initializers.values() if v.const_value is not None
    }
    largest = max(sizes, key=sizes.__getitem__, default=None)
    are_real = model.ir_version >= 4 and largest is not None and not largest.is_graph_input()
    for value, size in sizes.items():
        if value.is_graph_input() and not (are_real and size <= _LARGEST_DEFAULT):
            graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 4)


def external_files(model: ir.Model, path: Path) -> list[Path]:
    """Return the files that hold the model's weights, which must be whole and lie in its folder."""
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
        for item in (a for node in body.all_nodes() for a in node.attributes.values()):
            yield from item.value if item.type == ir.AttributeType.TENSORS else [item.value]


def save_model(model: ir.Model, path: Path) -> None:
    """Save a model as one file, or beyond 256 MiB with its weights in ``<name>.data``."""
    maps = model.metadata_props.pop(_MAP_OUTPUTS, None)
    if weight_bytes(model.graph) > _SINGLE_FILE_BYTES:
        ir.save(model, path, external_data=f"{path.name}.data", callback=lambda *_: page_out())
    else:
        ir.save(ir.external_data.load_to_model(model), path)
    if maps:
        model.metadata_props[_MAP_OUTPUTS] = maps
        proto, types = onnx.load(path, load_external_data=False), json.loads(maps)
        for value in proto.graph.output:
            if value.name in types:
                value.type.ParseFromString(bytes.fromhex(types[value.name]))
        path.write_bytes(proto.SerializeToString())


def with_temporary_file(opened: Callable[[Path], S]) -> S:
    """Return the session that ``opened`` makes of a model that it saves, and remove the files."""
    folder, session = Path(mkdtemp()), None
    try:
        session = opened(folder / "model.onnx")
        return session
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # The runtime maps the weights, and Windows does not remove a file that is mapped.
        if session and folder.exists():
            weakref.finalize(session, _close_and_remove, vars(session), folder)


def _close_and_remove(attributes: dict[str, Any], folder: Path) -> None:
    """Drop the runtime's session, which would outlive this call, and then remove its files."""
    attributes.clear()
    shutil.rmtree(folder, ignore_errors=True)


def tidy(model: ir.Model) -> None:
    """Drop what an edit left unused, and restore order and unique names."""
    # A name would ask the runtime for an optional output that its kernel does not write.
    own = (node for node in model.graph if node.domain == RUNTIME_DOMAIN)
    left_out = [value for node in own for value in node.outputs if value.name == ""]
    for step in (common.RemoveUnusedNodesPass, common.TopologicalSortPass, common.NameFixPass):
        step()(model)
    for value in left_out:
        value.name = ""


def raise_opset(model: ir.Model, version: int) -> bool:
    """Raise the opset to at least this one, and return whether that worked.

    Nodes may be replaced.
    """
    from onnxscript.version_converter import convert_version

    if model.opset_imports.get("", 0) < version:
        # The converter needs a type for a map too, and renames the interface's open axes.
        ends = [(value.type, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]
        known = {axis for _, shape in ends for axis in shape or ()}
        for value in model.graph.outputs:
            value.type = value.type or ir.TensorType(ir.DataType.FLOAT)
        for node in model.graph.all_nodes():
            _respell_resize(node)
        with suppress(RuntimeError):
            convert_version(model, version, fallback=True)
        _unname_axes(model, known)
        for value, end in zip((*model.graph.inputs, *model.graph.outputs), ends, strict=True):
            value.type, value.shape = end
        model.ir_version = max(model.ir_version, 11 if version > 22 else 10)
    return model.opset_imports.get("", 0) >= version


def _unname_axes(model: ir.Model, known: set[int | ir.SymbolicDim]) -> None:
    """Remove the converter's names for axes, which ONNX Runtime would pass on to the outputs."""
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.shape:
            is_new = [str(axis).startswith("unk__") and axis not in known for axis in value.shape]
            value.shape = ir.Shape(
                [None if new else a for a, new in zip(value.shape, is_new, strict=True)]
            )


def _respell_resize(node: ir.Node) -> None:
    """Rewrite a Resize whose mode later opsets lack.

    Opset 13 dropped TensorFlow's ``floor((x + ½) / s)``, which is ``round((x + ½) / s − ½)``.
    """
    names = "coordinate_transformation_mode", "nearest_mode", "mode"
    modes = is_op(node, "Resize") and [attribute(node, name, "nearest") for name in names]
    if modes == ["tf_half_pixel_for_nn", "floor", "nearest"]:
        for name, mode in zip(names, ("half_pixel", "round_prefer_ceil"), strict=False):
            node.attributes[name] = ir.AttrString(name, mode)


def input_spec(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType):
        raise PipelineError(
            f"model: input {value.name!r} must be a tensor, not a sequence or a map"
        )
    shape = [
        axis if isinstance(axis, int) and axis > 0 else str(getattr(axis, "value", None) or "any")
        for axis in ([None] if value.shape is None else value.shape)
    ]
    return TensorSpec(
        name=str(value.name),
        dtype=str(value.type.dtype.numpy()),
        shape=tuple(shape),
        batch_axis=0 if shape else None,
        has_rank=value.shape is not None,
        default=None if value.const_value is None else _as_lists(value.const_value),
    )


def _as_lists(tensor: ir.TensorProtocol) -> object:
    array = tensor.numpy()
    return (array.astype(str) if tensor.dtype == ir.DataType.STRING else array).tolist()
