"""An output folder laid out as hubs and their libraries expect, with nothing private in it."""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from pipeline.core.artifact import MODEL_FILE, Precision
from pipeline.core.disk import writing_to
from pipeline.core.errors import PipelineError, listing
from pipeline.graph.files import load_model, save_model
from pipeline.graph.requirements import requirements
from pipeline.report.card import Layout, model_card
from pipeline.report.folder import PREVIEWS_FILE, REPORT_FILES, TUNED_FILE, model_files
from pipeline.report.generating import GENAI_FILE
from pipeline.serve.stored import UNFIT, StoredRun

_GRAPHS = "onnx"
# What transformers.js calls each precision, and the ending that it gives the file.
_FORMS: dict[Precision, tuple[str, str]] = {
    "fp32": ("fp32", ""),
    "fp16": ("fp16", "_fp16"),
    "int8": ("q8", "_quantized"),
    "int8+fp16": ("q8", "_quantized"),
    "int4": ("q4", "_q4"),
    "int4+fp16": ("q4f16", "_q4f16"),
}
_PRIVATE = {*REPORT_FILES, PREVIEWS_FILE, TUNED_FILE}
_ORIGINS = ("name_or_path", "_file", "_path", "_dir")


def write_package(folder: Path, output: Path, provider: str | None, allows_failed: bool) -> str:
    """Returns the model's verdict."""
    run = StoredRun.read(folder, provider, trusts_code=False)
    report = run.report
    if provider not in (None, report.provider):
        built = listing(report.by_provider)
        raise PipelineError(f"provider: {folder} holds no model for {provider!r}, only for {built}")
    if (reason := UNFIT.get(report.standing)) and not allows_failed:
        raise PipelineError(
            f"the model in {run.folder} {reason}. To package it all the same, with its verdict on "
            "its card, pass --allow-failed."
        )
    names = [name for name in model_files(run.folder, report) if name not in _PRIVATE]
    if missing := [name for name in names if not (run.folder / name).is_file()]:
        raise PipelineError(f"{run.folder} lacks {listing(missing)}, which its run wrote")
    run.require_judged_model()
    if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
        raise PipelineError(
            f"output: {output} is not empty. Name a new folder, or remove this one."
        )
    with writing_to(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        # So that a failure leaves no part of a package behind.
        with TemporaryDirectory(dir=output.parent, prefix=".pipeline-") as scratch:
            _fill(draft := Path(scratch, "package"), run, names)
            output.mkdir(exist_ok=True)
            for item in sorted(draft.iterdir()):
                shutil.move(item, output / item.name)
    return report.own_verdict


def _fill(folder: Path, run: StoredRun, names: list[str]) -> None:
    (folder / _GRAPHS).mkdir(parents=True)
    dtype, ending = _FORMS[run.report.stages[-1].precision]
    graphs = {n: f"{Path(n).stem}{ending}.onnx" for n in names if n.endswith(".onnx")}
    models = {new: load_model(run.folder / old) for old, new in graphs.items()}
    large = {new: 1 for old, new in graphs.items() if f"{old}.data" in names}
    for name, model in models.items():
        # An exporter notes the source file of each node.
        ClearMetadataAndDocStringPass()(model)
        model.doc_string = None
        if name in large:
            ir.save(model, folder / _GRAPHS / name, external_data=f"{name}_data")
        else:
            save_model(model, folder / _GRAPHS / name)
    for name in (name for name in names if ".onnx" not in name):
        (folder / name).parent.mkdir(exist_ok=True)
        if not name.endswith("config.json"):
            shutil.copyfile(run.folder / name, folder / name)
            continue
        config = json.loads((run.folder / name).read_bytes(), object_pairs_hook=_without_paths)
        if name == "config.json":
            own = {"dtype": dtype, **({"use_external_data_format": large} if large else {})}
            config["transformers.js_config"] = own
        elif name == GENAI_FILE:
            config["model"]["decoder"]["filename"] = f"{_GRAPHS}/{graphs[MODEL_FILE]}"
        text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
        (folder / name).write_text(text, encoding="utf-8")
    layout = Layout(_GRAPHS, graphs, dtype, requirements(list(models.values())))
    (folder / "README.md").write_text(model_card(run.report, layout), encoding="utf-8")


def _without_paths(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A config says where it and its parts were loaded from."""
    return {k: x for k, x in pairs if not (k.endswith(_ORIGINS) and _is_path(k, x))}


def _is_path(key: str, value: Any) -> bool:
    """A class may be named ``log_file`` too, but then it has a number."""
    return isinstance(value, str) and ("name_or_path" in key or "/" in value or "\\" in value)
