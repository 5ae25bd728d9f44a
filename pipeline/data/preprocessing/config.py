"""Everything that decides which samples a source gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.core.fingerprint import code_digest
from pipeline.core.signature import Signature
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.hook_results import LabelRule
from pipeline.data.sampling import Role
from pipeline.data.sources.source import Source
from pipeline.hooks.hook import Foreign, Hook

_LIBRARIES = ("datasets", "pillow", "numpy", "transformers", "timm", "torchvision")
_SELECTION_OPTIONS = {
    "seed",
    "image_column",
    "text_columns",
    "max_length",
    "label_column",
    "labels",
    "label_map",
    "label_offset",
    "skip_unreadable",
}

UNCHANGED = Hook("data.dataset", Foreign().mark(lambda rows: rows))
"""Hands the rows on as they are, as foreign hooks expect unless told otherwise."""


@dataclass(frozen=True)
class DataConfig:
    source: Source
    options: DataOptions
    model: Signature
    pre_process: Hook
    dataloader: Hook | None
    label_rule: LabelRule
    processor: Callable[[], Any]
    """Loads the model's image processor or tokenizer, which is slow."""
    processor_fingerprint: str
    replaces_recipe_source: bool
    shares_source: bool = True
    """Whether calibration and evaluation draw from the same source."""

    @property
    def early_loader(self) -> Hook | None:
        """A foreign dataloader may be what makes the model's inputs, so samples come after it."""
        return self.dataloader if self.dataloader and self.dataloader.foreign else None

    @property
    def maker(self) -> str:
        """What a faulty sample is put down to."""
        hook = self.early_loader or self.pre_process
        return str(hook if hook.place else self.source)

    def key(self, role: Role) -> dict[str, Any]:
        options, loader = self.options, self.early_loader
        return {
            "role": role,
            "source": [self.source.fingerprint, self.replaces_recipe_source, self.shares_source],
            "splits": [options.calibration.split, options.evaluation.split],
            "sizes": [options.calibration.size, role == "evaluation" and options.evaluation.size],
            "options": options.model_dump(include=_SELECTION_OPTIONS),
            "model": [self.model.model_dump(), self.processor_fingerprint],
            "hook": [self.pre_process.name, self.pre_process.fingerprint],
            "loader": loader and [loader.fingerprint, options.batch_size],
            "code": code_digest(*_LIBRARIES),
        }
