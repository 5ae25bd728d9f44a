"""Models for old runtimes, browsers, OpenVINO and other CPUs, and what each needs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import pipeline
from pipeline import PipelineError, sessions
from pipeline.graph.requirements import requirements
from pipeline.sessions import session_for
from pipeline.targets import TARGETS
from tests.generating import Generating
from tests.graphs import graph, normal, operators, outputs, snr_db
from tests.quantizing import fidelity, quantized  # noqa: F401


def test_each_form_of_a_transformer_is_judged_and_says_what_it_needs(
    run, tmp_path, image_folder, monkeypatch
):
    report = run(providers=["cpu", "openvino"], build_for=["portable", "web"])
    needs = {name: item.requirements for name, item in report.by_provider.items()}
    assert (needs["cpu"].opset, needs["cpu"].oldest_onnxruntime) == (23, "1.24")
    assert "com.microsoft.MatMulIntegerToFloat" in needs["cpu"].nonstandard_operators
    assert (needs["web"].opset, needs["web"].oldest_onnxruntime) == (21, "1.19")
    for name in ("portable", "openvino"):
        assert [*dict(needs[name]).values()] == [18, 8, [], "1.18"]
        onnx.checker.check_model(tmp_path / "out" / name / "model.onnx", full_check=True)
    for name, item in report.by_provider.items():
        final = item.stages[-1]
        assert item.execution.measured_on == name
        assert (final.precision, final.metrics["snr_db"].value > 28) == ("int8", True)
        assert final.latency[0].products["int8"] >= 6
    for page in ("report.md", "report.html"):
        assert "ONNX Runtime 1.24 or later; opset 23" in (tmp_path / "out" / page).read_text()
    assert any(text.startswith("web: Its times are those of the CPU") for text in report.warnings)

    openvino, image = report.other_providers["openvino"], next(image_folder.glob("val/*/*.png"))
    assert set(openvino.stages[-1].latency[0].nodes) == {"openvino"}
    assert "OpenVINO 20" in (tmp_path / "out/openvino/report.md").read_text()
    ours, theirs = (pipeline.load(tmp_path / "out", provider=x) for x in ("cpu", "openvino"))
    assert ours.predict([image])[0][0]["label"] == theirs.predict([image])[0][0]["label"]
    monkeypatch.chdir(tmp_path / "out/openvino")
    exec(openvino.usage["openvino"], scope := {})
    assert scope["outputs"][0].shape == (1, 10)


def test_standard_operators_give_each_token_its_own_scale(quantized):  # noqa: F811
    source = graph("g (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=(64, 32))
    x = normal(300, 64) * 10 ** normal(300, 1, seed=2).clip(-2, 2)
    x = np.concatenate([x, -x])
    model, result = quantized(source, [x], target="portable")
    assert result["layers"][0]["activations"] == "per_token"
    assert {node.domain for node in model.graph.node} == {""}
    assert min(fidelity(source, model, row[None]) for row in x[:20]) > 30


@pytest.mark.parametrize("kind", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_a_portable_model_generates(tmp_path, kind):
    model = Generating(tmp_path, kind, steps=40)
    with pytest.raises(PipelineError, match="cannot run a model that generates"):
        model.run(providers=["openvino"])
    report = model.run({"evaluation": {"size": 8}}, providers=["portable"])
    assert [*dict(report.requirements).values()] == [18, 8, [], "1.18"]
    assert report.stages[-1].metrics["kl"].value < 0.01


@pytest.mark.parametrize("flags", [set(), {"avx_vnni"}])
def test_vnni_gets_the_cpus_model_and_is_timed_only_on_its_kind_of_cpu(
    run_hostile, tmp_path, monkeypatch, flags
):
    monkeypatch.setattr(sessions, "cpu_flags", lambda: flags)
    report = run_hostile(samples=64, build_for=["vnni"])
    vnni, paths = report.other_providers["vnni"], ("out/model.onnx", "out/vnni/model.onnx")
    assert bool(vnni.stages[-1].latency) == bool(flags)
    assert vnni.stages[-1].metrics["snr_db"].value > 25
    assert len({(tmp_path / path).read_bytes() for path in paths}) == 1
    assert not vnni.execution.settings.config
    if not flags:
        with pytest.raises(PipelineError, match="this CPU lacks avx512_vnni"):
            run_hostile(providers=["vnni"])


@pytest.mark.parametrize("target", TARGETS.built_in)
def test_no_targets_file_saturates_in_a_plain_session(quantized, target):  # noqa: F811
    """Large weights of one sign would overflow 16 bits on x86 without VNNI."""
    text = "g (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, w) }"
    source, x = graph(text, w=1 + 0.01 * normal(64, 32)), 20 + normal(600, 64)
    model, _ = quantized(source, [x], target=target, min_snr_db=0)
    assert fidelity(source, model, x) > 40
    has_integer_kernels = TARGETS[target].kernels.static is not None
    for weight in map(onnx.numpy_helper.to_array, model.graph.initializer):
        if has_integer_kernels and weight.dtype == np.int8 and weight.ndim == 2:
            assert np.abs(weight[::2].astype(int) + weight[1::2]).max() <= 128


@pytest.mark.parametrize("channels", [3, 5])
def test_openvino_does_not_saturate_on_an_odd_number_of_channels(quantized, channels):  # noqa: F811
    """Each of ONNX Runtime's pairs has opposite signs here, but OpenVINO pairs other weights."""
    depth = 9 * channels
    signs = np.sign(normal(16, depth)).repeat(2, axis=1)[:, :depth] * (-1) ** np.arange(depth)
    kernel = np.moveaxis(signs.reshape(16, 3, 3, channels), -1, 1).astype("f")
    text = f"g (float[n, {channels}, 12, 12] x) => (float[n, 16, 10, 10] y) {{ y = Conv(x, k) }}"
    source, x = graph(text, 18, k=kernel), 3 + np.tanh(normal(16, channels, 12, 12))
    model, _ = quantized(source, [x], target="openvino", min_snr_db=0)
    result = session_for(model.SerializeToString(), "openvino").run({"x": x})["y"]
    assert snr_db(outputs(source, x=x)[0], result) > 35
    (weight,) = (tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    assert np.abs(onnx.numpy_helper.to_array(weight)).max() <= 64


@pytest.mark.parametrize(
    ("opset", "node", "oldest", "others"),
    [
        (13, "Relu(x)", "1.18", []),
        (22, "Relu(x)", "1.21", []),
        (23, "Relu(x)", "1.23", []),
        (21, "QuantizeLinear<block_size=4>(x, x)", "1.19", []),
        (18, "com.microsoft.MatMulNBits<bits=8>(x, x, x)", "1.22", ["com.microsoft.MatMulNBits"]),
        (18, "com.microsoft.Unheard(x)", "1.32", ["com.microsoft.Unheard"]),
    ],
)
def test_needs_are_read_from_inside_branches_too(opset, node, oldest, others):
    branch = f"b () => (float[4] z) {{ z = {node} }}"
    body = f"y = If<then_branch = {branch}, else_branch = {branch}>(c)"
    model = graph(f"g (float[4] x, bool c) => (float[4] y) {{ {body} }}", opset)
    found = requirements([ir.from_proto(model)])
    assert (found.opset, found.oldest_onnxruntime) == (opset, oldest)
    assert found.nonstandard_operators == others


def test_gpu_models_come_with_the_options_that_their_kernels_need(run, tmp_path):
    passes = ["optimize", {"reduce_tokens": {"keep": [12, 12]}}, "quantize"]
    report = run(
        build_for=["cuda", "tensorrt"], passes=passes, latency={"runs": 2, "batch_sizes": [1, 4]}
    )
    cuda, tensorrt = report.other_providers.values()
    assert "Hardmax" not in operators(onnx.load(tmp_path / "out/cuda/model.onnx"))
    assert "MatMulNBitsFusion" in cuda.usage["onnxruntime"]
    options = tensorrt.execution.settings.provider_options
    assert options["trt_profile_min_shapes"] == "pixel_values:1x3x16x16"
    assert options["trt_profile_max_shapes"] == "pixel_values:4x3x16x16"
    assert options["trt_fp16_enable"] and options["trt_engine_cache_enable"]
