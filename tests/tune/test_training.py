"""Tuning with the passes that learn, and the samples that it judges them on."""

import json

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import ModelComparison
from pipeline.recipe.goals import Goals
from pipeline.tune import training, trials
from pipeline.tune.budget import assess
from pipeline_runtime.signature import Signature
from tests.small import Small
from tests.tasks.test_text_tasks import jsonl, sentences, trained


@pytest.mark.slow
def test_a_text_encoder_is_pruned_and_its_recipe_gives_the_same_model(run, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SAMPLES", (320,))
    monkeypatch.setattr(training, "_SHARES", (0.76, 0.5, 0.1))
    targets = lambda ids: {"labels": (ids == 5).any(1).long()}  # noqa: E731
    model = trained(tmp_path, "BertForSequenceClassification", targets)
    rows = [{"text": " ".join(words), "label": int("good" in words)} for words in sentences(1200)]
    data = {"source": jsonl(tmp_path, rows), "evaluation": {"size": 200}}
    report = run(data, model=model, tune={}, goals={"max_drop": 3})
    found = {item.name: item for item in report.search.candidates}
    assert found["pruned to 76%"].outcome in ("meets", "chosen")
    assert report.verdict != "fail"

    plain = json.loads((tmp_path / "out/tuned.json").read_text())
    again = pipeline.run(plain, output=tmp_path / "again", cache=tmp_path / "empty")
    assert again.provenance.model == report.provenance.model
    without = run(data, model=model, tune={"training": False}, goals={"max_drop": 3})
    assert not any("pruned" in item.name for item in without.search.candidates)


@pytest.mark.slow
def test_the_nearest_miss_with_fewer_tokens_is_distilled(run, monkeypatch):
    monkeypatch.setattr(training, "_SAMPLES", (1024,))
    monkeypatch.setattr(training, "_NEAR", 1000)
    found = {item.name: item for item in run(tune={}, goals={"max_drop": 3}).search.candidates}
    (name,) = (name for name in found if name.endswith(", and distilled"))
    assert found[name].kl < found[name.removesuffix(", and distilled")].kl


@pytest.mark.parametrize(("rows", "has_spare"), [(120, True), (50, False), (30, False)])
def test_rows_that_the_verdict_leaves_over_guide_the_search(tmp_path, rows, has_spare):
    random = np.random.default_rng(0)
    for split, count in (("train", 40), ("val", rows)):
        for index, pixels in enumerate(random.integers(0, 256, (count, 4, 4, 3), np.uint8)):
            (folder := tmp_path / f"two/{split}/{index % 6}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    sizes = {"calibration": {"size": 16}, "evaluation": {"size": 48}}
    inputs = Small(tmp_path).inputs({"source": str(tmp_path / "two"), **sizes}, passes=["quantize"])
    unseen = inputs.plan.prepare_unseen(32, inputs.calibration, inputs.evaluation)
    assert bool(unseen) == has_spare
    if unseen:
        assert (unseen.split, unseen.data.sample_count) == ("val", 32)
        assert not {*unseen.samples.store.digests} & {*inputs.evaluation.samples.store.digests}


def test_labels_do_not_let_an_embedders_vectors_move_beyond_min_cosine():
    metrics = {"cosine": Estimate.exact(0.95), "snr_db": Estimate.exact(10)}
    comparison = ModelComparison({}, metrics, Estimate.exact(0), 0)
    model = Signature(inputs=(), task="embeddings")
    assert assess(comparison, Goals(), model, True).budget_fraction > 1
    assert assess(comparison, Goals(min_cosine=90), model, True).budget_fraction < 1


def test_texts_that_a_model_knows_do_not_hide_a_candidates_loss(tmp_path, monkeypatch):
    """The pass is exact on the data's own texts, and mirrors the scores of any other."""
    targets = lambda ids: {"labels": (ids == 5).any(1).long()}  # noqa: E731
    model = trained(tmp_path, "BertForSequenceClassification", targets)
    words = sorted({word for own in sentences(100) for word in own})
    rows = [
        {"text": " ".join([word] * length), "label": int(word == "good")}
        for word in words
        for length in range(3, 23)
    ]
    script = """
    import onnx

    @Registry.register_pass()
    def memorize(model):
        for node in model.graph.node:
            node.output[:] = ["plain" if name == "logits" else name for name in node.output]
        model.graph.node.extend(onnx.parser.parse_graph('''g () => () {
            m_one = Constant<value_ints=[1]>()  m_two = Constant<value_ints=[2]>()
            m_three = Constant<value_ints=[3]>()  m_four = Constant<value_ints=[4]>()
            m_first = Slice(input_ids, m_one, m_two, m_one)
            m_third = Slice(input_ids, m_three, m_four, m_one)
            m_known = Equal(m_first, m_third)  m_wrong = Neg(plain)
            logits = Where(m_known, plain, m_wrong) }''').node)
    """
    data = {"source": jsonl(tmp_path, rows), "evaluation": {"size": 40}}
    data["calibration"] = {"size": 16}
    sections = {"model": model, "passes": ["quantize", "memorize"], "goals": {"max_drop": 5}}
    tune = {"training": False, "samples": 64, "minutes": 0.001}
    report = Small(tmp_path).run(data, script, tune=tune, **sections)
    assert report.stages[-1].metrics["agreement"].value == 1
    assert not report.search.meets_goals
    monkeypatch.setattr(trials, "with_spliced_texts", lambda *_: None)
    assert Small(tmp_path).run(data, script, tune=tune, **sections).search.meets_goals
