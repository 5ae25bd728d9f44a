"""How a tensor's numbers become integers: ``x ≈ scale · (q − zero point)``."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class QuantSpec:
    bits: int = 8
    signed: bool = True
    symmetric: bool = True
    """Whether the zero point is the middle level. Weights always are."""
    granularity: Literal["tensor", "channel", "token", "block"] = "channel"
    """What shares a scale."""
    block_size: int | None = None
    """How many of a channel's weights make a block."""
    dynamic: bool = False
    """Whether the scales are worked out at run time."""
    pair_limit: int | None = None
    """The most that weights ``2k`` and ``2k + 1`` of a channel may add up to, in magnitude."""

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 16:
            raise ValueError(f"bits must be from 2 to 16, not {self.bits}")
        if (self.granularity == "block") != bool(self.block_size):
            raise ValueError("block_size and the granularity 'block' go together")

    @property
    def dtype(self) -> str:
        """Return the smallest NumPy type that holds the levels."""
        return f"{'int' if self.signed else 'uint'}{8 if self.bits <= 8 else 16}"

    @property
    def intervals(self) -> int:
        return 2**self.bits - 1

    @property
    def largest(self) -> int:
        """Return how many levels a symmetric range has on either side of its zero point."""
        return self.intervals // 2

    @property
    def lowest(self) -> int:
        """Return the lowest level. Blocks under eight bits have too few to leave one unused."""
        return -self.largest - bool(self.block_size and self.bits < 8)

    @property
    def label(self) -> str:
        """Name the type that holds the levels in a file, for reports."""
        return self.dtype.replace("8", "4") if self.bits <= 4 else self.dtype

    @property
    def middle(self) -> int:
        return 0 if self.signed else self.largest + 1

    def scale(self, low: Any, high: Any) -> Any:
        """Return the scale of a range that holds zero, or the scales of arrays of such ranges."""
        if self.symmetric:
            return np.maximum(-low, high) / self.largest
        return (high - low) / self.intervals

    def zero_point(self, low: float, scale: float) -> int:
        if self.symmetric:
            return self.middle
        return self.middle - self.largest - 1 + min(round(-low / scale), self.intervals)
