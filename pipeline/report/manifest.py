"""The manifest that a report implies. Runs and migrations both write it from here."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.report.model import Report
from pipeline.sessions import Settings
from pipeline.targets import TARGETS
from pipeline.tasks import TASKS
from pipeline_runtime.batching import Batching
from pipeline_runtime.manifest import Manifest, StoredOptions, UserCode
from pipeline_runtime.predictors import PREDICTORS
from pipeline_runtime.preprocessing.specs import Preprocessing
from pipeline_runtime.sessions.settings import SessionSettings
from pipeline_runtime.signature import Signature

HOOK_KINDS = ("pre_process", "dataloader", "post_process")
_GRAPH = re.compile(r"\w+\.onnx")


@dataclass(frozen=True)
class Serving:
    """What a manifest needs beyond the report."""

    preprocessing: Preprocessing
    batching: Batching = "alone"
    is_script_shipped: bool = False
    needs_hooks: bool = True
    """Whether the recipe's hooks, if it has any, may differ from the default behaviour."""


def graphs_of(report: Report) -> dict[str, str]:
    return {Path(name).stem: name for name in report.files if _GRAPH.fullmatch(name)}


def manifest_of(report: Report, signature: Signature, serving: Serving) -> Manifest:
    execution, data = report.execution, report.recipe.get("data") or {}
    return assembled(
        serving,
        graphs=graphs_of(report),
        signature=signature,
        data=data,
        columns=report.data.columns,
        script=report.recipe.get("user_script"),
        hooks=report.provenance.hooks if report.provenance else {},
        measured_on=execution.measured_on if execution else report.provider,
        settings=execution.settings if execution else None,
        threads=report.recipe.get("threads"),
        subfolders=tuple(report.other_providers),
        precision=report.stages[-1].precision,
        standing=report.standing,
    )


def assembled(
    serving: Serving,
    *,
    signature: Signature,
    data: dict[str, Any],
    columns: list[str],
    script: str | None,
    hooks: dict[str, str],
    settings: Settings | None,
    threads: int | None,
    **fields: Any,
) -> Manifest:
    """Build a manifest from a recipe's ``data`` and ``script``, and the digests of its hooks."""
    task = TASKS.find(signature.task, "task")
    chosen = {kind: data[kind] for kind in HOOK_KINDS if data.get(kind) and serving.needs_hooks}
    digests = {name: digest for name, digest in hooks.items() if name.startswith(HOOK_KINDS)}
    needs_script = bool(chosen) or not task.is_built_in
    code = UserCode(
        script=script if needs_script else None,
        is_shipped=serving.is_script_shipped,
        hooks=chosen,
        digests=digests,
    )
    return Manifest(
        batching=serving.batching,
        modality=task.input_task(signature).modality.name,
        signature=signature,
        preprocessing=serving.preprocessing,
        data=StoredOptions.model_validate(data),
        columns=[name for name in columns if "pre_process" in chosen or name in signature.names],
        code=code if needs_script or task.name not in PREDICTORS else None,
        sessions={name: _session(name, settings, threads, fields["precision"]) for name in TARGETS},
        **fields,
    )


def _session(
    name: str, own: Settings | None, threads: int | None, precision: Any
) -> SessionSettings:
    found = own if own and own.provider == name else Settings.suiting(name, 1, precision)
    # The model may need its own entries wherever it runs.
    config = (own.config if own else {}) | found.config
    return found.with_backend.model_copy(update={"config": config, "threads": threads or 0})


def manifest_text(manifest: Manifest) -> str:
    return manifest.model_dump_json(indent=1) + "\n"
