"""A decoder and its key-value cache, which stays with ONNX Runtime from step to step."""

import numpy as np
import onnxruntime as ort

from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.errors import failing_as
from pipeline_runtime.generation.rules import (
    ENCODED,
    PAST,
    PAST_LENGTH,
    SHARES_CACHE,
    USE_CACHE,
    is_cache,
    is_cross,
    present_of,
)
from pipeline_runtime.sessions.session import Session


class Decoding:
    """The state of one batch.

    ``encoded`` has the encoder's result and its mask, if there is an encoder. The step that goes
    beyond ``short_positions`` tokens empties the cache, and reads all the tokens again.
    """

    def __init__(
        self,
        session: Session,
        batch: int,
        capacity: int,
        encoded: Arrays,
        short_positions: int | None = None,
    ) -> None:
        self._session, self._encoded, self._short_positions = session, encoded, short_positions
        self.mask = np.ones((batch, capacity), np.int64)
        self._tokens = np.zeros_like(self.mask)
        self._empty_the_cache()

    def _empty_the_cache(self) -> None:
        session, (batch, capacity) = self._session, self.mask.shape
        self.length = 0
        """The number of cached tokens. Lowering it makes a merged decoder forget some."""
        self._cache: dict[str, ort.OrtValue] = {}
        self._binding, self._renewed = session.new_binding(), []
        # The logits come first among the bound outputs.
        self._binding.bind_output("logits")
        for name in filter(is_cache, session.input_shapes):
            is_shared = SHARES_CACHE in session.metadata and _grows(name)
            length = capacity if is_shared else 0
            sizes = [x if isinstance(x, int) else length for x in session.input_shapes[name][1:]]
            empty = np.zeros((batch, *sizes), np.float32)
            self._cache |= session.bind_inputs(self._binding, {name: empty})
            if is_shared:
                self._binding.bind_ortvalue_output(present_of(name), self._cache[name])
            else:
                self._binding.bind_output(present_of(name), session.device)
            self._renewed.append(not is_shared)
        # A binding does not keep the arrays alive.
        self._given = session.bind_inputs(self._binding, self._taken(self._encoded))

    def anew(self) -> "Decoding":
        """Return a decoding with the same result of the encoder, and an empty cache."""
        batch, capacity = self.mask.shape
        return Decoding(self._session, batch, capacity, self._encoded, self._short_positions)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        """Feed tokens, and return the last one's logits, or each one's if there is an encoder."""
        end = self.length + tokens.shape[1]
        self._tokens[:, self.length : end] = tokens
        if self._short_positions and 0 < self.length <= self._short_positions < end:
            self._empty_the_cache()
            tokens = self._tokens[:, :end]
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
                # Otherwise the next step would write into this result.
                binding.bind_output(present_of(name), self._session.device)
        result = logits.numpy().astype(np.float32)
        binding.bind_output("logits")
        return result

    def inputs(self, tokens: np.ndarray) -> Arrays:
        """Return all that ``step`` would feed the graph, as plain arrays."""
        caches = {
            name: value.numpy()[:, :, : self.length if _grows(name) else None].copy()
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


def _grows(cache: str) -> bool:
    """Tell whether this part of the cache gains a row with each token."""
    return cache.startswith(PAST) and not is_cross(cache)
