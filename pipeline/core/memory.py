"""Giving a finished stage's memory back, so that the stages' peaks do not add up."""

import ctypes
import gc
import mmap
import platform

import numpy as np
import psutil

_WORTH_A_COLLECTION_BYTES = 200 * 2**20
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_resident_after_release = 0


def release_memory() -> None:
    global _resident_after_release
    # A collection takes long with torch loaded, and a small model leaves nothing to collect.
    if psutil.Process().memory_info().rss - _resident_after_release < _WORTH_A_COLLECTION_BYTES:
        return
    # Graphs are full of reference cycles, and those hold the weights.
    gc.collect()
    trim_heap()
    _resident_after_release = psutil.Process().memory_info().rss


def trim_heap() -> None:
    """Give back the freed blocks of a layer's size, which glibc keeps for itself."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def discard(array: np.ndarray) -> None:
    """Give back the pages of an array that is still referenced, but will never be read again."""
    first = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (array.ctypes.data + array.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if _HAS_GLIBC and size > 0 and array.flags.c_contiguous:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
