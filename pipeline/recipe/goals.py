"""The recipe's ``goals`` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeline.core.options import Options, Positive, Text

Percent = Annotated[float, Field(ge=0, le=100, strict=True)]
Margin = Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)]


Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]

TIME_STATISTICS = ("avg", "min", "max", "p50", "p75", "p90", "p95", "p99", "p999")
COSTS = {
    "size_bytes",
    *(f"{kind}_{name}" for kind in ("latency", "throughput") for name in TIME_STATISTICS),
}


class Limit(Options):
    metric: Text
    """A reported metric, main, size_bytes, or one such as latency_p90 or throughput_avg."""
    of: Literal["value", "change", "ratio"] = "value"
    """The final model's value, that less fp32's, or that over fp32's."""
    min: Number | None = None
    max: Number | None = None

    @model_validator(mode="after")
    def _has_one_side(self) -> Self:
        if (self.min is None) == (self.max is None):
            raise ValueError("give either min or max")
        return self


class Goals(Options):
    max_drop: Percent = 1.0
    """The most that the task's main metric may lose, in points. For perplexity, in percent."""
    min_agreement: Percent = 95.0
    """Without labels: the least share of predictions that must equal fp32's, in percent."""
    min_cosine: Percent = 99.0
    """Without labels, for embeddings or when set: the least mean cosine to fp32's, in percent."""
    min_neighbours: Percent = 90.0
    """For image embeddings: the least share of fp32's nearest neighbours to keep, in percent."""
    max_output_error: Positive | None = None
    """Each output's largest error, in percent of its variation. By default it follows the role."""
    max_disagreement: Percent | None = None
    """With or without labels: the largest share of predictions that may change, in percent."""
    min_speedup: Positive | None = None
    """The least ratio of fp32's time to the final model's."""
    max_latency_ms: Positive | None = None
    """The longest median time of the final model, in its worst case if it has one."""
    max_size_mb: Positive | None = None
    """The largest size of the final model, in millions of bytes."""
    max_slowdown: Margin | None = None
    """How much slower than the baseline the final model may be, in percent."""
    max_growth: Margin | None = None
    """How much larger than the baseline the final model may be, in percent."""
    limits: tuple[Limit, ...] = ()
    """Bounds on any other metric, in its own unit."""

    def is_set(self, name: str) -> bool:
        """Tell whether the user chose a goal.

        A report's recipe lists every goal, so there only a value other than the default shows a
        choice.
        """
        given = self.model_fields_set
        is_listed = {"max_slowdown", "max_growth", "min_speedup", "min_cosine", "limits"} <= given
        return getattr(self, name) != getattr(Goals(), name) or (name in given and not is_listed)
