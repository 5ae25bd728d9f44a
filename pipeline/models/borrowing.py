"""Working on the user's own module, and handing it back as it was.

A deep copy would not do: its hooks and lambdas would still call the original, and an attribute
such as a lock or a trainer cannot be copied.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pipeline.core.run_scope import at_end


def borrow(module: Any, copy_weights: bool, dtype: Any = None) -> None:
    """Put the module in eval mode on the CPU, and undo every edit to it when the run ends."""
    import torch

    parts = list(module.modules())
    states = [vars(owner) for part in parts for owner in (part, *_configs(part))]
    inner = (item for state in states for item in state.values())
    containers = [*states, *(item for item in inner if isinstance(item, dict | list | set))]
    saved = [(c, list(c.items() if isinstance(c, dict) else c)) for c in containers]

    def restore() -> None:
        for container, content in saved:
            if not _holds(container, content):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)

    at_end(restore)
    # Its own train() may edit the weights, as loralib's does.
    copy_weights |= any(type(part).train is not torch.nn.Module.train for part in parts)
    copies: dict[int, Any] = {}

    def own(tensor: Any) -> Any:
        is_weight = isinstance(tensor, torch.nn.Parameter)
        kind = dtype if tensor.is_floating_point() else None
        copy = tensor.detach().to("cpu", kind, copy=copy_weights or not is_weight)
        return torch.nn.Parameter(copy, tensor.requires_grad) if is_weight else copy

    for container, content in saved:
        for place, item in content if isinstance(container, dict) else enumerate(content):
            if torch.is_tensor(item) and not isinstance(container, set):
                # Tied weights stay tied.
                container[place] = copies[id(item)] = (
                    copies[id(item)] if id(item) in copies else own(item)
                )
    module.eval()


def _holds(container: Any, content: list[Any]) -> bool:
    """Tell whether a container is unchanged.

    It is then left alone, as it may be frozen or shared.
    """
    if len(container) != len(content):
        return False
    if isinstance(container, dict):
        return all(key in container and container[key] is item for key, item in content)
    return all(now is then for now, then in zip(container, content, strict=True))


def _configs(owner: Any) -> Iterator[Any]:
    """Yield the transformers configs of a module, which hold its attention implementation."""
    for item in vars(owner).values():
        if hasattr(type(item), "sub_configs") and item is not owner:
            yield item
            yield from _configs(item)


def unwrapped(module: Any) -> Any:
    """Take DataParallel, DistributedDataParallel, ``torch.compile`` and peft's wrapper off."""
    from torch.nn.parallel import DataParallel, DistributedDataParallel

    if isinstance(module, DataParallel | DistributedDataParallel):
        return unwrapped(module.module)
    if "_orig_mod" in module._modules:
        return unwrapped(module._orig_mod)
    if hasattr(type(module), "get_base_model") and not module.active_peft_config.is_prompt_learning:
        return unwrapped(module.get_base_model())
    return module


def name_of(module: Any) -> str:
    return type(unwrapped(module)).__name__


def plain(borrowed: Any) -> Any:
    """Remove the wrappers at any depth, and merge the adapters. The function stays the same."""
    if hasattr(type(borrowed), "get_base_model") and _can_merge(borrowed):
        borrowed = borrowed.merge_and_unload()
    for name, child in list(borrowed._modules.items()):
        if child is not None:
            borrowed._modules[name] = plain(child)
    state = vars(borrowed)
    state.pop("_compiled_call_impl", None)
    # accelerate's mixed precision.
    if "_original_forward" in state:
        state["forward"] = state["_original_forward"]
    return unwrapped(borrowed)


def _can_merge(adapted: Any) -> bool:
    """Tell whether merging is safe: no adapter is disabled or sits on a tied weight."""
    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    layers = [part for part in adapted.modules() if hasattr(part, "base_layer")]
    return hasattr(adapted, "merge_and_unload") and not any(
        layer.disable_adapters or any(uses[id(w)] > 1 for w in layer.base_layer.parameters())
        for layer in layers
    )
