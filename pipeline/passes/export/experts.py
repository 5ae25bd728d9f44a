"""A mixture of experts in a form that exports: each expert is a pair of ordinary linear layers.

An expert multiplies only the tokens that were routed to it, which may be none. transformers' own
forms either have no ONNX operator, or gather a copy of the weights for every token. That takes
gigabytes for one prompt, and leaves no constant weight for ``quantize`` to find.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

# transformers gives these attributes to the modules whose experts have its common layout.
_LAYOUT = ("has_gate", "has_bias", "is_transposed", "down_proj")


@contextmanager
def exportable_experts(model: Any) -> Iterator[None]:
    """Swap in the exportable experts for a while. They share the memory of the model's weights."""
    with ExitStack() as stack:
        for module in [*model.modules()]:
            if all(hasattr(module, name) for name in _LAYOUT):
                for index in range(len(module.down_proj)):
                    module.add_module(str(index), _Expert(module, index))
                    stack.callback(delattr, module, str(index))
                stack.enter_context(patch.object(module, "forward", partial(_mixed, module)))
        yield


class _Expert(torch.nn.Module):
    def __init__(self, experts: Any, index: int) -> None:
        super().__init__()
        self.up_proj = _linear(experts, "gate_up_proj" if experts.has_gate else "up_proj", index)
        self.down_proj = _linear(experts, "down_proj", index)


def _linear(experts: Any, name: str, index: int) -> Any:
    weight = getattr(experts, name).detach()[index]
    layer = torch.nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.T if experts.is_transposed else weight)
    if experts.has_bias:
        layer.bias = torch.nn.Parameter(getattr(experts, f"{name}_bias").detach()[index])
    return layer


def _mixed(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Run the routed experts and mix their results. transformers passes these arguments by name."""
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    rows, results = [], []
    for index in range(len(experts.down_proj)):
        expert = getattr(experts, str(index))
        (chosen,) = (top_k_index.flatten() == index).nonzero(as_tuple=True)
        tokens = hidden_states.index_select(0, chosen // top_k_index.shape[1])
        results.append(expert.down_proj(activation(expert.up_proj(tokens))))
        rows.append(chosen)
    # Back from the order of the experts to that of the tokens and their choices.
    outputs = torch.cat(results).index_select(0, torch.cat(rows).argsort())
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, top_k_index.flatten())
    outputs = outputs.reshape(*top_k_index.shape, -1)
    return (outputs * top_k_weights.unsqueeze(-1)).sum(dim=1)
