"""The export matches PyTorch at shapes that were not traced, in whichever way it was made."""

import numpy as np
import onnx
import pytest
import torch
import transformers

from pipeline import PipelineError, model_zoo
from pipeline.core.cache import Cache
from pipeline.models.find import find_model
from pipeline.passes.base import Context
from pipeline.passes.chain import apply_passes
from pipeline.passes.export import Export
from pipeline.passes.export.checks import Checks, length_of
from pipeline.passes.optimize import Optimize
from tests.graphs import normal, outputs


class Net(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body = torch.nn.Linear(8, 8), body

    def forward(self, x):
        return self.body(self.layer(x))


@pytest.fixture
def register(monkeypatch):
    def register(module, **example):
        monkeypatch.setitem(model_zoo, "mine", None)
        model_zoo.register("mine", lambda: module, lambda: example, lambda y: {"y": y})
        return find_model("mine")

    return register


@pytest.fixture
def build(tmp_path):
    """The export's result, and the last model."""

    def build(model, *passes):
        cache = Cache(tmp_path / "cache")
        signature = model.signature(cache)
        shapes = {name: tuple(x.shape[1:]) for name, x in model.load().example.items()}
        artifacts = apply_passes(
            passes or [Export()], Context(model, signature, shapes, None, cache)
        )
        return artifacts[0].result, onnx.load(artifacts[-1].model_path)

    return build


def assert_same(module, model, *shapes):
    for x in (normal(*shape) for shape in shapes):
        expected = module(torch.tensor(x)).detach()
        np.testing.assert_allclose(outputs(model, x=x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "of_size",
    [
        lambda n: torch.linspace(0.5, n + 0.5, steps=n)[:, None],
        lambda n: torch.as_tensor([(n, 3)], dtype=torch.float32).prod(),
    ],
    ids=["linspace", "as_tensor"],
)
def test_a_tensor_made_from_a_size_follows_that_size(register, build, of_size):
    module = Net(lambda h: h / of_size(h.shape[0]))
    result, model = build(register(module, x=torch.randn(1, 8)))
    assert result.way == "torch.export"
    assert_same(module, model, (1, 8), (7, 8))


def test_a_branch_written_with_cond_exports_whole(register, build):
    module = Net(lambda h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)))
    result, model = build(register(module, x=torch.randn(1, 8)))
    assert result.way == "torch.export" and "If" in {node.op_type for node in model.graph.node}
    assert_same(module, model, (1, 8), (7, 8))


def test_attention_with_a_learned_bias_exports_at_any_batch(register, build):
    bias = torch.nn.Parameter(torch.randn(2, 5, 5))

    def attend(h):
        heads = h.reshape(-1, 5, 2, 4).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, bias[None])
        return mixed.transpose(1, 2).reshape(h.shape)

    module = Net(attend)
    module.bias = bias
    result, model = build(register(module, x=torch.randn(1, 5, 8)))
    assert (result.way, list(result.warnings("export"))) == ("torch.export", [])
    assert_same(module, model, (7, 5, 8))


def overlapping_windows(h):
    if h.isnan().any():
        raise ValueError("torch.export cannot follow this branch")
    size = (h.shape[0], h.shape[1] - 1, 16)
    return h.as_strided(size, (h.stride(0), h.stride(1), 1))


def test_code_that_torch_export_cannot_follow_is_traced_and_says_so(register, build):
    module = Net(overlapping_windows)
    result, model = build(register(module, x=torch.randn(1, 6, 8)), Export(opset=21))
    assert result.way == "TorchScript tracing"
    assert "data-dependent" in dict(result.steps())["torch.export"]
    assert "only the branches" in next(result.warnings("export"))
    assert "layer" in [node.name for node in model.graph.node]
    assert model.opset_import[0].version == 21
    assert_same(module, model, (5, 11, 8), (1, 40, 8))


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda h: h * 2 if h.shape[1] > 700 else h, id="long"),
        pytest.param(lambda h: h * 2 if h.shape[1] < 5 else h, id="short", marks=pytest.mark.slow),
    ],
)
def test_a_branch_on_the_length_leaves_only_the_traced_length(register, build, body):
    result, model = build(register(Net(body), x=torch.randn(1, 12, 8)))
    assert ["differs from PyTorch" in why for why in result.failed_ways.values()] == [True, True]
    assert "takes only ['batch', 12, 8]" in next(result.warnings("export"))
    with pytest.raises(Exception, match="invalid dimensions"):
        outputs(model, x=normal(1, 800, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda h: h * 2 if h.shape[0] > 9 else h, id="batch"),
        pytest.param(lambda h: h * 2 if len(h) > 9 else h, id="len"),
        pytest.param(lambda h: h if h.abs().max() < 3 else -h, id="value"),
    ],
)
def test_a_branch_that_the_example_does_not_take_is_refused(register, build, body):
    torch.manual_seed(0)
    with pytest.raises(PipelineError, match=r"no way to export.*differs from PyTorch"):
        build(register(Net(body), x=torch.randn(1, 12, 8)))


@pytest.mark.slow
def test_a_model_tied_to_one_batch_size_exports_as_the_message_says(register, run, tmp_path):
    register(module := Net(lambda h: h.view(1, 2, 4).sum(1)), x=torch.randn(1, 8))
    np.savez(tmp_path / "x.npz", x=normal(24, 8))
    data = {"source": str(tmp_path / "x.npz")}
    with pytest.raises(PipelineError, match=r"\{export: \{axes: \{batch: 1\}\}\}"):
        run(data, model="mine")
    run(data, model="mine", passes=[{"export": {"axes": {"batch": 1}}}, "optimize"])
    assert_same(module, onnx.load(tmp_path / "out/model.onnx"), (1, 8))


@pytest.mark.slow
def test_a_length_that_the_code_fixes_is_stated(register, build):
    module = Net(lambda h: sum(h[:, step] * step for step in range(h.shape[1])))
    result, model = build(register(module, x=torch.randn(1, 6, 8)))
    assert "takes only ['batch', 6, 8]" in next(result.warnings("export"))
    assert_same(module, model, (5, 6, 8))


class Unrolled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(20, 8)

    def forward(self, input_ids, attention_mask):
        rows = self.table(input_ids) * attention_mask[..., None]
        return torch.stack([rows[:, at] * at for at in range(rows.shape[1])], dim=1)


@pytest.mark.slow
def test_a_text_model_of_one_length_pads_inside_the_graph(register, build):
    module, ids = Unrolled(), torch.randint(20, (2, 8))
    spec = register(module, input_ids=ids, attention_mask=torch.ones_like(ids))
    spec.tokenizer = transformers.BertTokenizer(model_max_length=12)
    result, model = build(spec)
    assert "pads every text to 12 tokens" in next(result.warnings("export"))

    def feed(length):
        return {name: np.ones((3, length), np.int64) for name in ("input_ids", "attention_mask")}

    for length in (1, 5, 12):
        expected = module(*map(torch.tensor, feed(length).values())).detach()
        np.testing.assert_allclose(outputs(model, **feed(length))[0], expected, atol=1e-5)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        outputs(model, **feed(13))


def test_the_longest_sample_is_compared_with_pytorch(register, run, tmp_path):
    """No synthetic input has this length, and it narrows no range."""
    register(Net(lambda h: (h * 2 if h.shape[1] % 97 == 0 else h).sum(1)), x=torch.randn(1, 6, 8))
    script = """
        import numpy as np

        @Registry.register_dataset()
        def rows():
            draw = np.random.default_rng(0).random
            return [{"x": draw((97 if row % 50 == 49 else 6, 8), "f")} for row in range(200)]
    """
    report = run({"source": None, "dataset": "rows"}, script, model="mine", passes=["export"])
    assert [w for w in report.warnings if "the export differs from PyTorch" in w]


def test_a_resized_text_keeps_its_ends_and_its_padding(register, tmp_path):
    ids = torch.tensor([[1, 5, 6, 7, 8, 2], [1, 5, 6, 2, 0, 0]])
    spec = register(Unrolled(), input_ids=ids, attention_mask=(ids > 0).long())
    checks = Checks(spec.load(), spec.signature(Cache(tmp_path)))
    longer = checks.inputs(2, length_of(8))
    assert longer["input_ids"].tolist() == [[1, 5, 6, 5, 6, 7, 8, 2], [1, 5, 6, 5, 6, 2, 0, 0]]
    assert (longer["attention_mask"] == (longer["input_ids"] > 0)).all()
    assert checks.inputs(1, length_of(3))["input_ids"].tolist() == [[1, 5, 2]]


@pytest.mark.slow
def test_longformer_is_right_beyond_its_window(build, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LongformerConfig(
        attention_window=32, num_hidden_layers=2, vocab_size=50, initializer_range=0.3, **sizes
    )
    module = transformers.LongformerForSequenceClassification(config).eval()
    module.save_pretrained(tmp_path / "model")
    result, model = build(find_model(str(tmp_path / "model")), Export(), Optimize())
    assert max(shapes["input_ids"][1] for shapes in result.checked_shapes) > 250
    ids = torch.randint(3, 50, (4, 150))
    mask = (torch.arange(150) < torch.tensor([[150], [90], [33], [7]])).long()
    (logits,) = outputs(model, input_ids=ids.numpy(), attention_mask=mask.numpy())
    np.testing.assert_allclose(logits, module(ids, mask).logits.detach(), atol=1e-4)
