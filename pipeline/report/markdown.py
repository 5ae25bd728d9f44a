"""``report.md``"""

import re

from pipeline.report import tables
from pipeline.report.model import Report


def render(report: Report) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in report.environment.versions.items())
    blocks = [
        f"# {escape(report.model)}: {report.verdict}",
        escape(report.summary),
        *(f"> **Warning:** {escape(warning)}" for warning in report.warnings),
        table(tables.results(report)),
        "\n".join(
            f"- {escape(line)}" for line in [*tables.setting(report), f"Versions: {versions}."]
        ),
        "## Passes",
        table(tables.passes(report), align="---"),
    ]
    return "\n\n".join(blocks) + "\n"


def table(content: tables.Table, align: str = "--:") -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(map(escape, cells)) + " |"

    rule = "|---|" + f"{align}|" * (len(content.header) - 1)
    return "\n".join([line(content.header), rule, *map(line, content.rows)])


def escape(text: str) -> str:
    """Names come from users, and must stay text."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Brackets make a link only before "(" or "[", and "_" inside a word is not emphasis.
    return re.sub(r"[\\`*|~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
