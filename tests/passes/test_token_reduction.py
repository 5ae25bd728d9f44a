"""Token merging on real exports of tiny models, and on small graphs that it must leave alone."""

import re
from functools import cache

import numpy as np
import onnx
import pytest

from pipeline import PipelineError
from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.models.spec import TorchModel
from pipeline.passes.optimize import Optimize
from pipeline.passes.optimize.apply import optimize
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.apply import quantize
from pipeline.passes.reduce_tokens.apply import reduce_tokens
from pipeline.passes.reduce_tokens.schedule import default_schedule, propose_schedules, work_share
from pipeline_runtime.batching import Batch
from pipeline_runtime.signature import Signature, TensorSpec
from tests.graphs import graph, ints, normal, operators, outputs, snr_db

IMAGE = (3, 24, 24)
PATCHES = 36
LEADING = {"transformers": 2, "timm": 3, "torchvision": 1}
# Exporting is slow, so only one model is deep enough to merge twice.
DEPTH = {"transformers": 2, "timm": 3, "torchvision": 2}
X = normal(5, *IMAGE)


def tiny_model(family):
    """DeiT with its two leading tokens, a ViT with registers and LayerScale, and a plain one."""
    if family == "transformers":
        from transformers import DeiTConfig, DeiTForImageClassificationWithTeacher

        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = DeiTConfig(image_size=24, patch_size=4, num_hidden_layers=2, **sizes)
        return DeiTForImageClassificationWithTeacher(config)
    if family == "timm":
        from timm.models import VisionTransformer

        sizes = {"embed_dim": 32, "depth": 3, "num_heads": 2}
        return VisionTransformer(24, 4, num_classes=7, reg_tokens=2, init_values=0.5, **sizes)
    from torchvision.models import VisionTransformer

    return VisionTransformer(24, 4, 2, 2, 32, 64, num_classes=7)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The optimized export. It has no position embedding, so equal patches stay equal tokens."""

    @cache
    def exported(family):
        import torch

        from pipeline.passes.export.from_torch import Way, _export

        torch.manual_seed(0)
        module = tiny_model(family)
        for name, parameter in module.named_parameters():
            parameter.data += 0.15 * torch.randn_like(parameter)
            if "pos_embed" in name or "position_embed" in name:
                parameter.data[:, LEADING[family] :] = 0.1
        name = "pixel_values" if family == "transformers" else "x"
        source = TorchModel(
            module,
            {"x": torch.randn(1, *IMAGE)},
            lambda output: getattr(output, "logits", output),
            lambda tensors: {name: tensors["x"]},
        )
        spec = TensorSpec(name="x", dtype="float32", shape=("batch", *IMAGE))
        folder = tmp_path_factory.mktemp(family)
        _export(source, Way(Signature(inputs=(spec,))), 20, folder / "export.onnx", set())
        optimize(folder / "export.onnx", Optimize(), {"x": IMAGE}, folder / "optimized.onnx")
        return folder / "optimized.onnx"

    return exported


@pytest.fixture
def reduced(tmp_path):
    def reduced(source, keep):
        details = reduce_tokens(source, keep, tmp_path / "model.onnx").model_dump(
            exclude_unset=True
        )
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        return onnx.load(tmp_path / "model.onnx"), details

    return reduced


@pytest.fixture
def data(tmp_path):
    write_batches(tmp_path, (Batch({"x": mosaics(4, seed=seed)}, [None] * 4) for seed in range(8)))
    return Data(Store(tmp_path))


def mosaics(count, kinds=5, seed=0):
    """Images of a few kinds of patch, some much more common than others."""
    random = np.random.default_rng(seed)
    odds = 0.5 ** np.arange(kinds)
    choices = random.choice(kinds, (count, 6, 6), p=odds / odds.sum())
    patches = normal(count, kinds, 3, 4, 4, seed=seed)[np.arange(count)[:, None, None], choices]
    return patches.transpose(0, 3, 1, 4, 2, 5).reshape(count, *IMAGE)


def result(model, x):
    return outputs(model, x=x)[0]


@pytest.mark.parametrize("family", LEADING)
def test_keeping_every_token_changes_nothing(exported, reduced, family):
    source, tokens = onnx.load(exported(family)), PATCHES + LEADING[family]
    model, details = reduced(exported(family), [tokens, 1000, tokens][-DEPTH[family] :])
    assert details == {"blocks": DEPTH[family], "tokens": tokens, "keep": [tokens] * DEPTH[family]}
    assert operators(model) == operators(source)
    np.testing.assert_array_equal(result(model, X), result(source, X))


@pytest.mark.parametrize("family", LEADING)
def test_merging_equal_tokens_is_exact(exported, reduced, family):
    source, fewest = onnx.load(exported(family)), LEADING[family] + 5
    keep = [20, fewest, fewest][-DEPTH[family] :]
    model, details = reduced(exported(family), keep)
    assert details["keep"] == keep
    assert snr_db(result(source, mosaics(8)), result(model, mosaics(8))) > 80
    # Where all patches differ, the same schedule does lose something.
    assert snr_db(result(source, X), result(model, X)) < 50


@pytest.mark.parametrize("family", LEADING)
def test_a_result_does_not_depend_on_the_batch(exported, reduced, family):
    model, _ = reduced(exported(family), [24, 12, 12][-DEPTH[family] :])
    alone = np.concatenate([result(model, X[index : index + 1]) for index in range(len(X))])
    np.testing.assert_allclose(result(model, X), alone, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "mode"),
    [*((name, "auto") for name in LEADING), ("timm", "static"), ("timm", "dynamic")],
)
def test_quantize_treats_the_reduced_model_like_the_whole(
    exported, reduced, data, tmp_path, family, mode
):
    def quantized(keep):
        model, _ = reduced(exported(family), keep[-DEPTH[family] :])
        parent, target = Artifact("reduced", tmp_path), tmp_path / "int8.onnx"
        samples = None if mode == "dynamic" else data
        details = quantize(
            parent, Quantize(mode=mode), samples, Cache(tmp_path / f"{keep}"), target
        )
        x = mosaics(16, seed=100)
        names = list(details.schemes)
        return names, snr_db(result(model, x), result(onnx.load(target), x))

    (all_layers, whole), (layers, merged) = quantized([99] * 3), quantized([24, 18, 18])
    assert layers == all_layers
    assert merged > max(whole - 3, 20)


def test_counts_never_rise_and_the_narrowed_last_block_merges_nothing(exported, reduced):
    model, details = reduced(exported("timm"), [20, 30, 5])
    assert details["keep"] == [20, 20, 20]
    assert operators(model)["TopK"] == 1


def test_wrong_counts_are_refused(exported, reduced):
    with pytest.raises(PipelineError, match="2 counts, but the model has 3 blocks"):
        reduced(exported("timm"), [20, 10])
    with pytest.raises(PipelineError, match="at least 4"):
        reduced(exported("timm"), [20, 3, 3])


def test_a_share_stands_for_the_default_schedule(exported, reduced):
    _, details = reduced(exported("timm"), 0.7)
    assert tuple(details["keep"]) == default_schedule(3, 39, 0.7, leading=3)
    assert details["keep"][-1] < 39


@pytest.mark.parametrize(("blocks", "tokens"), [(12, 197), (24, 577), (12, 50)])
def test_a_default_schedule_spends_its_share_and_spares_the_early_blocks(blocks, tokens):
    for share in (0.8, 0.6, 0.4):
        keep = default_schedule(blocks, tokens, share)
        assert len(keep) == blocks
        assert list(keep) == sorted(keep, reverse=True)
        assert keep[0] > 0.75 * tokens
        assert share - 0.04 < work_share(keep, tokens) <= share
    assert default_schedule(blocks, tokens, 1) == (tokens,) * blocks
    assert default_schedule(blocks, tokens, 0.001, leading=2) == (3,) * blocks
    with pytest.raises(PipelineError, match="at most 1"):
        default_schedule(blocks, tokens, 60)


def test_proposed_schedules_meet_their_shares(exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    write_batches(folder, [Batch({"x": normal(16, *IMAGE)}, [None] * 16)])
    shares = [0.8, 0.6]
    schedules = propose_schedules(exported("timm"), Data(Store(folder)), shares)
    assert len(schedules) == 2
    for share, keep in zip(shares, schedules, strict=True):
        assert share - 0.15 < work_share(keep, 39) <= share


FIRST_TOKEN = "y = Gather<axis=1>(z, zero)"


def two_blocks(start="t = Concat<axis=1>(token, x)", mask="", between="", end=FIRST_TOKEN, n=12):
    options = "<q_num_heads=2, kv_num_heads=2, scale=0.5>"
    text = f"""g (float[1, {n}, 8] x) => (float[] y) {{
        {start}
        a = Attention{options}(t, t, t {mask})  u = Add(a, t)
        {between or "v = Gelu(u)"}
        b = Attention{options}(v, v, v {mask})  z = Add(b, v)
        {end} }}"""
    numbers = {"zero": ints(0), "one": ints(1), "five": ints(5), "last": ints(-1)}
    weights = {"token": (1, 1, 8), "bias": (1, 2, 13, 13), "positions": (1, 13, 8)}
    model = graph(text, opset=23, **numbers, **weights, mixer=(13, 13))
    return onnx.shape_inference.infer_shapes(model)


@pytest.fixture
def saved(tmp_path):
    def saved(model):
        onnx.save(model, tmp_path / "source.onnx")
        return tmp_path / "source.onnx"

    return saved


def test_a_last_block_that_was_not_narrowed_merges_too(saved, reduced):
    model, details = reduced(saved(two_blocks()), [6, 4])
    assert details == {"blocks": 2, "tokens": 13, "keep": [6, 4]}
    x = normal(1, 3, 8).repeat([1, 4, 7], axis=1)
    np.testing.assert_allclose(result(model, x), result(two_blocks(), x), atol=1e-5)


def test_tokens_without_any_detail_give_finite_results(saved, reduced):
    model, _ = reduced(saved(two_blocks()), [6, 4])
    for level in (0, 1, 1e4):
        assert np.isfinite(result(model, np.full((1, 12, 8), level, np.float32))).all()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"end": "y = Identity(z)"}, "every token"),
        ({"end": "y = ReduceMean(z, one)"}, "every token.*ReduceMean"),
        ({"end": "y = Slice(z, one, five, one)"}, "fixed position"),
        ({"end": "y = Gather<axis=1>(z, last)"}, "fixed position"),
        ({"between": "v = Add(u, positions)"}, "position: Add"),
        ({"between": "v = MatMul(mixer, u)"}, "position: MatMul"),
        ({"end": "s = Add(z, u)  y = Gather<axis=1>(s, zero)"}, "skips a block"),
        ({"start": "t = Identity(x)"}, "no class token"),
        ({"mask": ", bias"}, "mask or a relative position bias"),
        ({"n": "n"}, "not fixed"),
    ],
)
def test_a_model_that_merging_would_break_is_left_alone(saved, reduced, data, changes, reason):
    source = two_blocks(**changes)
    model, details = reduced(saved(source), [6, 4])
    assert list(details) == ["declined"]
    assert re.search(reason, details["declined"])
    x = normal(1, 12, 8)
    np.testing.assert_array_equal(result(model, x), result(source, x))
    assert propose_schedules(saved(source), data, [0.5]) == []


def test_a_model_without_blocks_is_left_alone(saved, reduced):
    source = graph("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=(8, 8))
    model, details = reduced(saved(source), [6, 4])
    assert "no blocks" in details["declined"]
    assert operators(model) == operators(source)
