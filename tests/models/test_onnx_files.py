"""ONNX files as other exporters write them: any opset, any inputs and any outputs."""

import json
import os

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import pipeline
from pipeline import PipelineError
from pipeline.graph.files import input_spec
from pipeline.graph.probe import open_session, raised_copy
from pipeline.models.detectors import Detector
from tests.graphs import graph, ints, normal, operators, outputs

F, N = np.float32, 80
X = normal(N, 64)
WEIGHTS = {"w": (64, 64), "v": (64, 8)}
BODY = "a = MatMul(x, w)  b = Tanh(a)  h = MatMul(b, v)"
SWAP = """
import onnx
from pipeline import Registry

@Registry.register_pass()
def swap(model, file):
    return onnx.load(file)
"""
slow = pytest.mark.slow


def net(inputs, results, body, opset=17, start=BODY, **weights):
    model = graph(f"g ({inputs}) => ({results}) {{ {start} {body} }}", opset, **WEIGHTS | weights)
    if "ai.onnx.ml" in body:
        model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    onnx.helper.set_model_props(model, {"author": "someone"})
    return model


def interface(path):
    session = ort.InferenceSession(path)
    ends = (*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs())
    graph = onnx.load(path).graph
    return (
        [(end.name, end.type, end.shape) for end in ends],
        [value.type for value in (*graph.input, *graph.output)],
        session.get_modelmeta().custom_metadata_map,
    )


@pytest.fixture
def convert(tmp_path):
    """Runs the default passes, or one that swaps in a damaged model."""

    def convert(model, arrays=None, damaged=None, data=None, **sections):
        onnx.save(model, tmp_path / "m.onnx")
        if arrays:
            np.savez(tmp_path / "d.npz", **arrays)
            data = {"source": str(tmp_path / "d.npz"), **(data or {})}
        if damaged:
            onnx.save(damaged, file := tmp_path / f"{id(damaged)}.onnx")
            (tmp_path / "swap.py").write_text(SWAP)
            sections["user_script"] = str(tmp_path / "swap.py")
            sections["passes"] = [{"swap": {"file": str(file)}}]
        recipe = {"model": str(tmp_path / "m.onnx"), "data": data, "threads": 1}
        recipe |= {"latency": {"runs": 2, "warmup": 1}, **sections}
        report = pipeline.run(recipe, output=tmp_path / "out", cache=tmp_path / "cache")
        if not damaged:
            assert interface(tmp_path / "out/model.onnx") == interface(tmp_path / "m.onnx")
            assert not any("could not" in text for text in report.warnings)
        return report

    return convert


def is_sound(report):
    """Quantized, and every output compared and near."""
    near = (
        x.error.overall.value < 0.06 if x.error else x.agreement and x.agreement.value > 0.9
        for x in report.outputs
    )
    return report.stages[-1].precision == "int8" and all(near) and report.verdict != "fail"


def objects(items):
    return np.fromiter(items, object)


ROW, SCORES = "float[n, 64] x", "float[n, 8] y"
LSTM = {"wi": (1, 64, 8), "wr": (1, 64, 16)}
RECURRENT = net(
    "float[time, batch, 64] x, float[1, batch, 16] h0",
    "float[time, 1, batch, 16] y, float[1, batch, 16] hn",
    'y, hn = LSTM<hidden_size=16>(h, wi, wr, "", "", h0)',
    **LSTM,
)
SCALED = net(f"{ROW}, float s", SCORES, "y = Mul(h, s)")
SEQUENCES = [normal(3 + i % 5, 64, seed=i) for i in range(N)]
ANY_LENGTH = net("float[n, t, 64] x", "float[n, t, 8] y", "y = Neg(h)")
WORDS = np.array(["a", "bb", "çç"])[np.arange(N) % 3]
INPUTS = {
    "a scalar for all": (SCALED, {"x": X, "s": F(2)}),
    "settings": (
        net(f"{ROW}, float[3] s", SCORES, "k = ReduceSum(s)  y = Mul(h, k)"),
        {"x": X, "s": F([0.6, 1, 0.8])},
    ),
    "time-major": (RECURRENT, {"x": normal(5, N, 64), "h0": normal(1, N, 16)}),
    "no batch axis": (
        net("float[points, 64] x", "float[points, 8] y", "y = Neg(h)"),
        {"x": objects(SEQUENCES)},
    ),
    "a text and a flag": (
        net(
            f"{ROW}, string[n, 1] word, bool flag",
            SCORES,
            """k = ai.onnx.ml.CategoryMapper<cats_strings=["a", "bb"], cats_int64s=[1, 2]>(word)
            f = Cast<to=1>(k)  g = Mul(h, f)  y = Where(flag, g, h)""",
        ),
        {"x": X, "word": WORDS.astype(object), "flag": True},
    ),
    "unknown rank": (net("float[] x", "float[] y", "y = Neg(h)"), {"x": X}),
}
MORE_INPUTS = {
    "a scalar for each": (SCALED, {"x": X, "s": np.linspace(1, 2, N)}),
    "a scalar first": (net(f"float s, {ROW}", SCORES, "y = Mul(h, s)"), {"x": X, "s": F([2])}),
    "a fixed batch and a scalar": (
        net("float[4, 64] x, float s", "float[4, 8] y", "y = Mul(h, s)"),
        {"x": X, "s": F(2)},
    ),
    "one style and speed": (
        net(
            "float[1, 64] x, float[1, 8] style, float[1] s",
            "float[1, 8] y",
            "g = Add(h, style)  y = Div(g, s)",
        ),
        {"x": X, "style": normal(8), "s": F([1])},
    ),
    "time-major, saved by sample": (RECURRENT, {"x": normal(N, 5, 64), "h0": normal(N, 1, 16)}),
    "one state for all": (RECURRENT, {"x": objects(SEQUENCES), "h0": np.zeros((1, 1, 16))}),
    "the states of two layers": (
        net(
            "float[unk1, 64] x, float[2, unk2, 8] h0",
            "float[2, unk3, 8] y",
            "y = Add(h, h0)",
        ),
        {"x": X, "h0": normal(2, N, 8)},
    ),
    "time-major ids": (
        net(
            "int64[?, ?] ids",
            "float[?, 1, ?, 16] y",
            "y = GRU<hidden_size=16>(h, wi, wr)",
            start=f"x = Gather(table, ids)  {BODY}",
            **{"table": normal(50, 64), "wi": normal(1, 48, 8) / 3, "wr": normal(1, 48, 16) / 4},
        ),
        {"ids": np.random.default_rng(0).integers(0, 50, (6, N))},
    ),
    "unnamed axes": (
        net("float[?, 64] x", "float[?, 8] y", "g = Relu(h)  y = Reshape(g, s)", 12, s=ints(-1, 8)),
        {"x": X},
    ),
    "fixed and time-major": (
        net("float[5, 1, 64] x", "float[5, 1, 8] y", "y = Neg(h)"),
        {"x": normal(N, 5, 64)},
    ),
    "one image without a batch": (
        net("float[3, height, 64] x", "float[3, height, 8] y", "y = Neg(h)"),
        {"x": normal(N, 3, 5, 64)},
    ),
    "one vector": (net("float[64] x", "float[8] y", "y = Neg(h)"), {"x": X}),
    "a graph's edges": (
        net("float[nodes, 64] x, int64[2, e] edges", "float[2, e, 8] y", "y = Gather(h, edges)"),
        {
            "x": objects(SEQUENCES),
            "edges": objects(np.arange(2 * len(x)).reshape(2, -1) % len(x) for x in SEQUENCES),
        },
    ),
    "a top-k's k": (
        net(f"{ROW}, int64[1] k", "float[n, m] y, int64[n, m] i", "y, i = TopK(h, k)"),
        {"x": X, "k": ints(3)},
    ),
    "numbered arrays": (ANY_LENGTH, {f"x_{i}": x for i, x in enumerate(SEQUENCES)}),
    "unnamed arrays": (ANY_LENGTH, {f"arr_{i}": x[None] for i, x in enumerate(SEQUENCES)}),
    "lists": (ANY_LENGTH, {"x": objects(x.tolist() for x in SEQUENCES)}),
}


def cases(usual, more):
    return [
        pytest.param(*case, id=name, marks=() if name in usual else slow)
        for name, case in (usual | more).items()
    ]


@pytest.mark.parametrize(("model", "arrays"), cases(INPUTS, MORE_INPUTS))
def test_any_inputs(convert, model, arrays):
    report = convert(model, arrays)
    assert is_sound(report)
    assert report.data.evaluation.n == N / 2


@slow
@pytest.mark.parametrize(("model", "arrays"), cases(INPUTS, {})[:-1])
def test_any_inputs_can_be_made_up(convert, model, arrays):
    assert convert(model, data={"made_up": {}}).verdict == "inconclusive"


def test_an_input_with_a_default_stays_optional(convert, tmp_path):
    model = net(f"{ROW}, float[8] s", SCORES, "y = Mul(h, s)", s=np.full(8, 2, F))
    assert is_sound(convert(model, {"x": X}))
    written = onnx.load(tmp_path / "out/model.onnx")
    halved = outputs(written, x=X, s=np.ones(8, F))[0]
    np.testing.assert_allclose(outputs(written, x=X)[0], 2 * halved, rtol=1e-5)


HOOKS = """
import numpy as np
from pipeline import Registry

@Registry.register_dataloader
def fours(samples):
    for start in range(0, len(samples), 4):
        x = np.concatenate([inputs["x"] for inputs, _ in samples[start : start + 4]], axis=1)
        yield {"x": x, "h0": np.zeros((1, 4, 16))}, None

@Registry.register_post_process
def found_any(rows):
    return [int(len(rows) > 0)]
"""


def test_a_loader_may_batch_as_the_model_takes_it(convert, tmp_path):
    (script := tmp_path / "hooks.py").write_text(HOOKS)
    report = convert(*INPUTS["time-major"], data={"dataloader": "fours"}, user_script=str(script))
    assert (is_sound(report), report.data.evaluation.n) == (True, N / 2)


def test_a_hook_turns_an_output_of_any_length_into_a_prediction(convert, tmp_path):
    (script := tmp_path / "hooks.py").write_text(HOOKS)
    model, arrays = with_outputs(*OUTPUTS["sometimes empty"]), {"x": X, "labels": X.max(1) > 1.9}
    data = {"post_process": "found_any"}
    report = convert(model, arrays, data=data, user_script=str(script), passes=["export"])
    assert report.stages[0].metrics["top1"].value == 1


def test_a_folder_may_hold_a_file_for_each_sample(convert, tmp_path):
    (tmp_path / "clips").mkdir()
    for index, x in enumerate(SEQUENCES):
        np.savez(tmp_path / f"clips/{index}.npz", x=x)
    report = convert(ANY_LENGTH, data={"source": str(tmp_path / "clips")}, passes=["export"])
    assert report.data.evaluation.n == N / 2


def test_arrays_that_fit_two_ways_are_said(convert):
    model = net("float[time, batch, 64] x", "float[time, batch, 8] y", "y = Neg(h)")
    report = convert(model, {"x": normal(5, N, 64)}, passes=["export"])
    assert any(f"'x' was read as {N} samples on axis 1" in text for text in report.warnings)


def test_a_pickle_in_an_npz_file_is_not_run(convert, tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(PipelineError, match="mkdir; save arrays"):
        convert(ANY_LENGTH, {"x": objects([Folder()])})
    assert not (tmp_path / "made").exists()


NAMES = np.array([*"hgfedcba"], object)
ZIPMAP = f"ai.onnx.ml.ZipMap<classlabels_strings={[*NAMES]}>(p)".replace("'", '"')
LABEL = "p = Softmax(h)  i = ArgMax<axis=1, keepdims=0>(p)  y = Gather(names, i)"
OUTPUTS = {
    "a text and maps": ("string[n] y, seq(map(string, float)) z", f"{LABEL}  z = {ZIPMAP}"),
    "a sequence": ("seq(float[n, ?]) y", "y = SequenceConstruct(h, b)"),
    "a scalar": ("float y", "y = ReduceMax<keepdims=0>(h)"),
    "sometimes empty": (
        "float[count, 8] y",
        "m = ReduceMax<axes=[1], keepdims=0>(x)  c = Greater(m, two)  y = Compress<axis=0>(h, c)",
    ),
}
MORE_OUTPUTS = {
    "maps": ("seq(map(string, float)) y", f"p = Softmax(h)  y = {ZIPMAP}"),
    "top-k": ("int64[n, 3] i, float[n, 3] y", "y, i = TopK(h, three)"),
    "squeezed": ("float[] y", "y = Squeeze(h)"),
    "transposed": ("float[8, n] y", "y = Transpose(h)"),
    "flags": ("bool[n, 8] y", "y = Greater(h, zero)"),
}
CONSTANTS = {"names": NAMES, "two": F(1.9), "zero": F(0), "three": ints(3)}


def with_outputs(results, body, start=BODY):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return net(ROW, results, body, start=start, **used)


@pytest.mark.parametrize(("results", "body"), cases(OUTPUTS, MORE_OUTPUTS))
def test_any_outputs_are_judged(convert, results, body):
    model = with_outputs(results, body)
    assert is_sound(convert(model, {"x": X}))
    damaged = with_outputs(results, body, BODY.replace("Tanh", "Neg"))
    assert convert(model, {"x": X}, damaged).verdict == "fail"


@pytest.mark.parametrize("first", [OUTPUTS["a text and maps"], MORE_OUTPUTS["maps"]])
def test_named_classes_meet_their_labels(convert, first):
    (labels,) = outputs(with_outputs("string[n] y", LABEL), x=X)
    report = convert(with_outputs(*first), {"x": X, "labels": labels}, passes=["export"])
    assert report.stages[0].metrics["top1"].value == 1


def test_files_in_a_hubs_cache_keep_their_names_and_neighbours(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(net(ROW, "float[n, 8] y", "y = Identity(h)"), blobs / "8fbe")
    with (blobs / "51ea").open("wb") as file:
        np.savez(file, x=X, labels=np.array([*"abcdefgh"] * 10))
    (snapshot / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abcdefgh"))}))
    (model := snapshot / "m.onnx").symlink_to("../blobs/8fbe")
    (source := snapshot / "d.npz").symlink_to("../blobs/51ea")
    recipe = {"model": str(model), "data": {"source": str(source)}, "passes": ["export"]}
    report = pipeline.run(recipe, output=tmp_path / "out", cache=tmp_path / "cache")
    assert "top1" in report.stages[0].metrics
    assert (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(
    ("shape", "is_detector"),
    [("6, 64", True), ("64, 7", True), ("300, 6", True), ("a, b", True), ("12, 64", False)],
)
def test_names_that_do_not_fit_the_output_make_no_detector(shape, is_detector):
    model = graph(f"g (float[1, 3, 32, 32] x) => (float[1, {shape}] y) {{ y = Relu(x) }}")
    onnx.helper.set_model_props(model, {"names": "{0: 'bolt', 1: 'nut'}"})
    model = ir.from_proto(model)
    assert Detector.read(model, input_spec(model.graph.inputs[0])).is_recognized == is_detector


def test_a_length_that_differs_is_said_and_no_pass(convert):
    body = "f = Reshape(h, flat)  c = Greater(f, edge)  y = Compress(f, c)"
    model, near, empty = (
        net(ROW, "float[found] y", body, flat=ints(-1), edge=F(edge)) for edge in (0, 0.02, 99)
    )
    report = convert(model, {"x": X}, near)
    assert (report.verdict, "its shape is not always" in report.summary) == ("inconclusive", True)
    assert convert(model, {"x": X}, empty).verdict == "fail"


def test_a_rare_output_is_too_little_evidence(convert):
    results, body = OUTPUTS["sometimes empty"]
    report = convert(net(ROW, results, body, two=F(2.6)), {"x": X}, passes=["export"])
    assert (report.verdict, "too few" in report.summary) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("opset", "noise"),
    [
        (17, "RandomNormalLike(h)"),
        pytest.param(9, "RandomUniformLike(h)", marks=slow),
        pytest.param(17, "RandomUniform<shape=[8]>()", marks=slow),
    ],
)
def test_a_random_model_is_compared_under_the_same_noise(convert, tmp_path, opset, noise):
    body = f"e = {noise}  y = Add(h, e)"
    model = net(ROW, SCORES, body, opset)
    report = convert(model, {"x": X})
    assert is_sound(report)
    assert any("draws random numbers" in text for text in report.warnings)
    session = ort.InferenceSession(tmp_path / "out/model.onnx")
    assert np.std(session.run(None, {"x": X})[0] - session.run(None, {"x": X})[0]) > 0.1
    damaged = net(ROW, SCORES, body, opset, BODY.replace("Tanh", "Neg"))
    assert convert(model, {"x": X}, damaged).verdict == "fail"


def test_fixed_noise_has_the_operators_distribution_and_differs_by_sample():
    text = "g (float[n, 64] x) => (float[n, 64] y) { y = RandomNormalLike<mean=3.0, scale=2.0>(x) }"
    session = open_session(ir.from_proto(graph(text)), [], optimize=True)
    first, again, other = (session.run({"x": x})["y"] for x in (X, X, -X))
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.1)
    assert (first == again).all()
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.1


TENSORFLOW = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'


@pytest.mark.parametrize(
    ("opset", "body", "can_be_raised"),
    [
        (11, f"Resize<{TENSORFLOW}>(x, none, scales)", True),
        (9, "Upsample(x, scales)", True),
        (11, "Softmax<axis=1>(x)", True),
        (11, "Hardmax<axis=1>(x)", None),
        (10, "Resize(x, smaller)", None),
        (
            17,
            "AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)",
            None,
        ),
        (8, "ImageScaler<scale=2.0, bias=[1.0, 2.0, 3.0]>(x)", False),
    ],
)
def test_a_raised_opset_computes_the_same(opset, body, can_be_raised):
    constants = {"none": F([]), "scales": F([1, 1, 2, 1.5]), "smaller": F([1, 1, 0.6, 0.4])}
    text = f"g (float[n, 3, h, w] x) => (float[n, 3, ?, ?] y) {{ y = {body} }}"
    model = graph(text, opset, **{name: x for name, x in constants.items() if name in body})
    source, x = ir.from_proto(model), normal(2, 3, 9, 14)
    raised = raised_copy(source, 21)
    assert can_be_raised in (None, raised is not None)
    assert source.opset_imports[""] == opset
    np.testing.assert_allclose(outputs(raised or source, x=x), outputs(model, x=x), atol=1e-6)


def test_an_opset_that_cannot_be_raised_and_is_listed_twice(convert, tmp_path):
    model = net(ROW, SCORES, "y = Affine<alpha=2.0, beta=1.0>(h)", opset=8)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx", 8))
    report = convert(model, {"x": X})
    assert report.outputs[0].error.overall.value < 0.06
    assert operators(onnx.load(tmp_path / "out/model.onnx"))["Affine"] == 1
