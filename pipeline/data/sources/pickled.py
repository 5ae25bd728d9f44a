"""Reading a ``.npy`` file of objects, which is how NumPy saves samples of unlike lengths.

It is a pickle, and a pickle can run any code. Here nothing that it names is called: it may only
describe arrays, which are then built from their bytes.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

_ARRAY_PARTS = ("_reconstruct", "ndarray", "dtype", "scalar")


class _Described:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] != "numpy" or name not in _ARRAY_PARTS:
            raise ValueError(f"it holds a {module}.{name}; save arrays, lists or texts")
        return lambda *arguments: _Described(*arguments)


def read_objects(path: Path) -> np.ndarray | None:
    """``None`` for a file of plain values."""
    with path.open("rb") as file:
        formats = np.lib.format
        is_first = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        return _built(_Reader(file).load()) if header(file)[2].hasobject else None


def _built(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [*map(_built, item)]
    if not isinstance(item, _Described):
        return item
    _, shape, kind, is_fortran, content = item.state or (1, (), *_number(*item.arguments))
    if isinstance(content, list):
        return np.fromiter(map(_built, content), object, len(content)).reshape(shape)
    dtype = np.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1])
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


def _number(kind: _Described, content: bytes) -> tuple[_Described, bool, bytes]:
    return kind, False, content
