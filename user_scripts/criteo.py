"""Trains a small DLRM or DeepFM on a Criteo-format file, and holds rows back to evaluate it on.

A row is a label, 13 counts and 26 categories, separated by commas or tabs.
"""

import csv
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM

from pipeline import Registry, model_zoo

COUNTS = [f"i{number}" for number in range(1, 14)]
CATEGORIES = [f"c{number}" for number in range(1, 27)]
TABLE_ROWS, WIDTH = 2000, 64
BATCH, EPOCHS = 128, 3

Row = dict[str, str]

training_rows: list[Row] = []


@Registry.register_dataset()
def criteo(source: str, rows: int = 100_000) -> dict[str, list[Row]]:
    """Runs before the model is built, which then trains on the ``train`` part alone."""
    with Path(source).open(encoding="utf-8-sig", newline="") as file:
        lines = [line.replace("\t", ",") for line in islice(file, rows)]
    table = csv.DictReader(lines, ["label", *COUNTS, *CATEGORIES], restval="")
    data = [row for row in table if row["label"] in ("0", "1")]
    if not data:
        raise ValueError(f"no line of {source} starts with 0 or 1 and a comma or a tab")
    training_rows[:] = data[: len(data) * 2 // 3]
    return {"train": training_rows, "test": data[len(training_rows) :]}


def encode(rows: list[Row]) -> dict[str, Any]:
    """The same encoding as the click-prediction task's default pre-process."""
    counts = torch.tensor([[float(row[name] or 0) for name in COUNTS] for row in rows])
    cells = [row[name] for name in CATEGORIES for row in rows]
    ids = torch.tensor([crc32(cell.encode()) % TABLE_ROWS for cell in cells if cell])
    lengths = torch.tensor([int(cell != "") for cell in cells])
    return {
        "dense_features": counts.clamp(min=0).log1p(),
        "sparse_features": KeyedJaggedTensor.from_lengths_sync(CATEGORIES, ids, lengths),
    }


def tables() -> EmbeddingBagCollection:
    return EmbeddingBagCollection(
        [EmbeddingBagConfig(TABLE_ROWS, WIDTH, name=c, feature_names=[c]) for c in CATEGORIES]
    )


def train(build: Callable[[], Any], loss: Callable[..., Any]) -> Any:
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(training_rows)).split(BATCH):
            rows = [training_rows[index] for index in chosen]
            clicks = torch.tensor([[float(row["label"])] for row in rows])
            optimizer.zero_grad()
            loss(model(**encode(rows)), clicks).backward()
            optimizer.step()
    return model


def example() -> dict[str, Any]:
    return encode([dict.fromkeys(COUNTS + CATEGORIES, digit) for digit in "12"])


def dlrm() -> DLRM:
    return DLRM(tables(), len(COUNTS), [128, WIDTH], [256, 128, 1])


def deepfm() -> SimpleDeepFMNN:
    return SimpleDeepFMNN(len(COUNTS), tables(), hidden_layer_size=128, deep_fm_dimension=32)


model_zoo.register(
    "criteo_dlrm",
    partial(train, dlrm, torch.nn.functional.binary_cross_entropy_with_logits),
    example,
    lambda output: {"logits": output},
)
model_zoo.register(
    "criteo_deepfm",
    partial(train, deepfm, torch.nn.functional.binary_cross_entropy),
    example,
    lambda output: {"probabilities": output},
)
