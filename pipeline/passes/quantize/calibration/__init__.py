"""Running the model on the calibration data.

Each observer summarizes a stream of tensors in fixed memory, and ignores NaN and infinity.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from pipeline.core.memory import release_memory
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.probe import fixed_batch, open_session
from pipeline.passes.quantize.calibration.bands import PLACE, place, with_bands
from pipeline.sessions import calibrating
from pipeline_runtime.batching import Arrays, Batch, batch_size, repeat_to
from pipeline_runtime.errors import PipelineError

Tensors = dict[ir.Value, np.ndarray]
Observers = Sequence[tuple[ir.Value, Callable[[np.ndarray], None]]]


@dataclass(frozen=True)
class Runs:
    model: ir.Model
    data: Data
    values: list[ir.Value]
    """What each run returns."""
    singly: bool = False
    """One sample at a time where the model allows it, for when the values are many."""
    adjust: Callable[[Tensors], Tensors] | None = None
    in_bands: bool = False
    """Whether only a band of each large feature map is shown."""

    def _starts(self, samples: int) -> range:
        least = fixed_batch(self.model) or 1
        return range(0, samples, least if self.singly else max(least, samples))

    def count(self) -> int:
        return sum(len(self._starts(batch_size(batch.arrays))) for batch in self.data)

    def by_stage(self) -> Iterator[tuple[set[ir.Value], Iterator[Tensors]]]:
        """Take all the data through each stage of a large model in turn.

        Yield the values that a stage is the first to have, and then their tensors in each run.
        """
        inside = [value for value in self.values if not value.is_graph_input()]
        session, left = open_session(self.model, inside, True), set(self.values)
        feeds = [session.typed(named) for batch in self.data for _, named in self._feeds(batch)]
        for names, runs in session.engine.sweep(feeds):
            own = {value for value in left if value.name in names}
            left -= own
            yield own, map(partial(_picked, own), runs)

    def _feeds(self, batch: Batch) -> Iterator[tuple[int, Arrays]]:
        for start in (starts := self._starts(batch_size(batch.arrays))):
            yield start, repeat_to({n: a[start:] for n, a in batch.arrays.items()}, starts.step)

    def show(self, observers: Observers, title: str = "Calibrating") -> None:
        """Run the model over the data once, and show each observer its value."""
        inside = [value for value in self.values if not value.is_graph_input()]
        model = self.model
        names = shown = [str(value.name) for value in inside]
        if self.in_bands:
            model, shown = with_bands(model, names)
        # Only an unoptimized session runs the nodes in their order, and so cuts each band at once.
        session = open_session(
            model, [] if self.in_bands else inside, not self.in_bands, calibrating()
        )
        for number, batch in enumerate(track(self.data, title, self.data.batch_count)):
            for start, feed in self._feeds(batch):
                named = feed | {PLACE: place(number + start)} if self.in_bands else feed
                results = session.run(named, shown).values()
                named = session.feed(named) | dict(zip(names, results, strict=False))
                tensors = _picked(self.values, named)
                tensors = self.adjust(tensors) if self.adjust else tensors
                for value, observe in observers:
                    observe(tensors[value])
                # Free this run's tensors before the next run makes its own.
                del named, results, tensors
        del session
        release_memory()


def _picked(values: Iterable[ir.Value], named: Arrays) -> Tensors:
    return {value: named[str(value.name)] for value in values}


def never_finite(value: ir.Value) -> PipelineError:
    return PipelineError(f"quantize: tensor {value.name!r} is NaN or infinite in every sample")
