"""The tokenizer, image steps and feature extractor that a description of preprocessing builds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.preprocessing.specs import Preprocessing
from pipeline_runtime.signature import Signature


@dataclass(frozen=True)
class Processors:
    owner: str
    """The model's name, for messages."""
    tokenizer: Any = None
    images: Any = None
    audio: Any = None

    @classmethod
    def described(cls, owner: str, spec: Preprocessing, read: Callable[[str], str]) -> Self:
        """Build the processors, importing only what they need. ``read`` gives a file's text."""
        parts: dict[str, Any] = {}
        if spec.tokenizer:
            from pipeline_runtime.preprocessing.tokenizer import Tokenizer

            with failing_as(f"cannot read {spec.tokenizer.file} of {owner}"):
                parts["tokenizer"] = Tokenizer(spec.tokenizer, read(spec.tokenizer.file))
        if spec.images:
            from pipeline_runtime.preprocessing.images import ImageSteps

            parts["images"] = ImageSteps(spec.images)
        if spec.audio:
            from pipeline_runtime.preprocessing.features import AudioFeatures

            parts["audio"] = AudioFeatures(spec.audio)
        return cls(owner, **parts)

    def for_inputs(self, model: Signature, missing: str | None = None) -> Any:
        """Return a tokenizer, a feature extractor, or a function of one image.

        Where there is none, using the result is an error, whose message ``missing`` replaces.
        """
        if model.takes_text and self.tokenizer is not None:
            return self.tokenizer
        if not model.takes_text and (self.audio or self.images):
            return self.audio or (lambda image: {model.names[0]: self.images(image)})
        files = "tokenizer files" if model.takes_text else "preprocessor_config.json"
        return _MissingProcessor(
            missing
            or f"model: {self.owner} has no preprocessing config. Put its {files} beside it, "
            "or name a hook in data.pre_process."
        )

    def decode(self, tokens: Sequence[int], is_raw: bool = False) -> str:
        """Return the text of the tokens. A raw text keeps its special tokens and all its spaces."""
        if (tokenizer := self.tokenizer) is None:
            raise PipelineError(f"model: {self.owner} has no tokenizer files. Put them beside it.")
        if is_raw:
            return str(tokenizer.decode([*tokens], clean_up_tokenization_spaces=False))
        # M2M100's tokenizer does not always count its languages among the special tokens.
        languages = getattr(tokenizer, "id_to_lang_token", {})
        words = [token for token in tokens if token not in languages]
        return str(tokenizer.decode(words, skip_special_tokens=True))


class _MissingProcessor:
    """Fails only when it is used: many hooks and sources need no processor."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        raise PipelineError(self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise PipelineError(self._message)
