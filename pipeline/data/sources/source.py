"""Where rows come from. Finding a source is cheap; its splits open only on a cache miss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub.errors import HfHubHTTPError

from pipeline.data.sampling import PREFERRED_SPLITS, Subset
from pipeline.data.sources.splits import DatasetSplit, SequenceSplit, Split, StreamSplit
from pipeline.hooks.hook import Hook
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import OutputKind, Signature

Splits = Mapping[str, Split]

_ADVICE = {
    401: "Check the name. For a private or gated dataset, run `hf auth login` or set HF_TOKEN",
    403: "Ask for access on its page, check that your token and any proxy or mirror allow "
    "datasets, or name a local copy",
    404: "Check the name and data.revision. For a private dataset, run `hf auth login`",
}


class MissingSourceError(PipelineError):
    """The source that a recipe names was not found."""


class UnreachableError(MissingSourceError):
    """The hub cannot be reached, which is the only fault that a fallback covers."""


@dataclass(frozen=True)
class Source:
    name: str
    fingerprint: Any
    open: Callable[[Path], Splits]
    """Takes a scratch folder that lasts as long as the splits are in use."""
    hook: Hook | None = None
    """The dataset hook that gave the rows."""
    is_pre_processed: bool = False
    usual_splits: Mapping[Subset, tuple[str, ...]] = field(default_factory=PREFERRED_SPLITS.copy)
    corpus: "Source | None" = None
    """The same files as queries and documents, if they are a BEIR folder."""
    captioned: "Source | None" = None
    """The same files as images with a text each, if they are images with tables beside them."""
    holds_inputs: bool = False
    """Whether the rows are the model's inputs already, so that no pre-process hook applies."""
    output_kind: Callable[[Signature], OutputKind] | None = None
    """Infers what the model's first output is from the labels, if the source can."""

    def __str__(self) -> str:
        return str(self.hook or self.name)


def hub_refusal(error: BaseException | None) -> str | None:
    """Explain the hub's answer and what to do about it, if one is behind the error."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__ or error.__context__
    if not isinstance(error, HfHubHTTPError):
        return None
    status = error.response.status_code
    advice = _ADVICE.get(status, "Try again later, or name a local copy")
    return f"the hub refused it with HTTP {status}. {advice}"


def as_splits(loaded: Any) -> Splits:
    parts = loaded if isinstance(loaded, Mapping) else {"all": loaded}
    return {str(name): _as_split(rows) for name, rows in parts.items()}


def _as_split(rows: Any) -> Split:
    if isinstance(rows, datasets.Dataset):
        return DatasetSplit(rows)
    if isinstance(rows, datasets.IterableDataset):
        return StreamSplit(rows)
    return SequenceSplit(rows)
