"""A tiny model of each kind, built for the targets that a check in another environment is about."""

import numpy as np
import onnx

from tests.generating import Generating
from tests.quantizing import IMAGES, residual
from tests.tasks.test_text_tasks import jsonl, sentences, trained
from tests.whisper import Whisper

KINDS = ["vit", "vit-fewer-tokens", "bert", "bert-float", "cnn"]
KINDS += ["llama", "llama-4bit", "llama-export", "llama-float", "qwen3_moe", "lfm2"]
KINDS += ["t5", "t5-export", "bart", "whisper"]
PASSES = {
    "": ["optimize", "quantize"],
    "4bit": ["optimize", {"quantize": {"bits": 4}}],
    "export": ["export"],
    "float": ["optimize"],
}


def build(kind, folder, run, targets):
    """Returns the report, whose output folder is ``folder / "out"``."""
    if kind.startswith("vit"):
        merging = [{"reduce_tokens": {"keep": [12, 12], "on_cuda": True}}] * (kind != "vit")
        return run(build_for=targets, passes=["optimize", *merging, "quantize"])
    if kind.startswith("bert"):
        source = jsonl(folder, [{"text": " ".join(words)} for words in sentences(200)])
        model = trained(folder, "BertForSequenceClassification", None)
        passes = ["optimize", "quantize"][: 1 + (kind == "bert")]
        return run({"source": source}, model=model, build_for=targets, passes=passes)
    if kind == "cnn":
        onnx.save(residual(), folder / "cnn.onnx")
        np.savez(folder / "rows.npz", x=np.concatenate([IMAGES * n for n in range(1, 12)]))
        data = {"source": str(folder / "rows.npz")}
        return run(data, model=str(folder / "cnn.onnx"), build_for=targets)
    kind, _, form = kind.partition("-")
    passes = PASSES[form]
    if kind == "whisper":
        return Whisper(folder).run(passes, build_for=targets)
    model = Generating(folder, kind, steps=40)
    return model.run({"evaluation": {"size": 4}}, passes=passes, build_for=targets)


def graphs_of(report, folder):
    """Each target's report with each of its graphs."""
    for name, item in report.by_provider.items():
        own = folder / "out" / ("" if item is report else name)
        yield from ((item, path) for path in sorted(own.glob("*.onnx")))


def feed_for(path):
    """Inputs of a first step, with five tokens."""
    sizes, random, feed = (
        {"batch": 1, "n": 1, "past": 0, "encoder_past": 0},
        np.random.default_rng(0),
        {},
    )
    for value in onnx.load(path).graph.input:
        tensor = value.type.tensor_type
        shape = [axis.dim_value or sizes.get(axis.dim_param, 5) for axis in tensor.shape.dim]
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if value.name.startswith(("past", "use_cache", "token_type")):
            feed[value.name] = np.zeros(shape, kind)
        elif "mask" in value.name:
            feed[value.name] = np.ones(shape, kind)
        else:
            feed[value.name] = (random.uniform(-1, 1, shape) + 6 * (kind.kind == "i")).astype(kind)
    # One that has a default is not to be fed.
    defaults = {tensor.name for tensor in onnx.load(path).graph.initializer}
    return {name: x for name, x in feed.items() if name not in defaults}
