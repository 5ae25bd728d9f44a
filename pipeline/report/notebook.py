"""A report as Python's caller gets it: as a value, and as a page in a notebook's cell."""

from html import escape
from pathlib import Path

from pipeline.report import html
from pipeline.report.cleaning import RECIPE_PATHS, cleaned, cleaned_but_for_home, with_short_paths
from pipeline.report.concealing import concealed, with_words
from pipeline.report.folder import read_previews
from pipeline.report.model import Report
from pipeline.tasks import TASKS


def for_the_caller(report: Report) -> Report:
    """Return the report as its file has it, but with the real paths, which a program can open."""
    shown = cleaned_but_for_home(concealed(report))
    update = {
        "model": report.model,
        "recipe": shown.recipe | {key: report.recipe.get(key) for key in RECIPE_PATHS},
        "other_providers": {k: for_the_caller(v) for k, v in report.other_providers.items()},
    }
    return shown.model_copy(update=update)


def as_html(report: Report) -> str:
    """Render a report for a notebook's cell.

    A frame keeps the page's styles to itself. An untrusted notebook shows only the verdict.
    """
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


Report.page_renderer = as_html
