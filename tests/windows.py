"""Windows' rule that a file in use cannot be removed, renamed or replaced, on Linux."""

import errno
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

_refusals = []


def _files_in_use():
    process = psutil.Process()
    lines = Path("/proc/self/maps").read_text("utf-8").splitlines()
    mapped = {line[line.index("/") :] for line in lines if "/" in line}
    return mapped | {file.path for file in process.open_files()}


def _refuse(event, arguments):
    if not _refusals or event not in ("os.remove", "os.rename"):
        return
    count = 1 if event == "os.remove" else 2
    for name, folder in zip(arguments[:count], arguments[count:], strict=True):
        base = f"/proc/self/fd/{folder}" if folder not in (None, -1) else "."
        path = str(Path(base, os.fsdecode(name)).resolve())
        # filelock knows the rule, and takes another way on Windows.
        if not path.endswith(".lock") and path in _files_in_use():
            _refusals[-1].append(path)
            raise PermissionError(errno.EACCES, "It is being used by another process", path)


sys.addaudithook(_refuse)


@contextmanager
def windows_rule():
    """Enforce the rule, and yield the list of paths that it has refused."""
    _refusals.append([])
    try:
        yield _refusals[-1]
    finally:
        _refusals.pop()
