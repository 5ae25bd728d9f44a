"""The real CUDA provider on stub libraries, without a GPU: ``make check-cuda-placement``.

It shows what would fall back to the CPU, and whether a run can be captured and replayed. It shows
nothing of speed or results.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cuda_stubs import write_stubs
from tests.graphs import graph, normal
from tests.kinds import KINDS, build

ROOT = Path(__file__).parents[1]
WITHOUT_THE_CPU = {"vit", "bert", "bert-float", "cnn"}
REPLAYED = {*WITHOUT_THE_CPU, "vit-fewer-tokens", "llama", "llama-4bit"}


@pytest.fixture(scope="module")
def on_stubs(tmp_path_factory):
    stubs, wheel = tmp_path_factory.mktemp("stubs"), Path(os.environ["GPU_WHEEL"])
    write_stubs(wheel, stubs)
    path = os.pathsep.join(map(str, (wheel, ROOT, ROOT / "runtime")))
    env = {**os.environ, "LD_LIBRARY_PATH": str(stubs), "PYTHONPATH": path}

    def python(*arguments, folder=ROOT):
        done = subprocess.run(
            [sys.executable, *arguments], env=env, cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def on_stubs(folder, wanted):
        return json.loads(python("-m", "tests.on_cuda_stubs", folder, wanted).splitlines()[-1])

    on_stubs.python = python
    return on_stubs


def integer_nodes(body, outer):
    """The runtime keeps the arithmetic of shapes on the CPU by choice."""
    values = (*body.input, *body.value_info, *body.output)
    kinds = outer | {value.name: value.type.tensor_type.elem_type for value in values}
    whole = onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL
    names = {
        node.name
        for node in body.node
        if all(kinds.get(name, whole[0]) in whole for name in node.input)
        and all(kinds.get(name) in whole for name in node.output)
    }
    inner = (item.g for node in body.node for item in node.attribute if item.HasField("g"))
    return names.union(*(integer_nodes(branch, kinds) for branch in inner))


def small(text, run, folder):
    onnx.save(graph(text, w=(8, 8)), folder / "small.onnx")
    np.savez(folder / "rows.npz", x=normal(80, 8))
    data, model = {"source": str(folder / "rows.npz")}, str(folder / "small.onnx")
    run(data, model=model, build_for=["cuda"], passes=["export"])
    return folder / "out/cuda"


def test_a_node_without_a_kernel_is_seen_and_runs_without_a_graph(on_stubs, run, tmp_path):
    text = "g (float[n, 8] x) => (float[n, 8] y) { [a] a = MatMul(x, w)  [b] y = Hardmax(a) }"
    folder = small(text, run, tmp_path)
    assert on_stubs(folder, "placement")["model"]["on_cpu"] == [["Hardmax", "b"]]
    assert all(x["launches"] and not x["captures"] for x in on_stubs(folder, "runs"))


def test_a_capture_that_fails_leaves_plain_runs(on_stubs, run, tmp_path):
    text = """g (float[n, 8] x) => (float[n, 8] y) {
        a = MatMul(x, w)  b = NonZero(a)  c = Cast<to = 1>(b)  d = ReduceSum(c)
        y = Add(a, d)
    }"""
    first, failing, *later = on_stubs(small(text, run, tmp_path), "forced")
    assert failing["refusals"]
    assert later == [first] * len(later)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_stays_on_the_gpu_and_is_replayed(on_stubs, kind, run, tmp_path):
    report = build(kind, tmp_path, run, ["cuda"]).other_providers["cuda"]
    folder = tmp_path / "out/cuda"
    for name, found in on_stubs(folder, "placement").items():
        model = onnx.shape_inference.infer_shapes(onnx.load(folder / f"{name}.onnx"))
        light = () if kind in WITHOUT_THE_CPU else integer_nodes(model.graph, {})
        assert [node for node in found["on_cpu"] if node[1] not in light] == []
        if kind == "vit":
            # Its weights have been restored, so only its input and its output are cast.
            assert found["operators"].count("Cast") == 2
    assert bool(report.execution.settings.cuda_graphs) == (kind in REPLAYED)
    if kind in REPLAYED:
        assert on_stubs(folder, "opening") == report.execution.settings.cuda_graphs
    # cuDNN's plans cannot be had from stubs.
    if kind in REPLAYED - {"cnn"}:
        runs = on_stubs(folder, "runs")
        assert not any(x["refusals"] or x["host_reads_in_capture"] for x in runs)
        assert (runs[-1]["launches"], runs[-1]["replays"]) == (0, 1)
        assert sum(x["captures"] for x in runs) == (1 if report.signature.generation else 2)
        for name in {"onnxruntime", "cuda-graph"} & {*report.usage}:
            on_stubs.python("-c", report.usage[name], folder=folder)
