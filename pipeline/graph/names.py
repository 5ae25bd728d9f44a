"""The names that a recipe may call a layer by."""

from fnmatch import fnmatchcase


def is_named(layer: str, pattern: str) -> bool:
    """By its own name, a parent module's, or a glob."""
    # Merged projections, such as ``a.query+key``, also answer to each part's name.
    head, *others = layer.split("+")
    names = [layer, head, *others, *(f"{head.rpartition('.')[0]}.{other}" for other in others)]
    return any(f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern) for name in names)
