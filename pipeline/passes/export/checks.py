"""Inputs of shapes that were not traced, and what PyTorch gives for them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.core.synthetic import shortened
from pipeline.graph.probe import relative_error
from pipeline.models.spec import TorchModel
from pipeline_runtime.batching import MASK, Arrays, batch_size, repeat_to
from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.signature import Signature

_TOLERANCE = 1e-3
_USUAL_LONGEST = 512

Resize = Callable[[str, int], int]
"""A function from a dynamic axis's name and its size in the example to another size."""


@dataclass(frozen=True)
class Check:
    inputs: Arrays
    outputs: Arrays

    @property
    def shapes(self) -> dict[str, list[int]]:
        return _shapes(self.inputs)


def largest_error(checks: Iterable[Check], session: Session) -> float:
    errors = []
    for check in checks:
        errors.append(relative_error(check.outputs, session.run(check.inputs)))
        if errors[-1] > _TOLERANCE:
            raise PipelineError(
                f"on {check.shapes}, the result differs from PyTorch by {errors[-1]:.2g} of the "
                "largest output"
            )
    return max(errors)


def _shapes(arrays: Arrays) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in arrays.items()}


def length_of(length: int) -> Resize:
    return lambda axis, size: length if axis == "sequence" else size


def shorter_by(count: int) -> Resize:
    return lambda axis, size: shortened(size, count)


class Checks:
    def __init__(self, source: TorchModel, signature: Signature) -> None:
        self._source, self._signature = source, signature
        self._example = {name: x.detach().numpy() for name, x in source.example.items()}
        self._axes = {
            axis: self._example[spec.name].shape[index]
            for spec in signature.dense_inputs
            for index, axis in enumerate(spec.shape)
            if index and isinstance(axis, str)
        }

    def inputs(self, batch: int, resize: Resize) -> Arrays:
        """Return the example at another shape, as far as the signature allows."""
        arrays = dict(repeat_to(self._example, self._signature.fixed_batch or batch))
        mask = arrays.get(MASK)
        for spec in self._signature.dense_inputs:
            for index, axis in list(enumerate(spec.shape))[1:]:
                array = arrays[spec.name]
                size = array.shape[index]
                wanted = resize(axis, size) if isinstance(axis, str) else axis
                is_masked = mask is not None and mask.shape == array.shape[: index + 1]
                real = mask.all(axis=0) if mask is not None and is_masked else np.ones(size)
                arrays[spec.name] = array.take(_positions(real.ravel()[:size], wanted), index)
        return arrays

    def usual(self, longest: int | None) -> list[Check]:
        """Return the usual checks that the model can run, with at most ``longest`` tokens."""
        others = []
        if length := self._axes.get("sequence"):
            longest = longest or max(length, _USUAL_LONGEST)
            # The longest goes first: BigBird turns its sparse attention off at the first short one.
            sizes = (1, longest), (1, longest // 2 + 1), (3, min(64, longest)), (1, 3)
            others += self.possible((batch, length_of(size)) for batch, size in sizes)
        if self._axes.keys() - {"sequence"}:
            others += self.possible([(1, lambda _, size: size // 2), (1, lambda _, n: n + 32)])
        return [*map(self._near_the_example, (1, 3)), *reversed(others)]

    def possible(self, shapes: Iterable[tuple[int, Resize]], gain: float = 1) -> list[Check]:
        checks = []
        for batch, resize in shapes:
            with suppress(PipelineError):
                checks.append(self._check(self.inputs(batch, resize), gain))
        return checks

    def _near_the_example(self, batch: int) -> Check:
        (check,) = self.possible([(batch, shorter_by(batch))]) or [
            self._check(self.inputs(batch, shorter_by(0)))
        ]
        return check

    def _check(self, inputs: Arrays, gain: float = 1) -> Check:
        random = np.random.default_rng(batch_size(inputs))
        for name, array in inputs.items():
            if name == MASK:
                if array.ndim == 2 and len(array) > 1 and array.all():
                    inputs[name] = array.copy()
                    inputs[name][-1, array.shape[1] // 2 + 1 :] = 0
            elif array.dtype.kind == "f":
                # Identical samples would hide a graph that mixes them up.
                factors = gain * random.uniform(0.5, 1.5, array.shape)
                inputs[name] = (array * factors).astype(array.dtype)
        try:
            with torch.no_grad():
                outputs = self._source.call({k: torch.tensor(v) for k, v in inputs.items()})
        except PipelineError:
            raise
        except Exception as error:
            raise PipelineError(
                f"the model does not run with its batch changed ({_shapes(inputs)}): "
                f"{summary(error)}"
            ) from error
        return Check(inputs, {name: np.array(y.numpy()) for name, y in outputs.items()})


def _positions(real: np.ndarray, length: int) -> np.ndarray:
    """Return the positions that resize a sequence to this length, keeping its ends and padding.

    Many text models look for the token that ends a text, so only the middle is cut or repeated.
    """
    every, kept = np.arange(len(real)), np.flatnonzero(real)
    if len(kept) > 2 and (count := length - len(real) + kept[-1] - kept[0] - 1) > 0:
        middle = np.resize(every[kept[0] + 1 : kept[-1]], count)
        return np.concatenate([every[: kept[0] + 1], middle, every[kept[-1] :]])
    return np.resize(every, length)
