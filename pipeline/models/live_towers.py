"""A CLIP or SigLIP that the caller holds in memory, whose towers say what they take."""

from typing import Any

from pipeline.core.fingerprint import digest, unkeyed
from pipeline.models.live import LiveModel
from pipeline.models.spec import TorchModel, input_specs
from pipeline.models.towers import has_towers, with_towers
from pipeline.tasks import TASKS
from pipeline.tasks.two_towers import TWO_TOWERS
from pipeline_runtime.signature import Signature


def is_taken_apart(module: Any, task: str | None) -> bool:
    """Tell whether a module is run as two towers. One with a ``forward`` of its own is not."""
    is_plain = type(module).forward.__module__.startswith("transformers.")
    is_asked = TASKS.find(task, "task").runner == "two_towers" if task else is_plain
    return is_asked and has_towers(module)


class LiveTowers(LiveModel):
    def __init__(self, module: Any, task: str | None, trusts_code: bool) -> None:
        import torch

        super().__init__(module, task or TWO_TOWERS, trusts_code)
        self.config = module.config
        example = TASKS[TWO_TOWERS].modality.example(self, torch.Generator().manual_seed(0))
        self._built = TorchModel(module, example)

    def takes(self, name: str) -> bool:
        return name in self._built.example

    def _recipe(self) -> Any:
        return unkeyed(digest(self.task))

    def _read_signature(self) -> Signature:
        inputs = input_specs(self._built.example, self.config)
        return with_towers(Signature(inputs=inputs, task=str(self.task)), self)
