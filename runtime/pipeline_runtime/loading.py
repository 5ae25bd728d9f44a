"""Opening a finished model."""

import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

from pipeline_runtime.adapter import Adapter
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.manifest import MANIFEST_FILE, UNFINISHED_PLAN, UNFIT, Bundle, read_bundle
from pipeline_runtime.messages import clean_errors
from pipeline_runtime.model import Model
from pipeline_runtime.paths import from_home
from pipeline_runtime.predictors import predictor_of

_FULL_PACKAGE = "pipeline-onnx"


def load(
    folder: str | os.PathLike[str],
    *,
    provider: str | None = None,
    threads: int | None = None,
    user_script: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Open an output folder or a package, by default with the provider that it was measured on.

    A folder never runs code by itself. Name the ``user_script`` that has the run's hooks, if any.
    """
    path, script = from_home(folder), from_home(user_script).resolve() if user_script else None
    with clean_errors():
        bundle = read_bundle(path, provider) or _migrated(path, provider, script, trust_remote_code)
        settings = bundle.manifest.settings(provider, threads)
        adapter = _adapter(bundle, script, trust_remote_code)
        # A damaged tokenizer is reported now, and not as a fault of the first input.
        _ = adapter.processors
        model = _kind_of(bundle)(bundle, adapter, settings)
    if reason := UNFIT.get(bundle.manifest.standing):
        warnings.warn(f"The model in {bundle.folder} {reason}.", stacklevel=2)
    for doubt in adapter.doubts:
        warnings.warn(doubt, stacklevel=2)
    return model


def _kind_of(bundle: Bundle) -> type[Model]:
    if not bundle.manifest.signature.towers:
        return Model
    from pipeline_runtime.towers.model import TwoTowerModel

    return TwoTowerModel


def _migrated(folder: Path, provider: str | None, script: Path | None, trusts_code: bool) -> Bundle:
    signs = MANIFEST_FILE, "report.json", Path(UNFINISHED_PLAN).parent
    if not any((folder / name).exists() for name in signs):
        raise PipelineError(
            f"{folder} holds no {MANIFEST_FILE} or report.json. Name an output folder or a package."
        )
    need = f"{folder} is from an earlier release, or from a run that was stopped"
    advice = " There, `pipeline package` makes a folder of it that runs here."
    return _from_pipeline("stored", need, advice).migrated(folder, provider, script, trusts_code)


def _adapter(bundle: Bundle, script: Path | None, trusts_code: bool) -> Adapter:
    manifest = bundle.manifest
    if code := manifest.code:
        names = [hook.get("name") for hook in code.hooks.values()] or [manifest.signature.task]
        need = f"{bundle.folder} was judged with a user's code, {listing(names)}"
    elif manifest.preprocessing.needs_transformers:
        need = f"the processor in {bundle.folder} needs transformers"
    else:
        return Adapter(bundle, predictor_of(manifest.signature.task))
    return _from_pipeline("hooked", need).HookedAdapter(bundle, script, trusts_code)


def _from_pipeline(module: str, need: str, advice: str = "") -> Any:
    """Import a module of the full package, if installed: ``pipeline`` could be anyone's module."""
    from importlib.metadata import distributions

    if not any(distributions(name=_FULL_PACKAGE)):
        raise PipelineError(
            f"{need}. To run it, install {_FULL_PACKAGE} in place of the runtime.{advice}"
        )
    return import_module(f"pipeline.serve.{module}")
