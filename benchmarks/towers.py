"""A model of two towers beside peers that quantize each tower as a model of its own."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.comparison import Bench, transposed, write_samples
from pipeline.core.artifact import Artifact
from pipeline.core.fingerprint import content_digest
from pipeline.data.store import Store
from pipeline.evaluate.fidelity import fidelity
from pipeline.evaluate.runners import model_outputs
from pipeline.evaluate.runners.two_towers import TwoTowers
from pipeline.report.tables import Table
from pipeline.sessions import Settings
from pipeline_runtime.matching import IMAGE_GRAPH, IMAGE_VECTOR, TEXT_GRAPH, TEXT_VECTOR

_TOWERS = {IMAGE_GRAPH: ("Image", IMAGE_VECTOR), TEXT_GRAPH: ("Text", TEXT_VECTOR)}


class TowerBench(Bench):
    def hand_over(self) -> list[Path]:
        runner, export = TwoTowers(self._inputs.signature), self._artifacts[0]
        assert self._inputs.calibration
        for graph in _TOWERS:
            (folder := self._work / graph / "fp32").mkdir(parents=True)
            model, *weights = export.files_of(graph)
            shutil.copyfile(model, folder / "model.onnx")
            for file in weights:
                shutil.copy(file, folder)
            tower = replace(export, graph=graph)
            data = runner.calibration(tower, self._inputs.calibration.data, self._cache)
            write_samples(self._work / graph / "calibration", data)
        return [self._work / graph for graph in _TOWERS]

    def built_by(self, peer: str) -> Path:
        """Gather a peer's two files in a folder, whose name the cache knows them by."""
        files = {graph: self._work / graph / f"{peer}.onnx" for graph in _TOWERS}
        (folder := self._work / content_digest([*files.values()])).mkdir()
        for graph, file in files.items():
            file.rename(folder / f"{graph}.onnx")
        return folder

    def table(self, peers: dict[str, Path], batch_sizes: tuple[int, ...]) -> Table:
        models = {"fp32 export": self._artifacts[0], "pipeline": self._artifacts[-1]}
        models |= {
            name: Artifact(name, folder, graph=IMAGE_GRAPH) for name, folder in peers.items()
        }
        sizes = [f"{model.size_bytes / 1e6:.1f}" for model in models.values()]
        columns = {"Model": [*models], "Size, MB": sizes}
        scorer = self._inputs.scorer(self._hooks, self._artifacts[0], {}, self._cache)
        settings = Settings.suiting(self.target.name, self._threads)
        outputs = [model_outputs(x, scorer, settings, self._cache) for x in models.values()]
        for graph, (title, vector) in _TOWERS.items():
            sessions = [self._open(model.graphs[graph]) for model in models.values()]
            for size in batch_sizes:
                texts = [TwoTowers(scorer.model).some_texts(size)] if graph == TEXT_GRAPH else None
                speed = self._speed(sessions, size, texts)
                columns |= {f"{title}: {name}": cells for name, cells in speed.items()}
            columns[f"{title}: SNR, dB"] = ["", *(_snr(outputs[0], x, vector) for x in outputs[1:])]
        results = [scorer.compare(outputs[0], store).final for store in outputs]
        for name in ("top1", "agreement", "neighbours"):
            columns[f"{name}, %"] = [f"{100 * found[name].value:.1f}" for found in results]
        return Table(*transposed(columns))


def _snr(reference: Store, final: Store, name: str) -> str:
    before, after = (np.concatenate([x.arrays[name] for x in side]) for side in (reference, final))
    return f"{fidelity([(before, after)], is_distribution=False)[0]['snr_db'].value:.1f}"
