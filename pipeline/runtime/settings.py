"""How ONNX Runtime runs a model."""

import os
from collections.abc import Mapping
from typing import Any

import psutil
from pydantic import BaseModel

from pipeline.core.artifact import Precision
from pipeline.targets import TARGETS
from pipeline.targets.base import DEFAULT_TARGET, Target

LEVELS = {
    "all": "ORT_ENABLE_ALL",
    "extended": "ORT_ENABLE_EXTENDED",
    "basic": "ORT_ENABLE_BASIC",
    "off": "ORT_DISABLE_ALL",
}


def default_threads() -> int:
    """One for each physical core that this process may use."""
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


class Settings(BaseModel, frozen=True):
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

    @classmethod
    def suiting(
        cls,
        provider: str = DEFAULT_TARGET,
        threads: int | None = None,
        precision: Precision = "fp32",
    ) -> "Settings":
        target = TARGETS[provider]
        return cls(
            provider=provider,
            threads=threads or default_threads(),
            optimization=target.optimization or "all",
            provider_options=dict(target.provider_options(precision)),
            config=dict(target.session_config),
        )

    def with_options(self, options: Mapping[str, bool | str]) -> "Settings":
        return self.model_copy(update={"provider_options": {**self.provider_options, **options}})

    @property
    def target(self) -> Target:
        return TARGETS[self.provider]

    @property
    def providers(self) -> list[Any]:
        """As ``InferenceSession`` takes them."""
        own, *others = self.target.execution_providers
        return [(own, self.provider_options) if self.provider_options else own, *others]
