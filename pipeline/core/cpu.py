"""This machine's processor."""

from functools import cache

from cpuinfo import get_cpu_info

cpu_info = cache(get_cpu_info)


def cpu_flags() -> set[str]:
    """Return the processor's instruction sets and its architecture."""
    return {*cpu_info().get("flags", ()), cpu_info().get("arch", "").lower()}
