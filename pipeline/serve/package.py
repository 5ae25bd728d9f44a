"""An output folder laid out as hubs and their libraries expect, with nothing private in it."""

import json
import os
import re
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from pipeline.core.artifact import MODEL_FILE, Precision
from pipeline.core.cache import read_json
from pipeline.core.verbosity import quiet_libraries
from pipeline.graph.files import load_model, save_model
from pipeline.graph.requirements import requirements
from pipeline.report.card import Layout, Preparation, model_card
from pipeline.report.folder import PREVIEWS_FILE, REPORT_FILES, TUNED_FILE, model_files
from pipeline.report.generating import GENAI_FILE
from pipeline.report.manifest import manifest_text
from pipeline.report.replacing import replacing
from pipeline.serve.script import UsersCode
from pipeline.serve.stored import StoredRun
from pipeline.serve.web import complete_the_processor, name_the_batch_axis
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.manifest import MANIFEST_FILE, UNFIT, Bundle

_GRAPHS = "onnx"
# This differs from a run's staging folder, whose readers discard files that no run writes.
_STAGING = ".pipeline-package"
# Libraries need these to load a model, and prepare no input by them.
_OF_THE_MODEL = ("config.json", "generation_config.json")
# What transformers.js calls each precision, and the ending that it gives the file.
_FORMS: dict[Precision, tuple[str, str]] = {
    "fp32": ("fp32", ""),
    "fp16": ("fp16", "_fp16"),
    "int8": ("q8", "_quantized"),
    "int8+fp16": ("q8", "_quantized"),
    "int4": ("q4", "_q4"),
    "int4+fp16": ("q4f16", "_q4f16"),
}
_PRIVATE = {*REPORT_FILES, PREVIEWS_FILE, TUNED_FILE, MANIFEST_FILE}
_ORIGINS = ("name_or_path", "_file", "_path", "_dir")


class _InPackage(Container[str]):
    """The paths that a package may hold, whatever the plan of a killed command claims."""

    def __contains__(self, path: Any) -> bool:
        return not re.search(r"(^|/)[./]|[\\:]", path)


@quiet_libraries()
def write_package(
    folder: Path, output: Path, provider: str | None, allows_failed: bool, script: Path | None
) -> tuple[str, list[str]]:
    """Write the package. Return the model's verdict, and what else its publisher should know."""
    run = StoredRun.read(folder, provider)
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
    bundle = _checked_bundle(run, script)
    is_new = not os.path.lexists(output)
    if not (is_new or output.is_dir()):
        _require_empty(output)
    try:
        with replacing(output, _InPackage(), _STAGING) as replace:
            _require_empty(output)
            _fill(draft := output / _STAGING / "files", run, bundle, names, script)
            # Until the manifest is in place, nothing takes the folder for a package.
            files = sorted(
                filter(Path.is_file, draft.rglob("*")), key=lambda x: x.name == MANIFEST_FILE
            )
            replace({file.relative_to(draft).as_posix(): file for file in files})
    finally:
        with suppress(OSError):  # it holds the package
            if is_new:
                output.rmdir()
    code = bundle.manifest.code
    if not code or not code.hooks or script or code.is_shipped:
        return report.own_verdict, []
    hooks = [hook["name"] for hook in code.hooks.values()]
    note = f"Its users need {listing(hooks)}. To put that code in the package, pass --user-script."
    return report.own_verdict, [note]


def _require_empty(output: Path) -> None:
    if not output.is_dir() or any(not item.name.startswith(_STAGING) for item in output.iterdir()):
        raise PipelineError(
            f"output: {output} is not empty. Name a new folder, or remove this one."
        )


def _checked_bundle(run: StoredRun, script: Path | None) -> Bundle:
    """Return the run's bundle, without this machine's threads and the path of its script."""
    bundle = run.bundle(script, trusts_code=False)
    for doubt in UsersCode.of(bundle, script).doubts if script else ():
        raise PipelineError(f"--user-script: {doubt} It must be unchanged, and keep its name.")
    if code := bundle.manifest.code:
        recorded = PureWindowsPath(code.script or "")
        name = f"user_scripts/{recorded.name}" if code.is_shipped else recorded.name
        code = code.model_copy(update={"script": name or None})
    sessions = bundle.manifest.sessions.items()
    update = {
        "code": code,
        "processor_folder": "." if run.fits_processor else "preprocessing",
        "sessions": {name: x.model_copy(update={"threads": 0}) for name, x in sessions},
        "subfolders": (),
    }
    return Bundle(bundle.folder, bundle.manifest.model_copy(update=update), bundle.unsaved)


def _fill(
    folder: Path, run: StoredRun, bundle: Bundle, names: list[str], script: Path | None
) -> None:
    manifest = bundle.manifest
    (folder / _GRAPHS).mkdir(parents=True)
    dtype, ending = _FORMS[run.report.stages[-1].precision]
    graphs = {n: f"{Path(n).stem}{ending}.onnx" for n in names if n.endswith(".onnx")}
    models = {new: load_model(run.folder / old) for old, new in graphs.items()}
    large = {new: 1 for old, new in graphs.items() if f"{old}.data" in names}
    for name, model in models.items():
        # An exporter notes the source file of each node.
        ClearMetadataAndDocStringPass()(model)
        model.doc_string = None
        name_the_batch_axis(model)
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
    for name, text in bundle.unsaved.items():
        (folder / name).write_text(text, encoding="utf-8")
    suits_web = complete_the_processor(folder)
    if manifest.processor_folder != ".":
        _set_processor_aside(folder, folder / manifest.processor_folder)
    if script:
        shutil.copyfile(script, folder / script.name)
    paths = {Path(old).stem: f"{_GRAPHS}/{new}" for old, new in graphs.items()}
    text = manifest_text(manifest.model_copy(update={"graphs": paths}))
    (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")
    layout = Layout(_GRAPHS, graphs, dtype, requirements(list(models.values())), suits_web)
    code = manifest.code
    inputs = Preparation(
        run.report.recipe.get("data") or {},
        run.fits_processor,
        manifest.was_fed_arrays,
        code.script if code and not code.is_shipped else None,
        has_script=script is not None,
        is_slim=not (code or manifest.preprocessing.needs_transformers),
    )
    (folder / "README.md").write_text(model_card(run.report, layout, inputs), encoding="utf-8")


def _set_processor_aside(folder: Path, aside: Path) -> None:
    """Move the processor's files to where ``load`` finds them for a hook, and no library does."""
    items = [item for item in folder.iterdir() if item.name not in (_GRAPHS, GENAI_FILE)]
    (folder / GENAI_FILE).unlink(missing_ok=True)
    aside.mkdir()
    for item in items:
        item.rename(aside / item.name)
    for name in (name for name in _OF_THE_MODEL if (aside / name).is_file()):
        # timm keeps its preprocessing in the model's config.
        config = {k: x for k, x in read_json(aside / name).items() if k != "pretrained_cfg"}
        (folder / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _without_paths(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a config's entries without the paths that it and its parts were loaded from."""
    return {k: x for k, x in pairs if not (k.endswith(_ORIGINS) and _is_path(k, x))}


def _is_path(key: str, value: Any) -> bool:
    """Tell whether an entry is a path. A class named ``log_file`` has a number, and is not."""
    return isinstance(value, str) and ("name_or_path" in key or "/" in value or "\\" in value)
