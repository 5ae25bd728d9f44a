"""The ``processor`` that pre-process hooks get."""

from typing import Any

from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.models.spec import ModelSpec


class _Missing:
    """Fails only when it is used: many hooks and sources need no processor."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        raise PipelineError(self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise PipelineError(self._message)


def load_processor(model: ModelSpec, signature: Signature) -> Any:
    """A text model's tokenizer, or a function from one image to the model's inputs."""
    is_text = "input_ids" in signature.names
    if is_text and model.tokenizer is not None:
        return model.tokenizer
    if not is_text and (process := model.image_processor):
        return lambda image: {signature.names[0]: process(image)}
    files = "tokenizer files" if is_text else "preprocessor_config.json"
    return _Missing(
        f"model: {model.name} has no preprocessing config. Put its {files} beside it, "
        "or name a hook in data.pre_process."
    )
