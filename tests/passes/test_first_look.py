"""A smaller image first, and the full one only where the answer is close."""

import json
import re

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax, softmax

import pipeline
from pipeline import PipelineError
from pipeline.evaluate.distance import row_kl
from pipeline.graph.files import from_proto
from pipeline.passes.first_look import FirstLook
from pipeline.passes.first_look.cascade import Rule, cascade
from pipeline.passes.first_look.margins import Looks
from pipeline.passes.first_look.network import find_network
from pipeline.passes.optimize.rewrite import Decline
from pipeline.targets import TARGETS
from tests.conftest import TRAINING_ROWS
from tests.graphs import as_proto, graph, ints, normal, outputs

SIDE, SMALL, WIDTH = 24, 16, 32
NETWORK = """g ({image}) => (float[{n}, 10] y) {{
    {start}
    a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(pixels, w0, b0)  b = Relu(a)
    c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(b, w1, b1)
    short = Conv<strides=[2, 2]>(b, w2, b2)  d = Add(c, short)  e = Relu(d)
    f = Conv<pads=[1, 1, 1, 1]>(e, w3, b3)  h = Relu(f)
    pooled = {pool}(h)  flat = Reshape(pooled, row)  logits = Gemm<transB=1>(flat, w4, b4)
    y = {end}(logits)
}}"""
ANSWERS_ONLY = {"max_drop": 3, "max_output_error": 80}


@pytest.fixture(scope="module")
def images(digits):
    pixels = np.stack([image.resize((SIDE, SIDE)) for image in digits[0]])
    return pixels[:, np.newaxis].astype(np.float32) / 128 - 0.6


@pytest.fixture(scope="module")
def weights(images, digits):
    """Trained on full images and on smaller ones in turn."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    shapes = (1, 16, 3, 2, 1), (16, WIDTH, 3, 2, 1), (16, WIDTH, 1, 2), (WIDTH, WIDTH, 3, 1, 1)
    layers = nn.ModuleList([*(nn.Conv2d(*shape) for shape in shapes), nn.Linear(WIDTH, 10)])
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01)
    for step in range(1000):
        rows = torch.randint(TRAINING_ROWS, (32,)).numpy()
        side = SIDE if step % 2 else SMALL
        x = nn.functional.interpolate(torch.from_numpy(images[rows]), side, mode="bilinear")
        x = layers[0](x).relu()
        x = layers[3]((layers[1](x) + layers[2](x)).relu()).relu().mean((2, 3))
        optimizer.zero_grad()
        nn.functional.cross_entropy(layers[4](x), torch.from_numpy(digits[1][rows])).backward()
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 1000)
        optimizer.step()
    return {
        f"{kind}{index}": tensor.detach().numpy()
        for index, layer in enumerate(layers)
        for kind, tensor in (("w", layer.weight), ("b", layer.bias))
    }


@pytest.fixture
def network(weights):
    def network(n="n", opset=20, image=None, **parts):
        image = image or f"float[{n}, 1, {SIDE}, {SIDE}] x"
        usual = {"start": "pixels = Identity(x)", "pool": "GlobalAveragePool", "end": "Identity"}
        text = NETWORK.format(n=n, image=image, **usual | parts)
        return graph(text, opset, **weights, row=ints(-1 if n == "n" else n, WIDTH))

    return network


@pytest.fixture
def run_network(run, network, images, digits, tmp_path):
    """Calibrates on images that the network was trained on, and evaluates on others."""

    def run_network(model=None, data=None, **sections):
        (tmp_path / "data").mkdir(exist_ok=True)
        for split, rows in (("train", slice(TRAINING_ROWS)), ("val", slice(TRAINING_ROWS, None))):
            np.savez(tmp_path / f"data/{split}.npz", x=images[rows], labels=digits[1][rows])
        onnx.save(model or network(), tmp_path / "m.onnx")
        sizes = {"calibration": {"size": 128}, "evaluation": {"size": 400}, "batch_size": 16}
        data = {"source": str(tmp_path / "data"), **sizes, **(data or {})}
        sections = {"goals": ANSWERS_ONLY, "latency": {"runs": 3, "warmup": 0}} | sections
        return run(data, model=str(tmp_path / "m.onnx"), **sections)

    return run_network


def both_looks(proto, **rule):
    model = from_proto(proto)
    found = find_network(model)
    return cascade(model, found.taking(SMALL), found.axes, found.sides_at(SMALL), Rule(**rule))


def leads(logits):
    return np.diff(np.sort(logits)[:, -2:])[:, 0]


def test_each_image_gets_the_look_that_it_would_get_alone(network, images):
    import torch

    x = images[-40:]
    smaller = torch.nn.functional.interpolate(torch.from_numpy(x), SMALL, mode="bilinear").numpy()
    (full,) = outputs(network(), x=x)
    (small,) = outputs(network(image=f"float[n, 1, {SMALL}, {SMALL}] x"), x=smaller)
    margin = np.median(leads(small))
    is_sure = leads(small) >= margin
    expected = np.where(is_sure[:, np.newaxis], 0.5 * small + 1, full)
    model = as_proto(both_looks(network(), margin=margin, scale=0.5, offset=1))
    onnx.checker.check_model(model, full_check=True)
    assert [*model.graph.input, *model.graph.output] == [
        *network().graph.input,
        *network().graph.output,
    ]
    for rows in (slice(None), is_sure, ~is_sure, [is_sure.argmax()], [is_sure.argmin()]):
        np.testing.assert_allclose(outputs(model, x=x[rows])[0], expected[rows], atol=1e-3)


@pytest.mark.parametrize(
    ("parts", "prepare"),
    [
        ({"n": 1}, None),
        ({"opset": 13}, None),
        ({"pool": "GlobalMaxPool"}, None),
        (
            {"image": "float[n, 24, 24, 1] x", "start": "pixels = Transpose<perm=[0,3,1,2]>(x)"},
            lambda x: x.transpose(0, 2, 3, 1),
        ),
        (
            {"image": "uint8[n, 1, 24, 24] x", "start": "pixels = Cast<to=1>(x)"},
            lambda x: (x > 0).astype(np.uint8),
        ),
        ({"image": "float[n, 1, 24, 36] x"}, lambda x: x.repeat(3, axis=3)[..., ::2]),
    ],
    ids=["batch of one", "old opset", "max pooling", "channels last", "bytes", "oblong"],
)
def test_other_kinds_of_network_get_both_looks(network, images, parts, prepare):
    x = (prepare or np.asarray)(images[:8])
    models = network(**parts), *(both_looks(network(**parts), margin=m) for m in (0, np.inf))
    full, small, both = (np.concatenate([outputs(m, x=one[None])[0] for one in x]) for m in models)
    np.testing.assert_allclose(both, full, rtol=1e-4, atol=1e-4)
    assert not np.allclose(small, full, atol=0.01)
    assert np.corrcoef(small.ravel(), full.ravel())[0, 1] > 0.5


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"n": 4}, "batch's size is fixed"),
        ({"image": "float[n, 1, h, w] x"}, "Add fix_shapes"),
        ({"pool": "AveragePool<kernel_shape=[6, 6]>"}, "does not pool over the whole image"),
        ({"start": "s = Constant<value_ints=[-1,1,24,24]>() pixels = Reshape(x, s)"}, "16 pixels"),
        ({"image": "float[n, 1, 24, 24] x, float[n] other"}, "one batch of images"),
    ],
)
def test_a_network_that_takes_one_size_is_declined(network, parts, reason):
    with pytest.raises(Decline, match=reason):
        both_looks(network(**parts))


@pytest.mark.slow
def test_a_transformer_and_a_task_without_classes_are_declined(run, run_network):
    for report, reason in (
        (run(passes=["first_look"]), "does not pool over the whole image"),
        (run_network(passes=["first_look"], task="image-embeddings"), "each image one class"),
    ):
        assert any(reason in warning for warning in report.warnings)
        assert report.provenance.model == report.provenance.export
        assert report.stages[-1].latency[0].worst_case is None


@pytest.mark.slow
def test_targets_that_cannot_follow_the_data_get_the_plain_model(run_network, tmp_path):
    kept = {name for name, x in TARGETS.items() if FirstLook().for_target(x)[0]}
    assert kept == {"cpu", "vnni", "arm64"}
    report = run_network(passes=["quantize", {"first_look": {"margin": 2}}], build_for=["portable"])
    assert any("portable needs work that does not depend" in x for x in report.warnings)
    assert report.other_providers["portable"].requirements.opset == 18
    for folder, loops in (("out", 1), ("out/portable", 0)):
        nodes = onnx.load(tmp_path / folder / "model.onnx").graph.node
        assert sum(node.op_type == "Loop" for node in nodes) == loops


def test_both_looks_run_in_int8_on_one_copy_of_the_weights(run_network, images, tmp_path):
    passes = ["optimize", {"first_look": {"max_drop": 4}}, {"quantize": {"mode": "static"}}]
    report = run_network(passes=passes, report={}, goals=ANSWERS_ONLY | {"max_drop": 5})
    plain, final = report.stages[-2:]
    assert (plain.name, final.name, report.verdict) == ("quantize", "first_look", "pass")
    assert final.size_bytes < plain.size_bytes + 6000
    assert 0.5 < final.details["answered"] < 1
    assert 1 - report.diagnosis.steps[-1].agreement.value <= final.details["changed"]
    once, (timing,) = plain.latency[0].products, final.latency
    assert once["int8"] >= 4 and timing.products == {kind: 2 * n for kind, n in once.items()}

    # Three runs could all be easy ones.
    assert timing.runs == len(timing.worst_case.times_ms) == 200
    assert timing.mean_ms == pytest.approx(np.mean(timing.times_ms), rel=0.01)
    fp32 = np.mean(report.stages[0].latency[0].times_ms)
    assert timing.speedup.value == pytest.approx(fp32 / timing.mean_ms, rel=0.01)
    assert "Worst case, ms" in (tmp_path / "out/report.md").read_text()
    assert "its worst case" in (tmp_path / "out/report.html").read_text()
    assert sorted(file.name for file in (tmp_path / "out").glob("model*")) == ["model.onnx"]

    model = pipeline.load(tmp_path / "out")
    together, alone = model.predict([*images[-20:]]), [model.predict([x])[0] for x in images[-20:]]
    assert together == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [
        {"float16": {}},
        {"float16": {"keep_io_types": False}},
        {"fix_shapes": {"inputs": {"x": [1, 1, SIDE, SIDE]}}},
        {"lower_opset": {}},
    ],
)
def test_it_wraps_what_the_other_passes_wrote(run_network, network, monkeypatch, tmp_path, other):
    # As for a model of over 256 MiB.
    monkeypatch.setattr("pipeline.graph.files._SINGLE_FILE_BYTES", 0)
    model = network(image="float[n, 1, h, w] x") if "fix_shapes" in other else network()
    passes = [{"first_look": {"margin": 3, "size": SMALL}}, other]
    report = run_network(model, passes=passes, cache=str(tmp_path / "cache"))
    assert (report.verdict, report.stages[-1].details["size"]) == ("pass", SMALL)
    assert "model.onnx.data" in report.files and report.stages[-1].latency[0].worst_case


def test_float_sums_stay_fused_into_their_convolutions(run_network):
    report = run_network(passes=[{"first_look": {"margin": 2, "size": SMALL}}])
    before, after = (stage.latency[0].operators_ms for stage in report.stages)
    assert after.keys() & {"Reshape", "Relu"} == before.keys() & {"Reshape", "Relu"}


@pytest.mark.slow
@pytest.mark.parametrize(("end", "to_chances"), [("Softmax", np.abs), ("LogSoftmax", np.exp)])
def test_probabilities_stay_probabilities(run_network, network, images, tmp_path, end, to_chances):
    found = []
    for model in (network(), network(end=end)):
        run_network(model, passes=[{"first_look": {"margin": 2, "size": SMALL}}])
        found += outputs(onnx.load(tmp_path / "out/model.onnx"), x=images[-50:])
    np.testing.assert_allclose(to_chances(found[1]), softmax(found[0], axis=1), atol=1e-3)


def test_a_limit_on_time_and_stand_in_data_go_by_the_worst_case(run_network):
    passes = [{"first_look": {"margin": 0, "size": SMALL}}]
    report = run_network(passes=passes, goals={"max_latency_ms": 100})
    worst = report.stages[-1].latency[0].worst_case
    assert report.goals[-1].measured.value == pytest.approx(worst.p50_ms, rel=0.01)
    made_up = {"source": None, "made_up": {}, "evaluation": {"size": 16}}
    report = run_network(data=made_up, passes=passes, goals={"min_speedup": 1})
    (timing,) = report.stages[-1].latency
    assert report.goals[-1].measured == timing.worst_case.speedup
    assert timing.times_ms == timing.worst_case.times_ms
    assert any("that of the worst case" in warning for warning in report.warnings)


def test_a_margin_that_is_too_small_fails_and_a_tried_recipe_is_offered(run_network):
    report = run_network(passes=[{"first_look": {"margin": 0.1, "size": 8}}], report={})
    assert (report.verdict, report.diagnosis.cause) == ("fail", "first_look")
    pasted = json.loads(f"{{{report.diagnosis.passes_to_paste}}}")
    assert run_network(**pasted).verdict == "pass"


@pytest.mark.slow
def test_a_few_samples_or_a_tiny_budget_choose_no_margin(run_network):
    for data, drop in (({"calibration": {"size": 4}}, 0.8), ({}, 0.01)):
        report = run_network(data=data, passes=[{"first_look": {"max_drop": drop}}])
        assert "saves too little" in report.stages[-1].details["declined"]
    with pytest.raises(PipelineError, match="size: 24 is not below the image's 24"):
        run_network(passes=[{"first_look": {"size": SIDE}}])


@pytest.mark.slow
def test_tuning_tries_a_first_look_and_holds_it_to_the_outputs_limit(run_network):
    def tried(limit, **tune):
        goals = {"max_drop": 6, "max_output_error": limit}
        search = run_network(tune=tune, goals=goals).search
        return [x.outcome for x in search.candidates if "first_look" in str(x.passes)]

    assert tried(80)[-1] in ("meets", "chosen")
    assert tried(8) in (["misses"], ["dropped"])
    assert tried(80, first_look=False) == []


@pytest.mark.slow
def test_moved_scores_are_not_passed_unless_the_recipe_allows_them(run_network):
    passes = [{"first_look": {"margin": 2, "size": SMALL}}]
    report = run_network(passes=passes, goals={"max_drop": 5, "max_output_error": 5}, report={})
    assert list(report.missed_goals) == ["max_output_error (y)"]
    limit = int(re.search(r"max_output_error to (\d+)", report.diagnosis.summary)[1])
    goals = {"max_drop": 5, "max_output_error": limit}
    assert run_network(passes=passes, goals=goals).verdict == "pass"


def simulated(count, learnt=0, seed=0):
    """Two noisy looks at the same evidence. The full one knows a training image by heart."""
    evidence = 2 * normal(count, 10, seed=seed)
    evidence[:, 0] += 5
    small, full = (evidence + 0.7 * normal(count, 10, seed=seed + n) for n in (1, 2))
    full[np.arange(count), small.argmax(axis=1)] += learnt
    return Looks(3 * small, full)


def test_a_margin_from_training_images_holds_far_better_than_a_count():
    def counted(looks, margin):
        return np.mean((looks.leads >= margin) & (looks.small.argmax(1) != looks.full.argmax(1)))

    fresh, seen, unseen = simulated(256), simulated(256, learnt=2), simulated(50_000, seed=10)
    # A point of accuracy allows for 2% of changed answers.
    assert 0.01 < counted(unseen, fresh.least_margin(0.01)) <= 0.02
    by_count = min(x for x in seen.leads if counted(seen, x) <= 0.02)
    assert counted(unseen, seen.least_margin(0.01)) < 0.033 and counted(unseen, by_count) > 0.15


def test_the_first_looks_scores_are_made_as_sure_as_the_full_ones():
    scale, offset = simulated(256).rescaling(3)
    unseen = simulated(5000, seed=10)
    small, full = (x[unseen.leads >= 3] for x in (unseen.small, unseen.full))
    before, after = (row_kl(log_softmax(full, 1), log_softmax(k * small, 1)) for k in (1, scale))
    assert scale == pytest.approx(0.3, abs=0.05) and after.mean() < before.mean() / 3
    assert (scale * small + offset).mean() == pytest.approx(full.mean(), abs=0.1)
