from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn import metrics

import pipeline
from pipeline.tasks import TASKS
from pipeline_runtime.batching import Batch, join, sample_at
from pipeline_runtime.signature import Signature
from tests.graphs import ints, operators


def test_jagged_samples_join_feature_by_feature():
    batch = {"f_values": ints(1, 2, 3, 4, 5, 6), "f_lengths": np.array([[2, 0, 1], [0, 3, 0]])}
    samples = [sample_at(batch, index) for index in range(3)]
    assert [sample["f_values"].tolist() for sample in samples] == [[1, 2], [4, 5, 6], [3]]
    np.testing.assert_equal(join(samples), batch)


def test_auc_and_log_loss_equal_scikit_learns():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(200, 1)).round(1), random.integers(0, 2, 200)
    scores = TASKS["click-prediction"].score([Batch({"y": logits}, labels)], Signature(inputs=()))
    auc, loss = (scores.statistics[name].of(np.arange(200)) for name in ("auc", "log_loss"))
    assert auc == pytest.approx(metrics.roc_auc_score(labels, logits))
    assert loss == pytest.approx(metrics.log_loss(labels, 1 / (1 + np.exp(-logits))))


@pytest.mark.slow
def test_the_shipped_recipe_trains_and_quantizes_a_dlrm(tmp_path):
    pytest.importorskip("torchrec")
    random, lines = np.random.default_rng(0), []
    for _ in range(1500):
        categories = [f"{n:08x}" if n else "" for n in random.integers(0, 9, 26)]
        counts = random.integers(0, 50, 13)
        click = int(counts[0] + 30 * (categories[0] > "00000004") > random.normal(35, 5))
        lines.append("\t".join(map(str, [click, *counts, *categories])))
    (tmp_path / "clicks.txt").write_text("\n".join(lines))
    try:
        report = pipeline.run(
            Path(__file__).parents[2] / "recipes/dlrm.json",
            data=tmp_path / "clicks.txt",
            output=tmp_path / "out",
            cache=tmp_path / "cache",
            overrides={"latency": {"batch_sizes": [8], "runs": 2}},
        )
    finally:
        for name in pipeline.model_zoo.get_sub_registry("criteo", allow_empty=True):
            del pipeline.model_zoo[name]
    reference, *_, final = report.stages
    assert final.metrics["auc"].n == 500
    assert reference.metrics["auc"].value > 0.7
    assert abs(report.goals[0].measured.value) < 0.002
    assert final.size_bytes < reference.size_bytes / 3
    assert "Loop" not in operators(onnx.load(tmp_path / "out/model.onnx"))
