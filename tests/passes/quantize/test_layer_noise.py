"""Every quantized layer has a share of the noise, under its own name."""

import numpy as np
import pytest
import torch

import pipeline
from pipeline.passes.quantize import QuantizeResult
from pipeline.report import charts
from tests.graphs import graph, ints, normal, outputs
from tests.quantizing import SAME, kernel, network
from tests.quantizing import quantized as quantized


class Normalized(torch.nn.Module):
    """The exporter folds each batch normalization into the layer before it."""

    def __init__(self):
        super().__init__()
        self.stem, self.bn1 = torch.nn.Conv2d(3, 32, 3, bias=False), torch.nn.BatchNorm2d(32)
        self.block = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 3), torch.nn.BatchNorm2d(32))
        self.fc = torch.nn.Linear(32, 10)

    def forward(self, x):
        return self.fc(self.block(self.bn1(self.stem(x)).relu()).relu().mean((2, 3)))


def test_the_chart_has_every_layer_and_a_folded_norms_name_still_selects_it(tmp_path):
    torch.manual_seed(0)
    module, images = Normalized().eval(), list(torch.randn(48, 3, 8, 8))

    def run(diagnose, *passes):
        overrides = {"latency.runs": 2, "report.diagnose": diagnose, "passes": list(passes)}
        folders = {"output": tmp_path / "out", "cache": tmp_path / "cache"}
        return pipeline.run(module, data=images, overrides=overrides, **folders)

    def charted(report):
        return {mark.label for mark in charts.layers(report).marks if mark.end > 0}

    assert charted(run("never", "optimize", "quantize")) == {"stem", "block.0", "fc"}
    kept = {"quantize": {"keep_float": ["bn1"]}}, {"float16": {"keep_float": ["bn1"]}}
    assert charted(run("always", "optimize", *kept)) == {"block.0", "fc"}


def test_a_convolutions_predicted_noise_is_what_its_rounding_adds(quantized):
    """TensorRT's form leaves the output unrounded."""
    source = network(f"[only] y = Conv{SAME}(x, wide)", wide=kernel(200, 8, 3, 3))
    x = normal(64, 8, 12, 12)
    model, details = quantized(source, [x], target="tensorrt", min_snr_db=0)
    expected, actual = (outputs(m, x=x)[0] for m in (source, model))
    measured = np.square(actual - expected).mean() / expected.var()
    assert QuantizeResult(**details).noise == {"only": pytest.approx(measured, rel=0.3)}


def test_tables_and_weights_that_are_only_stored_have_a_share_too(quantized):
    text = """g (float[n, 64] x) => (float[n, 32] y) {
        row = Gather(table, first)  h = Add(x, row)  [linear] a = MatMul(h, v)
        [stored] y = Einsum<equation="nk,ko->no">(a, w)
    }"""
    source = graph(text, table=(64, 64), first=ints(0), v=(64, 64), w=(64, 32))
    noise = QuantizeResult(**quantized(source, [normal(600, 64)])[1]).noise
    assert noise.keys() == {"table", "linear", "stored"}
    assert all(1e-5 < share < 1e-3 for share in noise.values())
    # Without calibration, the other two would seem to cause all of the noise.
    assert QuantizeResult(**quantized(source, mode="dynamic")[1]).noise == {}


def test_the_diagnosis_measures_weights_that_are_only_stored(run, tmp_path):
    text = """g (float[n, 64] x) => (float[n, 32] y) {
        [linear] a = MatMul(x, v)  [stored] y = Einsum<equation="nk,ko->no">(a, w)
    }"""
    (tmp_path / "m.onnx").write_bytes(graph(text, v=(64, 64), w=(64, 32)).SerializeToString())
    np.savez(tmp_path / "d.npz", x=normal(200, 64))
    report = run({"source": str(tmp_path / "d.npz")}, model=str(tmp_path / "m.onnx"), report={})
    errors = {layer.name: layer.error for layer in report.diagnosis.layers}
    assert errors.keys() == {"linear", "stored"}
    assert errors["stored"] == pytest.approx(report.diagnosis.predicted_noise["stored"], rel=0.5)
