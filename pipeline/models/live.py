"""A module that the caller holds in memory."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.core.fingerprint import digest, unkeyed
from pipeline.core.run_scope import at_end, scratch_folder
from pipeline.core.seeding import random_state
from pipeline.core.verbosity import quiet_streams
from pipeline.data.sources.fields import Fields
from pipeline.models.borrowing import borrow, name_of, plain
from pipeline.models.calling import Call, run
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.pretrained import download
from pipeline.models.registered import ModuleModel, use_eager_attention
from pipeline.models.spec import COMPANION_FILES, TorchModel
from pipeline.models.structured import Tensors
from pipeline_runtime.batching import Arrays, can_join, join
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.modalities.audio import noise
from pipeline_runtime.preprocessing.sound import Recording
from pipeline_runtime.signature import TensorSpec


def ready_to_export(module: Any, checkpoint: Checkpoint | None) -> Any:
    """Borrow the module until the run ends, and return it in float32 without its wrappers."""
    import torch

    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise PipelineError(
            "model: TorchScript cannot be exported. Pass the module that it was made from."
        )
    at_end(random_state())
    with failing_as(f"model: cannot read the weights of {name_of(module)}"):
        borrow(module, copy_weights=True, dtype=torch.float32)
        module = plain(module)
    if checkpoint:
        checkpoint.load_into(module)
    return module


def writes_from_images(module: Any) -> bool:
    """Tell whether a module generates a text for an image, of which ``forward`` shows nothing.

    Refuse a module that only holds such a model, since its ``forward`` is all that is known of it.
    """
    for name, part in module.named_modules():
        if not (hasattr(part, "can_generate") and part.can_generate()):
            continue
        reads_images = part.config.is_encoder_decoder and "image" in part.input_modalities
        if not (reads_images or part.main_input_name == "pixel_values"):
            continue
        if part is module:
            return True
        raise PipelineError(
            f"model: {name_of(module)} holds a model that generates text. Pass its .{name}, or "
            "set task to 'tensors' to export forward alone, which generates nothing."
        )
    return False


def saved_folder(module: Any, may_generate: bool) -> Path | None:
    """Save a model that generates, or one of sentence-transformers, and return its folder.

    Only a folder says how such a model prepares texts and generates. For any other, return
    ``None``.
    """
    generates = may_generate and hasattr(module, "can_generate") and module.can_generate()
    if not (generates or hasattr(module, "model_card_data")):
        return None
    with failing_as(f"model: cannot save {name_of(module)}"), quiet_streams():
        if generates:
            module.save_pretrained(folder := _with_files_of(_origin_of(module)))
        else:
            module.save(str(folder := scratch_folder()), create_model_card=False)
    return folder


def _with_files_of(origin: Path | None) -> Path:
    folder = scratch_folder()
    for name in COMPANION_FILES if origin else ():
        with suppress(FileNotFoundError):
            shutil.copyfile(Path(str(origin), name), folder / name)
    return folder


def _origin_of(module: Any) -> Path | None:
    name = getattr(module, "name_or_path", None)
    if name and Path(name).is_dir():
        return Path(name)
    # A loader's tensors need none of its files.
    with suppress(OSError, ValueError):
        return download(name, with_weights=False) if name else None
    return None


@dataclass(frozen=True, kw_only=True)
class _Called(TorchModel):
    how: Call

    def call(self, tensors: Tensors) -> Tensors:
        return self.how(self.module, tensors)


class LiveModel(ModuleModel):
    """Wraps a module in memory. Its processors are known at once, and all else after ``learn``."""

    def __init__(self, module: Any, task: str | None, trusts_code: bool) -> None:
        self.name, self.task, self.module = name_of(module), task, module
        self.trusts_code = trusts_code
        self._varying: dict[str, list[int]] = {}
        if hasattr(getattr(module, "config", None), "save_pretrained"):
            self.folder = _with_files_of(self._origin)
            config = deepcopy(module.config)
            config.update({"architectures": [self.name], "dtype": "float32"})
            config.save_pretrained(self.folder)

    def learn(self, call: Call, rows: Sequence[Fields], more: Sequence[Fields] = ()) -> None:
        """Take an example from ``rows``, and free the axes that vary among all the samples."""
        import torch

        names = list(call.layout.inputs)
        shapes = [[row[name].shape for name in names] for row in chain(rows, more)]
        for name, sizes in zip(names, zip(*shapes, strict=True), strict=True):
            if len(set(map(len, sizes))) > 1:
                raise PipelineError(f"data: the samples of {name!r} differ in their number of axes")
            self._varying[name] = (np.ptp(np.array(sizes), axis=0).nonzero()[0] + 1).tolist()
        longest = rows[max(range(len(rows)), key=lambda index: shapes[index])]
        first, other = ({name: row[name][None] for name in names} for row in (longest, rows[0]))
        example: Arrays = join([first, other]) if can_join(first, other) else first
        use_eager_attention(self.module, names)
        tensors = {name: torch.tensor(array) for name, array in example.items()}
        self._built = _Called(self.module, tensors, how=call)
        self._call = call

    def sample_to_try(self, raw: Fields, seconds: int = 1) -> Fields:
        """Return what the model's processor makes of a made-up text, picture or recording."""
        if any(isinstance(cell, Recording) for cell in raw.values()):
            if self.audio_processor:
                return {name: x[0] for name, x in noise(self.audio_processor, seconds).items()}
        elif any(isinstance(cell, Image.Image) for cell in raw.values()):
            if process := self.image_processor:
                # Both sides differ between two tries, in case the processor keeps proportions.
                return {"0": process(Image.new("RGB", (320, 256) if seconds == 1 else (256, 320)))}
        elif self.tokenizer is not None:
            return dict(self.tokenizer("a b c d e f g h i j k l m n", truncation=True))
        raise PipelineError(
            f"data: {self.name} does not say how a text, an image or audio becomes its inputs. "
            "Pass a DataLoader or a Dataset that gives tensors, or an .npz file."
        )

    def _recipe(self) -> Any:
        """Return an unkeyed digest: the module may use anything in the caller's process."""
        with failing_as(f"model: {self.name} does not run on its longest sample"):
            run(self.module, self._call, self._built.example)
        return unkeyed(digest([self._call.form, self._varying, self.task]))

    def _input_specs(self) -> tuple[TensorSpec, ...]:
        specs = []
        for spec in super()._input_specs():
            if axes := self._varying[spec.name]:
                shape = ["batch", *self._built.example[spec.name].shape[1:]]
                for axis in axes:
                    shape[axis] = "sequence" if len(axes) == 1 else f"{spec.name}_{axis}"
                spec = spec.model_copy(update={"shape": tuple(shape)})
            specs.append(spec)
        return tuple(specs)

    @property
    def _class_name(self) -> str:
        """Return the nearest transformers class, since only those names say what a model is for."""
        kinds = (k for k in type(self.module).__mro__ if k.__module__.startswith("transformers."))
        name = next((kind.__name__ for kind in kinds), "")
        return "" if name.endswith("PreTrainedModel") else name

    def _find_origin(self) -> Path | None:
        return _origin_of(self.module)
