"""Finding a column whatever the letter case, spaces and separators of its name."""

import re
from collections.abc import Collection, Iterable

from pipeline.core.errors import PipelineError, suggestion

LABEL_COLUMNS = ("label", "labels", "target", "class", "cls")
TRANSCRIPT_COLUMNS = (
    *("text", "transcription", "transcript", "sentence", "normalized_text", "raw_transcription"),
    *("target_text", "reference"),
)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def find_column(columns: Collection[str], names: Iterable[str]) -> str | None:
    """The column that has the first of ``names``."""
    for name in names:
        alike = [name] if name in columns else [c for c in columns if plain(c) == plain(name)]
        if alike:
            return alike[0]
    return None


def require_column(columns: Collection[str], name: str, field: str) -> str:
    if (found := find_column(columns, [name])) is None:
        advice = suggestion(name, map(str, columns))
        raise PipelineError(f"data.{field}: there is no column {name!r}. {advice}")
    return found
