"""The table that ends a run."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.report import tables
from pipeline.report.model import Report

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def show(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    content = tables.results(report)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(content.header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*row)
    console.print(f"\n{report.model}", style="bold", soft_wrap=True)
    console.print(table)
    lines = [
        *(Text(line, "dim") for line in tables.setting(report)),
        Text(f"Model and reports: {report.recipe['output']}\n"),
        *(Text(f"Warning: {warning}", "yellow") for warning in report.warnings),
        Text.assemble(
            (report.verdict.upper(), f"bold {_COLOURS[report.verdict]}"), f" {report.summary}"
        ),
    ]
    for line in lines:
        console.print(line, soft_wrap=True)
