"""``predict`` gives the predictions that the run's evaluation recorded.

The tasks of images, speech, retrieval and generation are held to this beside their own tests.
"""

import json

import numpy as np
import pytest

from pipeline.tasks import TASKS
from pipeline_runtime import load
from tests.graphs import normal
from tests.serve.test_predict import table_model, text_run
from tests.small import WORDS, Small

RANDOM = np.random.default_rng(3)
TEXTS = [*{" ".join(RANDOM.choice(WORDS[5:], RANDOM.integers(2, 9))): 0 for _ in range(60)}]
PAIRS = [*zip(TEXTS[::2], TEXTS[1::2], strict=False)]
MASKED = """a = Gather(table, input_ids)  m = Cast<to=1>(attention_mask)
    one = Constant<value_ints=[1]>()  row = Unsqueeze(m, one)
    b = MatMul(row, a)  y = Squeeze(b, one)"""


def judged(tmp_path, task, rows, width, body=MASKED, outputs=None, table=None):
    """Return the quantized model, and its predictions in the report."""
    small, table = Small(tmp_path), normal(10, width) if table is None else table
    folder = table_model(small, table, body, outputs or f"float[n, {width}] y")
    (folder / "config.json").write_text(json.dumps({}))
    for split in ("train", "validation"):
        own = rows if split == "validation" else [{**rows[0], next(iter(rows[0])): "night"}]
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, own)))
    data = {"source": str(tmp_path / "data")}
    report, out = text_run(small, folder, rows, task=task, data=data, passes=["quantize"])
    return load(out), report.samples.final.predictions


def test_classes(tmp_path):
    rows = [{"text": text, "label": len(text) % 3} for text in TEXTS]
    model, recorded = judged(tmp_path, "text-classification", rows, 3)
    assert sorted(int(x[0]["label"]) for x in model.predict(TEXTS)) == sorted(recorded)


def test_several_labels(tmp_path):
    rows = [{"text": text, "labels": [len(text) % 2, 1, 0]} for text in TEXTS]
    model, recorded = judged(tmp_path, "multi-label", rows, 3)
    said = (
        sorted(int(x["label"]) for x in own if x["score"] > 0.5) for own in model.predict(TEXTS)
    )
    assert sorted(said) == sorted(recorded)


def test_numbers(tmp_path):
    rows = [{"text": text, "label": len(text) / 7} for text in TEXTS]
    model, recorded = judged(tmp_path, "regression", rows, 1)
    assert sorted(model.predict(TEXTS)) == pytest.approx(sorted(recorded), abs=1e-4)


def test_vectors(tmp_path):
    rows = [{"sentence1": a, "sentence2": b, "score": len(a)} for a, b in PAIRS]
    model, recorded = judged(tmp_path, "embeddings", rows, 8)
    # Calibration has a text of the first pair.
    vectors = model.predict(PAIRS[1:])
    cosines = (a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in vectors)
    assert sorted(cosines) == pytest.approx(sorted(recorded), abs=1e-4)


def test_answers(tmp_path):
    rows = [{"question": a, "context": b, "answers": "good"} for a, b in PAIRS]
    body, outputs = "s = Gather(table, input_ids)  e = Neg(s)", "float[n, t] s, float[n, t] e"
    model, recorded = judged(tmp_path, "question-answering", rows, 1, body, outputs, normal(10))
    said = (TASKS[model.task].concealed(x["answer"]) for x in model.predict(PAIRS))
    assert sorted(said) == sorted(recorded)


def test_tags(tmp_path):
    rows = [{"text": text} for text in TEXTS]
    body, outputs = "y = Gather(table, input_ids)", "float[n, s, 3] y"
    model, recorded = judged(tmp_path, "token-classification", rows, 3, body, outputs)
    said = ([int(x["label"]) for x in own] for own in model.predict(TEXTS))
    assert sorted(said) == sorted([tag for tag in tags[1:-1] if tag] for tags in recorded)
