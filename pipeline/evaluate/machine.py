"""What a measurement ran on, and how much other work took the cores that it was meant to have."""

import os
import platform
import shutil
import subprocess
import time
from functools import cache
from importlib.metadata import version

import psutil
from pydantic import BaseModel

from pipeline.core.cpu import cpu_flags, cpu_info
from pipeline_runtime.sessions.session import VERSION
from pipeline_runtime.sessions.settings import default_threads

_PACKAGES = ("pipeline-onnx", "onnx", "torch", "transformers", "datasets", "numpy")
# The instruction sets that decide how fast integer kernels are.
_INTEGER_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm")
# The system counts in hundredths of a second, so a shorter span shows mostly rounding.
_SHORTEST_SECONDS = 0.5


class Environment(BaseModel, frozen=True):
    cpu: str
    threads: int
    platform: str
    versions: dict[str, str]
    gpu: str | None = None
    """The GPU's name, if the model was measured on one."""


def integer_features() -> str:
    return ", ".join(name for name in _INTEGER_FEATURES if name in cpu_flags())


def cpu_name() -> str:
    brand = cpu_info().get("brand_raw") or platform.machine()
    return f"{brand} ({integer_features()})" if integer_features() else brand


@cache
def gpu_name() -> str:
    """Return every GPU that the driver lists, with its version."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listed = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True).stdout
    return "; ".join(dict.fromkeys((listed or "an unnamed GPU").strip().splitlines()))


def environment(threads: int, on_gpu: bool = False, runtime: str = "onnxruntime") -> Environment:
    versions = {"python": platform.python_version(), "onnxruntime": VERSION}
    versions |= {name: version(name) for name in (*_PACKAGES, runtime) if name not in versions}
    system = f"{platform.system()} {platform.machine()}"
    gpu = gpu_name() if on_gpu else None
    return Environment(cpu=cpu_name(), threads=threads, platform=system, versions=versions, gpu=gpu)


class Disturbance:
    """Measures the work of other processes, from the moment that it is made."""

    def __init__(self, threads: int) -> None:
        self._spare = max(default_threads() - threads, 0)
        self._others, self._started = _seconds_of_others(), time.perf_counter()

    def cores(self) -> float | None:
        """Return how many cores other processes kept busy, beyond any that were to spare."""
        taken, seconds = _seconds_of_others() - self._others, time.perf_counter() - self._started
        if seconds < _SHORTEST_SECONDS:
            return None
        return round(max(taken / seconds - self._spare, 0), 2)


def _seconds_of_others() -> float:
    """Return the CPU time that other processes or a hypervisor took of this process's cores."""
    cores = psutil.cpu_times(percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    kinds = ("user", "nice", "system", "steal")
    busy = (
        getattr(x, kind, 0) for number, x in enumerate(cores) if number in own for kind in kinds
    )
    return sum(busy) - time.process_time()
