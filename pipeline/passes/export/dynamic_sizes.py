"""Stand-ins for the functions in which an exporter takes a size or a stride for a constant."""

from itertools import accumulate
from operator import mul
from typing import Any

import torch


class DynamicSizes(torch.overrides.TorchFunctionMode):
    """For ``torch.export``, where a function is given the size of a dynamic axis."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FOR_SIZES and _has_size([*args, *kwargs.values()]):
            func = _FOR_SIZES[func]
        return func(*args, **kwargs)


def _has_size(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_has_size, data))
    return isinstance(data, torch.SymInt | torch.SymFloat)


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any) -> Any:
    places = torch.arange(steps, **options)
    values = start + places / places[-1].clamp(min=1) * (end - start)
    return values.to(dtype or values.dtype)


_FOR_SIZES: dict[Any, Any] = {torch.linspace: _linspace, torch.as_tensor: torch.tensor}


class DynamicStrides(torch.overrides.TorchFunctionMode):
    """Computes strides from the traced sizes, since the tracer would take them for constants."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _IN_ROW_ORDER.get(func, func)(*args, **kwargs or {})


def _stride(tensor: Any, dim: int | None = None) -> Any:
    strides = tuple(accumulate(reversed(tensor.shape[1:]), mul, initial=1))[::-1]
    return strides if dim is None else strides[dim]


def _as_strided(input: Any, size: Any, stride: Any, storage_offset: Any = 0) -> Any:
    index = torch.zeros((), dtype=torch.long) + storage_offset
    for count, step in zip(size, stride, strict=True):
        index = index.unsqueeze(-1) + torch.arange(count) * step
    return input.reshape(-1)[index]


_IN_ROW_ORDER: dict[Any, Any] = {
    torch.Tensor.stride: _stride,
    torch.Tensor.as_strided: _as_strided,
    torch.as_strided: _as_strided,
}
