"""One case: a whole run of its recipe, and then its model and the peer's, timed in turn."""

import json
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from benchmarks.gpu import sources
from benchmarks.gpu.cases import CASES, IMAGES, KL, SECONDS, SIZE
from benchmarks.gpu.decoding import PROMPT, time_decoding
from benchmarks.gpu.peers import build_peer
from benchmarks.gpu.results import Results, against
from benchmarks.processes import ROOT, run_command
from pipeline.evaluate.latency import time_in_turn
from pipeline.evaluate.options import LatencyOptions
from pipeline.report.folder import read_report
from pipeline.report.model import Report
from pipeline.report.tables import figure
from pipeline_runtime.batching import Arrays, first
from pipeline_runtime.manifest import Bundle, read_bundle
from pipeline_runtime.sessions.availability import require_backend
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.sessions.settings import SessionSettings

# The exit codes of a run that has written its model: pass, fail and inconclusive.
_JUDGED = 0, 1, 3
_WARM_IMAGES = 128


@dataclass(frozen=True)
class Measurement:
    name: str
    models: Path
    all_data: Path
    work: Path
    """Holds the cache and the peers, which the cases share."""
    results: Results
    changes: Mapping[str, Any]
    samples: int | None
    turns: int

    def take(self) -> None:
        case = CASES[self.name]
        model, data = sources.fetch(case.model, self.models), self.all_data / case.data
        report, bundle = self._run(model, data)
        settings = bundle.manifest.settings(None, None)
        require_backend(settings)
        if case.kind == "encoder-decoder":
            # The run has timed both in turn: the encoder, and then 32 tokens.
            fp32, ours = (np.array(report.stages[at].latency[0].times_ms) / 1000 for at in (0, -1))
            self._add_speed(1, "ms", [fp32, "has none", ours, "has none"])
        elif case.kind == "language":
            prompts = np.resize(sources.tokens(model, data), (self.turns // 5 + 2, PROMPT))
            self._add_speed(1, "tokens", time_decoding(bundle, settings, model, prompts, self.work))
        else:
            batches = sources.image_batches if case.kind == "images" else sources.text_batches
            if not (peer := self.work / f"{case.model}.onnx").exists():
                build_peer(case.model, model, batches(model, data, 2)[0], peer)
            for size in case.speedups:
                self._time(peer, bundle.graphs["model"], settings, batches(model, data, size))
        if case.kind == "images":
            self._predict(bundle.folder, sources.image_files(data, self.samples or 1000))

    def _run(self, model: Path, data: Path) -> tuple[Report, Bundle]:
        case, output = CASES[self.name], self.results.folder / self.name
        shutil.rmtree(output, ignore_errors=True)
        data = sources.sentence_pairs(data, self.work / "pairs") if case.kind == "texts" else data
        changes = {"model": str(model), **case.changes, **self.changes}
        command: list[object] = [sys.executable, "-m", "pipeline", "run"]
        command += [ROOT / f"recipes/{case.recipe}.json", "--data", data, "--output", output]
        command += [
            "--cache",
            self.work / "cache",
            *["--samples", self.samples] * bool(self.samples),
        ]
        command += [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]
        cost = run_command(command, self.results.folder / f"{self.name}.log", _JUDGED)
        report, bundle = read_report(output), read_bundle(output, None)
        assert bundle
        final, verdict = report.stages[-1], report.verdict
        self.results.add(self.name, "Verdict", verdict)
        self._add(SIZE, final.size_bytes / 1e6)
        if kl := final.metrics.get("kl"):
            self._add(KL, kl.value)
        if SECONDS in case.targets:
            self.results.add(self.name, "Samples", str(report.data.evaluation.n))
            self._add(SECONDS, cost.seconds)
        return report, bundle

    def _time(self, peer: Path, ours: Path, own: SessionSettings, batches: list[Arrays]) -> None:
        """Open the sessions anew for each shape, since a convolution can have only one graph."""
        usual = SessionSettings(provider=own.provider, threads=own.threads, backend=own.backend)
        sessions = [
            Session(path, settings.model_copy(update={"cuda_graphs": graphs}))
            for path, settings, graphs in (
                *((peer, usual, 0), (peer, usual, 1)),
                *((ours, own, own.cuda_graphs), (ours, own, 0)),
            )
        ]
        # A session keeps a graph only if its replay gives what a plain run does.
        logits = [np.concatenate([first(x.run(batch)) for batch in batches]) for x in sessions]
        options = LatencyOptions(runs=self.turns)
        times: list[np.ndarray | str] = [*time_in_turn(sessions, batches, options)]
        for graphed, place, text in ((1, 1, "refused"), (2, 3, "has none")):
            if not ((replays := sessions[graphed].replays) and replays.most):
                times[place] = text
        self._add_speed(size := len(first(batches[0])), "ms", times)
        error = np.linalg.norm(logits[2] - logits[0]) / np.linalg.norm(logits[0])
        self._add(f"Logits' distance from the peer's at batch {size}, %", 100 * float(error))

    def _predict(self, folder: Path, files: list[Path]) -> None:
        model = pipeline.load(folder)
        model.predict(files[:_WARM_IMAGES])
        started = time.perf_counter()
        model.predict(files)
        self._add(IMAGES, len(files) / (time.perf_counter() - started), is_least=True)

    def _add(self, title: str, value: float, is_least: bool = False) -> None:
        target = against(value, CASES[self.name].targets.get(title), is_least)
        self.results.add(self.name, title, figure(value), target)

    def _add_speed(self, size: int, unit: str, times: Sequence[np.ndarray | str]) -> None:
        self.results.add_speed(self.name, size, unit, times, CASES[self.name].speedups.get(size))
