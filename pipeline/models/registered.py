"""A model that exists as a module, such as one that a zoo entry's factory builds."""

import hashlib
import inspect
from abc import abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.fingerprint import described, digest, unkeyed
from pipeline.core.run_scope import at_end
from pipeline.core.seeding import random_state, seeded
from pipeline.hooks.faults import user_code
from pipeline.hooks.scripts import model_code_digest
from pipeline.modalities.frames import with_free_sides
from pipeline.models import images, vision
from pipeline.models.architectures import infer_task, map_facts, output_kind
from pipeline.models.audio import extractor_in_folder
from pipeline.models.borrowing import borrow
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.pretrained import download
from pipeline.models.sentence.drop_in import as_text
from pipeline.models.spec import COMPANION_FILES, ModelSpec, TorchModel, class_names, input_specs
from pipeline.models.structured import Tensors, embedding_rows, flatten
from pipeline.models.text import tokenizer_in_folder
from pipeline.models.zoo.registry import Untrained, ZooEntry
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature, TensorSpec

_USUAL_SIDE = 224


def _relates_samples(model: TorchModel) -> bool:
    """Tell whether the first output has a column for each sample, as CLIP's similarities do."""
    import torch

    with suppress(Exception):  # its code may hold the batch size
        doubled = model.call({name: torch.cat([x, x]) for name, x in model.example.items()})
        rows, columns = next(iter(doubled.values())).shape
        return bool(rows == columns)
    return False


class ModuleModel(ModelSpec):
    module: Any
    _built: TorchModel
    _has_own_example = False
    """Whether its example is made up, and so says nothing of the sizes that it is given."""
    _embedding_rows: Mapping[str, tuple[int, ...]] | None = None

    @abstractmethod
    def _recipe(self) -> Any:
        """Return what shapes the graph, besides the module."""

    @abstractmethod
    def _find_origin(self) -> Path | None:
        """Return the folder of the transformers model that this one was loaded from."""

    @cached_property
    def _origin(self) -> Path | None:
        return self._find_origin()

    @property
    def _class_name(self) -> str:
        return type(self.module).__name__

    @property
    def _image_side(self) -> int:
        return _USUAL_SIDE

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
        code = {type(part).forward for part in module.modules()}
        shapes = {name: (t.dtype, t.shape) for name, t in self._built.example.items()}
        sources = sorted(map(model_code_digest, code))
        content = [weights.hexdigest(), repr(module), [*map(_attributes, module.modules())]]
        return digest([*content, shapes, sources, self._recipe()])

    def _read_signature(self) -> Signature:
        import torch

        model = self._built
        with user_code(f"model {self.name!r}", type(model.module).forward), torch.no_grad():
            scores = next(iter(model.call(model.example).values()))
            shape: tuple[Any, ...] = tuple(scores.shape)
            if len(shape) == 2 and shape[0] == shape[1] and _relates_samples(model):
                shape = "batch", "batch"
        config = getattr(model.module, "config", None)
        inputs = self._input_specs()
        task = self.task or vision.task_of(self.module)
        task = task or infer_task(inputs, shape, self._class_name, self)
        return Signature(
            inputs=inputs,
            task=task,
            class_count=TASKS[task].class_count(shape),
            class_names=class_names(getattr(config, "id2label", None)),
            first_output=output_kind(
                shape[1:], scores.is_floating_point(), getattr(config, "problem_type", None)
            ),
            **map_facts(inputs, shape, scores.is_floating_point()),
        )

    def _input_specs(self) -> tuple[TensorSpec, ...]:
        """Return the input specs. Lengths stay dynamic only if the module runs on shorter ones."""
        import torch

        config = getattr(self.module, "config", None)
        inputs = input_specs(self._built.example, config, self._embedding_rows)
        if vision.task_of(self.module) and self._has_own_example:
            return with_free_sides(inputs)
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
    def audio_processor(self) -> Any:
        return extractor_in_folder(self._origin) if self._origin else None

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_in_folder(self._origin) if self._origin else None

    @property
    def _timm_config(self) -> dict[str, Any] | None:
        if type(self.module).__module__.startswith("torchvision."):
            if vision.task_of(self.module):
                return None
            preset = getattr(self.module, "image_transform", None)
            return images.torchvision_config(preset, self._image_side)
        return getattr(self.module, "pretrained_cfg", None)

    @cached_property
    def image_processor(self) -> images.ImageProcessor | None:
        if vision.task_of(self.module):
            return vision.segmentation_steps()
        if config := self._timm_config:
            return images.timm_processor(config)
        return images.processor_in_folder(self._origin) if self._origin else None

    def output_files(self, cache: Cache) -> dict[str, str | Path]:
        """Return the model's preprocessing, in the files that a hub model would have."""
        if self.folder:
            return super().output_files(cache)
        if config := self._timm_config:
            own = {key: config[key] for key in images.TIMM_KEYS if key in config}
            return {"config.json": as_text({"pretrained_cfg": own})}
        paths: list[Path] = []
        # A run on arrays needs none of them, and so no hub.
        with suppress(OSError):
            paths += [self._origin / name for name in COMPANION_FILES] if self._origin else []
        files: dict[str, str | Path] = {path.name: path for path in paths if path.is_file()}
        if files and hasattr(getattr(self.module, "config", None), "to_json_string"):
            files["config.json"] = self.module.config.to_json_string()
        return files


class RegisteredModel(ModuleModel):
    _has_own_example = True

    def __init__(
        self, name: str, entry: ZooEntry, task: str | None, checkpoint: Checkpoint | None
    ) -> None:
        self.name, self.task, self._entry = name, task, entry
        self.trained = checkpoint is not None or not isinstance(entry.model_fn, Untrained)
        at_end(random_state())
        # A fixed seed gives random weights the same values, and so the same key, on every run.
        with seeded(0):
            with user_code(f"model_fn of {name!r}", entry.model_fn):
                module = self.module = entry.model_fn()
                # The factory may hand out a module that its owner goes on training.
                borrow(module, copy_weights=checkpoint is not None)
            with user_code(f"data_gen_fn of {name!r}", entry.data_gen_fn):
                example = entry.data_gen_fn()
        if not isinstance(example, Mapping):
            raise PipelineError(f"data_gen_fn of {name!r} must return a dict of tensors")
        if checkpoint:
            checkpoint.load_into(module)
        use_eager_attention(module, example)
        # Labels would become a required graph input and put the loss among the outputs.
        example = {key: value for key, value in example.items() if key != "labels"}
        tensors, by_name = flatten(example)
        parameters = _parameter_names(module, list(example))

        def arguments(inputs: Tensors) -> Tensors:
            return dict(zip(parameters, by_name(inputs).values(), strict=True))

        self._built = TorchModel(module, tensors, entry.output_transform_fn, arguments)
        self._embedding_rows = embedding_rows(module, example)

    def _recipe(self) -> Any:
        return [model_code_digest(function) for function in self._entry[:3]]

    @property
    def longest_text(self) -> int | None:
        """The most tokens that the model takes. A borrowed tokenizer's limit does not count."""
        if not getattr(self._entry.model_fn, "tokenizer", None):
            return super().longest_text
        return getattr(getattr(self.module, "config", None), "max_position_embeddings", None)

    def _find_origin(self) -> Path | None:
        factory = self._entry.model_fn
        name = getattr(factory, "tokenizer", None) or getattr(self.module, "name_or_path", None)
        if name and not Path(name).is_dir():
            return download(name, with_weights=False)
        return Path(name) if name else None

    @property
    def _image_side(self) -> int:
        return int(next(iter(self._built.example.values())).shape[-1])

    @cached_property
    def image_processor(self) -> images.ImageProcessor | None:
        own = super().image_processor
        if own is None and isinstance(self._entry.model_fn, Untrained):
            from transformers import ViTImageProcessor

            return images.transformers_processor(ViTImageProcessor(), channels=3)
        return own


def use_eager_attention(module: Any, inputs: Collection[str]) -> None:
    """Turn SDPA off, since with it PyTorch and ONNX Runtime disagree on a fully masked row."""
    for part in module.modules() if "attention_mask" in inputs else ():
        if hasattr(part, "set_attn_implementation"):
            part.set_attn_implementation("eager")


def _parameter_names(module: Any, inputs: list[str]) -> list[str]:
    """Return the parameter of ``forward`` for each input: by name, or else by position."""
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if takes_any or parameters.keys() & set(inputs) or len(parameters) < len(inputs):
        return inputs
    return list(parameters)[: len(inputs)]


def _attributes(module: Any) -> Any:
    """Describe a module's plain attributes, such as a temperature, which shape the graph too."""
    tensors = ("_modules", "_parameters", "_buffers")
    try:
        return described({name: x for name, x in vars(module).items() if name not in tensors})
    except (RuntimeError, TypeError):
        # A hook may have kept tensors that cannot be read, such as those of a trace.
        return unkeyed(digest(None))
