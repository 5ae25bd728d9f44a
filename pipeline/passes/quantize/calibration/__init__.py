"""Running the model on the calibration data.

Each observer summarizes a stream of tensors in fixed memory, and ignores NaN and infinity.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.batching import batch_size, repeat_to
from pipeline.core.errors import PipelineError
from pipeline.core.memory import release_memory
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.probe import fixed_batch, open_session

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

    def _starts(self, samples: int) -> range:
        least = fixed_batch(self.model) or 1
        return range(0, samples, least if self.singly else max(least, samples))

    def count(self) -> int:
        return sum(len(self._starts(batch_size(batch.arrays))) for batch in self.data)

    def show(self, observers: Observers, title: str = "Calibrating") -> None:
        """One pass over the data."""
        inside = [value for value in self.values if not value.is_graph_input()]
        session = open_session(self.model, inside, optimize=True)
        for batch in track(self.data, title, self.data.batch_count):
            for start in (starts := self._starts(batch_size(batch.arrays))):
                named = repeat_to({n: a[start:] for n, a in batch.arrays.items()}, starts.step)
                named = session.feed(named) | session.run(named, [str(x.name) for x in inside])
                tensors = {value: named[str(value.name)] for value in self.values}
                tensors = self.adjust(tensors) if self.adjust else tensors
                for value, observe in observers:
                    observe(tensors[value])
                # Or they would stay alive beside the next run's.
                del named, tensors
        del session
        release_memory()


def never_finite(value: ir.Value) -> PipelineError:
    return PipelineError(f"quantize: tensor {value.name!r} is NaN or infinite in every sample")
