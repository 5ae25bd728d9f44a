"""A CTC model's transcript: each frame's best symbol, without repeats and blanks."""

from itertools import groupby

import numpy as np

from pipeline_runtime.batching import first
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.results import Answer
from pipeline_runtime.signature import Signature


def transcript(frames: np.ndarray, model: Signature) -> str:
    """Decode a transcript from ``frames``, which holds a row of scores or an id for each frame."""
    if not (symbols := model.class_names):
        raise PipelineError("model: it has no vocabulary. Put its tokenizer files beside it.")
    ids = (frames.argmax(axis=-1) if frames.ndim > 1 else frames.astype(int)).tolist()
    return "".join(symbols[index] for index, _ in groupby(ids) if 0 <= index < len(symbols))


class CtcRecognizer(Predictor):
    def result(self, answer: Answer) -> str:
        texts = (transcript(first(outputs)[0], answer.model) for outputs in answer.outputs)
        return " ".join(word for text in texts for word in text.split())
