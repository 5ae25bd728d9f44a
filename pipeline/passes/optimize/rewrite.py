"""What every rewrite shares: visiting its sites, and saying why it left one alone."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from pipeline.graph.probe import Probe

Probes = Sequence[Probe]
Site = TypeVar("Site")


class Decline(Exception):
    """A condition of the rewrite does not hold here. Raise it before editing anything."""


@dataclass
class Outcome:
    applied: int = 0
    declined: Counter[str] = field(default_factory=Counter)


def at_each(sites: Iterable[Site], rewrite: Callable[[Site], bool | None]) -> Outcome:
    """Rewrite each site, and count the results. ``rewrite`` returns False if it did nothing."""
    outcome = Outcome()
    for site in list(sites):
        try:
            outcome.applied += rewrite(site) is not False
        except Decline as reason:
            outcome.declined[str(reason)] += 1
    return outcome
