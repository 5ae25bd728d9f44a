"""CSV and TSV text as people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from math import isclose
from typing import Any

_SEPARATORS = ("\t", ";", ",")
_INTEGER = re.compile(r"[-+]?\d{1,18}")
_DECIMAL = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_MISSING = re.compile(r"(nan|#?n/?a|null)?", re.IGNORECASE)
_UNIT = re.compile(r"[-–%#]?|\(.*\)|\[.*\]")
_TOTAL = re.compile(r"((grand )?totals?|sum|count|average|mean):?", re.IGNORECASE)
_USUAL_NAME = re.compile(
    r"(text|sentence|question|review|premise|hypothesis|label|score)[ _]?[12]?", re.IGNORECASE
)
_MOST_WORDS_IN_A_NAME = 3
_MOST_LINES_ABOVE = 10

Row = list[str]
Lines = list[tuple[int, Row]]


def read_delimited(text: str, usual_separator: str) -> list[dict[str, Any]]:
    """Raises ``ValueError`` or ``csv.Error`` where the text is not a table."""
    separator = _separator(text, usual_separator)
    if not (lines := _lines(text, separator)):
        return []
    _refuse_stray_quotes(text, separator, lines)
    first, *rest = rows = _table(lines)
    has_header = _usual_names(first) or not any(map(_is_data, first))
    if has_header:
        # Files that were joined end to end repeat it.
        rows = _without_units([row for row in rest if len(row) == 1 or row != first])
    rows = rows[:-1] if rows and _is_total(rows[-1], rows[:-1]) else rows
    columns = [_typed([row[i] for row in rows], separator) for i in range(len(first))]
    names = first if has_header else _invented_names(columns)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}")
    return [
        {name: cell for name, cell in zip(names, row, strict=True) if name}
        for row in zip(*columns, strict=True)
    ]


def _separator(text: str, usual: str) -> str:
    def fit(separator: str) -> tuple[float, bool]:
        widths = Counter(len(cells) for _, cells in _lines(text[:100_000], separator))
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        return (round(count / widths.total(), 1) if width > 1 else 0.55), separator == usual

    # A single column of sentences has commas in most rows too.
    is_one_column = _usual_names([text.lstrip().partition("\n")[0].strip()])
    return "\t" if is_one_column and usual == "," else max(_SEPARATORS, key=fit)


def _read(text: str, separator: str, **dialect: Any) -> Lines:
    """The rows that are not empty, each with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, **dialect)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(number, cells) for number, cells in rows if any(cells)]


def _lines(text: str, separator: str) -> Lines:
    if separator != "\t":
        return _read(text, separator)
    # Most TSV files leave quotes as they are, and a stray one would swallow the rows after it.
    plain = _read(text, separator, quoting=csv.QUOTE_NONE)
    try:
        quoted = _read(text, separator, strict=True)
    except csv.Error:
        return plain
    is_regular = len({len(cells) for _, cells in plain}) == 1
    return plain if is_regular and len(quoted) != len(plain) else quoted


def _refuse_stray_quotes(text: str, separator: str, lines: Lines) -> None:
    """A cell of several lines is either quoted properly, or rows that a quote has swallowed."""
    if any("\n" in cell for _, cells in lines for cell in cells):
        reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
        start = 1
        try:
            for _ in reader:
                start = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"a quote in line {start} is not closed properly") from error


def _table(lines: Lines) -> list[Row]:
    """From the header down, and all of one width."""
    width = Counter(len(cells) for _, cells in lines).most_common(1)[0][0]
    while width > 1 and not any(any(cells[width - 1 :]) for _, cells in lines):
        width -= 1  # a separator ends every line
    for index, (_, cells) in enumerate(lines[:_MOST_LINES_ABOVE]):
        is_header = _usual_names(cells) > 1 and not any(map(_is_data, cells))
        # Below a title, or a row of names for groups of columns.
        if is_header and not any(_usual_names(above) > 1 for _, above in lines[:index]):
            lines = lines[index:]
            break
    # A title has one cell.
    lines = lines[next((i for i, (_, c) in enumerate(lines) if width > 1 and any(c[1:])), 0) :]
    for number, cells in lines:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(f"line {number} has {len(cells)} fields where the others have {width}")
    return [cells[:width] for _, cells in lines]


def _usual_names(cells: Row) -> int:
    return len({cell for cell in cells if _USUAL_NAME.fullmatch(cell)})


def _is_data(cell: str) -> bool:
    return bool(_DECIMAL.fullmatch(cell)) or len(cell.split()) > _MOST_WORDS_IN_A_NAME


def _numbers(rows: list[Row], column: int) -> list[float]:
    """Empty unless the column holds nothing else."""
    cells = [row[column] for row in rows if not _MISSING.fullmatch(row[column])]
    return (
        [float(c.replace(",", ".")) for c in cells] if all(map(_DECIMAL.fullmatch, cells)) else []
    )


def _without_units(rows: list[Row]) -> list[Row]:
    """A row of units stands above a column of numbers, and holds no text of its own."""
    first, rest = rows[0] if rows else [], rows[1:]
    are_units = [
        bool(cell and not _is_data(cell) and _numbers(rest, i)) for i, cell in enumerate(first)
    ]
    holds_no_data = all(
        unit or _UNIT.fullmatch(c) for unit, c in zip(are_units, first, strict=True)
    )
    return rest if any(are_units) and holds_no_data else rows


def _is_total(last: Row, rows: list[Row]) -> bool:
    """The word alone could be a sample's text, so the numbers must bear it out."""

    def adds_up(column: int) -> bool:
        total, numbers = float(last[column].replace(",", ".")), _numbers(rows, column)
        results = (sum(numbers), sum(numbers) / len(numbers)) if any(numbers) else ()
        return total == len(rows) > 1 or any(isclose(total, x, rel_tol=0.01) for x in results)

    words = [cell for cell in last if not _DECIMAL.fullmatch(cell) and not _UNIT.fullmatch(cell)]
    figures = [index for index, cell in enumerate(last) if _DECIMAL.fullmatch(cell)]
    is_named = len(words) == 1 and _TOTAL.fullmatch(words[0])
    return bool(is_named and figures) and all(map(adds_up, figures))


def _typed(cells: list[str], separator: str) -> list[Any]:
    if separator != ";" and any("," in cell for cell in cells):
        return cells  # "1,234" may be a thousand or a decimal
    given = [None if _MISSING.fullmatch(cell) else cell for cell in cells]
    for pattern, kind in ((_INTEGER, int), (_DECIMAL, float)):
        if all(pattern.fullmatch(cell) for cell in given if cell) and any(given) == any(cells):
            return [kind(cell.replace(",", ".")) if cell else None for cell in given]
    return cells


def _invented_names(columns: list[list[Any]]) -> list[str]:
    """Without a header, the only column of numbers is the label, as is a leading one of 0 and 1."""
    names = [f"column_{number}" for number in range(1, len(columns) + 1)]
    numeric = [i for i, column in enumerate(columns) if not any(type(c) is str for c in column)]
    if len(numeric) == 1:
        is_score = any(isinstance(cell, float) for cell in columns[numeric[0]])
        names[numeric[0]] = "score" if is_score else "label"
    elif set(columns[0]) <= {0, 1}:
        names[0] = "label"
    return names
