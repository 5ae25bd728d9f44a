"""The tables that end a command."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.report import method, tables
from pipeline.report.model import Comparison, Report

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "error": "red"}


def show(name: str, result: tables.Result, is_gated: bool = False) -> None:
    """Print a result. Under a gate no verdict is announced, since the gate gives the answer."""
    if isinstance(result, str):
        _print(_verdict("error", f"{name}: {result}"))
    elif isinstance(result, Comparison):
        _print(Text(f"\n{result.old.model} → {result.new.model}", "bold"), tables.results(result))
        _print(*_context(result), *_conclusion(result, is_gated))
    else:
        _show_run(result, is_gated)


def show_gate(colour: str, reason: str) -> None:
    style = "bold yellow" if colour == "unknown" else f"bold {colour}"
    _print(Text.assemble((f"GATE {colour.upper()}", style), f" {reason}"))


def show_summary(results: Mapping[str, tables.Result], gates: Mapping[str, str] | None) -> None:
    table = tables.overview(results)
    if gates:
        rows = [[name, gates[name], *cells] for name, _, *cells in table.rows]
        table = tables.Table([table.header[0], "Gate", *table.header[2:]], rows)
    _print(Text("\nSummary", "bold"), table)


def _show_run(report: Report, is_gated: bool) -> None:
    _print(Text(f"\n{report.model}", "bold"), tables.results(report), tables.outputs(report))
    if report.other_providers:
        _print(Text("Providers", "bold"), tables.providers(report))
    _print(*(Text(line, "dim") for line in method.setting(report)))
    _print(Text(f"Model and reports: {report.recipe['output']}\n"))
    if search := report.search:
        _print(Text("Search", "bold"), tables.candidates(search), Text(f"{search.summary}\n"))
    if baseline := report.baseline:
        _print(Text("Against the baseline", "bold"), *_context(baseline), *_warnings(baseline))
        is_said_below = baseline.summary == report.summary
        _print(Text() if is_said_below else Text(f"{baseline.summary}\n"))
    if lines := report.diagnosis.passes_to_paste:
        _print(Text(f"{tables.ADVICE}\n\n{lines}\n"))
    _print(*_conclusion(report, is_gated), *([] if is_gated else _how_to_decide(report)))


def _context(comparison: Comparison) -> list[Text]:
    lines = [f"Changed {change.kind}: {change.text}" for change in comparison.changes]
    counts = [tables.flip_counts(comparison.differences)] if comparison.differences else []
    return [Text(line) for line in (*(lines or ["Nothing changed between the runs."]), *counts)]


def _warnings(result: Report | Comparison) -> list[Text]:
    return [Text(f"Warning: {warning}", "yellow") for warning in result.warnings]


def _conclusion(result: Report | Comparison, is_gated: bool) -> list[Text]:
    summary = result.summary
    for goal in result.goals:
        summary = summary.replace(f". {goal.summary}", f".\n{goal.summary}")
    said = Text(summary) if is_gated else _verdict(result.verdict, summary)
    return [*_warnings(result), said, *map(Text, tables.explanations(result))]


def _how_to_decide(report: Report) -> list[Text]:
    needed = next((goal.samples_needed for goal in report.goals if goal.name == "max_drop"), None)
    if report.verdict != "inconclusive" or not needed:
        return []
    return [Text(f"If the data has that many, run again with --samples {needed}.")]


def _verdict(verdict: str, summary: str) -> Text:
    return Text.assemble((verdict.upper(), f"bold {_COLOURS[verdict]}"), f" {summary}")


def _print(*items: Text | tables.Table) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for item in items:
        if isinstance(item, Text):
            if not console.encoding.startswith("utf"):
                item = Text("->").join(item.split("→", allow_blank=True)) if item else item
            console.print(item, soft_wrap=True)
            continue
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for index, title in enumerate(item.header):
            table.add_column(title, justify="right" if index else "left", overflow="fold")
        for row in item.rows:
            table.add_row(*row)
        console.print(table)
