"""The content of ``report.json``."""

from typing import Any, Literal

from pydantic import BaseModel

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import Latency
from pipeline.evaluate.machine import Environment
from pipeline.signature import TaskName

Verdict = Literal["pass", "fail", "inconclusive"]


class Stage(BaseModel, frozen=True):
    name: str
    """The pass that made this model."""
    precision: Literal["fp32", "int8"]
    size_bytes: int
    metrics: dict[str, Estimate] = {}
    """Empty for the stages between the first and the last."""
    latency: list[Latency] = []
    details: dict[str, Any] = {}
    """What the pass did and declined to do. For people: its keys may change."""


class Selected(BaseModel, frozen=True):
    split: str
    n: int


class DataSummary(BaseModel, frozen=True):
    source: str
    fallback: bool
    """Whether the built-in sample stood in for the recipe's source."""
    label_match: str
    calibration: Selected | None
    evaluation: Selected


class Goal(BaseModel, frozen=True):
    name: str
    limit: float
    """A rate from 0 to 1, like ``measured``."""
    measured: Estimate | None
    verdict: Verdict


class Report(BaseModel, frozen=True):
    """Everything that a run measured, and the verdict."""

    schema_version: Literal[1] = 1
    verdict: Verdict
    summary: str
    """The reason for the verdict, in a sentence."""
    warnings: list[str]
    model: str
    task: TaskName
    data: DataSummary
    goals: list[Goal]
    stages: list[Stage]
    """From the fp32 reference to the final model."""
    environment: Environment
    recipe: dict[str, Any]
    """With its defaults and overrides filled in."""
    files: list[str]
    """What the run wrote in its output folder."""
