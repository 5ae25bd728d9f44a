"""Seeded selection of rows, and of the splits that they come from."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from pipeline.data.options import DataOptions
from pipeline_runtime.errors import PipelineError, listing, suggestion

Subset = Literal["calibration", "evaluation"]

PREFERRED_SPLITS: dict[Subset, tuple[str, ...]] = {
    "calibration": ("calibration", "train", "training"),
    "evaluation": ("evaluation", "eval", "validation", "val", "valid", "dev", "test", "testing"),
}
SPLIT_NAMES = {name for names in PREFERRED_SPLITS.values() for name in names}


def split_in_name(file: Path) -> str | None:
    """Find a split's name in a file's name or its folder's, such as ``dev`` in ``en-dev.csv``."""
    words = re.split(r"[^a-z]+", f"{file.parent.name} {file.stem}".lower())
    return next((word for word in reversed(words) if word in SPLIT_NAMES), None)


def covering_order(classes: Sequence[Hashable], seed: Sequence[int]) -> list[int]:
    """Order all rows so that a prefix has one of each class, and then each in proportion."""
    random = np.random.default_rng(seed)
    members = defaultdict(list)
    for row in random.permutation(len(classes)):
        members[classes[row]].append(row)
    position = np.empty(len(classes))
    for rows in members.values():
        position[rows] = (np.arange(len(rows)) + random.random()) / len(rows)
        position[rows[0]] -= 1
    return np.argsort(position, kind="stable").tolist()


def calibration_share(count: int, options: DataOptions) -> int:
    """Return how many rows calibration takes of a split that it shares: at most half."""
    if count < 2:
        raise PipelineError("data: calibration and evaluation need at least one row each")
    return min(options.calibration.size, count // 2)


def select_rows(
    classes: Sequence[Hashable], role: Subset, options: DataOptions, shared_split: bool
) -> list[int]:
    """Draw the rows for a role. In a shared split, evaluation draws from what calibration left."""
    size = calibration_share(len(classes), options) if shared_split else options.calibration.size
    calibration = covering_order(classes, [options.seed, 0])[:size]
    if role == "calibration":
        return calibration
    rest = sorted(set(range(len(classes))) - set(calibration if shared_split else ()))
    order = covering_order([classes[row] for row in rest], [options.seed, 1])
    return [rest[index] for index in order[: options.evaluation.size]]


def choose_splits(
    names: Sequence[str],
    options: DataOptions,
    lenient: bool,
    only: Subset | None = None,
    usual: Mapping[Subset, tuple[str, ...]] = PREFERRED_SPLITS,
) -> dict[Subset, str]:
    """Choose the splits to calibrate and to evaluate on.

    ``lenient`` drops the recipe's split names when a replacement source lacks them. ``only`` is the
    one role that this source serves, if the other has its own.
    """
    by_lower_case = {name.lower(): name for name in names}
    chosen: dict[Subset, str] = {}
    for role, preferred in usual.items():
        if only not in (None, role):
            continue
        asked = getattr(options, role).split
        if asked in names:
            chosen[role] = asked
            continue
        if asked and asked.lower() not in by_lower_case and not lenient:
            raise PipelineError(
                f"data.{role}.split: the source has no split {asked!r}. {suggestion(asked, names)}"
            )
        for name in ((asked or "").lower(), *preferred):
            if name in by_lower_case:
                chosen[role] = by_lower_case[name]
                break
    if (needed := only or "evaluation") not in chosen and len(names) > 1:
        use = "evaluate" if needed == "evaluation" else "calibrate"
        raise PipelineError(
            f"data.{needed}.split: cannot tell which of {listing(names)} to {use} on"
        )
    default = next(iter(chosen.values()), names[0])
    return {role: chosen.get(role, default) for role in PREFERRED_SPLITS}
