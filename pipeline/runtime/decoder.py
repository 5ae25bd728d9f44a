"""A decoder and its key-value cache, which stays with ONNX Runtime from step to step."""

import numpy as np
import onnxruntime as ort

from pipeline.core.batching import MASK, Arrays
from pipeline.core.errors import failing_as
from pipeline.core.generation import (
    ENCODED,
    PAST,
    PAST_LENGTH,
    SHARES_CACHE,
    USE_CACHE,
    is_cross,
    present_of,
)
from pipeline.runtime.session import Session


class Decoding:
    """Of one batch. ``encoded`` has the encoder's result and its mask, if there is an encoder."""

    def __init__(self, session: Session, batch: int, capacity: int, encoded: Arrays) -> None:
        self._session, self._encoded = session, encoded
        self._binding, self._shares = session.new_binding(), SHARES_CACHE in session.metadata
        self.mask = np.ones((batch, capacity), np.int64)
        self.length = 0
        """The tokens in the cache. A merged decoder takes some back when this is lowered."""
        self._cache: dict[str, ort.OrtValue] = {}
        # The logits come first among the bound outputs.
        self._binding.bind_output("logits")
        self._renewed = []
        for name, (_, heads, _, width) in _caches(session).items():
            is_shared = self._shares and not is_cross(name)
            empty = np.zeros((batch, heads, capacity if is_shared else 0, width), np.float32)
            self._cache |= session.bind_inputs(self._binding, {name: empty})
            if is_shared:
                self._binding.bind_ortvalue_output(present_of(name), self._cache[name])
            else:
                self._binding.bind_output(present_of(name), session.target.device)
            self._renewed.append(not is_shared)
        # A binding does not keep the arrays alive.
        self._given = session.bind_inputs(self._binding, self._taken(encoded))

    def anew(self) -> "Decoding":
        """With the same result of the encoder, and an empty cache."""
        return Decoding(self._session, *self.mask.shape, self._encoded)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        """The logits after these tokens: of the last one, or with an encoder of each."""
        binding, is_first = self._binding, not self.length
        self._given |= self._session.bind_inputs(binding, self._of_step(tokens))
        with failing_as(f"the model failed at token {self.length + tokens.shape[1]}"):
            self._session.run_bound(binding)
        logits, *presents = binding.get_outputs()
        self.length += tokens.shape[1]
        for name, present, is_renewed in zip(self._cache, presents, self._renewed, strict=True):
            if is_renewed and (is_first or not is_cross(name)):
                self._cache[name] = present
                binding.bind_ortvalue_input(name, present)
                # Or the next step would write into this result.
                binding.bind_output(present_of(name), self._session.target.device)
        result = logits.numpy().astype(np.float32)
        binding.bind_output("logits")
        return result

    def inputs(self, tokens: np.ndarray) -> Arrays:
        """All that ``step`` would feed the graph, as plain arrays."""
        caches = {
            name: value.numpy()[:, :, : None if is_cross(name) else self.length].copy()
            for name, value in self._cache.items()
        }
        own = {name: x for name, x in self._of_step(tokens).items() if name != PAST_LENGTH}
        return own | self._taken(self._encoded) | caches

    def _of_step(self, tokens: np.ndarray) -> Arrays:
        arrays = {"input_ids": np.asarray(tokens, np.int64)}
        if ENCODED in self._encoded:
            length = np.array([self.length], np.int64)
            return arrays | self._taken({USE_CACHE: length > 0, PAST_LENGTH: length})
        mask = self.mask[:, : self.length + tokens.shape[1]]
        positions = np.maximum(mask.cumsum(axis=1)[:, self.length :] - 1, 0)
        return arrays | self._taken({MASK: mask, "position_ids": positions})

    def _taken(self, arrays: Arrays) -> Arrays:
        return {name: x for name, x in arrays.items() if name in self._session.input_shapes}


def _caches(session: Session) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in session.input_shapes.items() if name.startswith(PAST)}
