"""``report.html``: one file with no scripts and nothing to fetch."""

from functools import cache
from typing import Any

from pydantic import BaseModel

from pipeline.report import charts, method, tables
from pipeline.report.concealing import Words
from pipeline.report.model import Base64, Comparison, Report

_RUN_HEADLINES = {
    "pass": "The {} model meets its goals.",
    "fail": "The {} model misses a goal.",
    "inconclusive": "The evidence does not show whether the {} model meets its goals.",
}
_COMPARISON_HEADLINES = {
    "pass": "The new run is within its budget of the old one.",
    "fail": "The new run is worse than the old one.",
    "inconclusive": "The evidence does not show whether the new run is worse than the old one.",
}


class Preview(BaseModel, frozen=True):
    """What the gallery shows of a sample."""

    caption: str
    jpeg: Base64 = ""
    """The picture, in base64."""
    words: Words | None = None
    changed_pixels: Base64 = ""
    """A PNG that marks the pixels whose class is not fp32's."""


Previews = dict[str, Preview]


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("pipeline.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(tables=tables, charts=charts, method=method)
    return environment


def render(result: Report | Comparison, previews: Previews) -> str:
    stages = tables.columns(result, every_stage=True)
    measured = {name for stage in stages.values() for name in stage.metrics}
    charted = (result.main_metric.name, "agreement", "cosine")
    template = "run.html" if isinstance(result, Report) else "comparison.html"
    return (
        _templates()
        .get_template(template)
        .render(
            previews=previews,
            result=result,
            headline=_headline(result),
            stages=stages,
            metrics=[result.metric(name) for name in charted if name in measured][:2],
        )
    )


def _headline(result: Report | Comparison) -> str:
    if isinstance(result, Comparison):
        return _COMPARISON_HEADLINES[result.verdict]
    if result.baseline and result.baseline.verdict == "fail":
        return "This run is worse than its baseline."
    if result.other_providers:
        names = [
            p for p, report in result.by_provider.items() if report.own_verdict == result.verdict
        ]
        if result.verdict == "pass":
            return "Every provider's model meets its goals."
        return _RUN_HEADLINES[result.verdict].format(names[0])
    return _RUN_HEADLINES[result.verdict].format(result.stages[-1].precision)
