"""Giving a finished stage's memory back, so that the stages' peaks do not add up."""

import ctypes
import gc
import platform


def release_memory() -> None:
    # Graphs are full of reference cycles, and those hold the weights.
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # glibc keeps freed blocks of a layer's size for itself.
        ctypes.CDLL(None).malloc_trim(0)
