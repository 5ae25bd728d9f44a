"""Finding the model that a recipe names."""

from pathlib import Path

from pipeline.core.progress import step
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.hub import download
from pipeline.models.pretrained import PretrainedModel
from pipeline.models.registered import RegisteredModel
from pipeline.models.sentence import SentenceFolder
from pipeline.models.spec import ModelSpec
from pipeline.models.static_embeddings import StaticEmbeddings
from pipeline.models.vision import assumptions, torchvision_entry
from pipeline.models.zoo import model_zoo
from pipeline.models.zoo.registry import Pretrained
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError, nearest

_TORCHVISION = "torchvision/"


def find_model(
    name: str,
    task: str | None = None,
    checkpoint: Checkpoint | None = None,
    trusts_code: bool = False,
) -> ModelSpec:
    """Find a model by its zoo name, its hub id, or the absolute path of a folder or ONNX file."""
    if task:
        TASKS.find(task, "task")
    path, entry = Path(name), model_zoo.get(name)
    declared = (
        entry.model_fn if entry and isinstance(entry.model_fn, Pretrained) else Pretrained(name)
    )

    def in_folder(folder: Path) -> ModelSpec:
        sentence = SentenceFolder.read(folder)
        if sentence and sentence.first.kind == "StaticEmbedding":
            return StaticEmbeddings(name, sentence, task, checkpoint, trusts_code)
        return PretrainedModel(name, folder, task, checkpoint, declared, trusts_code)

    if path.is_absolute():
        if file := _onnx_file(path, checkpoint):
            from pipeline.models.onnx_file import OnnxModel

            return OnnxModel(file, task, trusts_code)
        return in_folder(path)
    if entry is None and name.startswith(_TORCHVISION):
        entry = torchvision_entry(name.removeprefix(_TORCHVISION), checkpoint)
        model = RegisteredModel(name, entry, task, checkpoint)
        model.warnings = assumptions(model.module)
        return model
    if entry and not isinstance(entry.model_fn, Pretrained):
        return RegisteredModel(name, entry, task, checkpoint)
    hub_id = declared.hub_id
    try:
        with step(f"Finding {hub_id}"):
            folder = download(hub_id, checkpoint is None, declared.revision, trusts_code)
    except OSError as error:
        match = name == hub_id and nearest(name, model_zoo)
        kind = f"is {hub_id!r}" if name != hub_id else "is not a zoo name or a local path"
        raise PipelineError(
            f"model: {name!r} {kind}, and the hub did not serve it ({error})."
            + (f" Did you mean {match!r}?" if match else "")
        ) from error
    return in_folder(folder)


def _onnx_file(path: Path, checkpoint: Checkpoint | None) -> Path | None:
    """Return the ONNX file at this path, or ``None`` for a folder with a PyTorch model."""
    if not path.exists():
        raise PipelineError(f"model: {path} does not exist")
    if path.is_dir():
        has_weights = any(file.suffix in (".safetensors", ".bin") for file in path.iterdir())
        is_exported = (path / "model.onnx").is_file() and not (checkpoint or has_weights)
        return path / "model.onnx" if is_exported else None
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".safetensors"):
        raise PipelineError(
            f"model: {path} is a checkpoint, not a model. Name the model's folder, hub id or zoo "
            "name in model, and this file in weights."
        )
    if checkpoint:
        raise PipelineError("weights: an ONNX file holds its own weights")
    return path
