"""The parts of the ``olive`` package that scripts import, for as long as a script is in use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.compat.handlers import Framework, ModelHandler, OnnxHandler, TorchHandler
from pipeline.compat.hooks import adapted
from pipeline.hooks.registry import hook_decorator
from pipeline.hooks.scripts import user_script
from pipeline.models.zoo import model_zoo
from pipeline.models.zoo.registry import ZooEntry

_shadowed_models: dict[str, ZooEntry | None] = {}


class _Registry:
    register_dataset = staticmethod(hook_decorator("dataset", adapted))
    register_pre_process = staticmethod(hook_decorator("pre_process", adapted))
    register_dataloader = staticmethod(hook_decorator("dataloader", adapted))
    register_post_process = staticmethod(hook_decorator("post_process", adapted))


class _Device(StrEnum):
    CPU = "cpu"
    GPU = "gpu"
    NPU = "npu"


class _OliveDataset:
    """Stands for Olive's datasets. With a label column, it gives ``(inputs, label)`` pairs."""

    def __init__(
        self, data: Any, label_col: str | None = None, max_samples: int | None = None, **_: Any
    ) -> None:
        self.data, self.label_col = data, label_col
        self.effective_len = min(len(data), len(data) if max_samples is None else max_samples)

    def __len__(self) -> int:
        return self.effective_len

    def __getitem__(self, index: int) -> Any:
        row = self.data[range(len(self))[index]]
        if self.label_col is None:
            return row
        inputs = dict(row)
        return inputs, inputs.pop(self.label_col)


class _UnlabelledDataset(_OliveDataset):
    def __init__(self, data: Any, max_samples: int | None = None, **options: Any) -> None:
        super().__init__(data, max_samples=max_samples, **options)


_HANDLERS = {
    "OliveModelHandler": ModelHandler,
    "ONNXModelHandler": OnnxHandler,
    "PyTorchModelHandler": TorchHandler,
}
_CONTENTS: dict[str, dict[str, Any]] = {
    "olive": {},
    "olive.constants": {"Framework": Framework},
    "olive.data": {},
    "olive.data.component": {},
    "olive.data.component.dataset": {
        "BaseDataset": _UnlabelledDataset,
        "ClassificationDataset": _OliveDataset,
    },
    "olive.data.registry": {"Registry": _Registry},
    "olive.hardware": {"Device": _Device},
    "olive.hardware.accelerator": {"Device": _Device},
    "olive.model": _HANDLERS,
    "olive.model.handler": _HANDLERS,
}


def _modules() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}
    for name, contents in _CONTENTS.items():
        modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(modules[name]).update(contents)
        parent, _, own_name = name.rpartition(".")
        if parent:
            setattr(modules[parent], own_name, modules[name])
    return modules


def _take_out_olive() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "olive"]
    return {name: sys.modules.pop(name) for name in names}


def lend_model(name: str, entry: ZooEntry) -> None:
    """Put a model in the zoo until the script's block ends."""
    _shadowed_models.setdefault(name, model_zoo.get(name))
    model_zoo[name] = entry


@contextmanager
def any_script(path: Path | None) -> Iterator[None]:
    """Run a script as ``user_script`` does, with the ``olive`` modules that it may import."""
    if path is None:
        with user_script(None):
            yield
        return
    real = _take_out_olive()
    sys.modules.update(_modules())
    try:
        with user_script(path):
            yield
    finally:
        _take_out_olive()
        sys.modules.update(real)
        while _shadowed_models:
            name, entry = _shadowed_models.popitem()
            del model_zoo[name]
            model_zoo.update({name: entry} if entry else {})
