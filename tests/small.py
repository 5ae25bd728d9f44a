"""Models and data so small that a run takes a fraction of a second."""

import json
from textwrap import dedent

import numpy as np
import onnx
from PIL import Image

import pipeline
from pipeline.core.cache import Cache
from pipeline.core.verbosity import quiet_libraries
from pipeline.runner.inputs import gather_inputs
from pipeline.runner.request import RunRequest
from tests.graphs import graph

CLASSES = 6
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "day", "night", "very"]


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8))


class Small:
    """A linear classifier of 4×4 images, with 6 to calibrate on and 12 to evaluate on."""

    def __init__(self, folder):
        self.folder, self.images = folder, folder / "images"
        self.model = self.image_model("model")
        for index in range(18):
            path = self.path(index)
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(index).save(path)

    def path(self, index):
        return self.images / ("val" if index < 12 else "train") / f"{index % CLASSES}/{index}.png"

    def image_model(self, name, mean=0.5):
        text = f"""g (float[n, 3, 4, 4] pixel_values) => (float[n, {CLASSES}] y) {{
            flat = Flatten(pixel_values)  y = MatMul(flat, w)
        }}"""
        folder = self._saved(name, graph(text, w=(48, CLASSES)))
        config = {"image_processor_type": "ViTImageProcessor", "size": 4, "image_mean": [mean] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
        return folder

    def text_model(self, per_token=False):
        """Each word's row of a table, or their sum."""
        from transformers import BertTokenizer

        shape, last = (
            ("n, s, 2", "Identity(a)") if per_token else ("n, 2", "ReduceSum<keepdims=0>(a, i)")
        )
        text = f"""g (int64[n, s] input_ids, int64[n, s] attention_mask) => (float[{shape}] y) {{
            a = Gather(table, input_ids)  y = {last}
        }}"""
        folder = self._saved("text", graph(text, table=(len(WORDS), 2), i=np.array([1])))
        BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps({"id2label": {0: "no", 1: "yes"}}))
        return folder

    def _saved(self, name, model):
        (self.folder / name).mkdir(exist_ok=True)
        onnx.save(model, self.folder / name / "model.onnx")
        return self.folder / name

    def recipe(self, data=None, script=None, **sections):
        if script:
            (self.folder / "script.py").write_text("from pipeline import *\n" + dedent(script))
            sections["user_script"] = str(self.folder / "script.py")
        return {
            "model": str(self.model),
            "data": {"source": str(self.images), **(data or {})},
            "passes": ["export"],
            "latency": {"runs": 2, "warmup": 1},
            "report": {"diagnose": "never"},
            "output": str(self.folder / "out"),
            "cache": str(self.folder / "cache"),
            **sections,
        }

    def run(self, data=None, script=None, **sections):
        return pipeline.run(self.recipe(data, script, **sections))

    def inputs(self, data=None, script=None, **sections):
        """A run, up to its first pass."""
        checked = RunRequest(*[None] * 7).check(self.recipe(data, script, **sections))
        with checked.hooks() as hooks, quiet_libraries():
            return gather_inputs(checked.recipe, hooks, False, Cache(self.folder / "cache"))

    def samples(self, data=None, script=None, **sections):
        """The digest and the label of each evaluation sample."""
        store = self.inputs(data, script, **sections).evaluation.data.store
        return list(zip(store.digests, store.labels, strict=True))
