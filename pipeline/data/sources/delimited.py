"""CSV and TSV text as people and spreadsheets save it.

The ``csv`` module splits it: pyarrow and pandas let a stray quote swallow rows without a word.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import isclose
from typing import Any

from pipeline.data.columns import LABEL_COLUMNS, plain

_INTEGER = re.compile(r"[-+]?\d{1,18}")
_DECIMAL = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_MISSING = re.compile(r"(nan|#?n/?a|null)?", re.IGNORECASE)
_UNIT = re.compile(r"[-–%#]?|\(.*\)|\[.*\]")
_TOTAL = re.compile(r"((grand )?totals?|sum|count|average|mean):?", re.IGNORECASE)
_TEXT_NAME = re.compile(r"(text|sentence|question|premise|hypothesis|query|passage)[ _]?[12ab]?")
_LABEL_NAMES = (*LABEL_COLUMNS, "score", "sentiment")
_USUAL_NAME = re.compile("|".join([_TEXT_NAME.pattern, "review", *_LABEL_NAMES]), re.IGNORECASE)
_MOST_WORDS_IN_A_NAME, _MOST_LINES_ABOVE, _ROWS_TO_JUDGE_BY = 3, 10, 2000

Row = list[str]
Lines = list[tuple[int, Row]]


@dataclass
class Delimited:
    """Reads one file. Raises ``ValueError`` or ``csv.Error`` where it is not a table."""

    text_columns: Sequence[str] = ()
    label_column: str | None = None
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed, where the file could also be read in another way."""

    def read(self, text: str, usual_separator: str) -> list[dict[str, Any]]:
        limit = csv.field_size_limit(2**31 - 1)
        try:
            separator = self._separator(text, usual_separator)
            lines = _lines(text, separator)
        finally:
            csv.field_size_limit(limit)
        if not lines:
            return []
        first, *rest = rows = self._table(lines)
        # Files that were joined end to end repeat the header.
        rest = [row for row in rest if len(row) == 1 or row != first]
        if has_header := self._is_header(first, rest):
            rows = _without_units(rest)
        elif above := len(lines) - len(rows):
            self.notes.append(f"the {above} top row(s) have one cell, and were taken for a title")
        if rows and _is_total(rows[-1], rows[:-1]):
            self.notes.append(f"the last row, {rows.pop()}, sums up the others and was left out")
        names = first if has_header else [f"column_{n + 1}" for n in range(len(first))]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"two columns are named {repeated[0]!r}")
        columns = [self._typed(names, i, rows, separator) for i in range(len(names))]
        names = names if has_header else _with_label(names, columns)
        return [
            {name: cell for name, cell in zip(names, row, strict=True) if name}
            for row in zip(*columns, strict=True)
        ]

    def _is_label(self, name: str) -> bool:
        return plain(name) in ([plain(self.label_column)] if self.label_column else _LABEL_NAMES)

    def _is_text(self, name: str) -> bool:
        named = map(plain, self.text_columns)
        return plain(name) in named or bool(_TEXT_NAME.fullmatch(plain(name)))

    def _known_names(self, cells: Row) -> int:
        named = {*map(plain, filter(None, [*self.text_columns, self.label_column]))}
        return sum(plain(c) in named or bool(_USUAL_NAME.fullmatch(c)) for c in set(cells))

    def _separator(self, text: str, usual: str) -> str:
        """The one that makes most rows equally wide. ``csv.Sniffer`` is misled by prose."""
        top = text.lstrip().partition("\n")[0].strip()
        # With decimal commas, both fit.
        usual = ";" if re.search(r"(^|;)-?\d+,\d+(;|$)", top) and ";" in top else usual

        def fit(separator: str) -> tuple[float, bool]:
            widths = Counter(len(cells) for _, cells in _lines(text, separator, _ROWS_TO_JUDGE_BY))
            width, count = widths.most_common(1)[0] if widths else (1, 0)
            return (round(count / widths.total(), 1) if width > 1 else 0.55), separator == usual

        # A single column of sentences has commas in most rows too.
        if usual == "," and not re.search("[,;|\t]", top) and self._known_names([top]):
            return "\t"
        return max("\t;,|" if "|" in top else "\t;,", key=fit)

    def _table(self, lines: Lines) -> list[Row]:
        """From the header down, and all of one width."""
        width = Counter(len(cells) for _, cells in lines).most_common(1)[0][0]
        while width > 1 and not any(any(cells[width - 1 :]) for _, cells in lines):
            width -= 1  # a separator ends every line
        # The header may stand below a row of names for groups of columns. A title has one cell.
        top = [cells for _, cells in lines[:_MOST_LINES_ABOVE]]
        start = next((i for i, cells in enumerate(top) if self._known_names(cells) > 1), 0)
        if not start or any(_is_data(c) and not self._known_names([c]) for c in top[start]):
            start = next((i for i, (_, c) in enumerate(lines) if width > 1 and any(c[1:])), 0)
        for number, cells in lines[start:]:
            if len(cells) < width or any(cells[width:]):
                raise ValueError(
                    f"line {number} has {len(cells)} fields where the others have {width}"
                )
        return [cells[:width] for _, cells in lines[start:]]

    def _is_header(self, first: Row, rest: list[Row]) -> bool:
        """A name is unlike the cells below it, and a sample's cell is like them."""
        is_unlike = is_like = is_rare = False
        for cell, *below in zip(first, *rest[:_ROWS_TO_JUDGE_BY], strict=True):
            counts = Counter(c for c in below if not _MISSING.fullmatch(c))
            if cell in counts and len(first) > 1:
                is_like = True
            elif self._known_names([cell]):
                is_unlike = True
            elif counts and not _MISSING.fullmatch(cell):
                if all(map(_DECIMAL.fullmatch, counts)):
                    is_number = bool(_DECIMAL.fullmatch(cell))
                    is_like, is_unlike = is_like or is_number, is_unlike or not is_number
                is_rare |= min(counts.values()) > 1
        is_known, has_data = self._known_names(first) > 0, any(map(_is_data, first))
        if is_like != is_unlike:
            is_header, is_sure = is_unlike, is_like or is_known or not has_data
        else:
            is_header = is_known or not has_data or (is_rare and not is_like)
            is_sure = not has_data and (is_known or is_rare)
        if not is_sure:
            self.notes.append(
                f"the first row, {first!r:.80}, was taken for {'a header' if is_header else 'data'}"
                ". To settle that, name the header's columns in data.text_columns"
            )
        return is_header

    def _typed(self, names: Row, index: int, rows: list[Row], separator: str) -> list[Any]:
        name, cells = names[index], [row[index] for row in rows]
        given = [cell for cell in cells if not _MISSING.fullmatch(cell)]
        if (any(cells) and not given) or not all(map(_DECIMAL.fullmatch, given)):
            return cells
        is_code = any(re.match(r"0\d", cell) for cell in given)
        if given and not self._is_label(name) and (is_code or self._is_text(name)):
            return cells
        if separator != ";" and any("," in cell for cell in given):
            return cells  # "1,234" may be a thousand or a decimal
        dotted = [cell for cell in given if "." in cell]
        if separator == ";" and dotted and all(map(_THOUSANDS.fullmatch, dotted)):
            doubt = f"{dotted[0]} in column {name!r} may have a decimal point or be thousands"
            if self._is_label(name) or not any(map(self._is_label, names)):
                raise ValueError(f"{doubt}. Write decimals with a comma, and thousands plainly")
            self.notes.append(f"{doubt}, and was read as a decimal")
        kind = int if all(map(_INTEGER.fullmatch, given)) else float
        return [None if _MISSING.fullmatch(c) else kind(c.replace(",", ".")) for c in cells]


def _lines(text: str, separator: str, most: int | None = None) -> Lines:
    """The rows that are not empty, each with the number of its last line."""
    top = text.lstrip().partition("\n")[0]
    is_spaced = top.count(separator) == top.count(f"{separator} ") > 0
    passed = [0]

    def read(**dialect: Any) -> Lines:
        lines, file = [], io.StringIO(text)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=is_spaced, **dialect)
        for cells in islice(reader, most):
            passed[0] = reader.line_num
            if any(cells := [cell.strip() for cell in cells]):
                lines.append((reader.line_num, cells))
        return lines

    # Most TSV files leave quotes as they are.
    lenient = read(quoting=csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL)
    try:
        passed[0] = 0
        strict = read(strict=True)
    except csv.Error as error:
        if not most and any("\n" in cell for _, cells in lenient for cell in cells):
            raise ValueError(f"a quote in line {passed[0] + 1} is not closed properly") from error
        return lenient
    is_regular = len({len(cells) for _, cells in lenient}) == 1
    return lenient if is_regular and len(strict) != len(lenient) else strict


def _is_data(cell: str) -> bool:
    return bool(_DECIMAL.fullmatch(cell)) or len(cell.split()) > _MOST_WORDS_IN_A_NAME


def _numbers(rows: list[Row], column: int) -> list[float]:
    """Empty unless the column holds nothing else."""
    cells = [row[column].replace(",", ".") for row in rows if not _MISSING.fullmatch(row[column])]
    return [*map(float, cells)] if all(map(_DECIMAL.fullmatch, cells)) else []


def _without_units(rows: list[Row]) -> list[Row]:
    """A row of units stands above a column of numbers, and holds no text of its own."""
    first, rest = rows[0] if rows else [], rows[1:]
    units = {i for i, cell in enumerate(first) if cell and not _is_data(cell) and _numbers(rest, i)}
    is_bare = all(i in units or _UNIT.fullmatch(cell) for i, cell in enumerate(first))
    return rest if units and is_bare else rows


def _is_total(last: Row, rows: list[Row]) -> bool:
    """The word could be a sample's text, so its figures must add up and look like no label."""
    words = [cell for cell in last if not _DECIMAL.fullmatch(cell) and not _UNIT.fullmatch(cell)]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0]):
        return False
    figures = [(x, _numbers(rows, i)) for i in range(len(last)) for x in _numbers([last], i)]
    is_plain = words[0].startswith("Total") or any(x not in numbers for x, numbers in figures)
    return bool(is_plain and figures) and all(
        x == len(rows) > 1
        or (
            any(numbers)
            and any(isclose(x * n, sum(numbers), rel_tol=0.01) for n in (1, len(numbers)))
        )
        for x, numbers in figures
    )


def _with_label(names: Row, columns: list[list[Any]]) -> Row:
    """Without a header, the only column of numbers is the label, as is a leading one of 0 and 1."""
    numeric = [i for i, column in enumerate(columns) if not any(type(c) is str for c in column)]
    if len(numeric) == 1:
        is_score = any(isinstance(cell, float) for cell in columns[numeric[0]])
        names[numeric[0]] = "score" if is_score else "label"
    elif set(columns[0]) <= {0, 1}:
        names[0] = "label"
    return names
