"""Everything that decides which samples a source gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.core.signature import Signature
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.hook_results import LabelRule
from pipeline.data.sources.source import Source
from pipeline.hooks.hook import Hook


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
