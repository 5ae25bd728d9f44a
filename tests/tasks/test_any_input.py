"""Regression and multi-label: found from the model, and checked against SciPy and scikit-learn."""

import csv
import itertools
import json

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import f1_score

from pipeline import PipelineError
from tests.graphs import normal
from tests.judging import INPUTS, WEIGHTS, Judged
from tests.small import WORDS, Small

NAMES = ["no", "yes"]
TEXTS = [" ".join(words) for words in itertools.product(WORDS[5:], repeat=3)][:60]


def test_regression_metrics_match_their_definitions(tmp_path):
    outputs = (INPUTS @ WEIGHTS["one"]).ravel()
    labels = (outputs + normal(700)).round()
    assert -1 in labels
    report = Judged(tmp_path, "float[n, 1] y", "y = MatMul(x, one)").run(labels=labels)
    said, meant = np.array(report.samples.final.evidence).T
    assert len(said) == 600 and set(meant) <= set(labels)
    assert np.abs(np.subtract.outer(said, outputs)).min(axis=1).max() < 1e-4
    metrics = report.stages[-1].metrics
    assert metrics["spearman"].value == pytest.approx(spearmanr(said, meant)[0])
    assert metrics["mae"].value == pytest.approx(np.abs(said - meant).mean())
    assert report.verdict == "pass"


def test_several_targets(tmp_path):
    model, labels = (
        Judged(tmp_path, "float[n, 4] y", "y = MatMul(x, four)"),
        INPUTS @ WEIGHTS["four"],
    )
    with pytest.raises(PipelineError, match="set task to 'multi-label' or 'regression'"):
        model.run(labels=labels)
    report = model.run(labels=labels, task="regression", size=50)
    assert report.stages[-1].metrics["spearman"].value == pytest.approx(1)


def test_multi_label_metrics_match_their_definitions(tmp_path):
    (tmp_path / "config.json").write_text('{"problem_type": "multi_label_classification"}')
    labels = (INPUTS @ WEIGHTS["four"] + normal(700, 4) > 1).astype(int)
    report = Judged(tmp_path, "float[n, 4] y", "y = MatMul(x, four)").run(labels=labels)
    meant, said = (
        [[index in row for index in range(4)] for row in rows]
        for rows in (report.samples.labels, report.samples.final.predictions)
    )
    metrics = report.stages[-1].metrics
    assert (report.task, report.verdict) == ("multi-label", "pass")
    assert 0.7 < metrics["f1"].value == pytest.approx(f1_score(meant, said, average="micro"))
    assert metrics["macro_f1"].value == pytest.approx(f1_score(meant, said, average="macro"))


@pytest.mark.parametrize(
    ("suffix", "cells"),
    [
        (
            "jsonl",
            lambda row: {"labels": [name for name, on in zip(NAMES, row, strict=True) if on]},
        ),
        ("jsonl", lambda row: {"labels": row}),
        ("jsonl", lambda row: {"Tags": [index for index, on in enumerate(row) if on]}),
        (
            "csv",
            lambda row: {
                "tags": "; ".join(name.upper() for name, on in zip(NAMES, row, strict=True) if on)
            },
        ),
        (
            "csv",
            lambda row: {"labels": str([name for name, on in zip(NAMES, row, strict=True) if on])},
        ),
        ("csv", lambda row: {"labels": str(row)}),
        ("csv", lambda row: dict(zip(NAMES, row, strict=True))),
    ],
)
def test_labels_as_people_store_them(tmp_path, suffix, cells):
    small, wanted = Small(tmp_path), [[number % 2, int(number % 3 == 0)] for number in range(60)]
    rows = [{"text": text, **cells(row)} for text, row in zip(TEXTS, wanted, strict=True)]
    with (tmp_path / f"rows.{suffix}").open("w") as file:
        if suffix == "csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    data = {"source": str(tmp_path / f"rows.{suffix}"), "calibration": {"size": 1}}
    inputs = small.inputs(data, model=str(small.text_model()), task="multi-label")
    found = {
        " ".join(WORDS[i] for i in sample.arrays["input_ids"][0, 1:-1]): sample.labels[0]
        for sample in inputs.evaluation.data.store
    }
    assert len(found) == 59
    assert found.items() <= dict(zip(TEXTS, wanted, strict=True)).items()


@pytest.mark.parametrize(
    ("config", "task", "cell"),
    [
        ({"num_labels": 1}, "regression", lambda number: {"score": number / 7 - 1}),
        (
            {"num_labels": 2, "problem_type": "multi_label_classification"},
            "multi-label",
            lambda number: {"labels": [number % 2, 1]},
        ),
    ],
)
def test_a_transformers_folder_says_its_task(tmp_path, config, task, cell):
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
    BertForSequenceClassification(BertConfig(vocab_size=10, **sizes, **config)).save_pretrained(
        tmp_path / "m"
    )
    BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(tmp_path / "m")
    rows = (json.dumps({"text": text, **cell(number)}) for number, text in enumerate(TEXTS))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    report = Small(tmp_path).run(
        {"source": str(tmp_path / "rows.jsonl")}, model=str(tmp_path / "m")
    )
    assert (report.task, report.goals[0].measured.n) == (task, 30)
    assert "ORTModelForSequenceClassification" in report.usage["optimum"]
