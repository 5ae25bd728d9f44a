"""The integer kernels that a target has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Kernels:
    layers: tuple[str, ...] = ("MatMul", "Gemm", "Gather", "Conv")
    is_static: bool = False
    is_weight_only: bool = False
    summary: str = ""
    """Why the options are limited."""
    limits: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values that are left to some of the quantizer's options."""
