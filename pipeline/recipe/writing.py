"""Writing recipes for people to edit."""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from pipeline_runtime.errors import PipelineError


def as_yaml(recipe: Mapping[str, Any], remarks: Iterable[str]) -> str:
    lines = ("".join(c if c.isprintable() else " " for c in remark) for remark in remarks)
    heading = "".join(f"# {line}\n" for line in lines)
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(recipe, text)
    return heading + text.getvalue()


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
