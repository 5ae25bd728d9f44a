"""Working block by block, on tiny models for which the limits of size are lowered."""

import platform
import shutil
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import psutil
import pytest
import torch

import pipeline
from pipeline import PipelineError
from pipeline.core import needs, paging
from pipeline.evaluate.runners.autoregressive.needs import needs_of
from pipeline.graph import stages
from pipeline.graph.edit import Builder
from pipeline.graph.probe import open_session
from pipeline.runner import measuring
from tests.generating import Generating

FOUR_BITS = ["optimize", {"quantize": {"bits": 4}}]
SLOW = pytest.mark.slow


def lower_the_limits(patch):
    patch.setattr(paging, "LARGE_BYTES", 2**17)
    patch.setattr(paging, "LEAST_PAGED_BYTES", 2**13)
    patch.setattr(stages, "STAGE_BYTES", 2**16)


@pytest.fixture
def large(monkeypatch):
    lower_the_limits(monkeypatch)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    case = Generating(tmp_path_factory.mktemp("llama"), "llama")
    with pytest.MonkeyPatch.context() as patch:
        lower_the_limits(patch)
        case.report = case.run(passes=FOUR_BITS)
    return case


def chain(width, depth):
    """Layers with a residual from the input, of which the last is inside a branch."""
    source = ir.val("x", ir.DataType.FLOAT, ["rows", width])
    end = ir.node("Identity", [source], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph([source], end.outputs, nodes=[end], opset_imports={"": 20}, name="chain")
    builder, value, random = Builder(end), source, np.random.default_rng(0)
    weights = [random.standard_normal((width, width), np.float32) / width for _ in range(depth)]
    for weight in weights[:-1]:
        value = builder.op("Add", builder.op("MatMul", value, weight), source)
    inner = [value, builder.constant(weights[-1])]
    nodes = (ir.node("MatMul", inner, outputs=[ir.val(x, source.dtype)]) for x in "ab")
    one, other = (ir.Graph([], x.outputs, nodes=[x], name="branch") for x in nodes)
    end.replace_input_with(0, builder.op("If", np.True_, then_branch=one, else_branch=other))
    return ir.Model(graph, ir_version=10), weights


def test_stages_compute_what_the_whole_graph_does(large):
    (model, weights), rows = chain(128, 6), np.random.default_rng(1).random((3, 128), np.float32)
    expected = rows
    for weight in weights[:-1]:
        expected = expected @ weight + rows
    session = open_session(model, [], optimize=True)
    assert len(session.engine._stages) == 6 and session.input_shapes == {"x": ("rows", 128)}
    np.testing.assert_allclose(session.run({"x": rows})["y"], expected @ weights[-1], atol=1e-6)


def test_a_graph_with_a_sequence_runs_whole(large):
    model, _ = chain(128, 6)
    Builder(model.graph[0]).op("SequenceConstruct", model.graph.inputs[0])
    assert not stages.runs_in_stages(model, "cpu")


@pytest.mark.skipif(not psutil.LINUX, reason="other systems drop mapped pages when they choose")
def test_weights_in_files_leave_memory_and_keep_their_numbers():
    weights = [paging.in_file(np.full(2**23, number, np.float32)) for number in range(4)]
    weights[0][:] = 7
    assert [x.min() for x in weights] == [7, 1, 2, 3]
    resident = psutil.Process().memory_info().rss
    paging.page_out()
    assert psutil.Process().memory_info().rss < resident - 0.9 * 2**27
    assert [x.max() for x in weights] == [7, 1, 2, 3]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps the blocks")
def test_a_run_in_stages_gives_back_freed_blocks_that_lie_between_others(large):
    session = open_session(chain(128, 6)[0], [], optimize=True)
    blocks = [np.ones(2**16, np.uint8) for _ in range(2**12)]
    del blocks[::2]
    resident = psutil.Process().memory_info().rss
    session.run({"x": np.ones((1, 128), np.float32)})
    assert psutil.Process().memory_info().rss < resident - 2**26


def test_a_large_model_comes_out_as_it_would_whole(llama):
    whole = llama.run(passes=FOUR_BITS, output="whole", cache=str(llama.folder / "other"))
    for ours, theirs, tolerance in zip(
        llama.report.stages[::2], whole.stages[::2], (1e-5, 0.02), strict=True
    ):
        expected = theirs.metrics["perplexity"].value
        assert ours.metrics["perplexity"].value == pytest.approx(expected, rel=tolerance)
    kl, whole_kl = (x.stages[-1].metrics["kl"].value for x in (llama.report, whole))
    assert kl < 1.5 * whole_kl and llama.report.stages[-1].latency[0].speedup
    assert [*(llama.folder / "other/rotated").glob("*/*.onnx")]
    assert not [*(llama.folder / "cache/rotated").iterdir()]


@pytest.mark.parametrize(
    "kind",
    [
        "qwen3",
        *(pytest.param(x, marks=SLOW) for x in ("gemma2", "gpt2", "qwen3_moe", "lfm2", "t5")),
    ],
)
def test_shards_in_bfloat16_write_the_text_that_transformers_does(kind, large, tmp_path):
    case = Generating(tmp_path, kind)
    (tmp_path / "model/model.safetensors").unlink()
    case.module.to(torch.bfloat16).save_pretrained(tmp_path / "model", max_shard_size="50KB")
    case.module = type(case.module).from_pretrained(tmp_path / "model", dtype=torch.float32)
    report = case.run(passes=["optimize"], report={"diagnose": "always"})
    assert report.stages[-1].metrics["kl"].value < 1e-6
    assert pipeline.load(tmp_path / "out").predict(["aaa1 aaa2"]) == [case.greedy("aaa1 aaa2")]


def test_without_memory_for_fp32_no_speed_up_is_claimed(llama, large, monkeypatch):
    monkeypatch.setattr(measuring, "memory_at_hand", lambda: 10**9)
    goals = {"min_speedup": 0.5, "max_latency_ms": 10**6}
    report = llama.run(passes=FOUR_BITS, output="untimed", goals=goals, latency={"runs": 15})
    verdicts = {goal.name: goal.verdict for goal in report.goals}
    assert (verdicts["min_speedup"], verdicts["max_latency_ms"]) == ("inconclusive", "pass")
    assert not report.stages[0].latency and report.stages[-1].latency[0].speedup is None
    assert "fp32 was not timed" in (llama.folder / "untimed/report.html").read_text("utf-8")


def test_a_run_is_refused_before_the_export_if_it_cannot_fit(llama, large, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(needs, "memory_at_hand", lambda: 10**9)
        with pytest.raises(PipelineError, match=r"about 1\.5 GB of memory, and 1\.0 GB is free"):
            llama.run(cache=str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    with pytest.raises(PipelineError, match=r"on the disk of .* or use another cache"):
        llama.run(cache=str(tmp_path))
    assert not [*tmp_path.glob("export/*/*")]


def test_the_needs_of_eight_billion_weights_are_as_documented():
    config = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    found = needs_of(4 * 8_030_000_000, config, 4096)
    assert [round(x / 1e9) for x in (found.memory, found.cache, found.temporary)] == [13, 104, 35]
