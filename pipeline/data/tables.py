"""CSV, TSV, JSON Lines and SQuAD files, read into memory."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from pipeline.data.splits import DatasetSplit, Split
from pipeline.errors import PipelineError

TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".json"}

_SEPARATORS = ("\t", ";", ",")
_INTEGER = re.compile(r"[-+]?\d{1,18}")
_DECIMAL = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_MOST_WORDS_IN_A_NAME = 3
_USUAL_NAMES = {"text", "sentence", "label", "score", "question", "review"}

Lines = list[tuple[int, list[str]]]


def table_splits(files: Mapping[str, Sequence[Path]]) -> dict[str, Split]:
    return {
        split: _split(split, [row for file in members for row in read_rows(file)])
        for split, members in files.items()
    }


def _split(name: str, rows: list[dict[str, Any]]) -> Split:
    columns = {}
    for column in dict.fromkeys(key for row in rows for key in row):
        try:
            columns[column] = pa.array([row.get(column) for row in rows])
        except pa.ArrowException as error:
            raise PipelineError(
                f"data: column {column!r} of {name} mixes types: {error}"
            ) from error
    return DatasetSplit(datasets.Dataset(pa.table(columns)))


def read_rows(path: Path) -> list[dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() in (".csv", ".tsv"):
            return _delimited(text, "\t" if path.suffix.lower() == ".tsv" else ",")
        return _json(text, one_per_line=path.suffix.lower() == ".jsonl")
    except UnicodeDecodeError as error:
        raise PipelineError(f"data: {path} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, csv.Error) as error:
        raise PipelineError(f"data: {path}: {error}") from error


def _json(text: str, one_per_line: bool) -> list[dict[str, Any]]:
    rows: Any = []
    if one_per_line:
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number}: {error.msg}") from error
    else:
        rows = json.loads(text)
        rows = rows.get("data") if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError("expected an object for each row, or SQuAD's layout")
    if not rows or "paragraphs" not in rows[0]:
        return rows
    return [
        {
            "question": question["question"],
            "context": paragraph["context"],
            "answers": [answer["text"] for answer in question.get("answers", ())],
        }
        for article in rows
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]


def _delimited(text: str, usual: str) -> list[dict[str, Any]]:
    def fit(separator: str) -> tuple[float, bool]:
        widths = Counter(len(cells) for _, cells in _lines(text[:100_000], separator))
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        return (round(count / widths.total(), 1) if width > 1 else 0.55), separator == usual

    # A single column of sentences has commas in most rows too.
    is_one_column = _has_usual_name(text.lstrip().splitlines()[:1])
    separator = "\t" if is_one_column and usual == "," else max(_SEPARATORS, key=fit)
    lines = _lines(text, separator)
    if not lines:
        return []
    width = Counter(len(cells) for _, cells in lines).most_common(1)[0][0]
    while width > 1 and len(lines) > 1 and not any(cell.strip() for cell in lines[0][1][1:]):
        del lines[0]  # a title above the header
    for number, cells in lines:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(f"line {number} has {len(cells)} fields where the others have {width}")
    first = [cell.strip() for cell in lines[0][1][:width]]
    has_header = _has_usual_name(first) or not any(
        _DECIMAL.fullmatch(cell) or len(cell.split()) > _MOST_WORDS_IN_A_NAME for cell in first
    )
    columns = [
        _typed([cells[i] for _, cells in lines[has_header:]], separator) for i in range(width)
    ]
    names = first if has_header else _invented_names(columns)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}")
    return [
        {name: cell for name, cell in zip(names, row, strict=True) if name}
        for row in zip(*columns, strict=True)
    ]


def _lines(text: str, separator: str) -> Lines:
    """The rows that are not empty, each with its line number."""

    def read(**dialect: Any) -> Lines:
        reader = csv.reader(io.StringIO(text), delimiter=separator, **dialect)
        return [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]

    if separator != "\t":
        return read()
    # Most TSV files leave quotes as they are, and a stray one would swallow the rows after it.
    plain = read(quoting=csv.QUOTE_NONE)
    try:
        quoted = read(strict=True)
    except csv.Error:
        return plain
    is_regular = len({len(cells) for _, cells in plain}) == 1
    return plain if is_regular and len(quoted) != len(plain) else quoted


def _has_usual_name(cells: list[str]) -> bool:
    return any(cell.strip().lower() in _USUAL_NAMES for cell in cells)


def _typed(cells: list[str], separator: str) -> list[Any]:
    cells = [cell.strip() for cell in cells]
    if separator != ";" and any("," in cell for cell in cells):
        return cells  # "1,234" may be a thousand or a decimal
    for pattern, kind in ((_INTEGER, int), (_DECIMAL, float)):
        if all(pattern.fullmatch(cell) for cell in cells if cell):
            return [kind(cell.replace(",", ".")) if cell else None for cell in cells]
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
