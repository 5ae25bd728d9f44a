"""Low-rank factorization, and the search's use of it."""

import json

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.passes.factorize.apply import factorize
from tests.graphs import graph, normal, operators, outputs, snr_db
from tests.quantizing import stored

WIDTH = 256
FULL = normal(WIDTH, WIDTH, seed=3) / 16
THIN = normal(WIDTH, 20, seed=4) @ normal(20, WIDTH, seed=5) / 64
SEEN, UNSEEN = normal(1024, WIDTH), normal(64, WIDTH, seed=2)


def block(weight, first="LayerNormalization(x, gain, offset)", second="v"):
    text = f"""g (float[n, {WIDTH}] x) => (float[n, 4] y) {{
        a = {first}  [wide] b = MatMul(a, w)  c = Add(b, bias)  d = Tanh(c)
        e = MatMul(d, {second})  f = Tanh(e)  y = MatMul(f, head)
    }}"""
    vectors = {"gain": 1 + normal(WIDTH) / 4, "offset": normal(WIDTH), "bias": (WIDTH,)}
    return graph(text, w=weight, v=FULL, head=(WIDTH, 4), **vectors)


@pytest.fixture
def factorized(tmp_path):
    def factorized(source, x=SEEN, error=2e-3):
        onnx.save(source, tmp_path / "source.onnx")
        target = tmp_path / "thin.onnx"
        result = factorize(tmp_path / "source.onnx", stored(tmp_path, [x]), error, target)
        onnx.checker.check_model(target, full_check=True)
        model = onnx.load(target)
        with np.errstate(divide="ignore"):
            return model, result, snr_db(*(outputs(m, x=UNSEEN)[0] for m in (source, model)))

    return factorized


def test_a_layer_of_low_rank_becomes_two_that_compute_the_same(factorized):
    model, result, snr = factorized(block(THIN))
    assert result.ranks == {"wide": 32}
    assert {"wide", "wide.down"} < {node.name for node in model.graph.node}
    assert snr > 80


def test_a_larger_error_gives_a_lower_rank_and_no_more_than_that_error(factorized):
    source = block(FULL * 0.92 ** np.arange(WIDTH, dtype=np.float32))
    (_, fine, fine_snr), (_, coarse, coarse_snr) = (
        factorized(source, error=error) for error in (1e-4, 1e-2)
    )
    assert coarse.ranks["wide"] < fine.ranks["wide"]
    assert fine_snr > 35
    assert fine_snr > coarse_snr > 15


def test_narrow_calibration_data_does_not_pass_for_a_low_rank(factorized):
    narrow = normal(1024, 8) @ normal(8, WIDTH, seed=6)
    assert factorized(block(FULL), narrow)[1].ranks == {}


@pytest.mark.parametrize(
    ("source", "rows", "reason"),
    [
        (block(FULL), 1024, "ranks are too high"),
        (block(THIN), 300, "too few rows"),
        (block(THIN, first="Tanh(x)"), 1024, "reads a normalization"),
        (block(THIN, second="w"), 1024, "reads a normalization"),
    ],
    ids=["full rank", "few rows", "no normalization", "shared weight"],
)
def test_other_layers_stay(factorized, source, rows, reason):
    model, result, snr = factorized(source, SEEN[:rows])
    assert reason in result.declined
    assert (operators(model)["MatMul"], snr) == (3, np.inf)


@pytest.mark.parametrize(("weight", "is_tried"), [(THIN, True), (FULL, False)])
def test_the_search_tries_low_ranks_where_there_are_any(tmp_path, weight, is_tried):
    source, x = block(weight), normal(2400, WIDTH)
    onnx.save(source, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=x, labels=outputs(source, x=x)[0].argmax(axis=1))
    recipe = {
        "model": str(tmp_path / "m.onnx"),
        "data": {"source": str(tmp_path / "d.npz"), "calibration": {"size": 600}},
        "goals": {"max_drop": 20},
        "latency": {"runs": 2, "warmup": 0},
        "report": {"diagnose": "never"},
        "cache": str(tmp_path / "cache"),
    }
    report = pipeline.run(recipe | {"tune": {"samples": 64}}, samples=200, output=tmp_path / "out")
    thin = [x for x in report.search.candidates if "factorize" in json.dumps(x.passes)]
    assert bool(thin) == is_tried
    passes = ["optimize", "factorize", "quantize"]
    report = pipeline.run(recipe | {"passes": passes}, samples=200, output=tmp_path / "plain")
    assert report.verdict == "pass"
    assert ("wide.down" in str(report.stages[-1].details["layers"])) == is_tried
    assert any("factorize left the model" in text for text in report.warnings) != is_tried
