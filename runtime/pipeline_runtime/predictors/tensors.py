"""A model of which nothing is known but its inputs."""

from pipeline_runtime.batching import MASK, Arrays, Batch, zero_padding
from pipeline_runtime.predictors.base import Predictor


def real_tokens(outputs: Arrays, batch: Batch) -> Arrays:
    """Put zeros at the padded positions of every output that has a row for each token."""
    mask = batch.arrays.get(MASK)
    return {
        name: zero_padding(output, mask)
        if mask is not None and output.shape[:-1] == mask.shape
        else output
        for name, output in outputs.items()
    }


class TensorPredictor(Predictor):
    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        return real_tokens(outputs, batch)
