"""Turning a model's outputs for one input into what ``predict`` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline_runtime.batching import PREDICTION, Arrays, Batch, first
from pipeline_runtime.generation.text import Decode
from pipeline_runtime.predictors.chances import as_distribution, sigmoid
from pipeline_runtime.signature import Signature

Ranked = list[dict[str, Any]]
"""``{"label": name, "score": chance}`` for each class, best first."""


@dataclass(frozen=True)
class Answer:
    """What the model made of one input."""

    row: Mapping[str, Any]
    """The input as a row of the data, without its picture."""
    samples: Sequence[Batch]
    """Batches of one. A long input may give several."""
    outputs: Sequence[Arrays]
    """The outputs that the task keeps of each sample, after any post-process hook."""
    model: Signature
    processor: Any
    decode: Decode
    image_size: tuple[int, int] | None = None
    """The width and the height of the input, if it was a picture."""
    is_post_processed: bool = False
    hook: Callable[[Any], Arrays] | None = None
    """Prepares another input by the run's pre-process hook, if it had one."""

    @property
    def main(self) -> np.ndarray:
        """The first output of the first sample, without its batch axis."""
        return first(self.outputs[0])[0]

    @property
    def gives_chances(self) -> bool:
        """Whether the first output has been through its softmax or sigmoid."""
        if self.is_post_processed:
            return bool(((self.main >= 0) & (self.main <= 1)).all())
        return any(spec.role == "probabilities" for spec in self.model.outputs[:1])


def are_scores(output: np.ndarray) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def class_name(index: int, model: Signature) -> str:
    names = model.class_names or ()
    return names[index] if 0 <= index < len(names) else str(index)


def each_chance(answer: Answer) -> np.ndarray:
    """Return the probability of each class, for classes that are decided independently."""
    scores = answer.main.astype(np.float64)
    return scores if answer.gives_chances else sigmoid(scores)


def ranked(chances: np.ndarray, model: Signature) -> Ranked:
    order = np.argsort(-chances, kind="stable")
    pairs = zip(order.tolist(), chances[order].astype(float).tolist(), strict=True)
    return [{"label": class_name(index, model), "score": chance} for index, chance in pairs]


def classes_or_tensors(answer: Answer) -> Any:
    """Return the ranked classes of a classifier, and the output tensors of any other model.

    The class that evaluation counts comes first, even if a hook picks it in its own way.
    """
    model, outputs = answer.model, answer.outputs[0]
    scores, said = first(outputs), outputs.get(PREDICTION)
    if said is None and not _picks_classes(model):
        return tensors(answer)
    if said is None and scores.dtype == object:
        return [{"label": scores.item(), "score": None}] if scores.size == 1 else tensors(answer)
    if said is not None and are_scores(said):
        scores, said = said, None
    if not are_scores(scores):
        index = int((scores if said is None else said).item())
        return [{"label": class_name(index, model), "score": None}]
    is_chance = answer.gives_chances and not answer.is_post_processed
    classes = ranked(scores[0] if is_chance else as_distribution(scores[0]), model)
    if said is None:
        return classes
    chosen = class_name(int(said.item()), model)
    own = next((item for item in classes if item["label"] == chosen), None)
    return [own or {"label": chosen, "score": None}, *(x for x in classes if x is not own)]


def _picks_classes(model: Signature) -> bool:
    """Tell whether the output looks like a classifier's: the task was guessed from the inputs."""
    output = model.outputs[0]
    is_named = output.role == "unknown" and "logit" in output.name
    says_so = is_named or output.role in ("class_scores", "probabilities", "label")
    return model.has_classes and says_so


def tensors(answer: Answer) -> Any:
    """Return the only output, or all of them by name, without the batch axis."""
    outputs = {k: x[0] if x.shape[:1] == (1,) else x for k, x in answer.outputs[0].items()}
    return outputs if len(outputs) > 1 else first(outputs)
