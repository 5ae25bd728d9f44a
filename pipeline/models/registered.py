"""A model built by a zoo entry's factory."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.fingerprint import digest, source_digest
from pipeline.models.images import (
    ImageProcessor,
    processor_in_folder,
    timm_processor,
    transformers_processor,
)
from pipeline.models.spec import ModelSpec, TorchModel, class_names, input_spec, named_outputs
from pipeline.registry import user_code
from pipeline.signature import Signature
from pipeline.zoo.registry import Untrained, ZooEntry


class RegisteredModel(ModelSpec):
    def __init__(self, name: str, entry: ZooEntry) -> None:
        self.name, self._entry = name, entry
        self.trained = not isinstance(entry.model_fn, Untrained)

    @cached_property
    def _built(self) -> TorchModel:
        import torch

        # A fixed seed gives random weights the same values, and so the same key, on every run.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            with user_code(f"model_fn of {self.name!r}", self._entry.model_fn):
                module = self._entry.model_fn().eval()
            with user_code(f"data_gen_fn of {self.name!r}", self._entry.data_gen_fn):
                example = self._entry.data_gen_fn()
        if not isinstance(example, Mapping) or not all(map(torch.is_tensor, example.values())):
            raise PipelineError(f"data_gen_fn of {self.name!r} must return a dict of tensors")
        # Labels would become a required graph input and put the loss among the outputs.
        example = {name: tensor for name, tensor in example.items() if name != "labels"}
        return TorchModel(module, example, self._entry.output_transform_fn)

    def load(self) -> TorchModel:
        return self._built

    @cached_property
    def _example_outputs(self) -> dict[str, Any]:
        import torch

        model = self._built
        with user_code(f"model {self.name!r}", type(model.module).forward), torch.no_grad():
            return named_outputs(model.output_transform(model.module(**model.example)))

    @cached_property
    def fingerprint(self) -> str:
        import torch

        module = self._built.module
        weights = hashlib.sha256()
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            weights.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            weights.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy())
        code: set[Any] = {*self._entry[:3], *(type(part).forward for part in module.modules())}
        # Plain attributes, such as a temperature or a config, change the graph as weights do.
        settings = [
            {k: v for k, v in vars(part).items() if isinstance(v, int | float | str | tuple)}
            for part in module.modules()
        ]
        configs = [getattr(module, name, None) for name in ("config", "pretrained_cfg")]
        shapes = {name: (t.dtype, t.shape) for name, t in self._built.example.items()}
        sources = sorted(map(source_digest, code))
        return digest([weights.hexdigest(), repr(module), settings, configs, shapes, sources])

    def _read_signature(self) -> Signature:
        scores = next(iter(self._example_outputs.values()))
        config = getattr(self._built.module, "config", None)
        return Signature(
            inputs=tuple(input_spec(name, tensor) for name, tensor in self._built.example.items()),
            class_count=scores.shape[1] if scores.ndim == 2 else None,
            class_names=class_names(getattr(config, "id2label", None)),
        )

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        module = self._built.module
        if config := getattr(module, "pretrained_cfg", None):
            return timm_processor(config)
        if not self.trained:
            from transformers import ViTImageProcessor

            return transformers_processor(ViTImageProcessor(), channels=3)
        if origin := getattr(module, "name_or_path", None):
            from transformers.utils import cached_file

            with suppress(OSError):
                config_file = cached_file(origin, "preprocessor_config.json")
                return processor_in_folder(Path(config_file).parent)
        return None
