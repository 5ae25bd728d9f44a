"""How an image is matched with texts: the text that a label becomes, and the score of a pair."""

import re
from typing import Any

import numpy as np

from pipeline_runtime.errors import PipelineError
from pipeline_runtime.records import Record

IMAGE_GRAPH, TEXT_GRAPH = "vision_model", "text_model"
IMAGE_VECTOR, TEXT_VECTOR = "image_embeds", "text_embeds"
USUAL_TEMPLATE = "This is a photo of {}."
"""The template of transformers' own zero-shot pipeline."""

SYNSET = re.compile(r"n\d{8}(?!\d)", re.IGNORECASE)


class Matching(Record, frozen=True):
    scale: float
    bias: float | None
    """SigLIP's, which judges each pair alone with a sigmoid. Without one, a softmax is taken."""
    template: str = USUAL_TEMPLATE
    """The text that a label is put into."""
    aliases: dict[str, str] = {}
    """The words for those of the run's classes whose names are not words, such as synsets."""

    def logits(self, images: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Return a row for each image, with its logit for each text. Both are unit vectors."""
        # In float32 a product's last digit depends on its place, and equal texts would not tie.
        with np.errstate(all="ignore"):
            cosines = np.matmul(images, texts.T, dtype=np.float64)
            return (cosines * self.scale + (self.bias or 0)).astype(np.float32)

    def text_of(self, label: str) -> str:
        if label not in self.aliases and SYNSET.fullmatch(label):
            raise PipelineError(f"labels: {label!r} is no class of the run. Give it in words.")
        # SigLIP's tokenizer drops an underscore, and would join the words around it.
        return self.template.replace("{}", self.aliases.get(label, label).replace("_", " "))


def checked_template(template: Any) -> str:
    if not isinstance(template, str) or "{}" not in template:
        raise ValueError(f"expected a text with {{}} in the label's place, not {template!r:.60}")
    return template
