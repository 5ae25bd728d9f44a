"""Finding the model that a recipe names."""

import re
from pathlib import Path

from pipeline.errors import PipelineError, nearest, summary
from pipeline.models.pretrained import PretrainedModel, download
from pipeline.models.registered import RegisteredModel
from pipeline.models.spec import ModelSpec
from pipeline.progress import step
from pipeline.zoo import model_zoo
from pipeline.zoo.registry import Pretrained


def find_model(name: str) -> ModelSpec:
    """``name`` is a zoo name, a hub id, or the absolute path of a folder or an ONNX file."""
    path = Path(name)
    if path.is_absolute():
        return _local_model(path)
    if entry := model_zoo.get(name):
        if isinstance(entry.model_fn, Pretrained):
            return _hub_model(name, entry.model_fn.hub_id)
        return RegisteredModel(name, entry)
    return _hub_model(name, name)


def _local_model(path: Path) -> ModelSpec:
    from pipeline.models.onnx_file import OnnxModel

    if not path.exists():
        raise PipelineError(f"model: {path} does not exist")
    if path.is_file():
        return OnnxModel(path)
    has_weights = any(re.search(r"\.(safetensors|bin)$", file.name) for file in path.iterdir())
    if (path / "model.onnx").is_file() and not has_weights:
        return OnnxModel(path / "model.onnx")
    return PretrainedModel(str(path), path)


def _hub_model(name: str, hub_id: str) -> ModelSpec:
    try:
        with step(f"Finding {hub_id}"):
            folder = download(hub_id)
    except (OSError, ValueError) as error:
        match = name == hub_id and nearest(name, model_zoo)
        raise PipelineError(
            f"model: {hub_id!r} is not a zoo name or a local path, and the hub did not serve it "
            f"({summary(error)})." + (f" Did you mean {match!r}?" if match else "")
        ) from error
    return PretrainedModel(name, folder)
