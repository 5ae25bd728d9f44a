"""Keeping a large model's weights in files, so that only those in use take memory.

Every mapping here is shared with its file, so dropping its pages loses nothing.
"""

import mmap
from tempfile import TemporaryFile
from weakref import WeakSet

import numpy as np

LARGE_BYTES = 2**31
"""A model with more bytes of weights than this is worked through block by block."""
LEAST_PAGED_BYTES = 2**20

_mappings = WeakSet[mmap.mmap]()


def is_large(weight_bytes: int) -> bool:
    return weight_bytes > LARGE_BYTES


def is_worth_paging(weight_bytes: int) -> bool:
    return weight_bytes >= LEAST_PAGED_BYTES


def in_file(array: np.ndarray) -> np.ndarray:
    """Return a copy that lies in a temporary file, which goes when the copy does."""
    with TemporaryFile() as file:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0)
    # The weights that it was made from have been read by now.
    page_out()
    watch(mapping)
    return np.frombuffer(mapping, array.dtype).reshape(array.shape)


def watch(mapping: mmap.mmap) -> None:
    _mappings.add(mapping)


def page_out() -> None:
    """Give back the pages of the weights that have been read. They return when read again."""
    for mapping in list(_mappings) if hasattr(mmap, "MADV_DONTNEED") else ():
        if not mapping.closed:
            mapping.madvise(mmap.MADV_DONTNEED)
