"""What the rest of the pipeline needs to know about a model, wherever it came from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.fingerprint import code_digest, content_digest
from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.audio import extractor_in_folder
from pipeline.models.configs import mask_settings, read_config
from pipeline.models.describing import Description, describe
from pipeline.models.images import ImageProcessor, processor_in_folder
from pipeline.models.structured import Tensors, named_tensors
from pipeline.models.text import tokenizer_in_folder
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline_runtime.batching import jagged_pairs
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.preprocessing.processors import Processors
from pipeline_runtime.signature import Signature, TensorSpec

COMPANION_FILES = (
    *("config.json", "preprocessor_config.json", "processor_config.json"),
    *("generation_config.json", "chat_template.jinja"),
    *TOKENIZER_FILES,
)
TORCH_LIBRARIES = (
    *("torch", "torchvision", "transformers", "timm"),
    *("optimum", "peft", "sentence-transformers"),
)


@dataclass(frozen=True)
class TorchModel:
    module: Any
    example: Tensors
    """The graph's inputs for one call."""
    output_transform: Callable[[Any], Any] = lambda output: output
    arguments: Callable[[Tensors], Tensors] = lambda tensors: tensors
    """Turns the graph's inputs into the module's keyword arguments."""
    generator: Any = None
    """The transformers model that generates. If it has an encoder, that is the ``module``."""

    def call(self, tensors: Tensors) -> Tensors:
        """Run the module, and return its tensors under the names that the ONNX outputs get."""
        output = self.output_transform(self.module(**self.arguments(tensors)))
        if not (results := named_tensors(output, tensors)):
            raise PipelineError("the model returned no tensor; check its output_transform_fn")
        return results


class ModelSpec(ABC):
    name: str
    task: str | None = None
    """The task that the recipe names. The signature has the inferred one."""
    folder: Path | None = None
    """Where the model's Hugging Face config and processor files are, if it has any."""
    is_pytorch = True
    loads_anew = False
    """Whether each ``load`` reads the weights from their files again."""
    trained = True
    trusts_code = False
    """Whether the Python files in its folder may run."""
    warnings: tuple[str, ...] = ()
    """What had to be assumed to build it."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the weights, and of the code and config that give them meaning."""

    @abstractmethod
    def _read_signature(self) -> Signature: ...

    @abstractmethod
    def load(self) -> TorchModel | Path:
        """Return the PyTorch model, or the path of the user's ONNX file."""

    def uncached_signature(self) -> Signature:
        signature = self._read_signature()
        if symbols := (task := TASKS[signature.task]).symbols(self):
            vocabulary = {"class_names": symbols, "class_count": len(symbols)}
            signature = signature.model_copy(update=vocabulary)
        if signature.map_shape or task.label_rule.dense:
            signature = signature.model_copy(update=mask_settings(self.companion_files))
        return task.complete(signature)

    def signature(self, cache: Cache) -> Signature:
        """Return the signature, cached so that a repeated run never imports torch."""

        def build(folder: Path) -> None:
            text = self.uncached_signature().model_dump_json()
            (folder / "signature.json").write_bytes(text.encode())

        named = self.task and TASKS[self.task].fingerprint
        key = [self.fingerprint, named, sorted(TASKS), code_digest(*TORCH_LIBRARIES)]
        entry = cache.entry("signature", key, build)
        return Signature.model_validate_json((entry / "signature.json").read_bytes())

    @property
    def float32_bytes(self) -> int:
        """The size of the weights, or 0 if only loading them would tell."""
        return 0

    @property
    def companion_files(self) -> list[Path]:
        paths = [self.folder / name for name in COMPANION_FILES] if self.folder else []
        return [path for path in paths if path.is_file()]

    def output_files(self, cache: Cache) -> dict[str, str | Path]:
        """Return the files that go beside the model: for each path, a text or a file to copy."""
        return {file.name: file for file in self.companion_files}

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        return processor_in_folder(self.folder, self.trusts_code) if self.folder else None

    @cached_property
    def audio_processor(self) -> Any:
        return extractor_in_folder(self.folder, self.trusts_code) if self.folder else None

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_in_folder(self.folder, self.trusts_code) if self.folder else None

    @property
    def longest_text(self) -> int | None:
        """The most tokens that the model is said to take, which may be more than a run gives it."""
        config = read_config(self.folder / "config.json") if self.folder else {}
        limit = getattr(self.tokenizer, "position_limit", None)
        limit = limit or config.get("max_position_embeddings")
        return limit if isinstance(limit, int) and limit > 0 else None

    def library_processors(self, signature: Signature, task: Task | None = None) -> Processors:
        """Return the library's own processors, for hooks. Load only those that the model uses."""
        is_text, task = signature.takes_text, task or TASKS[signature.task]
        tokenizer = self.tokenizer if is_text or task.decodes_tokens or signature.towers else None
        if tokenizer is not None and (length := signature.longest_text):
            tokenizer.model_max_length = length
            if signature.towers:
                tokenizer.position_limit = length
        audio = None if is_text else self.audio_processor
        images = None if is_text or audio else self.image_processor
        return Processors(self.name, tokenizer, images, audio)

    def uncached_description(self, signature: Signature) -> Description:
        return describe(self.library_processors(signature), TASKS[signature.task].decodes_tokens)

    def description(self, signature: Signature, cache: Cache) -> Description:
        """Describe the preprocessing, cached so that a repeated run never imports transformers."""

        def build(folder: Path) -> None:
            (folder / "description.json").write_text(
                self.uncached_description(signature).model_dump_json(), "utf-8"
            )

        # The tokenizer takes its length and its language from the rules of generation.
        uses = [signature.takes_text, TASKS[signature.task].fingerprint, signature.generation]
        own = [self.fingerprint, self.preprocessing_fingerprint]
        key = [own, uses, code_digest(*TORCH_LIBRARIES, "tokenizers")]
        entry = cache.entry("preprocessing", key, build, quiet=True)
        return Description.model_validate_json((entry / "description.json").read_bytes())

    def processors(self, signature: Signature, cache: Cache) -> Processors:
        """Return the processors that the finished model will have, which the run uses too."""
        found = self.description(signature, cache)
        if found.spec.needs_transformers:
            return self.library_processors(signature)
        return Processors.described(self.name, found.spec, found.files.__getitem__)

    @property
    def preprocessing_fingerprint(self) -> str:
        if not self.folder:
            return self.fingerprint
        code = sorted(self.folder.glob("*.py")) if self.trusts_code else []
        return content_digest([*self.companion_files, *code])


def input_specs(
    example: Tensors, config: Any, embedding_rows: Mapping[str, tuple[int, ...]] | None = None
) -> tuple[TensorSpec, ...]:
    """Return the example's specs, with a dynamic batch axis and dynamic sequence lengths."""
    jagged, specs = jagged_pairs(example), []
    for name, tensor in example.items():
        array = tensor.detach().numpy()
        shape: list[int | str] = ["batch", *array.shape[1:]]
        facts: dict[str, Any] = {"id_limits": (embedding_rows or {}).get(name, ())}
        if name in jagged or name in jagged.values():
            shape = [f"{name}_count"] if name in jagged else [len(array), "batch"]
        elif array.dtype.kind == "i" and array.ndim > 1:
            shape[-1] = "sequence"
        elif array.ndim == 3:
            shape[1] = "sequence"
        if name == "input_ids" and hasattr(config, "vocab_size"):
            facts = {"padding": config.pad_token_id or 0, "id_limits": (config.vocab_size,)}
        specs.append(TensorSpec(name=name, dtype=str(array.dtype), shape=tuple(shape), **facts))
    return tuple(specs)


def class_names(id2label: dict[Any, str] | None) -> tuple[str, ...] | None:
    """Return the names in class order, or ``None`` for the placeholders of an unnamed head."""
    names = [str(name) for _, name in sorted((int(k), v) for k, v in (id2label or {}).items())]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else tuple(names)
