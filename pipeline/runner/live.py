"""A module or a loader that the caller passed, in the place of a recipe's model or source."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.models.borrowing import name_of
from pipeline.recipe.load import Document, read_document
from pipeline_runtime.errors import PipelineError, kind_of


@dataclass(frozen=True)
class Live:
    module: Any = None
    data: Any = None


NOTHING_LIVE = Live()


def take_apart(
    recipe: Any, data: Any, settings: Mapping[str, Any]
) -> tuple[Live, Document, str | os.PathLike[str] | None]:
    """Separate a live module and loader from the request.

    Return them, with the recipe and the source in which a name stands for each.
    """
    loader = None if isinstance(data, str | os.PathLike) else data
    if loader is not None:
        _check_loader(loader)
        data = f"live {type(loader).__name__}"
    if isinstance(recipe, str | os.PathLike | Mapping):
        return Live(None, loader), read_document(recipe), data
    name = name_of(_checked_module(recipe))
    if data is None and not any(key in settings for key in ("data", "data.source", "data.dataset")):
        raise PipelineError(
            f"data: {name} needs samples to be calibrated and judged on. Pass data=, with a "
            "DataLoader, a Dataset, an iterable or a path."
        )
    if "model" in settings:
        raise PipelineError(f"overrides: the model is {name}, so 'model' cannot be set")
    return Live(recipe, loader), Document({"model": f"live {name}"}, "overrides", name), data


def _checked_module(given: Any) -> Any:
    import torch

    if isinstance(given, torch.nn.Module):
        return given
    advice = ""
    if isinstance(getattr(given, "model", None), torch.nn.Module):
        advice = " Pass its .model."
    kind = f"the class {given.__name__}" if isinstance(given, type) else kind_of(given)
    raise PipelineError(
        f"run takes a recipe's path or name, a dict or a torch.nn.Module, but got {kind}.{advice}"
    )


def _check_loader(data: Any) -> None:
    is_rows = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if not is_rows or isinstance(data, bytes | type) or hasattr(data, "iloc"):
        raise PipelineError(
            "data: expected a path, a hub id, a DataLoader, a Dataset or an iterable of samples "
            f"or batches, but got {kind_of(data)}"
        )
    if isinstance(data, Mapping):
        if not data:
            raise PipelineError("data: the dict is empty")
        if any(isinstance(part, str | os.PathLike) for part in data.values()):
            raise PipelineError(
                "data: a dict holds a loader for each split. Options go in overrides, such as "
                "{'data.source': 'images'}."
            )
