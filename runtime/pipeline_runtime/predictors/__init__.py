"""For each task, how an input becomes samples and how their outputs become a result."""

from importlib import import_module

from pipeline_runtime.errors import PipelineError
from pipeline_runtime.predictors.base import Predictor

# Each is imported only when a model needs it, since a quick start matters here.
PREDICTORS = {
    "click-prediction": "clicks.ClickPredictor",
    "custom": "tensors.TensorPredictor",
    "embeddings": "embeddings.TextEmbedder",
    "fill-mask": "masks.MaskFiller",
    "image-classification": "base.Predictor",
    "image-embeddings": "embeddings.ImageEmbedder",
    "image-to-text": "writing.TextWriter",
    "multi-label": "numbers.MultiLabeller",
    "object-detection": "detection.ObjectDetector",
    "question-answering": "answers.AnswerFinder",
    "regression": "numbers.Regressor",
    "reranking": "numbers.Reranker",
    "retrieval": "embeddings.Retriever",
    "semantic-segmentation": "segmentation.Segmenter",
    "speech-recognition": "ctc.CtcRecognizer",
    "speech-to-text": "writing.TextWriter",
    "tensors": "tensors.TensorPredictor",
    "text-classification": "base.Predictor",
    "text-generation": "writing.LanguageModel",
    "token-classification": "entities.EntityFinder",
    "translation": "writing.Translator",
    "zero-shot-image-classification": "embeddings.ImageEmbedder",
}


def predictor_of(task: str) -> Predictor:
    if task not in PREDICTORS:
        raise PipelineError(f"this release cannot run the task {task!r}. Upgrade to a newer one.")
    module, name = PREDICTORS[task].split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)()
