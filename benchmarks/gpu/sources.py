"""The models and the samples. A model is downloaded only if its folder is missing."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from pipeline_runtime.batching import MASK, Arrays

MODELS = {
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "bert": ("google-bert/bert-base-uncased", "AutoModelForSequenceClassification"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
}
_SHORTEST, _LONGEST, _BATCHES = 16, 128, 4
_IMAGE_SUFFIXES = ".jpg", ".jpeg", ".png"


def load(name: str, source: Path | str, **options: Any) -> Any:
    return getattr(transformers, MODELS[name][1]).from_pretrained(source, **options)


def fetch(name: str, models: Path) -> Path:
    """Return the model's folder. BERT classifies with the head that it was pretrained with."""
    if not (folder := models / name).exists():
        hub_id, unfinished = MODELS[name][0], models / f"{name}.unfinished"
        model = load(name, hub_id)
        if name == "bert":
            pretrained = transformers.BertForNextSentencePrediction.from_pretrained(hub_id)
            model.classifier = pretrained.cls.seq_relationship
        model.save_pretrained(unfinished)
        transformers.AutoProcessor.from_pretrained(hub_id).save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def sentence_pairs(data: Path, folder: Path) -> Path:
    """Write the task of BERT's head: the label is 0 where one sentence follows the other."""
    folder.mkdir(exist_ok=True)
    for split in ("train", "validation"):
        sentences = (data / f"{split}.txt").read_text("utf-8").split(" . ")
        rows = (
            {"sentence1": first, "sentence2": sentences[at + 1 - at % 2 * len(sentences) // 2]}
            | {"label": at % 2}
            for at, first in enumerate(sentences[:-1])
        )
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)), "utf-8")
    return folder


def tokens(model: Path, data: Path) -> np.ndarray:
    text = (data / "validation.txt").read_text("utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return np.array(tokenizer(text, verbose=False).input_ids, np.int64)


def text_batches(model: Path, data: Path, size: int) -> list[Arrays]:
    """Return passages of 16 to 128 tokens, evenly spread, padded to 128."""
    lengths = np.linspace(_SHORTEST, _LONGEST, _BATCHES * size).round()
    masks = (np.arange(_LONGEST) < lengths[:, np.newaxis]).astype(np.int64)
    ids = np.resize(tokens(model, data), masks.shape) * masks
    arrays = {"input_ids": ids, MASK: masks, "token_type_ids": np.zeros_like(ids)}
    return [{k: x[at::_BATCHES].copy() for k, x in arrays.items()} for at in range(_BATCHES)]


def image_files(data: Path, count: int) -> list[Path]:
    files = (x for x in sorted(data.glob("val*/*/*")) if x.suffix.lower() in _IMAGE_SUFFIXES)
    return [*files][:count]


def image_batches(model: Path, data: Path, size: int) -> list[Arrays]:
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    images = [Image.open(file).convert("RGB") for file in image_files(data, _BATCHES * size)]
    pixels = processor(images, return_tensors="pt").pixel_values.numpy()
    return [{"pixel_values": x} for x in np.resize(pixels, (_BATCHES, size, *pixels.shape[1:]))]
