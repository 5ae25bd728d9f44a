"""Setting the sizes in the graph, and checking that its outputs stay the same."""

from pathlib import Path

import onnx_ir as ir
from onnxscript.optimizer import fold_constants

from pipeline.core.synthetic import synthetic_inputs
from pipeline.graph.files import load_model, save_model, tidy
from pipeline.graph.probe import open_session, relative_error
from pipeline.passes.fix_shapes import FixShapesResult
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature

_TOLERANCE = 1e-4
_FOLDED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def fix_shapes(
    source: Path, signature: Signature, sample_shapes: dict[str, tuple[int, ...]], target: Path
) -> FixShapesResult:
    """Give the model the shapes in ``signature``, and check that its outputs stay the same."""
    model = load_model(source)
    inputs = synthetic_inputs(signature.inputs, sample_shapes, signature.fixed_batch or 2)
    try:
        expected = open_session(model, [], optimize=False).run(inputs)
    except PipelineError as error:
        raise PipelineError(f"passes.fix_shapes: {error}") from error
    count = len(model.graph)
    _set_sizes(model.graph, signature)
    fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    tidy(model)
    if all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs):
        _set_batch_of_outputs(
            model.graph, {name: y.shape for name, y in expected.items()}, signature.fixed_batch
        )
    save_model(model, target)
    error_size = relative_error(expected, open_session(model, [], optimize=False).run(inputs))
    if error_size > _TOLERANCE:
        raise PipelineError(f"passes.fix_shapes: the outputs changed by {error_size:.2g}")
    shapes = {spec.name: list(spec.shape) for spec in signature.inputs}
    return FixShapesResult(shapes=shapes, folded=count - len(model.graph), max_error=error_size)


def _set_sizes(graph: ir.Graph, signature: Signature) -> None:
    shapes, sizes = {spec.name: spec.shape for spec in signature.inputs}, dict[str | None, int]()
    for value in graph.inputs:
        if value.shape is None:
            continue
        pairs = list(zip(value.shape, shapes[str(value.name)], strict=True))
        sizes |= {a.value: n for a, n in pairs if isinstance(a, ir.SymbolicDim) and type(n) is int}
        value.shape = ir.Shape([size if isinstance(size, int) else axis for axis, size in pairs])
    sizes.pop(None, None)
    for value in (output for node in graph for output in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(getattr(a, "value", None), a) for a in value.shape])


def _should_fold(node: ir.Node) -> bool | None:
    """Allow folding only of shapes and indices, lest int8 weights turn back into floats."""
    is_about_shapes = all(v is None or v.dtype in _FOLDED_TYPES for v in node.inputs)
    return None if is_about_shapes else False


def _set_batch_of_outputs(
    graph: ir.Graph, seen: dict[str, tuple[int, ...]], batch: int | None
) -> None:
    """Give the first output the fixed batch size, even where shape inference lost track of it."""
    first = graph.outputs[0]
    if (
        first.shape
        and isinstance(first.type, ir.TensorType)
        and seen[str(first.name)][:1] == (batch,)
    ):
        first.shape = ir.Shape([seen[str(first.name)][0], *first.shape[1:]])
