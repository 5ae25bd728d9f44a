"""What a user would write to run our files without us."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from PIL import Image
from tokenizers import Tokenizer

THREADS = 2
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)

Predict = Callable[[Sequence[Any]], Sequence[Any]]


def _session(folder: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Or its idle threads would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(folder / "model.onnx", options)


def embedder(folder: Path, batch_size: int = 32) -> Predict:
    session, tokenizer = _session(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()
    names = [value.name for value in session.get_inputs()]

    def predict(texts: Sequence[str]) -> Sequence[Any]:
        ids = [encoding.ids for encoding in tokenizer.encode_batch(list(texts))]
        order, vectors = np.argsort([len(row) for row in ids]), [None] * len(ids)
        for start in range(0, len(ids), batch_size):
            chosen = order[start : start + batch_size]
            feed = {name: np.zeros((len(chosen), len(ids[chosen[-1]])), np.int64) for name in names}
            for row, index in enumerate(chosen):
                feed["input_ids"][row, : len(ids[index])] = ids[index]
                feed["attention_mask"][row, : len(ids[index])] = 1
            for index, vector in zip(
                chosen, session.run(["sentence_embedding"], feed)[0], strict=True
            ):
                vectors[index] = vector
        return vectors

    return predict


def pixels(image: Image.Image) -> np.ndarray:
    """Prepare a picture as timm's ResNet-18 expects."""
    short = min(image.size)
    width, height = (int(235 * side / short) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    resized = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    values = np.asarray(resized.crop((left, top, left + 224, top + 224)), np.float32)
    return ((values / 255 - _MEAN) / _STD).transpose(2, 0, 1)


def classifier(folder: Path, batch_size: int = 8) -> Predict:
    session = _session(folder)
    name = session.get_inputs()[0].name

    def predict(paths: Sequence[Path]) -> Sequence[Any]:
        logits: list[np.ndarray] = []
        for start in range(0, len(paths), batch_size):
            batch = np.stack([pixels(Image.open(x)) for x in paths[start : start + batch_size]])
            logits.extend(session.run(None, {name: batch})[0])
        return logits

    return predict
