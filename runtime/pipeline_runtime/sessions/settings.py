"""Where a model runs, and with which options."""

import os
from typing import Any, Literal

import psutil

from pipeline_runtime.records import Record

CPU_PROVIDER = "CPUExecutionProvider"
LEVELS = {
    "all": "ORT_ENABLE_ALL",
    "extended": "ORT_ENABLE_EXTENDED",
    "basic": "ORT_ENABLE_BASIC",
    "off": "ORT_DISABLE_ALL",
}


def default_threads() -> int:
    """Return one thread for each physical core that this process may use."""
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


class Backend(Record, frozen=True):
    """The runtime and the execution providers of a target."""

    runtime: Literal["onnxruntime", "openvino"] = "onnxruntime"
    execution_providers: tuple[str, ...] = (CPU_PROVIDER,)
    device: str = "cpu"
    install: str = ""
    requirements: str = ""


class SessionChoices(Record, frozen=True):
    """The options of a session that a run chooses, and that its report records."""

    provider: str
    """The target's name."""
    threads: int
    optimization: str = "all"
    """One of ``LEVELS``."""
    parallel: bool = False
    """Whether independent nodes run at the same time."""
    provider_options: dict[str, bool | str] = {}
    config: dict[str, str] = {}
    """The session's config entries."""
    cuda_graphs: int = 0
    """For how many shapes a run may be kept as a CUDA graph, and replayed."""


class SessionSettings(SessionChoices, frozen=True):
    """All that it takes to open a session."""

    backend: Backend = Backend()

    @property
    def capturing(self) -> "SessionSettings":
        """The settings under which every run is captured, unless its options name no graph."""
        options = {**self.provider_options, "enable_cuda_graph": "1"}
        return self.model_copy(update={"provider_options": options})

    @property
    def providers(self) -> list[Any]:
        """The execution providers, in the form that ``InferenceSession`` takes."""
        own, *others = self.backend.execution_providers
        return [(own, self.provider_options) if self.provider_options else own, *others]
