"""Every message that docs/troubleshooting.md quotes is one that its cause really gives."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import pipeline
from pipeline import PipelineError
from pipeline.verdict.warnings import result_warnings
from tests.graphs import graph, hostile_network, normal
from tests.small import Small

PAGE = (Path(__file__).parents[1] / "docs/troubleshooting.md").read_text()
QUOTED = {
    section.partition("\n")[0]: re.findall(r"^\| `([^`]+)` \|", section, re.MULTILINE)
    for section in PAGE.split("\n## ")[1:]
}
X = normal(120, 32)
Y = X[:, :4].argmax(axis=1)
NEGATE = """
import onnx

@Registry.register_pass()
def negate(model):
    (w,) = model.graph.initializer
    w.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(w), w.name))
    return model
"""


class Loss(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean()


class Causes(Small):
    """Each method gives what a run says for the messages of one section, in their order."""

    def __init__(self, folder):
        super().__init__(folder)
        text = "g (float[n, 32] x) => (float[n, 4] logits) { logits = MatMul(x, w) }"
        self.linear = folder / "linear.onnx"
        onnx.save(graph(text, w=np.eye(32, 4, dtype="f")), self.linear)

    def rows(self, y=Y, x=X, baseline=None, **sections):
        np.savez(self.folder / "rows.npz", x=x, **({} if y is None else {"labels": y}))
        recipe = self.recipe({"source": "rows.npz"}, **{"model": str(self.linear), **sections})
        return pipeline.run(recipe, baseline=baseline)

    def start(self):
        Path("model.pt").touch(), Path("mine").mkdir(), Path("mine/model.onnx").touch()
        yield lambda: pipeline.run("my-model")
        yield lambda: pipeline.run(torch.nn.Linear, data=X)
        yield lambda: self.run(model="model.pt")
        yield lambda: pipeline.run(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), data=X)
        yield lambda: self.run(providers=["cuda"])
        yield lambda: self.run(output="mine")

    def data(self):
        yield lambda: pipeline.run(torch.nn.Linear(5, 2), data=(X, Y))
        yield lambda: pipeline.run(Loss(32, 2), data=(X, Y))
        yield lambda: pipeline.run(torch.nn.Linear(32, 2), data=iter([]))
        yield lambda: pipeline.run(torch.nn.Conv2d(3, 2, 1), data=self.images)
        yield lambda: self.run(model=shutil.copy(self.model / "model.onnx", "alone.onnx"))
        yield lambda: self.rows(np.array(["cat", "dog"] * 60))
        yield lambda: self.rows(Y + 1)
        yield lambda: self.rows(x=X[:1].repeat(120, axis=0), passes=["quantize"])

    def verdict(self):
        yield self.rows
        yield lambda: self.rows(script=NEGATE, passes=["negate"])
        yield lambda: self.rows(np.arange(120) % 4)
        yield lambda: self.rows((Y + 1) % 4)
        yield lambda: self.rows(Y * 0)
        yield lambda: self.rows(None, goals={"max_drop": 1})
        yield lambda: pipeline.run(self.recipe(model=str(self.linear)), data=(X, X))
        yield lambda: self.run({"source": None, "made_up": {}, "evaluation": {"size": 40}})

    def size(self):
        model, inputs, labels = hostile_network(samples=120)
        onnx.save(model, "hostile.onnx")
        yield lambda: self.rows(labels, inputs, model="hostile.onnx", passes=["quantize"])
        text = "g (float[n, 32] x) => (float[n, 64, 32] y) { a = Unsqueeze(x, i)  y = Add(a, w) }"
        onnx.save(graph(text, i=np.array([1]), w=(64, 32)), "added.onnx")
        yield lambda: self.rows(None, model="added.onnx", passes=["quantize"])
        yield self.slower

    def slower(self):
        """With a given time, since a measured one may go either way."""
        stage = self.rows(passes=["quantize"]).stages[-1]
        speedup = stage.latency[0].speedup.model_copy(update={"value": 0.5})
        latency = [stage.latency[0].model_copy(update={"speedup": speedup})]
        return list(result_warnings(stage.model_copy(update={"latency": latency})))

    def baseline(self):
        old = self.rows()
        yield lambda: self.rows(x=X + 1, baseline=old)
        yield lambda: pipeline.run(self.recipe(), baseline=old)


SECTIONS = {
    "The run does not start": Causes.start,
    "The data is refused": Causes.data,
    "The verdict is not `pass`": Causes.verdict,
    "The model is not as small or as fast as expected": Causes.size,
    "The baseline is refused": Causes.baseline,
}


@pytest.mark.parametrize("section", QUOTED)
def test_each_cause_gives_its_message(section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    missing = {}
    for quote, cause in zip(QUOTED[section], SECTIONS[section](Causes(tmp_path)), strict=True):
        try:
            said = str(cause())
        except PipelineError as error:
            said = str(error)
        if not re.search(".*".join(map(re.escape, quote.split("…"))), said):
            missing[quote] = said
    assert not missing, "\n".join(f"{quote}\n  {said}" for quote, said in missing.items())
