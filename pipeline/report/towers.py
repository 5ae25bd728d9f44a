"""The lines that run a model of two towers, each of which needs only its own file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pipeline.evaluate.runners.two_towers import TwoTowers
from pipeline.report.interface import interface_of, quoted, session_setup
from pipeline.report.libraries import Libraries
from pipeline.report.usage import session_lines, stand_ins
from pipeline_runtime.batching import Arrays
from pipeline_runtime.signature import Signature

_WITH_PIPELINE = """import pipeline

model = pipeline.load(".")
(vector,) = model.predict([{"text": "Your text."}])
# Images give vectors too, or classes: model.predict(images, labels=["cat", "dog"])"""


class TowerLibraries(Libraries):
    # It takes two towers only as one graph.
    suits_transformers_js = False

    @staticmethod
    def instructions(model: Signature) -> list[str]:
        assert model.towers
        return [f"Put each label into {model.towers.matching.template!r}."]

    def usage(self, files: Mapping[str, str | Path], batch: Arrays) -> dict[str, str]:
        lines = {"pipeline": _WITH_PIPELINE}
        if self.execution.settings.target.uses_onnxruntime:
            lines["onnxruntime"] = "\n".join(self._plain(batch))
        return lines

    def _plain(self, images: Arrays) -> Iterator[str]:
        assert self.signature.towers
        settings, runner = self.execution.settings, TwoTowers(self.signature)
        yield from ("import numpy as np", "import onnxruntime as ort", "")
        yield from session_setup(settings, self.recipe.threads is not None)
        for graph, batch in zip(runner.graphs, (images, runner.some_texts(1)), strict=True):
            tower = interface_of(replace(self.final, graph=graph), self.cache)
            yield from ("", *session_lines(settings.with_backend, f"{graph}.onnx"))
            yield from stand_ins(tower, batch)
            yield f"({tower.outputs[0]},) = session.run({quoted(tower.outputs)}, inputs)"
        matching, text = self.signature.towers.matching, self.signature.text_tower.inputs[0]
        if isinstance(length := text.shape[-1], int):
            yield f"# Pad every text to {length} tokens, with the id {text.padding}."
        bias = "" if matching.bias is None else f" {matching.bias:+.6g}"
        then = "a softmax over the texts" if matching.bias is None else "a sigmoid"
        yield f"\nlogits = {matching.scale:.6g} * image_embeds @ text_embeds.T{bias}  # for {then}"
