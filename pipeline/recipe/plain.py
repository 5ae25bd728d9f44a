"""Recipes as a user would write them, without their defaults."""

from collections.abc import Sequence
from typing import Any

from pipeline.core.options import Options
from pipeline.hooks.hook import Hook
from pipeline.passes.options import BUILT_IN

_NAMES = {kind: name for name, kind in BUILT_IN.items()}


def plain_passes(passes: Sequence[Options | Hook]) -> list[Any]:
    items = (
        (item.name, dict(item.options))
        if isinstance(item, Hook)
        else (_NAMES[type(item)], item.model_dump(mode="json", exclude_defaults=True))
        for item in passes
    )
    return [{name: options} if options else name for name, options in items]
