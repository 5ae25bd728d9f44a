"""What a measurement ran on."""

import platform
import shutil
import subprocess
from functools import cache
from importlib.metadata import version

from pydantic import BaseModel

from pipeline.core.cpu import cpu_flags, cpu_info
from pipeline_runtime.sessions.session import VERSION

_PACKAGES = ("pipeline-onnx", "onnx", "torch", "transformers", "datasets", "numpy")
# The instruction sets that decide how fast integer kernels are.
_INTEGER_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm")


class Environment(BaseModel, frozen=True):
    cpu: str
    threads: int
    platform: str
    versions: dict[str, str]
    gpu: str | None = None
    """Only where the model was measured on one."""


def integer_features() -> str:
    return ", ".join(name for name in _INTEGER_FEATURES if name in cpu_flags())


def cpu_name() -> str:
    brand = cpu_info().get("brand_raw") or platform.machine()
    return f"{brand} ({integer_features()})" if integer_features() else brand


@cache
def gpu_name() -> str:
    """Every GPU that the driver lists, with its version."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listed = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True).stdout
    return "; ".join(dict.fromkeys((listed or "an unnamed GPU").strip().splitlines()))


def environment(threads: int, on_gpu: bool = False, runtime: str = "onnxruntime") -> Environment:
    versions = {"python": platform.python_version(), "onnxruntime": VERSION}
    versions |= {name: version(name) for name in (*_PACKAGES, runtime) if name not in versions}
    system = f"{platform.system()} {platform.machine()}"
    gpu = gpu_name() if on_gpu else None
    return Environment(cpu=cpu_name(), threads=threads, platform=system, versions=versions, gpu=gpu)
