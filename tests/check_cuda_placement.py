"""Where the real CUDA provider puts each node, without a GPU: ``make check-cuda-placement``.

It shows what would fall back to the CPU, and nothing of speed or results.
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
from tests.graphs import graph
from tests.kinds import KINDS, build, graphs_of

PLACE = """
import json, sys, onnxruntime as ort

options = ort.SessionOptions()
config = {**json.loads(sys.argv[2]), "session.record_ep_graph_assignment_info": "1"}
for key, value in config.items():
    options.add_session_config_entry(key, value)
session = ort.InferenceSession(sys.argv[1], options, ["CUDAExecutionProvider"], enable_fallback=0)
parts = session.get_provider_graph_assignment_info()
nodes = [(part.ep_name, node.op_type, node.name) for part in parts for node in part.get_nodes()]
json.dump(nodes, open("nodes.json", "w"))
"""


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    """The operators that work on floats there."""
    folder, wheel = tmp_path_factory.mktemp("stubs"), Path(os.environ["GPU_WHEEL"])
    write_stubs(wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so", folder)
    path = os.pathsep.join(map(str, (wheel, Path(np.__file__).parents[1])))
    env = {**os.environ, "LD_LIBRARY_PATH": str(folder), "PYTHONPATH": path}

    def on_the_cpu(model, config):
        # Timing each kernel as it loads needs a GPU, and places no node.
        config = {**config, "ep.cuda.fpa_intb_gemm": "0"}
        command = [sys.executable, "-S", "-c", PLACE, model, json.dumps(config)]
        subprocess.run(command, cwd=folder, env=env, check=True)
        nodes = json.loads((folder / "nodes.json").read_text())
        assert any(provider.startswith("CUDA") for provider, _, _ in nodes)
        light = integer_nodes(onnx.shape_inference.infer_shapes(onnx.load(model)).graph, {})
        return {op for where, op, name in nodes if where.startswith("CPU") and name not in light}

    return on_the_cpu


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


def test_a_node_without_a_kernel_is_seen(on_the_cpu, tmp_path):
    text = "g (float[n, 8] x) => (float[n, 8] y) { [a] a = MatMul(x, w)  [b] y = Hardmax(a) }"
    onnx.save(graph(text, w=(8, 8)), tmp_path / "model.onnx")
    assert on_the_cpu(tmp_path / "model.onnx", {}) == {"Hardmax"}


@pytest.mark.parametrize("kind", KINDS)
def test_no_work_on_floats_falls_back_to_the_cpu(on_the_cpu, kind, run, tmp_path):
    for item, path in graphs_of(build(kind, tmp_path, run, ["cuda"]), tmp_path):
        if item.provider == "cuda":
            assert on_the_cpu(path, item.execution.settings.config) == set(), path.name
