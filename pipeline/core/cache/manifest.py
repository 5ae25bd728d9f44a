"""An entry's list of its files and their checksums. Its date is that of the entry's last use."""

import hashlib
import json
import os
import re
import time
from pathlib import Path

import xxhash
from pydantic import TypeAdapter

FILE = "manifest.json"
KEY = re.compile("[0-9a-f]{32}")

_CONTENT = TypeAdapter(dict[str, str])


def write(folder: Path) -> dict[str, str]:
    """Write the manifest of a folder, and return the checksums of its files."""
    files = {x.name: _checksum(x) for x in folder.iterdir() if x.is_file() and x.name != FILE}
    # A checksum of its own, so that a lost line does not hide a damaged file.
    (folder / FILE).write_text(json.dumps({**files, FILE: _list_checksum(files)}), "utf-8")
    return files


def own_files(folder: Path) -> list[Path]:
    """Return the files that an entry's manifest lists, or none if the manifest is not ours.

    The manifest itself comes last, so that an interrupted removal can be taken up again.
    """
    listed, is_signed = _read(folder)
    files = [file for file in folder.iterdir() if file.name in listed]
    return [*files, folder / FILE] if is_signed else []


def matches(folder: Path) -> bool:
    listed, is_signed = _read(folder)
    try:
        return is_signed and all(_checksum(folder / name) == c for name, c in listed.items())
    except OSError:
        return False


def _read(folder: Path) -> tuple[dict[str, str], bool]:
    try:
        listed = _CONTENT.validate_json((folder / FILE).read_bytes())
    except (OSError, ValueError):
        return {}, False
    return listed, listed.pop(FILE, None) == _list_checksum(listed)


def mark_used(folder: Path) -> bool:
    """Record that an entry was used now, and return whether it is still there."""
    try:
        # The file system's own clock is coarser than the one that dates a run's start.
        os.utime(folder / FILE, ns=(time.time_ns(),) * 2)
    except PermissionError:
        pass  # another user's entry
    except FileNotFoundError:
        return False
    return True


def last_used_ns(folder: Path) -> int:
    return (folder / FILE).stat().st_mtime_ns


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _list_checksum(files: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(files, sort_keys=True).encode())
