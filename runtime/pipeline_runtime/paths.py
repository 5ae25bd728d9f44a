"""Paths as users type them."""

import os
from pathlib import Path


def from_home(path: str | os.PathLike[str]) -> Path:
    """Expand ``~`` as a shell does, which leaves the ``~name`` of an unknown user as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
