"""What is benchmarked on a GPU, and the figures that it should reach."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Case:
    model: str
    """One of ``sources.MODELS``."""
    recipe: str
    """A shipped recipe, whose model and data are replaced."""
    data: str
    """A subfolder of the data."""
    kind: Literal["images", "texts", "language", "encoder-decoder"]
    speedups: Mapping[int, float]
    """For each batch size, the target over the peer."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    targets: Mapping[str, float] = field(default_factory=dict)
    """The targets of other figures, under their titles."""


SIZE, KL, SECONDS = "Size, MB", "KL", "Whole run, seconds"
IMAGES = "predict, images a second"


def _fast(changes: Mapping[str, Any]) -> Case:
    return Case("vit", "vit-base-fast", "imagenet", "images", {1: 2.5, 32: 2.5}, changes)


def _bert(changes: Mapping[str, Any]) -> Case:
    changes = {"data.max_length": 128, "latency.batch_sizes": [1], **changes}
    return Case("bert", "distilbert-sst2", "wikitext2", "texts", {1: 1.8, 32: 1.3}, changes)


# ViT-base comes first, so that its run starts from an empty cache.
CASES = {
    "vit-base": Case(
        *("vit", "vit-base", "imagenet", "images", {1: 2.8, 32: 1.8}),
        targets={KL: 0.0002, SECONDS: 120, IMAGES: 1000},
    ),
    "vit-base-fast": _fast({}),
    "vit-base-fast-on-cuda": _fast({"passes.reduce_tokens.on_cuda": True}),
    "bert-base": _bert({}),
    "bert-base-full-mask": _bert({"passes.optimize.skip": ["mask_lengths"]}),
    "bert-base-packed": _bert({"passes": ["optimize", "quantize", "pack_tokens"]}),
    "resnet-50": Case(
        "resnet", "resnet-50", "imagenet", "images", {1: 3.3, 32: 1.8}, targets={SIZE: 27}
    ),
    "smollm2-4bit": Case("smollm2", "smollm2-4bit", "wikitext2", "language", {}),
    "whisper-tiny": Case("whisper", "whisper-tiny", "librispeech", "encoder-decoder", {1: 1}),
    "t5-small": Case("t5", "t5-en-de", "wmt-en-de", "encoder-decoder", {1: 1}),
}
