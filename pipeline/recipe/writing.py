"""Writing recipes for people to edit."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.errors import PipelineError


class _Dumper(yaml.SafeDumper):
    """PyYAML would leave the text ``1e3`` bare, which a recipe reads as a number."""

    def represent_text(self, text: str) -> yaml.Node:
        is_plain = re.fullmatch(r"(?!(?i:true|false)$)(\.*/|[^\W\d])[\w./:-]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(recipe: Mapping[str, Any], remarks: Iterable[str]) -> str:
    lines = ("".join(c if c.isprintable() else " " for c in remark) for remark in remarks)
    heading = "".join(f"# {line}\n" for line in lines)
    return heading + yaml.dump(recipe, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def refuse_existing(files: Iterable[Path]) -> None:
    for file in files:
        if os.path.lexists(file):
            raise PipelineError(f"{file} exists already. Remove it, or name another with --output.")


def write_new(files: Mapping[Path, str]) -> None:
    refuse_existing(files)
    for file, text in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as opened:
            opened.write(text)
