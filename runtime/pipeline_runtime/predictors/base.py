"""The half of a task that a finished model needs. The defaults are those of a classifier.

Each of pipeline's tasks extends its predictor, so evaluation prepares inputs and reads outputs
with the code that ``predict`` uses.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.predictors.results import Answer, classes_or_tensors
from pipeline_runtime.signature import Signature


class Predictor:
    takes_pairs = False
    """Whether each input of ``predict`` is two texts."""
    decodes_tokens = False
    """Whether its results hold the text of tokens that the model chose."""

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        """Yield ``(inputs, label)`` pairs. ``processor`` is the model's own."""
        return setting.reader.samples(rows, processor, setting) or self.as_samples(rows, setting)

    def pre_process_input(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        """Yield the pairs for one input of ``predict``. A label may be any note for ``result``."""
        return self.pre_process(rows, processor, setting)

    def as_samples(self, rows: Any, setting: Setting) -> Iterator[Any]:
        """Yield the pairs of rows that already hold the model's inputs."""
        for row in rows:
            yield (row, self.label_in(row, setting.model)) if isinstance(row, Mapping) else row

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return row.get("label") if model.class_count else None

    def scored_outputs(self, names: Sequence[str]) -> Sequence[str]:
        """Return the names of the outputs that results and metrics are made from."""
        return names[:1]

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        """Return the part of the outputs that results and metrics need."""
        return outputs

    def result(self, answer: Answer) -> Any:
        """Return what ``predict`` gives for one input."""
        return classes_or_tensors(answer)

    def shown(self, result: Any, model: Signature) -> Any:
        """Return what a terminal shows of a result."""
        return result
