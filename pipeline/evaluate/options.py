"""The recipe's ``latency`` section."""

from typing import Annotated

from pydantic import Field

from pipeline.core.options import Count, Options


class LatencyOptions(Options):
    batch_sizes: Annotated[tuple[Count, ...], Field(min_length=1)] | None = None
    """1 unless the model's batch size is fixed."""
    runs: Count | None = None
    """Timed runs of each model. By default, as many as fit in five seconds, from 15 to 200."""
    warmup: Annotated[int, Field(ge=0, strict=True)] = 2
    """Untimed runs before them."""
