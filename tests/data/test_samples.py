"""Which samples a run gets, and what it keeps of them."""

import tracemalloc

import numpy as np
import onnx
import pytest

from pipeline import PipelineError
from pipeline.data.options import DataOptions
from pipeline.data.sources.find import find_source
from pipeline.data.sources.synthetic import SyntheticRows
from pipeline.data.store import Store, write_batches
from pipeline_runtime.batching import Batch
from pipeline_runtime.signature import Signature, TensorSpec
from tests import hub
from tests.graphs import graph, normal
from tests.small import Small, picture

SCRIPT = """
@Registry.register_pre_process
def images(rows, processor):
    return ((processor(row["image"]), row["label"]) for row in rows)

Registry.register_metric("constant")(lambda predictions, labels, value: value)
"""


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


def test_one_cache_never_serves_another_split_seed_or_processor(small):
    def samples(model=small.model, **data):
        data = {"pre_process": "images", "evaluation": {"size": 6}, **data}
        return {digest for digest, _ in small.samples(data, SCRIPT, model=str(model))}

    first, swapped = samples(), {"calibration": {"split": "val"}}
    assert samples() == first != samples(seed=1)
    assert first.isdisjoint(samples(evaluation={"size": 6, "split": "train"}, **swapped))
    assert first.isdisjoint(samples(small.image_model("other", mean=0.1)))
    small.image_model("model", mean=0.2)
    assert first.isdisjoint(samples())


def test_a_hub_dataset_is_known_by_its_commit_and_subset(tmp_path, monkeypatch):
    def key(commit, **options):
        monkeypatch.setattr(hub, "COMMIT", commit * 40)
        return str(find_source(DataOptions(source="some/data", **options), None, set()).fingerprint)

    with hub.serving("some/data", tmp_path) as address:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        assert len({key("a"), key("a"), key("b"), key("a", subset="other")}) == 3


def test_preprocessing_is_the_models_own(small):
    store = small.inputs(model=str(small.image_model("other", mean=0.1))).evaluation.data.store
    expected = [(np.asarray(picture(n)).transpose(2, 0, 1) / 255 - 0.1) / 0.5 for n in range(12)]
    for sample in store:
        assert any(np.allclose(sample.arrays["pixel_values"][0], x, atol=1e-6) for x in expected)


def test_a_changed_metric_is_measured_again(small):
    for value in (1, 2):
        report = small.run(script=SCRIPT, metrics=[{"name": "constant", "value": value}])
        assert report.stages[-1].metrics["constant"].value == value


@pytest.mark.parametrize(("mode", "is_warned"), [("static", True), ("dynamic", False)])
def test_a_handful_of_calibration_samples_gets_a_warning(small, mode, is_warned):
    warnings = small.inputs(passes=[{"quantize": {"mode": mode}}]).warnings()
    assert any("Calibration saw only 6 samples" in text for text in warnings) == is_warned


def test_memory_does_not_hold_the_samples_or_their_outputs(small):
    width = 20_000
    text = f"g (float[n, {width}] x) => (float[n, {width}] y) {{ y = Neg(x) }}"
    onnx.save(graph(text), small.folder / "wide.onnx")

    def peak(count):
        np.savez(file := small.folder / f"{count}.npz", x=normal(count, width), labels=range(count))
        tracemalloc.start()
        try:
            small.run(
                {"source": str(file)}, model=str(small.folder / "wide.onnx"), report={"gallery": 0}
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small.run()  # the first run imports modules
    assert peak(200) - peak(20) < 10 * width * 4


def test_a_store_gives_back_what_was_written(tmp_path):
    arrays = [{"a": normal(2, 3).T, "b": np.arange(n), "c": np.array(n > 0)} for n in range(3)]
    write_batches(tmp_path, (Batch(x, [n, None, {"n": n}]) for n, x in enumerate(arrays)))
    store = Store(tmp_path)
    np.testing.assert_equal([batch.arrays for batch in store], arrays)
    assert store.without(store.digests[:2]).labels == [2, None, {"n": 2}]
    assert store.part(slice(1, 3)).locate(3) == (tmp_path, 2)


def test_an_output_that_is_no_tensor_of_numbers_is_left_aside(small):
    text = """g (float[n, 3] x) => (float[n, 3] y, seq(float[n, 3]) all, string[n, 3] text) {
        y = Neg(x)  all = SequenceConstruct(x, y)  text = Cast<to=8>(x)
    }"""
    onnx.save(graph(text), small.folder / "m.onnx")
    np.savez(small.folder / "d.npz", x=normal(8, 3), labels=normal(8, 3).argmin(1))
    report = small.run({"source": str(small.folder / "d.npz")}, model=str(small.folder / "m.onnx"))
    assert report.stages[0].metrics["top1"].value == 1


@pytest.mark.parametrize("values", [[300], [-1], [0.5], [np.nan]])
def test_a_cast_never_changes_a_value(values):
    model = Signature(inputs=[TensorSpec(name="x", dtype="uint8", shape=("n", 1))])
    assert model.conform({"x": [255.0]}, batched=False)["x"].tolist() == [[255]]
    with pytest.raises(PipelineError, match="does not fit the model's uint8"):
        model.conform({"x": values}, batched=False)


def test_made_up_lists_of_ids_stay_inside_their_tables():
    values = TensorSpec(name="f_values", dtype="int64", shape=("count",), id_limits=(2, 50))
    lengths = TensorSpec(name="f_lengths", dtype="int64", shape=(2, "batch"))
    model = Signature(inputs=(values, lengths))
    rows = [model.conform(row, batched=False) for row in SyntheticRows(model, {}, 0)]
    bags = [np.split(row["f_values"], row["f_lengths"][:1, 0]) for row in rows]
    first, second = (np.concatenate(feature) for feature in zip(*bags, strict=True))
    assert first.max() == 1 < second.max() < 50
