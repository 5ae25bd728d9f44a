"""Reading the files in a model's folder, with one message for whatever is wrong with them."""

from collections.abc import Iterator, Mapping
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


def weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in WEIGHT_PATTERNS for file in folder.glob(pattern))


def architecture(config: Mapping[str, Any]) -> str:
    """Return the name of the class that was saved, or an empty string."""
    return str(next(iter(config.get("architectures") or ()), ""))
