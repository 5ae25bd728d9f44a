"""Paths as users type them."""

import os
from pathlib import Path


def from_home(path: str | os.PathLike[str]) -> Path:
    """As a shell does it: a ``~name`` that is nobody's stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
