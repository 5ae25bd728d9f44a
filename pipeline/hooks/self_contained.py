"""Tells whether a script's text alone decides what its hooks do, so that they can be cached.

A script is self-contained if it imports only libraries that compute, and names none of their
functions that read a file. Any doubt means no, which only costs time.
"""

import ast
import re
from collections.abc import Collection, Iterator

_LIBRARIES = (
    *("__future__", "abc", "collections", "dataclasses", "enum", "functools", "itertools"),
    *("math", "operator", "random", "re", "string", "typing"),
    *("numpy", "onnx", "torch", "torchvision.transforms", "PIL.Image", "PIL.ImageOps"),
    *("olive", "pipeline"),
)
# Attributes are matched with their dot, so that a module's `.eval()` is not the built-in `eval`.
_MAY_READ = re.compile(
    r"open|load(?!er)|read|file|path|memmap|datasource|pretrained|evaluator"
    r"|from_?(txt|text|regex|csv|json|parquet)|import|^(exec|eval|getattr)$"
    r"|\.(io|hub|datasets|models|os|sys)\b",
    re.IGNORECASE,
)


def is_self_contained(text: bytes, own_modules: Collection[str]) -> bool:
    """Check one file. It may also import ``own_modules``, which the caller has to check too."""
    allowed = tuple(f"{name}." for name in (*_LIBRARIES, *own_modules))
    for node in ast.walk(ast.parse(text)):
        names = list(_imported(node))
        if not all(f"{name}.".startswith(allowed) for name in names):
            return False
        if isinstance(node, ast.Name):
            names = [node.id]
        elif isinstance(node, ast.Attribute):
            names = [f".{node.attr}"]
        if any(map(_MAY_READ.search, names)):
            return False
    return True


def _imported(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
