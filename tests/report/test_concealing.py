"""A sample's words are in the gallery, and in no file that is committed or posted."""

import json

import pytest

import pipeline
from pipeline.tasks import TASKS
from tests.judging import SWAP
from tests.speech import WORDS, listener, record, run, sentence


@pytest.fixture
def heard(tmp_path):
    source, model = record(tmp_path / "clips", range(40)), listener(tmp_path / "m")
    (tmp_path / "swap.py").write_text(SWAP)

    def heard(name, deaf_to="", data=None, **sections):
        passes = [{"swap": {"file": listener(tmp_path / f"deaf{deaf_to}", deaf_to)}}]
        more = {"user_script": str(tmp_path / "swap.py"), "output": str(tmp_path / name)}
        return run(tmp_path, model, source, data, passes=passes, **more, **sections)

    return heard


def transcripts_in(text):
    return {
        number for number in range(40) if sentence(number).lower().replace("'", "") in plain(text)
    }


def plain(text):
    return text.lower().replace("&#39;", "").replace("'", "")


def test_only_the_gallery_has_words(heard, tmp_path):
    heard("old")
    report = heard("out", "C", report={"gallery": 3})
    compared = pipeline.compare(tmp_path / "old", tmp_path / "out", output=tmp_path / "both")
    posted = [report.model_dump_json(), compared.model_dump_json()]
    names = ("out/report.json", "out/report.md", "both/comparison.json", "both/report.md")
    for text in (*posted, *((tmp_path / name).read_text() for name in names)):
        assert not [word for word in ("cab", "deed") if f" {word} " in text.lower()]
        assert not transcripts_in(text)
    page, previews = ((tmp_path / "out" / x).read_text() for x in ("report.html", "previews.json"))
    assert len(json.loads(previews)) == 3 < report.differences.changed
    assert len(transcripts_in(page)) == 3 and transcripts_in(page) == transcripts_in(previews)
    assert transcripts_in((tmp_path / "both/report.html").read_text()) == transcripts_in(page)
    assert "mark&gt;" in report._repr_html_()

    heard("out", "C", report={"gallery": 0})
    assert not any(transcripts_in(file.read_text()) for file in (tmp_path / "out").glob("[rp]e*"))


def test_concealed_runs_compare_nearly_as_plain_ones(heard, tmp_path):
    old, new = (heard(name, deaf, {"labels": "none"}) for name, deaf in (("a", ""), ("b", "C")))
    agreement = pipeline.compare(old, new).goals[0].measured.value
    assert agreement == pytest.approx(new.stages[-1].metrics["agreement"].value, abs=0.02)
    assert agreement < 0.9


def test_a_baseline_that_holds_its_transcripts_still_serves(heard, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(type(TASKS["speech-recognition"]), "predicts_words", False)
        heard("old")
    assert len(transcripts_in((tmp_path / "old/report.json").read_text())) >= 20
    assert "The model is the same" in pipeline.compare(tmp_path / "old", heard("same")).summary
    assert pipeline.compare(tmp_path / "old", heard("worse", "ACD")).verdict == "fail"


def test_every_task_that_stores_texts_conceals_them():
    # Their texts are the ids of documents, and the names of classes.
    names = {"retrieval", "reranking", "image-embeddings", "text-generation"}
    texts = {name for name, task in TASKS.built_in.items() if task.stored_types[0] is str}
    assert {name for name in TASKS if TASKS[name].predicts_words} == texts - names | {"fill-mask"}
    assert len({TASKS["translation"].concealed(word) for word in WORDS}) == len(WORDS)
