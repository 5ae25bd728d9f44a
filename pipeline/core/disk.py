"""Writing to a disk that may be full, or shared with another run."""

import errno
import gc
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pipeline_runtime.errors import PipelineError

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_NEARLY_FULL_BYTES = 2**16


class NoRoomError(PipelineError, OSError):
    pass


@contextmanager
def writing_to(folder: Path, cure: str = "Free some space and run again.") -> Iterator[None]:
    """Report a full disk as the cause of an error, whatever a library or a hook made of it."""
    try:
        yield
    except NoRoomError:
        raise
    except Exception as error:
        if cause := _lack_of_room(error, folder):
            raise NoRoomError(f"cannot write to {folder}: {cause}. {cure}") from error
        raise


def _lack_of_room(error: BaseException | None, folder: Path) -> str | None:
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return error.strerror
        error = error.__cause__ or error.__context__
    # NumPy and ONNX Runtime report a short write without its number.
    is_full = folder.exists() and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
    return "No space left on device" if is_full else None


@contextmanager
def passing_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock that leaves no file behind. A process that waits for it makes a new file."""
    with FileLock(path, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release instead
                path.unlink()


def remove_folder(folder: Path) -> None:
    """Remove a scratch folder, so far as no file in it is still in use."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        # Windows keeps a mapped file, and a reference cycle may be all that holds the mapping.
        gc.collect()
        shutil.rmtree(folder, ignore_errors=True)
