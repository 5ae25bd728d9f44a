"""The hooks of the mutation suite: its samples, and the pass that does the damage."""

from collections.abc import Iterator
from typing import Any

from benchmarks.mutations.damage import with_damage
from benchmarks.mutations.models import ROWS, rows
from pipeline import Registry

Registry.register_pass("damage")(with_damage)


@Registry.register_dataset
def numbers() -> list[dict[str, int]]:
    return [{"number": number} for number in range(ROWS)]


@Registry.register_pre_process
def samples(chosen: Any, model: str, seed: int, is_labelled: bool) -> Iterator[Any]:
    for row in chosen:
        for inputs, label in rows(model, seed)[row["number"]]:
            yield inputs, label if is_labelled else None
