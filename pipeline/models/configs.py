"""Reading the files in a model's folder, with one message for whatever is wrong with them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.core.cache import read_json
from pipeline_runtime.errors import PipelineError, summary

WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
ONLY_FOR_TRAINING = ("num_batches_tracked", "masked_spec_embed")
"""The ends of keys that a checkpoint may lack."""


def untrusted(what: str) -> PipelineError:
    return PipelineError(
        f"model: {what} needs Python code of its own, which would run with your rights. "
        "If you have read it, set trust_remote_code: true."
    )


@contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        if isinstance(error, ValueError) and "trust_remote_code" in str(error):
            raise untrusted(what) from error
        raise PipelineError(f"model: cannot load {what}: {summary(error)}") from error


def read_config(file: Path) -> dict[str, Any]:
    """Read a JSON config, or return an empty one if there is no such file."""
    with loading(str(file)):
        return {**read_json(file)} if file.is_file() else {}


def mask_settings(files: Iterable[Path]) -> dict[str, Any]:
    """Return the signature's fields on how the model's configs have its masks read."""
    found: dict[str, Any] = {}
    for file in files:
        if file.name in ("config.json", "preprocessor_config.json", "processor_config.json"):
            found |= (config := read_config(file)) | config.get("image_processor", {})
    return {
        # The second is the name that the published SegFormers have.
        "reduces_labels": bool(found.get("do_reduce_labels", found.get("reduce_labels"))),
        "ignore_index": found.get("semantic_loss_ignore_index"),
    }


def weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in WEIGHT_PATTERNS for file in folder.glob(pattern))


def architecture(config: Mapping[str, Any]) -> str:
    """Return the name of the class that was saved, or an empty string."""
    return str(next(iter(config.get("architectures") or ()), ""))
