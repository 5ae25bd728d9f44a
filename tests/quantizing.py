"""Running the quantizer on small graphs, and looking at what it wrote."""

import tracemalloc

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.fingerprint import digest
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.apply import quantize
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.planner import make_plan
from pipeline_runtime.batching import Batch
from tests.graphs import graph, ints, normal, operators, outputs, snr_db

IMAGES, UNSEEN = normal(16, 8, 12, 12), normal(3, 8, 12, 12, seed=2)
SAME = "<pads=[1, 1, 1, 1]>"
DEPTHWISE = "<group=8, pads=[1, 1, 1, 1]>"
DEFAULTS = Config.of(Quantize())


def kernel(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def network(body, opset=20, batch="n", result="n, c, h, w", **weights):
    """The body may use the weights below, or give its own."""
    weights = {
        "u": kernel(8, 8, 3, 3),
        "v": kernel(8, 8, 1, 1, seed=3),
        "d": kernel(8, 1, 3, 3, seed=4),
        "b": (8,),
        "zero": np.float32(0),
        "six": np.float32(6),
    } | weights
    text = f"g (float[{batch}, 8, 12, 12] x) => (float[{result}] y) {{ {body} }}"
    return graph(text, opset, **weights)


def residual(opset=20, batch="n"):
    body = f"""c = Conv{SAME}(x, u, b)  r = Relu(c)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        e = Conv(p, v)  f = Clip(e, zero, six)  g = Conv{DEPTHWISE}(f, d, b)
        s = Add(g, p)  t = Relu(s)  y = ReduceMean<keepdims=0>(t, axes)"""
    return network(body, opset, batch, "n, c", axes=ints(-1, -2))


def stored(folder, batches):
    named = (x if isinstance(x, dict) else {"x": x} for x in batches)
    write_batches(folder, (Batch(arrays, [None] * len(arrays["x"])) for arrays in named))
    return Data(Store(folder))


def planned(source, folder, **options):
    """The first draft of the plan, for a test to edit."""
    onnx.save(source, folder / "model.onnx")
    return make_plan(Artifact("fp32", folder), Quantize(**options), calibrated=True)


@pytest.fixture
def quantized(tmp_path_factory):
    """The calls in one test share a cache, so a key that omits an option shows."""
    cache = Cache(tmp_path_factory.mktemp("cache"))

    def quantized(model, batches=(IMAGES,), mode="auto", **options):
        folder = tmp_path_factory.mktemp("quantize") / digest(model.SerializeToString().hex())
        folder.mkdir()
        onnx.save(model, folder / "model.onnx")
        data = None if mode == "dynamic" else stored(folder, batches)
        parent, target = Artifact("fp32", folder), folder / "int8.onnx"
        result = quantize(parent, Quantize(mode=mode, **options), data, cache, target)
        onnx.checker.check_model(target, full_check=True)
        return onnx.load(target), result.model_dump(exclude_unset=True)

    return quantized


def fidelity(source, model, x=UNSEEN):
    return snr_db(outputs(source, x=x)[0], outputs(model, x=x)[0])


def stored_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def peak_bytes(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def executed(model, folder):
    """The operators that the runtime is left with after its own fusions."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    ort.InferenceSession(model.SerializeToString(), options)
    return operators(onnx.load(folder / "fused.onnx"))
