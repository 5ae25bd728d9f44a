"""A report as the value of a notebook's cell, or at a prompt."""

from html import escape
from pathlib import Path

from pipeline.report import html
from pipeline.report.cleaning import cleaned, with_short_paths
from pipeline.report.concealing import with_words
from pipeline.report.folder import read_previews
from pipeline.report.model import Report
from pipeline.tasks import TASKS


def as_text(report: Report) -> str:
    model, summary, warnings = cleaned((report.model, report.summary, report.warnings))
    lines = [f"{report.verdict.upper()} {model}: {summary}"]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])


def as_html(report: Report) -> str:
    """A frame keeps the page's styles to itself. An untrusted notebook shows only the verdict."""
    previews = read_previews(Path(str(report.recipe.get("output"))))
    if report.task in TASKS:
        words = {key: preview.words for key, preview in previews.items() if preview.words}
        differences = with_words(report.differences, TASKS[report.task], None, words)
        report = report.model_copy(update={"differences": differences})
    shown, previews = cleaned((with_short_paths(report), previews))
    return (
        f"<p><b>{shown.verdict}</b> {escape(shown.summary)}</p>"
        f'<iframe title="Report" sandbox srcdoc="{escape(html.render(shown, previews))}" '
        'style="width: 100%; height: 40em; border: 0; resize: vertical"></iframe>'
    )
