"""Each text task on a tiny BERT, briefly trained on a toy language so that its metric is real."""

import json
import random

import numpy as np
import onnx
import pytest
import torch
import transformers
from sklearn import metrics

import pipeline
from pipeline import PipelineError
from pipeline.data.sources.passages import PassageSplit
from pipeline.tasks import TASKS
from pipeline.tasks.question_answering import word_f1
from pipeline_runtime.batching import Batch
from pipeline_runtime.predictors.entities import entities
from pipeline_runtime.signature import Signature
from tests.graphs import operators, outputs

FILLER = ["the", "sky", "walks", "by", "a", "river", "and", "then", "rests", "here", "far", "off"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "ann", "##a", *FILLER]
TOKENIZER = transformers.BertTokenizer({word: index for index, word in enumerate(VOCABULARY)})


def sentences(count, seed=0):
    """Each has one special word: its sentiment, its entity and the answer to any question."""
    draw = random.Random(seed)
    for _ in range(count):
        words = draw.choices(FILLER, k=draw.randint(3, 14))
        words.insert(draw.randrange(len(words)), draw.choice(["good", "bad"]))
        yield words


def trained(folder, class_name, targets, **options):
    """``targets`` turns a batch of ids into the keyword arguments of a training step."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32,
        initializer_range=0.1,
        **options,
    )
    model = getattr(transformers, class_name)(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(60 if targets else 0):
        texts = [" ".join(words) for words in sentences(32, seed=step + 1)]
        batch = TOKENIZER(texts, padding=True, return_tensors="pt")
        optimizer.zero_grad()
        model(**{**batch, **targets(batch["input_ids"])}).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "model")
    TOKENIZER.save_pretrained(folder / "model")
    return str(folder / "model")


def jsonl(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "rows.jsonl")


def special(ids):
    return (ids == 5) | (ids == 6)


def applied(report):
    return {r["name"] for r in report.stages[1].details["rewrites"] if r["applied"]}


def test_text_classification(run, tmp_path):
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    model = trained(
        tmp_path,
        "BertForSequenceClassification",
        lambda ids: {"labels": (ids == 5).any(1).long()},
        id2label=labels,
    )
    lines = [f"{' '.join(w)};{'positive' if 'good' in w else 'negative'}" for w in sentences(200)]
    (tmp_path / "reviews.csv").write_text("\n".join(["Review;Label", *lines]))
    data = {"source": str(tmp_path / "reviews.csv")}
    alone = run(data, model=model, latency={"batch_sizes": [1, 8], "runs": 3})
    assert alone.task == "text-classification"
    assert {"fuse_attention", "read_rows", "remove_padding"} <= applied(alone)
    assert min(alone.stages[-1].metrics[name].value for name in ("accuracy", "f1")) > 0.95
    together = run({**data, "batch_size": 16}, model=model)
    assert together.stages[-1].metrics["snr_db"].value == pytest.approx(
        alone.stages[-1].metrics["snr_db"].value, abs=0.2
    )

    # The output folder is enough to run again, and a sentence does not depend on its padding.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    final, texts = onnx.load(tmp_path / "out/model.onnx"), ["a good sky", "bad " * 20]
    padded = outputs(final, **tokenizer(texts, padding=True, return_tensors="np"))[0]
    single = outputs(final, **tokenizer(texts[:1], return_tensors="np"))[0]
    np.testing.assert_allclose(padded[:1], single, atol=1e-3)

    pairs = [{"premise": " ".join(w), "hypothesis": "the sky"} for w in sentences(200)]
    unlabelled = run({"source": jsonl(tmp_path, pairs)}, model=str(tmp_path / "model"))
    assert unlabelled.goals[0].name == "min_agreement"
    vague = [{"title": "a b", "body": "c d", "reply": "e f"}] * 4
    with pytest.raises(PipelineError, match=r"data\.text_columns"):
        run({"source": jsonl(tmp_path, vague)}, model=model)


def test_token_classification(run, tmp_path):
    model = trained(
        tmp_path,
        "BertForTokenClassification",
        lambda ids: {"labels": (~special(ids)).long()},
        id2label={0: "B-MOOD", 1: "O"},
    )
    # "anna" is two tokens, so every later word's tag has to shift.
    rows = [["anna", *words] for words in sentences(200)]
    tagged = [
        {"tokens": w, "ner_tags": ["B-MOOD" if x in ("good", "bad") else "O" for x in w]}
        for w in rows
    ]
    report = run({"source": jsonl(tmp_path, tagged), "batch_size": 4}, model=model)
    assert "remove_padding" in applied(report)
    assert report.stages[-1].metrics["f1"].value > 0.6
    assert report.stages[-1].metrics["agreement"].value > 0.98
    script = "Registry.register_post_process('best')(lambda output: output.argmax(-1))"
    hooked = run({"source": jsonl(tmp_path, tagged), "post_process": "best"}, script, model=model)
    assert hooked.stages[0].metrics["f1"] == report.stages[0].metrics["f1"]
    other_task = [{"sentence": " ".join(words), "label": 1} for words in rows]
    assert (
        "no labels for this task"
        in run({"source": jsonl(tmp_path, other_task)}, model=model).summary
    )


def test_question_answering_over_several_windows(run, tmp_path):
    def targets(ids):
        position = special(ids).long().argmax(1)
        segments = torch.ones_like(ids)
        return {"start_positions": position, "end_positions": position, "token_type_ids": segments}

    model = trained(tmp_path, "BertForQuestionAnswering", targets)
    paragraphs = [
        {
            "context": " ".join(FILLER * 2 + words),
            "qas": [
                {"question": "here", "answers": [{"text": "Good." if "good" in words else "bad"}]}
            ],
        }
        for words in sentences(60)
    ]
    (tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    report = run({"source": str(tmp_path / "dev.json"), "max_length": 18}, model=model)
    final = report.stages[-1].metrics
    assert report.data.evaluation.n > final["f1"].n == 30
    assert final["f1"].value >= final["exact_match"].value > 0.8


def test_embeddings(run, tmp_path):
    model = trained(tmp_path, "BertModel", None)
    lines = []
    for index, (words, other) in enumerate(zip(sentences(200), sentences(200, 1), strict=True)):
        second, score = (other, 0.5) if index % 2 else ([*words, "far"], 4.5)
        lines.append(f"{' '.join(words)},{' '.join(second)},{score}")
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    report = run({"source": str(tmp_path / "pairs.csv"), "batch_size": 8}, model=model)
    assert "remove_padding" in applied(report)
    assert report.stages[-1].metrics["spearman"].value > 0.7
    assert report.stages[-1].metrics["cosine"].value > 0.999


def test_masked_language_modelling_stores_the_tied_table_once(run, tmp_path):
    model = trained(
        tmp_path, "BertForMaskedLM", lambda ids: {"labels": torch.where(ids > 4, 10, -100)}
    )
    rows = [{"text": " ".join(["sky"] * length)} for length in range(29)]
    # Its outputs hardly vary, so the check would keep the head in float.
    passes = ["optimize", {"quantize": {"min_snr_db": 0}}]
    report = run({"source": jsonl(tmp_path, rows)}, model=model, passes=passes)
    assert report.stages[-1].metrics["accuracy"].value == 1
    final = onnx.load(tmp_path / "out/model.onnx")
    assert [sorted(w.dims) for w in final.graph.initializer].count([len(VOCABULARY), 32]) == 1
    assert operators(final)["NonZero"] == 1


def test_a_masked_language_model_reads_plain_text_and_a_classifier_does_not(tmp_path):
    (file := tmp_path / "book.txt").write_text("\n".join(map(" ".join, sentences(40))))
    (split := PassageSplit([file], None)).fit_to(Signature(inputs=(), task="fill-mask"), False)
    passages = split.labels("text").values
    assert len(passages) == 3 and " ".join(passages).split() == file.read_text().split()
    with pytest.raises(PipelineError, match="is plain text"):
        split.fit_to(Signature(inputs=(), task="text-classification"), False)


def test_a_live_module_reads_plain_text_if_its_folder_would(tmp_path, shared_cache):
    (file := tmp_path / "book.txt").write_text("\n".join(map(" ".join, sentences(200))))
    folder = trained(tmp_path, "BertForMaskedLM", None)
    quick = {"passes": ["export"], "latency.runs": 1, "report.diagnose": "never"}
    settings = {"data": file, "overrides": quick, "output": tmp_path / "out", "cache": shared_cache}
    report = pipeline.run(transformers.BertForMaskedLM.from_pretrained(folder), **settings)
    assert report.task == "fill-mask" and "accuracy" in report.stages[0].metrics
    with pytest.raises(PipelineError, match="is plain text"):
        pipeline.run(transformers.BertForSequenceClassification.from_pretrained(folder), **settings)


def test_entities_are_whole_spans():
    tags = ["B-PER", "I-PER", "B-PER", "O", "I-LOC", "I-ORG", "B-X", "E-X", "S-X"]
    spans = [("PER", 0, 1), ("PER", 2, 2), ("LOC", 4, 4), ("ORG", 5, 5), ("X", 6, 7), ("X", 8, 8)]
    assert entities(tags) == set(spans)


def test_answers_are_compared_as_squad_does():
    assert word_f1("The Denver Broncos!", "denver broncos") == 1
    assert word_f1("Denver", "Denver Broncos") == pytest.approx(2 / 3)


@pytest.mark.parametrize(("classes", "average"), [(2, "binary"), (4, "macro")])
def test_f1_equals_scikit_learns(classes, average):
    draw = np.random.default_rng(0)
    logits, labels = draw.normal(size=(90, classes)), draw.integers(0, classes, 90)
    model = Signature(inputs=(), class_count=classes)
    f1 = TASKS["text-classification"].score([Batch({"y": logits}, labels)], model).statistics["f1"]
    assert f1.of(np.arange(90)) == pytest.approx(
        metrics.f1_score(labels, logits.argmax(1), average=average)
    )
