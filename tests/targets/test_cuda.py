"""CUDA's models and the way that they are run, with the CPU provider in the GPU's place."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

import pipeline
from pipeline import PipelineError
from pipeline.sessions import Settings, session_for
from pipeline_runtime import generation
from pipeline_runtime.buckets import bucket
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.sessions.replay import Replay
from pipeline_runtime.sessions.session import Session
from tests.generating import Generating
from tests.graphs import graph, normal, operators, outputs
from tests.tasks.test_text_tasks import jsonl, sentences, trained

LIKE_CUDA = """
from pipeline import Registry
from pipeline.targets.base import Target
from pipeline.targets.cuda import Cuda

@Registry.register_target("like_cuda")
class LikeCuda(Cuda):
    execution_providers, device, in_genai = Target.execution_providers, "cpu", ""
"""
LAYER = graph("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=(8, 8))


@pytest.fixture
def like_cuda(tmp_path):
    (tmp_path / "like_cuda.py").write_text(LIKE_CUDA)
    return {"user_script": str(tmp_path / "like_cuda.py"), "providers": ["like_cuda"]}


@pytest.fixture
def replayed(monkeypatch):
    """The graph's id at each replay."""
    numbers, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda self: (run(self), numbers.append(self.number))[0])
    return numbers


def replaying(graphs):
    settings = Settings.suiting(threads=1).model_copy(update={"cuda_graphs": graphs})
    return session_for(LAYER.SerializeToString(), settings)


def run_sizes(session, sizes):
    inputs = [normal(size, 8, seed=seed) for seed, size in enumerate(sizes)]
    results = [session.run({"x": x})["y"] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_allclose(y, outputs(LAYER, x=x)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("graphs", "sizes", "captures"),
    [
        (9, [4, 2] * 4, 2),
        (9, [2, 2, 2, 4, 2, 2, 2], 2),
        (1, [4, 4, 4, 2, 4, 4, 4], 2),
        (1, [4, 2] * 4, 0),
    ],
    ids=["two shapes", "a larger shape drops it", "any other shape drops it", "never twice"],
)
def test_a_graph_is_kept_only_while_no_kernel_can_have_moved_its_memory(
    replayed, graphs, sizes, captures
):
    run_sizes(replaying(graphs), sizes)
    assert len(set(replayed)) == captures


@pytest.mark.parametrize("fault", ["stale", "refused"])
def test_a_replay_that_is_wrong_or_fails_leaves_plain_runs(monkeypatch, fault):
    session, captured = replaying(9), set()
    run = session.replays.session.run_with_iobinding

    def faulty(binding, options):
        number = options.get_run_config_entry("gpu_graph_id")
        if fault == "refused" and number != "-1":
            raise RuntimeError("operation not permitted when stream is capturing")
        if number == "-1" or number not in captured:
            run(binding, options)
        captured.add(number)

    monkeypatch.setattr(session.replays.session, "run_with_iobinding", faulty)
    run_sizes(session, [2] * 5)
    assert session.replays.most == 0


def test_buckets_are_few_and_add_less_than_half():
    assert sorted({*map(bucket, range(16, 513))}) == [
        16,
        24,
        32,
        48,
        64,
        96,
        128,
        192,
        256,
        384,
        512,
    ]
    assert all(size <= bucket(size) < 1.5 * size for size in range(1, 600))


def test_texts_are_run_timed_and_served_in_buckets(run, like_cuda, replayed, tmp_path, monkeypatch):
    texts = [" ".join(words) for words in sentences(200)]
    model = trained(tmp_path, "BertForTokenClassification", None)
    providers, start = [], Session.__init__

    def opening(self, model, settings, *arguments, **options):
        providers.append(settings.provider_options)
        start(self, model, settings, *arguments, **options)

    monkeypatch.setattr(Session, "__init__", opening)
    report = run(
        {"source": jsonl(tmp_path, [{"text": x} for x in texts])}, model=model, **like_cuda
    )
    assert [stage.name for stage in report.stages[2:]] == ["quantize", "fuse", "float16"]
    assert report.stages[-1].metrics["snr_db"].value > 30
    # The check against the CPU, the quantizer's guard, float16's ranges and the reference.
    assert providers.count({"use_tf32": "0"}) >= 4
    found = operators(onnx.load(tmp_path / "out/model.onnx"))
    assert found["Attention"] == 2 and not found["MatMulNBits"]
    assert report.execution.settings.cuda_graphs > 1 and replayed
    monkeypatch.chdir(tmp_path / "out")
    exec(report.usage["cuda-graph"], scope := {})
    assert scope["outputs"][0].shape[1] == bucket(scope["outputs"][0].shape[1])

    replayed.clear()
    served, plain = pipeline.load("."), pipeline.load(".", provider="cpu")
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda at: served.predict(texts[at : at + 5]), range(0, 60, 5))]
    assert 0 < len(set(replayed)) <= 4 < len(replayed)
    spans = [
        [[(x["start"], x["end"], x["label"]) for x in entities] for entities in side]
        for side in ([x for some in results for x in some], plain.predict(texts[:60]))
    ]
    assert spans[0] == spans[1] and any(spans[0])


def test_a_gpu_that_differs_from_the_cpu_does_not_give_the_reference(
    run, like_cuda, tmp_path, monkeypatch
):
    onnx.save(LAYER, tmp_path / "net.onnx")
    np.savez(tmp_path / "rows.npz", x=normal(80, 8))
    exact = Session.run

    def coarse(self, *arguments):
        error = 1.01 if self.settings.provider == "like_cuda" else 1
        return {name: x * error for name, x in exact(self, *arguments).items()}

    monkeypatch.setattr(Session, "run", coarse)
    data, model = {"source": str(tmp_path / "rows.npz")}, str(tmp_path / "net.onnx")
    report = run(data, model=model, passes=["optimize"], **like_cuda)
    assert report.stages[-1].metrics["snr_db"].value == pytest.approx(40, abs=1)


def test_tokens_are_packed_only_where_a_gpu_can_judge_that(run):
    with pytest.raises(PipelineError, match="only CUDAExecutionProvider can run its result"):
        run(build_for=["cuda"], passes=["optimize", "quantize", "pack_tokens"])
    with pytest.raises(PipelineError, match="'pack_tokens' must come last"):
        run(passes=["pack_tokens", "quantize"])


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "bits"),
    [("llama", 4), *(pytest.param(x, 8, marks=slow) for x in ("llama", "qwen3", "gpt2", "phi3"))],
)
def test_a_language_model_is_replayed_and_takes_padding(
    like_cuda, replayed, tmp_path, monkeypatch, kind, bits
):
    model, passes = Generating(tmp_path, kind, steps=40), ["optimize", {"quantize": {"bits": bits}}]
    report = model.run({"evaluation": {"size": 4}}, passes=passes, **like_cuda)
    assert report.stages[-1].metrics["kl"].value < 0.02
    final = onnx.load(tmp_path / "out/model.onnx")
    assert operators(final)["GroupQueryAttention"] == 2 and operators(final)["MatMulNBits"]
    caches = [x for x in final.graph.input if x.name.startswith("past")]
    assert {x.type.tensor_type.elem_type for x in caches} == {onnx.TensorProto.FLOAT16}

    replayed.clear()
    prompts = ["aaa1 aaa2 aaa3 aaa4", "ccc3", "ddd1 ddd2"]
    served, plain = pipeline.load(tmp_path / "out"), pipeline.load(tmp_path / "out", provider="cpu")
    assert served.predict(prompts) == plain.predict(prompts)
    assert len(replayed) > 9 and len(set(replayed)) <= 2
    assert ["".join(served.stream(prompt)) for prompt in prompts] == plain.predict(prompts, 1)
    assert len(replayed) > 40

    monkeypatch.setattr(generation.replayed, "_MOST_IDLE_BYTES", 0)
    served.predict(prompts[:2])
    # Phi-3's prompts go alone, and so need no new step.
    assert len(served._runner._runner._generator.sessions[0].replays.kept) == 1 + (kind == "phi3")

    tokens = np.random.default_rng(0).integers(4, 60, (2, 7))
    decoding = Decoding(session_for(tmp_path / "out/model.onnx"), 2, 7, {})
    decoding.mask[1, :3] = 0
    found = [decoding.step(tokens[:, :5]), decoding.step(tokens[:, 5:6])]
    for row, start in enumerate((0, 3)):
        with torch.no_grad():
            expected = model.module(torch.tensor(tokens[row : row + 1, start:6])).logits[0, -2:]
        error = np.concatenate(found, axis=1)[row] - expected.numpy()
        assert np.linalg.norm(error) < 0.2 * np.linalg.norm(expected)


@slow
@pytest.mark.parametrize(
    ("kind", "reason"),
    [("mistral", "a window"), ("lfm2", "more than attention's")],
)
def test_other_language_models_keep_their_masks_and_run_plainly(tmp_path, kind, reason):
    # No probe is as long as this window.
    changes = {"sliding_window": 300, "max_position_embeddings": 400} if kind == "mistral" else {}
    model = Generating(tmp_path, kind, steps=0, **changes)
    sizes = {"evaluation": {"size": 2}, "calibration": {"size": 2}}
    report = model.run(sizes, passes=["optimize", "float16"], build_for=["cuda"])
    cuda = report.other_providers["cuda"]
    assert reason in dict(cuda.stages[-2].steps)["device_cache"]
    assert not cuda.execution.settings.cuda_graphs
    config = json.loads((tmp_path / "out/cuda/genai_config.json").read_text()) if changes else None
    assert not config or config["model"]["decoder"]["session_options"]["provider_options"] == [
        {"cuda": {"enable_cuda_graph": "0"}}
    ]
