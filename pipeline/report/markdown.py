"""``report.md``, which also serves as a pull-request comment."""

import re
from collections.abc import Iterator, Mapping

from pipeline.report import method, tables
from pipeline.report.model import Comparison, Differences, Report

# GitHub refuses a comment of more than 65,536 characters.
_LONGEST = 60_000
_LONGEST_TEXT = 1000
_LAYERS = 10


def render(result: Report | Comparison) -> str:
    return _fitted(_blocks(result))


def render_all(results: Mapping[str, tables.Result]) -> str:
    if len(results) == 1 and not isinstance(only := next(iter(results.values())), str):
        return render(only)
    blocks = ["## Summary", table(tables.overview(results))]
    for name, result in results.items():
        blocks.append(f"### {escape(name)}: {tables.verdict_of(result)}")
        blocks += [escape(result)] if isinstance(result, str) else _verdict(result)
    return _fitted(iter(blocks))


def _fitted(blocks: Iterator[str]) -> str:
    text = ""
    for block in filter(None, blocks):
        if len(text) + len(block) > _LONGEST:
            return f"{text}The rest is in report.html.\n"
        text += f"{block}\n\n"
    return text[:-1]


def _verdict(result: Report | Comparison) -> Iterator[str]:
    yield from map(escape, (result.summary, *tables.explanations(result)))
    yield from (f"> **Warning:** {escape(warning)}" for warning in result.warnings)


def _blocks(result: Report | Comparison) -> Iterator[str]:
    title = (
        result.model if isinstance(result, Report) else f"{result.new.model} against the old run"
    )
    yield f"# {escape(title)}: {result.verdict}"
    yield from _verdict(result)
    yield table(tables.results(result))
    if isinstance(result, Report) and result.outputs:
        yield table(tables.outputs(result), align="---")
    if isinstance(result, Report) and result.other_providers:
        yield table(tables.providers(result))
    if len(result.goals) > 1:
        yield table(tables.goals(result), align="---")
    if isinstance(result, Comparison):
        yield from _comparison(result)
        return
    if lines := result.diagnosis.passes_to_paste:
        yield tables.ADVICE
        # No line of JSON can start with a backtick, so none can end the block.
        yield f"```\n{lines}\n```"
    if search := result.search:
        yield from ("## Search", escape(search.summary), table(tables.candidates(search)))
    if baseline := result.baseline:
        yield f"## Against the baseline: {baseline.verdict}"
        yield from (escape(text) for text in (baseline.summary, *baseline.warnings))
        yield from _comparison(baseline)
    versions = ", ".join(f"{name} {number}" for name, number in result.environment.versions.items())
    setting = [*method.setting(result), f"Versions: {versions}."]
    yield "\n".join(f"- {escape(line)}" for line in setting)
    yield from _usage(result)
    yield _differences("Predictions against fp32", result.differences)
    yield _folded("Diagnosis", tables.steps(result), tables.layers(result, _LAYERS))
    yield _folded("Passes", method.passes(result))


def _usage(report: Report) -> Iterator[str]:
    # Names in the code are quoted on one line, so none can end the block.
    blocks = [
        f"{tables.LIBRARIES[library]}:\n\n```python\n{code}\n```"
        for library, code in report.usage.items()
    ]
    if blocks:
        title = "<details><summary>Run the model, from inside its folder</summary>"
        yield "\n\n".join([title, *blocks, *map(escape, report.usage_notes), "</details>"])


def _comparison(comparison: Comparison) -> Iterator[str]:
    changes = tables.changes(comparison)
    yield table(changes, align="---") if changes.rows else "Nothing changed between the runs."
    yield _differences("Predictions against the old run", comparison.differences)


def _differences(title: str, differences: Differences | None) -> str:
    if differences is None:
        return ""
    counts = f"{title}: {tables.flip_counts(differences)}"
    return _folded(counts, tables.classes(differences), tables.ious(differences)) or counts


def _folded(title: str, *contents: tables.Table) -> str:
    body = "\n\n".join(table(content, align="---") for content in contents if content.rows)
    return body and f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def table(content: tables.Table, align: str = "--:") -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(map(escape, cells)) + " |"

    rule = "|---|" + f"{align}|" * (len(content.header) - 1)
    return "\n".join([line(content.header), rule, *map(line, content.rows)])


def escape(text: str) -> str:
    """Escape text for Markdown, so that a user's names cannot become markup."""
    text = " ".join(text.split())
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Brackets make a link only before "(" or "[", and "_" inside a word is not emphasis.
    text = re.sub(r"[\\`*|~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])|^[#+-]", r"\\\g<0>", text)
    # A word joiner keeps GitHub from making a mention, an issue link, an emoji or a URL of it.
    return re.sub(r"[@#](?=\w)|:(?=//|\w+:)|\bwww(?=\.)", "\\g<0>\u2060", text)
