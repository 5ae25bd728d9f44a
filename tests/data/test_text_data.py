"""Tables as people have them, and hooks for text, on a model that only looks words up."""

import json

import pytest

from pipeline import PipelineError
from pipeline.data.origins import read_origins
from pipeline.models.text import tokenizer_in_folder
from pipeline.runner.records import make_previews
from tests.small import Small

PAIRS = ["good day,very good day,", "good day,bad night,", "bad day,good day,", "night,day,"]


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


def table(small, lines, name="val.csv", **data):
    """With a split of its own to calibrate on, so that every row is evaluated."""
    (small.folder / name).write_text("\n".join(lines))
    return {"source": str(small.folder / name), "calibration": {"data": {"made_up": {}}}, **data}


def test_spellings_of_one_table_give_the_same_samples(small):
    def samples(lines, name="val.csv", **data):
        return sorted(small.samples(table(small, lines, name, **data), model=model), key=str)

    model = str(small.text_model())
    clean = samples(["text,label", ",0", "good day,1", "bad day,0", "very,-1"])
    assert sorted(str(label) for _, label in clean) == ["0", "0", "1", "None"]
    named = {"text_columns": ["my review"], "label_column": "mood"}
    assert (
        samples([" My_Review ;MOOD ", ";No", "good day;YES", "bad day;no", "very;"], **named)
        == clean
    )
    rows = [(None, "no"), ("good day", "yes"), ("bad day", "no"), ("very", -1)]
    lines = [
        json.dumps({("Said", "said")[n % 2]: text, "Label": label})
        for n, (text, label) in enumerate(rows)
    ]
    assert samples(lines, "val.jsonl") == clean


@pytest.mark.parametrize(
    ("header", "cells", "labels"),
    [
        ("sentiment", ["yes", "No", "no", "YES"], [1, 0, 0, 1]),
        ("mood,id", ["1,0", "0,1", "0,2", "1,3"], [1, 0, 0, 1]),
        ("mood,stars", ["yes,5", "no,1", "no,1", ",5"], [1, 0, 0, None]),
        ("mood,verified", ["yes,0", "no,1", "no,1", "yes,1"], [None] * 4),
        ("mood", ["up", "down", "down", "up"], [None] * 4),
        ("fold", ["0", "0", "0", "0"], [None] * 4),
    ],
)
def test_the_one_column_of_the_models_classes_is_the_label(small, header, cells, labels):
    def samples(header, cells):
        rows = map(",".join, zip(["good day", "bad day", "bad", "very good"], cells, strict=True))
        return set(small.samples(table(small, [header, *rows]), model=model))

    model = str(small.text_model())
    clean = samples("text,label", ["" if label is None else str(label) for label in labels])
    assert samples(f"review,{header}", cells) == clean


def test_a_hook_gets_an_unusual_label_column_as_it_is(small):
    script = """
    @Registry.register_pre_process
    def hook(rows, processor):
        return ((processor(row["review"]), ["yes", "no"].index(row["mood"])) for row in rows)
    """
    data = table(small, ["review,mood", "good,no", "bad,no"], pre_process="hook")
    assert [s[1] for s in small.samples(data, script, model=str(small.text_model()))] == [1, 1]


def test_a_row_that_is_left_out_is_named_in_the_report(small):
    data = table(small, ["text,label", "good,1", "day,1", "bad,0", "Total,2"])
    warnings = small.inputs(data, model=str(small.text_model())).warnings()
    assert any("In val.csv, the last row sums up" in text for text in warnings)


def test_max_length_may_not_pass_the_models_positions(small):
    def length(words, max_length):
        data = table(small, ["text", "good " * words], max_length=max_length)
        store = small.inputs(data, model=str(model)).evaluation.data.store
        return store[0].arrays["input_ids"].shape[-1]

    model = small.text_model()
    (model / "config.json").write_text('{"max_position_embeddings": 600}')
    assert (length(700, None), length(700, 600), length(8, 1000)) == (600, 600, 10)
    with pytest.raises(PipelineError, match=r"data\.max_length: .* at most 600 tokens"):
        length(700, 601)
    for config, limit in [
        ({"model_type": "roberta", "pad_token_id": 1}, 512),
        ({"model_type": "distilbert"}, 514),
        ({"model_type": "deberta-v2", "position_biased_input": False}, None),
        ({"model_type": "modernbert", "global_rope_theta": 160000.0}, None),
    ]:
        (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 514}))
        assert tokenizer_in_folder(model).position_limit == limit


def test_a_stray_label_is_named_with_its_file(small):
    data = table(small, ["text,label", "good,1", "bad,about 0"])
    with pytest.raises(PipelineError, match=r"labels 'about 0'.*val\.csv"):
        small.inputs(data, model=str(small.text_model()))


def test_scores_are_found_whatever_their_first_cell_holds(small):
    def scores(*cells):
        data = table(small, ["a b,c d,score", *map(str.__add__, PAIRS, cells)])
        found = small.samples(data, model=str(small.text_model()), task="embeddings")
        return {label and label["score"] for _, label in found}

    assert scores("", "n/a", "", "2.5") == {None, 2.5}
    with pytest.raises(PipelineError, match=r"'score' holds '#DIV/0!'.*val\.csv.*'good day · bad"):
        scores("1", "#DIV/0!", "3", "4")


def test_a_text_in_several_pairs_gets_the_caption_of_each(small, monkeypatch):
    def of_all(comparison, samples, inputs, shown, outputs):
        return make_previews(comparison, samples, inputs, samples.keys, outputs)

    monkeypatch.setattr("pipeline.runner.reporting.make_previews", of_all)
    data = table(small, ["a b,c d,score", *map(str.__add__, PAIRS, "1234")])
    sections = {"model": str(small.text_model()), "task": "embeddings"}
    samples = small.run(data, **sections).samples
    previews = json.loads((small.folder / "out/previews.json").read_text())
    captions = {
        label: previews[key]["caption"]
        for key, label in zip(samples.keys, samples.labels, strict=True)
    }
    assert [captions[n] for n in (1, 2, 3, 4)] == [p[:-1].replace(",", " · ") for p in PAIRS]
    assert len([*read_origins(small.inputs(data, **sections).evaluation.folder)]) == 8


@pytest.mark.parametrize(
    ("task", "label", "expected"),
    [
        ("embeddings", "{'score': 1}", '"pair": number'),
        ("embeddings", "4.5", '"pair": number'),
        ("fill-mask", "{'position': 9, 'token': 5}", "index of a token"),
        ("token-classification", "[0, 1]", "for each token"),
        ("token-classification", "[0, 1, 2, 0]", "the model's classes"),
        ("question-answering", "{'question': 0, 'context': '', 'answers': []}", "spans"),
    ],
)
def test_a_label_of_the_wrong_form_is_refused(small, task, label, expected):
    script = f"""
    @Registry.register_pre_process
    def hook(rows, processor):
        return ((processor(row["text"]), {label}) for row in rows)
    """
    data = table(small, ["text", "good day"], pre_process="hook")
    with pytest.raises(PipelineError, match=rf"script\.py:4: expected .*{expected}.*'good day'"):
        small.inputs(data, script, model=str(small.text_model(per_token=True)), task=task)


@pytest.mark.parametrize(
    ("task", "result", "expected"),
    [
        ("embeddings", "y.sum((1, 2))", "a vector for each text"),
        ("embeddings", "y[0]", "a vector for each text"),
        ("fill-mask", "y.argmax(-1)", "a row of scores for each token"),
        ("question-answering", "y", "the start and the end"),
    ],
)
def test_outputs_of_the_wrong_form_are_refused(small, task, result, expected):
    script = f"Registry.register_post_process('hook')(lambda y: {result})"
    data = table(small, ["text", "good day"], post_process="hook")
    with pytest.raises(PipelineError, match=rf"script\.py:2: expected .*{expected}.*'good day'"):
        small.run(data, script, model=str(small.text_model(per_token=True)), task=task)


def test_a_sample_that_the_model_cannot_run_is_named(small):
    script = """
    @Registry.register_pre_process
    def hook(rows):
        return (({"input_ids": [len(row["text"])], "attention_mask": [1]}, None) for row in rows)
    """
    data = table(small, ["text", "good", "a very good day"], pre_process="hook")
    with pytest.raises(PipelineError, match=r"model failed.*'a very good day', from hook 'hook'"):
        small.run(data, script, model=str(small.text_model()))


def test_a_first_row_that_may_be_a_sample_stays_out_of_the_report(small):
    data = table(small, ["secret night", "good day", "bad day", "very good"])
    small.run(data, model=str(small.text_model()))
    assert "secret night" not in (small.folder / "out/report.json").read_text()
