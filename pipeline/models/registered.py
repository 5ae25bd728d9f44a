"""A model built by a zoo entry's factory."""

import hashlib
import inspect
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError
from pipeline.core.fingerprint import described, digest, source_digest
from pipeline.core.signature import Signature, TensorSpec
from pipeline.hooks.faults import user_code
from pipeline.models import images
from pipeline.models.architectures import infer_task, output_kind
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.pretrained import download
from pipeline.models.spec import ModelSpec, TorchModel, class_names, input_specs
from pipeline.models.structured import Tensors, embedding_rows, flatten
from pipeline.models.text import tokenizer_in_folder
from pipeline.models.zoo.registry import Untrained, ZooEntry
from pipeline.tasks import TASKS

_TORCH_STATE = {"_modules", "_parameters", "_buffers"}


class RegisteredModel(ModelSpec):
    def __init__(
        self, name: str, entry: ZooEntry, task: str | None, checkpoint: Checkpoint | None
    ) -> None:
        import torch

        self.name, self.task, self._entry = name, task, entry
        self.trained = checkpoint is not None or not isinstance(entry.model_fn, Untrained)
        # A fixed seed gives random weights the same values, and so the same key, on every run.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            with user_code(f"model_fn of {name!r}", entry.model_fn):
                module = entry.model_fn().eval()
            with user_code(f"data_gen_fn of {name!r}", entry.data_gen_fn):
                example = entry.data_gen_fn()
        if not isinstance(example, Mapping):
            raise PipelineError(f"data_gen_fn of {name!r} must return a dict of tensors")
        if checkpoint:
            checkpoint.load_into(module)
        if "attention_mask" in example and hasattr(module, "set_attn_implementation"):
            # With SDPA, PyTorch and ONNX Runtime disagree on a fully masked row.
            module.set_attn_implementation("eager")
        # Labels would become a required graph input and put the loss among the outputs.
        example = {key: value for key, value in example.items() if key != "labels"}
        tensors, by_name = flatten(example)
        parameters = _parameter_names(module, list(example))

        def arguments(inputs: Tensors) -> Tensors:
            return dict(zip(parameters, by_name(inputs).values(), strict=True))

        self._built = TorchModel(module, tensors, entry.output_transform_fn, arguments)
        self._embedding_rows = embedding_rows(module, example)

    def load(self) -> TorchModel:
        return self._built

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
            described({k: v for k, v in vars(part).items() if k not in _TORCH_STATE})
            for part in module.modules()
        ]
        shapes = {name: (t.dtype, t.shape) for name, t in self._built.example.items()}
        sources = sorted(map(source_digest, code))
        return digest([weights.hexdigest(), repr(module), settings, shapes, sources])

    def _read_signature(self) -> Signature:
        import torch

        model = self._built
        with user_code(f"model {self.name!r}", type(model.module).forward), torch.no_grad():
            scores = next(iter(model.call(model.example).values()))
        config = getattr(model.module, "config", None)
        inputs = self._with_real_lengths(input_specs(model.example, config, self._embedding_rows))
        width = scores.shape[1] if scores.ndim == 2 else None
        task = self.task or infer_task(inputs, width, type(model.module).__name__)
        return Signature(
            inputs=inputs,
            task=task,
            class_count=scores.shape[-1] if TASKS[task].is_per_token else width,
            class_names=class_names(getattr(config, "id2label", None)),
            first_output=output_kind(
                scores.shape[1:], scores.is_floating_point(), getattr(config, "problem_type", None)
            ),
        )

    def _with_real_lengths(self, inputs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        """An axis only looks like a length unless the module also runs with it shortened."""
        import torch

        shorter, fixed = dict(self._built.example), []
        for spec in inputs:
            if "sequence" in spec.shape:
                axis, tensor = spec.shape.index("sequence"), shorter[spec.name]
                shorter[spec.name] = tensor.narrow(axis, 0, tensor.shape[axis] - 1)
                spec = spec.model_copy(update={"shape": ("batch", *tensor.shape[1:])})
            fixed.append(spec)
        try:
            with torch.no_grad():
                self._built.call(shorter)
        except Exception:
            return tuple(fixed)
        return inputs

    @cached_property
    def _origin(self) -> Path | None:
        """The folder of the transformers model that this one was loaded from."""
        module, factory = self._built.module, self._entry.model_fn
        name = getattr(factory, "tokenizer", None) or getattr(module, "name_or_path", None)
        if name and not Path(name).is_dir():
            return download(name, with_weights=False)
        return Path(name) if name else None

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_in_folder(self._origin) if self._origin else None

    @cached_property
    def image_processor(self) -> images.ImageProcessor | None:
        module = self._built.module
        if config := getattr(module, "pretrained_cfg", None):
            return images.timm_processor(config)
        if type(module).__module__.startswith("torchvision."):
            side = next(iter(self._built.example.values())).shape[-1]
            return images.torchvision_processor(getattr(module, "image_transform", None), side)
        if isinstance(self._entry.model_fn, Untrained):
            from transformers import ViTImageProcessor

            return images.transformers_processor(ViTImageProcessor(), channels=3)
        return images.processor_in_folder(self._origin) if self._origin else None


def _parameter_names(module: Any, inputs: list[str]) -> list[str]:
    """Inputs that are not named after the parameters of ``forward`` go to them in order."""
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if takes_any or parameters.keys() & set(inputs) or len(parameters) < len(inputs):
        return inputs
    return list(parameters)[: len(inputs)]
