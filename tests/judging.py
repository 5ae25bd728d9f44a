"""Runs of one small graph, whose outputs a pass can swap for others."""

import re

import numpy as np
import onnx

import pipeline
from tests.graphs import graph, normal

INPUTS = normal(700, 16, seed=5)
WEIGHTS = {
    "one": normal(16, 1, seed=1),
    "four": normal(16, 4, seed=2),
    "wide": normal(16, 48, seed=3),
}
SWAP = """
import onnx
from pipeline import Registry
Registry.register_pass("swap")(lambda model, file: onnx.load(file))
"""


class Judged:
    def __init__(self, folder, outputs, body, inputs="float[n, 16] x", **constants):
        self.folder, self._parts = folder, (inputs, outputs, WEIGHTS | constants)
        (folder / "swap.py").write_text(SWAP)
        self.model = self.saved(body)

    def saved(self, body):
        inputs, outputs, constants = self._parts
        used = {
            name: np.asarray(x) for name, x in constants.items() if re.search(rf"\b{name}\b", body)
        }
        file = self.folder / f"{len(list(self.folder.glob('*.onnx')))}.onnx"
        onnx.save(graph(f"g ({inputs}) => ({outputs}) {{ {body} }}", **used), file)
        return str(file)

    def recipe(self, swapped=None, labels=None, rows=INPUTS, size=600, data=None, **sections):
        """``swapped`` is the body of the graph that takes the sound one's place."""
        np.savez(self.folder / "rows.npz", x=rows, **({} if labels is None else {"labels": labels}))
        sizes = {"calibration": {"size": 64}, "evaluation": {"size": size}, "batch_size": 50}
        return {
            "model": self.model,
            "user_script": str(self.folder / "swap.py"),
            "data": {"source": str(self.folder / "rows.npz"), **sizes, **(data or {})},
            "passes": [{"swap": {"file": self.saved(swapped)}}] if swapped else ["export"],
            "latency": {"runs": 1, "warmup": 0},
            "report": {"diagnose": "never"},
            "output": str(self.folder / "out"),
            "cache": str(self.folder / "cache"),
            **sections,
        }

    def run(self, *arguments, baseline=None, **sections):
        return pipeline.run(self.recipe(*arguments, **sections), baseline=baseline)
