"""Applying passes in order, each cached under its parent's key and its own ingredients."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.core.artifact import Artifact
from pipeline.core.fingerprint import code_digest
from pipeline.core.memory import release_memory
from pipeline.passes import PASSES
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.passes.graphs import apply_to_each
from pipeline_runtime.sessions.session import VERSION

_RESULT_FILE = "result.json"
_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnxscript")


def apply_passes(passes: Sequence[Pass], context: Context) -> list[Artifact]:
    """Apply the passes, and return an artifact for each one that changes the model."""
    artifacts: list[Artifact] = []
    for item in passes:
        if item.changes_model:
            artifacts.append(_apply(item, artifacts, context))
    return artifacts


def _apply(item: Pass, earlier: Sequence[Artifact], context: Context) -> Artifact:
    parent = earlier[-1] if earlier else None
    context = context if item.needs_calibration else replace(context, calibration=None)
    context = context if item.training_samples else replace(context, training=None)

    def fill(folder: Path) -> None:
        run = PassRun(context, earlier, folder)
        is_for_each = parent and not item.takes_all_graphs
        result = apply_to_each(item, run) if is_for_each else item.apply(run)
        (folder / _RESULT_FILE).write_text(result.model_dump_json(exclude_unset=True), "utf-8")
        if parent:
            _carry_over(parent, Artifact(item.name, folder))
        release_memory()

    # What a later graph is calibrated on depends on the runner's settings.
    settings = context.signature.model_dump(include={"generation"})
    data = context.calibration and [context.calibration.fingerprint, settings]
    key = [parent and parent.key, item.key(context), data, code_digest(*_LIBRARIES), VERSION]
    key += [context.training.fingerprint] if context.training else []
    # A user's name need not be fit for a folder.
    stage = item.name if PASSES.built_in.get(item.name) is type(item) else "custom"
    folder = context.cache.entry(stage, key, fill)
    result = item.result_type.model_validate_json((folder / _RESULT_FILE).read_bytes())
    precision = result.precision(parent.precision if parent else "fp32")
    graph = context.runner.graphs[0]
    return Artifact(item.name, folder, result, precision, graph, next(iter(earlier), None))


def _carry_over(parent: Artifact, child: Artifact) -> None:
    for graph in parent.graphs.keys() - child.graphs.keys():
        for file in parent.files_of(graph):
            shutil.copyfile(file, child.folder / file.name)
