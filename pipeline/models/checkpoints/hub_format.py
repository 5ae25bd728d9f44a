"""Converting a transformers checkpoint to the model's layout in memory, by the model's rules."""

from copy import deepcopy
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from pipeline.models.checkpoints.keys import renamed
from pipeline_runtime.errors import PipelineError, failing_as


def from_hub_format(tensors: dict[str, Any], model: Any, wanted: dict[str, Any]) -> dict[str, Any]:
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    names: dict[str, str] = {}
    pending: dict[str, Any] = {}
    # Converters stack tensors in the order that they get them.
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, wanted
        )
        if name not in wanted:
            # Rules can mangle a name that is already right, except for the base model's prefix.
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, wanted)
        if pattern is None:
            names[key] = name
        else:
            converter = pending.setdefault(name, deepcopy(by_pattern[pattern]))
            converter.add_tensor(name, key, pattern, tensors[key])
    result = renamed(tensors, names.get)
    for name, converter in pending.items():
        with failing_as(f"weights: cannot assemble {name!r}"):
            converted = converter.convert(name, model=model, config=model.config)
        for key, value in converted.items():
            if key in result:
                raise PipelineError(f"weights: {key!r} is there in two layouts")
            result[key] = value[0] if isinstance(value, list) else value
    return result
