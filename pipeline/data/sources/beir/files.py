"""The files of a BEIR folder: ``corpus.jsonl``, ``queries.jsonl`` and ``qrels/SPLIT.tsv``."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import fsspec

from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.modalities.columns import plain

Judgements = dict[str, dict[str, float]]
"""For each query, the grade of each judged document."""

_TEXTS = r"\.(jsonl|json|ndjson)(\.gz)?"
_QRELS = r"(?:qrels[._-])?([^.~]+)\.(?:tsv|csv|txt|trec|qrels|jsonl)(?:\.gz)?"
_HEADER = (
    "(q|query|question|topic)(id)?",
    "(corpus|d|doc|document|p|passage)(id|no)?",
    "score|rel|relevance|label|grade",
)
# Without a header, by the number of columns. TREC's second one is unused.
_PLACES = {2: [0, 1], 3: [0, 1, 2], 4: [0, 2, 3]}


def _named(folder: Path, pattern: str) -> list[re.Match[str]]:
    names = sorted(file.name for file in folder.iterdir()) if folder.is_dir() else []
    return [found for name in names if (found := re.fullmatch(pattern, name, re.IGNORECASE))]


def texts_file(folder: Path, stem: str) -> Path | None:
    return next((folder / found[0] for found in _named(folder, stem + _TEXTS)), None)


def qrels_files(folder: Path) -> dict[str, Path]:
    """Return the qrels files by split. A lone file beside the corpus is the test split."""
    lone = [("test", folder / found[0]) for found in _named(folder, r"qrels\.(tsv|csv|txt|jsonl)")]
    inner = (folder / found[0] for found in _named(folder, "qrels"))
    return dict(lone) | {
        m[1].lower(): place / m[0] for place in inner for m in _named(place, _QRELS)
    }


def read_texts(file: Path) -> Iterator[tuple[str, str]]:
    """Yield each id, with its title and text joined as BEIR joins them."""
    for place, line in _lines(file):
        row = {plain(key): value for key, value in _object(line, place).items()}
        ids = (row[key] for key in ("id", "docid", "corpusid", "queryid", "qid") if key in row)
        if not (name := _id(next(ids, None))) or "text" not in row:
            raise PipelineError(f"{place}: expected an _id and a text, but got {line:.80}")
        parts = (row.get("title"), row["text"])
        # pandas writes NaN for an empty title.
        yield name, " ".join(str(x) for x in parts if x is not None and x == x).strip()


def read_judgements(
    file: Path, queries: Container[str], documents: Callable[[], Container[str]]
) -> Judgements:
    """Read a qrels file. The ids of the queries, and if need be of the documents, settle doubts."""
    found: Judgements = {}
    places: list[int] = []
    for place, line in _lines(file):
        cells = _cells(line)
        if _names_a_query(cells, places, queries):
            pass
        elif line.startswith("{"):
            row = _object(line, place)
            cells, places = [*row.values()], _header([*row])
        elif not any(cells) or (line.startswith("#") and not _is_judgement(cells, places)):
            continue
        elif header := _header(cells):
            places = header
            continue
        places = places or _PLACES.get(len(cells), [])
        try:
            query, document, *rest = (cells[index] for index in places)
            grade = float(str(rest[0]).replace(",", ".")) if rest else 1
        except (IndexError, ValueError):
            query, document, grade = "", "", math.nan
        if not (_id(query) and _id(document) and math.isfinite(grade)):
            raise PipelineError(
                f"{place}: expected query-id, corpus-id and score, but got {line!r:.80}"
            )
        found.setdefault(_known(query, lambda: queries), {})[_known(document, documents)] = grade
    return found


def _names_a_query(cells: list[str], places: list[int], queries: Container[str]) -> bool:
    """Tell whether a line starts with a query's id, however much it looks like something else."""
    return bool(cells) and cells[0] in queries and not (_header(cells) and not places)


def _is_judgement(cells: list[str], places: list[int]) -> bool:
    """Tell a judgement from a comment, where a column other than the query's comes first."""
    return bool(places) and places[0] > 0 and len(cells) > max(places) and cells[0] != "#"


def _known(value: Any, ids: Callable[[], Container[str]]) -> str:
    """Return an id as the other files spell it. A table may have turned 7 into 7.0."""
    name = _id(value)
    if not re.fullmatch(r"\d+\.0", name) or name in ids():
        return name
    return name.removesuffix(".0")


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    """Yield each line that is not empty, after its file and number for a message."""
    with (
        failing_as(f"data: cannot read {file} as UTF-8 text", (OSError, ValueError, EOFError)),
        file.open("rb") as raw,
    ):
        unpack = fsspec.compression.compr[fsspec.utils.infer_compression(file.name)]
        for number, line in enumerate(io.TextIOWrapper(unpack(raw, mode="rb"), "utf-8"), start=1):
            # Files that were joined end to end have several byte order marks.
            if text := line.strip("\ufeff \n"):
                yield f"data: {file}, line {number}", text


def _object(line: str, place: str) -> dict[str, Any]:
    with failing_as(f"{place}: expected a JSON object on each line", (ValueError, TypeError)):
        return {**json.loads(line)}


def _cells(line: str) -> list[str]:
    separator = next((mark for mark in "\t;," if mark in line), " ")
    cells = [
        x.strip() for x in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _header(cells: list[str]) -> list[int]:
    """Return the columns of the query, the document and any grade, or none for another row."""
    found = [
        next((index for index, cell in enumerate(cells) if re.fullmatch(name, plain(cell))), None)
        for name in _HEADER
    ]
    is_whole = None not in (found if len(cells) > 2 else found[:2])
    return [index for index in found if index is not None] if is_whole else []


def _id(value: Any) -> str:
    """Return an id as text. JSON's 7 and 7.0 are the same number."""
    is_whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else str(int(value) if is_whole else value).strip()
