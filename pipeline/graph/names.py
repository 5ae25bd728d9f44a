"""The names that a recipe may call a layer by."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import onnx_ir as ir

_FOLDED_NORMS = "pipeline.folded_norms"


def is_named(layer: str, pattern: str) -> bool:
    """Return whether the pattern is the layer's name, a parent module's, or a matching glob."""
    # Merged projections, such as ``a.query+key``, also answer to each part's name.
    head, *others = layer.split("+")
    names = [layer, head, *others, *(f"{head.rpartition('.')[0]}.{other}" for other in others)]
    return any(f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern) for name in names)


def record_folded_norms(model: ir.Model, norms: Mapping[str, str]) -> None:
    """Record, by each layer's name, the batch normalization that was folded into it."""
    if norms:
        model.metadata_props[_FOLDED_NORMS] = json.dumps(norms)


def layers_named(model: ir.Model, layers: Iterable[str], pattern: str) -> list[str]:
    """Return the layers that the pattern names, or whose folded batch normalization it names."""
    norms = json.loads(model.metadata_props.get(_FOLDED_NORMS, "{}"))
    return [x for x in layers if is_named(x, pattern) or is_named(norms.get(x, x), pattern)]
