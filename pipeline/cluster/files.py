"""A folder's files, on their way between machines that share no disk."""

from pathlib import Path
from typing import Any

import numpy as np

Files = dict[str, Any]
"""A folder's files by name: their bytes, or references to them in Ray's object store."""


def read_files(folder: Path) -> Files:
    return {file.name: np.fromfile(file, np.uint8) for file in folder.iterdir()}


def write_files(files: Files, folder: Path) -> None:
    import ray

    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (data if isinstance(data, np.ndarray) else ray.get(data)).tofile(folder / name)
