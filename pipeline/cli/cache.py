"""The ``cache list`` and ``cache prune`` commands."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.exits import tell

if TYPE_CHECKING:
    from pipeline.core.cache.upkeep import Entry

app = typer.Typer(help="What earlier runs keep on disk.", no_args_is_help=True)

Folder = Annotated[Path, typer.Option("--cache", metavar="DIR", help="The cache folder.")]
_DEFAULT = Path("cache")


@app.command("list")
def list_cache(folder: Folder = _DEFAULT) -> None:
    """Show each stage's entries, size and last use."""
    from pipeline.core.cache.upkeep import list_entries

    root = _root(folder)
    entries = list_entries(root)
    stages: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: -entry.size_bytes):
        stages.setdefault("(unfinished)" if entry.is_draft else entry.stage, []).append(entry)
    if stages:
        print(f"{'Stage':16}{'Entries':>8}{'MB':>12}  Last used")
    for stage, members in stages.items():
        used = datetime.fromtimestamp(max(entry.used_ns for entry in members) / 1e9)
        print(f"{stage:16}{len(members):8,}{_megabytes(members):12,.1f}  {used:%Y-%m-%d %H:%M}")
    tell(_holdings(root, entries))


@app.command("prune")
def prune_cache(
    folder: Folder = _DEFAULT,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Remove what has not been used for this long."),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep the most recently used, up to a size such as 5GB."),
    ] = None,
) -> None:
    """Remove entries: all of them, unless an option says which."""
    from pipeline.core.cache.upkeep import list_entries, prune

    root = _root(folder)
    removed, spared = prune(root, older_than, None if max_size is None else _bytes(max_size))
    tell(f"Removed {_amount(removed)}. {_holdings(root, list_entries(root))}")
    if spared:
        print(f"A run is using {_amount(spared)}.")


def _holdings(root: Path, entries: Sequence["Entry"]) -> str:
    from pipeline.core.cache.upkeep import unlisted_bytes

    text = f"{root} holds {_amount(entries)}."
    if others := unlisted_bytes(root):
        text += f" No manifest lists another {others / 1e6:,.1f} MB, which prune leaves alone."
    return text


def _root(folder: Path) -> Path:
    from pipeline_runtime.errors import PipelineError
    from pipeline_runtime.paths import from_home

    root = from_home(folder).absolute()
    if not root.is_dir() and (root.exists() or folder != _DEFAULT):
        raise PipelineError(f"--cache: {root} is not a folder")
    return root


def _bytes(size: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    from pipeline_runtime.errors import PipelineError

    try:
        count = TypeAdapter(ByteSize).validate_python(size)
    except ValueError:
        count = None
    # A bare 5 would empty the cache, when gigabytes were meant.
    if count is None or (count and not size.strip().lower().endswith("b")) or "," in size:
        raise PipelineError(f"--max-size {size}: expected a size with its unit, such as 1.5GB")
    return count


def _megabytes(entries: Sequence["Entry"]) -> float:
    return sum(entry.size_bytes for entry in entries) / 1e6


def _amount(entries: Sequence["Entry"]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries):,} {noun}, {_megabytes(entries):,.1f} MB"
