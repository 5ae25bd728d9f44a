"""Giving a finished stage's memory back, so that the stages' peaks do not add up."""

import ctypes
import gc
import platform

import psutil

_WORTH_A_COLLECTION_BYTES = 200 * 2**20
_resident_after_release = 0


def release_memory() -> None:
    global _resident_after_release
    # A collection takes long with torch loaded, and a small model leaves nothing to collect.
    if psutil.Process().memory_info().rss - _resident_after_release < _WORTH_A_COLLECTION_BYTES:
        return
    # Graphs are full of reference cycles, and those hold the weights.
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # glibc keeps freed blocks of a layer's size for itself.
        ctypes.CDLL(None).malloc_trim(0)
    _resident_after_release = psutil.Process().memory_info().rss
