"""How much other work took the cores that a measurement was meant to have."""

import os
import time

import psutil

from pipeline_runtime.sessions.settings import default_threads

# The system counts in hundredths of a second, so a shorter span shows mostly rounding.
_SHORTEST_SECONDS = 0.5


class Disturbance:
    """Since it was made."""

    def __init__(self, threads: int) -> None:
        self._spare = max(default_threads() - threads, 0)
        self._others, self._started = _seconds_of_others(), time.perf_counter()

    def cores(self) -> float | None:
        """Those that other processes kept busy on average, beyond any that were to spare."""
        taken, seconds = _seconds_of_others() - self._others, time.perf_counter() - self._started
        if seconds < _SHORTEST_SECONDS:
            return None
        return round(max(taken / seconds - self._spare, 0), 2)


def _seconds_of_others() -> float:
    """On the cores that this process may use. What a hypervisor took from them counts too."""
    cores = psutil.cpu_times(percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    kinds = ("user", "nice", "system", "steal")
    busy = (
        getattr(x, kind, 0) for number, x in enumerate(cores) if number in own for kind in kinds
    )
    return sum(busy) - time.process_time()
