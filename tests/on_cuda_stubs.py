"""Runs an output folder on the real CUDA provider and stub libraries, and prints what happened.

No kernel runs, so every result is meaningless. The provider still checks each node's inputs,
chooses its kernels, and captures and replays its graphs.
"""

import ctypes
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort

from pipeline_runtime.generation import replayed
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.manifest import read_bundle
from pipeline_runtime.runners import OneAtATime, Runner
from pipeline_runtime.sessions import replay
from pipeline_runtime.sessions.session import Session

COUNTS = "launches", "captures", "replays", "host_reads_in_capture", "refusals"
replay.agree = replayed.agree = lambda *_: True


def counted(call, *arguments):
    def now():
        library = ctypes.CDLL("libcudart.so.13")
        return np.array([ctypes.c_int.in_dll(library, name).value for name in COUNTS])

    before = now()
    call(*arguments)
    return dict(zip(COUNTS, (now() - before).tolist(), strict=True))


def placed(path, settings):
    """The nodes on the CPU, and the operators that are left once the runtime has optimized."""
    options = ort.SessionOptions()
    for key, value in {**settings.config, "session.record_ep_graph_assignment_info": "1"}.items():
        options.add_session_config_entry(key, value)
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/model.onnx"
        session = ort.InferenceSession(path, options, settings.providers, enable_fallback=False)
        left = [node.op_type for node in onnx.load(f"{folder}/model.onnx").graph.node]
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [(n.op_type, n.name) for x in parts if x.ep_name[:3] == "CPU" for n in x.get_nodes()]
    return {"on_cpu": on_cpu, "operators": left}


def decoding_steps(session, positions):
    """Two texts: a prompt and three tokens each."""
    for _ in range(2):
        decoding = Decoding(session, 1, 12, {}, None, positions)
        for count in (5, 1, 1, 1):
            yield counted(decoding.choose, np.ones((1, count), int))
        del decoding


def calls(session, signature):
    """Three calls from the main thread, and then three from other threads."""

    def call(number):
        shapes = {x.name: [n if type(n) is int else 8 for n in x.shape] for x in signature.inputs}
        runner.run({x.name: np.full(shapes[x.name], number % 2, x.dtype) for x in signature.inputs})

    def from_a_new_thread(number):
        with ThreadPoolExecutor() as pool:
            pool.submit(call, number).result()

    runner = OneAtATime(Runner(session))
    return [counted(way, number) for way in (call, from_a_new_thread) for number in range(3)]


def main(folder, wanted):
    bundle = read_bundle(Path(folder), None)
    settings, signature = bundle.manifest.settings("cuda", 1), bundle.manifest.signature
    if wanted == "placement":
        return {name: placed(path, settings) for name, path in bundle.graphs.items()}
    settings = settings.model_copy(update={"cuda_graphs": 64}) if wanted == "forced" else settings
    session, rules = Session(bundle.graphs["model"], settings), signature.generation
    if wanted == "opening":
        return session.replays and session.replays.most
    return [*(decoding_steps(session, rules.positions) if rules else calls(session, signature))]


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
