"""CSV and TSV text: which rows are samples, and what the columns are called.

``csv`` splits it, since pyarrow lets a stray quote swallow rows. pyarrow converts the numbers.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from math import isclose
from typing import Any

import pyarrow as pa
from pyarrow.csv import ConvertOptions

from pipeline_runtime.modalities.columns import LABEL_COLUMNS, plain

_MISSING = {spelling.lower() for spelling in ConvertOptions().null_values}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_UNIT = re.compile(r"[-–%#]?|\(.*\)|\[.*\]")
_TOTAL = re.compile(r"((grand )?totals?|sum|count|average|mean):?", re.IGNORECASE)
_TEXT_NAME = re.compile(r"(text|sentence|question|premise|hypothesis|query|passage)[ _]?[12ab]?")
_LABEL_NAMES = (*LABEL_COLUMNS, "score", "sentiment")
_USUAL_NAME = re.compile("|".join([_TEXT_NAME.pattern, "review", *_LABEL_NAMES]), re.IGNORECASE)

Row = list[str]
Lines = dict[int, Row]


@dataclass
class Delimited:
    """Reads one file. Raises ``ValueError`` where it is not a table."""

    text_columns: Sequence[str] = ()
    label_column: str | None = None
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed, where the file could also be read in another way."""
    has_header: bool = True
    is_header_in_doubt: bool = False

    def read(self, text: str, usual_separator: str) -> list[dict[str, Any]]:
        separator = self._separator(text, usual_separator)
        if not (lines := _lines(text, separator)):
            return []
        rows = self._table(lines)
        # Files that were joined end to end repeat the header.
        below = [row for row in rows[1:] if len(row) == 1 or row != rows[0]]
        header = rows[0] if self._is_header(rows[0], below) else None
        self.has_header = header is not None
        names = header or [f"column_{n + 1}" for n in range(len(rows[0]))]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"two columns are named {repeated[0]!r}")
        if header:
            rows = below[1:] if _starts_with_units(below) else below
        elif above := len(lines) - len(rows):
            self.notes.append(f"the {above} top row(s) have one cell, and were taken for a title")
        if rows and _ends_with_total(rows):
            rows.pop()
            self.notes.append("the last row sums up the others, and was left out")
        columns = [self._typed(names, i, rows, separator) for i in range(len(names))]
        names = header or _with_label(names, columns)
        return [
            {name: cell for name, cell in zip(names, row, strict=True) if name}
            for row in zip(*columns, strict=True)
        ]

    def _is_name(self, cell: str) -> bool:
        named = [plain(name) for name in (*self.text_columns, self.label_column) if name]
        return plain(cell) in named or bool(_USUAL_NAME.fullmatch(cell))

    def _is_row_of_names(self, row: Row) -> bool:
        names = set(filter(self._is_name, row))
        return len(names) > 1 and not any(map(_is_data, set(row) - names))

    def _separator(self, text: str, usual: str) -> str:
        """Choose the separator that makes most rows equally wide.

        Prose misleads ``csv.Sniffer``.
        """
        top = text.lstrip().partition("\n")[0].strip()
        if re.search(r";-?\d+,\d+(;|$)|^-?\d+,\d+;", top):
            usual = ";"  # with decimal commas, both fit

        def has_names(separator: str) -> bool:
            return any(map(self._is_row_of_names, _lines(text, separator, most=10).values()))

        def fit(separator: str) -> tuple[float, bool, bool, bool]:
            widths = Counter(map(len, _lines(text, separator, most=2000).values()))
            width, count = widths.most_common(1)[0] if widths else (1, 0)
            # To count, a separator must fit more than half of the rows.
            share = round(count / widths.total(), 1) if width > 1 else 0.55
            # Where decimal commas fit the rows as well, the header decides.
            splits_top = width > 1 and separator in top
            return share, width > 1 and has_names(separator), splits_top, separator == usual

        best = max("\t;,|" if "|" in top else "\t;,", key=fit)
        # Below a lone column name, commas belong to the sentences.
        is_lone_name = self._is_name(top) and best not in top
        return "\t" if is_lone_name and not has_names(best) else best

    def _table(self, lines: Lines) -> list[Row]:
        """Return the rows from the first with known names, or else the first that is no title."""
        width = Counter(map(len, lines.values())).most_common(1)[0][0]
        while width > 1 and not any(any(row[width - 1 :]) for row in lines.values()):
            width -= 1  # a separator ends every line
        starts = [n for n in islice(lines, 10) if self._is_row_of_names(lines[n])]
        starts += [n for n, row in lines.items() if width == 1 or any(row[1:])]
        table = {n: row for n, row in lines.items() if n >= starts[0]}
        for n, row in table.items():
            if len(row) < width or any(row[width:]):
                raise ValueError(f"line {n} has {len(row)} fields where the others have {width}")
        return [row[:width] for row in table.values()]

    def _is_header(self, first: Row, below: list[Row]) -> bool:
        """Tell whether the first row is a header, and note any doubt.

        A sample's cell is like those below it. A name is known, or stands out from them.
        """
        if len(first) == 1 and self._is_name(first[0]):
            return True
        columns = [(cell, cells) for cell, *cells in zip(first, *below[:2000], strict=True)]
        alike = [cell for cell, cells in columns if _is_like(cell, cells)]
        others = [
            (c, cells) for c, cells in columns if c not in alike and c.lower() not in _MISSING
        ]
        is_known = any(self._is_name(cell) for cell, _ in others)
        if is_known and not alike:
            return True
        if alike and not is_known and not any(_numbers(cells) for _, cells in others):
            return False
        stands_out = not alike and any(_are_labels(cells) for _, cells in others)
        has_data = any(map(_is_data, first))
        is_header = is_known or stands_out or not has_data
        if has_data or not (is_known or stands_out):
            self.is_header_in_doubt = is_header
            self.notes.append(
                f"the first row was taken for {'a header' if is_header else 'data'}"
                ". To settle that, name the header's columns in data.text_columns"
            )
        return is_header

    def _typed(self, names: Row, index: int, rows: list[Row], separator: str) -> list[Any]:
        """Return a column as numbers, unless it is text by its name or holds codes such as 007."""
        name, cells = names[index], [row[index] for row in rows]
        labels = {plain(self.label_column)} if self.label_column else set(_LABEL_NAMES)
        is_label = plain(name) in labels
        is_named = plain(name) in map(plain, self.text_columns)
        is_text = is_named or _TEXT_NAME.fullmatch(plain(name))
        is_label &= not is_named or bool(self.label_column)
        if not any(cells):
            return [None] * len(cells)
        if not is_label and (is_text or any(re.match(r"0\d", cell) for cell in cells)):
            return cells
        if separator != ";" and any("," in cell for cell in cells):
            return cells  # "1,234" may be a thousand or a decimal
        if not (numbers := _numbers(cells)):
            return cells
        dotted = [cell for cell in cells if "." in cell]
        if separator == ";" and dotted and all(map(_THOUSANDS.fullmatch, dotted)):
            doubt = f"{dotted[0]} in column {name!r} may have a decimal point or be thousands"
            if is_label or labels.isdisjoint(map(plain, names)):
                raise ValueError(f"{doubt}. Write decimals with a comma, and thousands plainly")
            self.notes.append(f"{doubt}, and was read as a decimal")
        return numbers


def _split(text: str, separator: str, most: int | None, **dialect: Any) -> Lines:
    """Split a text into the rows that are not empty, under the number of their first line."""
    top = text.lstrip().partition("\n")[0]
    is_spaced = top.count(separator) == top.count(f"{separator} ") > 0
    file, lines, number = io.StringIO(text), {}, 1
    reader = csv.reader(file, delimiter=separator, skipinitialspace=is_spaced, **dialect)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for row in islice(reader, most):
            lines[number] = [cell.strip() for cell in row]
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"a quote in line {number} is not closed properly") from error
    finally:
        csv.field_size_limit(limit)
    return {number: row for number, row in lines.items() if any(row)}


def _lines(text: str, separator: str, most: int | None = None) -> Lines:
    """Split a text into rows without letting a stray quote swallow any.

    Most files with tabs or bars leave quotes as they are.
    """
    quoting = csv.QUOTE_NONE if separator in "\t|" else csv.QUOTE_MINIMAL
    lenient = _split(text, separator, most, quoting=quoting)
    try:
        strict = _split(text, separator, most, strict=True)
    except ValueError:
        if not most and any("\n" in cell for row in lenient.values() for cell in row):
            raise
        return lenient
    widths, strict_widths = ([*map(len, lines.values())] for lines in (lenient, strict))
    swallows = len(strict) != len(lenient) or len(set(strict_widths)) > 1
    return lenient if len(set(widths)) == 1 and swallows else strict


def _numbers(cells: Sequence[str]) -> list[Any]:
    """Convert cells to numbers, or ``None`` where missing. Return nothing if any cell is text."""
    given = [None if cell.lower() in _MISSING else cell for cell in cells]
    # pyarrow would also take "inf", and hashes such as 0x1f or 12e45678.
    if any(given) and not any(cell and re.search(r"(?i)[xn]|e\d{3}|^,", cell) for cell in given):
        column = pa.array([cell and _in_ascii(cell) for cell in given])
        for kind in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowInvalid):
                return column.cast(kind).to_pylist()
    return []


def _in_ascii(number: str) -> str:
    """Spell a number for pyarrow, which takes no other scripts, decimal comma or leading plus."""
    number = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), number)
    return number.replace(",", ".").removeprefix("+")


def _is_data(cell: str) -> bool:
    """Tell whether a cell is a number or a sentence, which few column names are."""
    return bool(_numbers([cell])) or len(cell.split()) > 3


def _is_like(cell: str, below: Row) -> bool:
    """Tell whether a cell recurs below, or is a number or a sentence like those below."""
    if cell.lower() in _MISSING:
        return False
    is_sentence = _is_data(cell) and cell.endswith(".") and any(c.endswith(".") for c in below)
    return cell in below or is_sentence or bool(_numbers([cell]) and _numbers(below))


def _are_labels(cells: Row) -> bool:
    """Tell whether cells are numbers, or classes that all recur."""
    counts = Counter(cell for cell in cells if cell.lower() not in _MISSING)
    return bool(_numbers(cells)) or min(counts.values(), default=0) > 1


def _starts_with_units(rows: list[Row]) -> bool:
    """Tell whether the first row only has units above the columns of numbers."""
    columns = [(cell, below) for cell, *below in zip(*rows, strict=True)]
    units = [cell for cell, below in columns if cell and not _is_data(cell) and _numbers(below)]
    return bool(units) and all(cell in units or _UNIT.fullmatch(cell) for cell, _ in columns)


def _ends_with_total(rows: list[Row]) -> bool:
    """Tell whether the last row sums up the others.

    Its word could be a sample's text, so its figures must add up and look like no label.
    """
    words = [cell for cell in rows[-1] if not _numbers([cell]) and not _UNIT.fullmatch(cell)]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0]):
        return False
    columns = [_numbers(cells) for cells in zip(*rows, strict=True) if _numbers(cells[-1:])]
    figures = [(column[-1], column[:-1]) for column in columns if column]
    is_no_label = words[0].startswith("Total") or any(x not in above for x, above in figures)
    return bool(figures) and is_no_label and all(_sums_up(x, above) for x, above in figures)


def _sums_up(figure: float, above: list[Any]) -> bool:
    """Tell whether a figure is the count, the sum or the mean of the numbers above it."""
    given = [number for number in above if number is not None]
    results = [sum(given), sum(given) / len(given)] if any(given) else []
    return figure == len(above) > 1 or any(isclose(figure, x, rel_tol=0.01) for x in results)


def _with_label(names: Row, columns: list[list[Any]]) -> Row:
    """Name a headerless table's label: its only numeric column, or a first one of 0 and 1."""
    numeric = [i for i, column in enumerate(columns) if not any(type(c) is str for c in column)]
    if len(numeric) == 1:
        is_score = any(isinstance(cell, float) for cell in columns[numeric[0]])
        names[numeric[0]] = "score" if is_score else "label"
    elif set(columns[0]) <= {0, 1}:
        names[0] = "label"
    return names
