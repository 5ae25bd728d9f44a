"""CSV, TSV, JSON Lines and SQuAD files, read into memory."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from pipeline.data.options import DataOptions
from pipeline.data.sources.delimited import Delimited
from pipeline.data.sources.splits import DatasetSplit, Split
from pipeline_runtime.errors import PipelineError

TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".json"}


def table_splits(files: Mapping[str, Sequence[Path]], options: DataOptions) -> dict[str, Split]:
    return {split: _split(members, options) for split, members in files.items()}


def _split(files: Sequence[Path], options: DataOptions) -> Split:
    readers = {file: Delimited(options.text_columns or (), options.label_column) for file in files}
    rows = [row for file in files for row in read_rows(file, readers[file])]
    notes = [f"In {file.name}, {note}." for file in files for note in readers[file].notes]
    split = DatasetSplit(datasets.Dataset(pa.table(as_columns(rows, files))), notes)
    split.is_header_in_doubt = any(reader.is_header_in_doubt for reader in readers.values())
    return split


def as_columns(rows: list[dict[str, Any]], files: Sequence[Path]) -> dict[str, pa.Array]:
    rows, columns = _spelled_alike(rows), {}
    for column in dict.fromkeys(key for row in rows for key in row):
        cells = [row.get(column) for row in rows]
        if {type(cell) for cell in cells} - {int, float, type(None)} == {str}:
            # As in a CSV file, such as class names with -1 among them.
            cells = [None if cell is None or cell != cell else str(cell) for cell in cells]
        try:
            columns[column] = pa.array(cells)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            names = ", ".join(map(str, files))
            raise PipelineError(f"data: {names}: column {column!r}: {error}") from error
    return columns


def _spelled_alike(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Spell each column's name in one way, so that ``Text`` and ``text`` are one column."""
    spellings: dict[str, str] = {}
    for row in rows:
        for name in list(row):
            if (first := spellings.setdefault(name.strip().casefold(), name)) not in row:
                row[first] = row.pop(name)
    return rows


def read_rows(path: Path, reader: Delimited | None = None) -> list[dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() in (".csv", ".tsv"):
            usual = "\t" if path.suffix.lower() == ".tsv" else ","
            return (reader or Delimited()).read(text, usual)
        # ``datasets`` and pandas write either form under either suffix.
        lines = r"(?!\s*\[)" if path.suffix.lower() == ".jsonl" else r"\s*\{.*\}\s*\n\s*\{"
        return _json(text, one_per_line=bool(re.match(lines, text)))
    except UnicodeDecodeError as error:
        raise PipelineError(f"data: {path} is not UTF-8 text; save it as UTF-8") from error
    except KeyError as error:
        raise PipelineError(f"data: {path}: an entry in SQuAD's layout has no {error}") from error
    except (ValueError, TypeError) as error:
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
