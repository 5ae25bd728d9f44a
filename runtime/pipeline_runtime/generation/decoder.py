"""A decoder and its key-value cache, which stays with ONNX Runtime from step to step."""

from collections.abc import Mapping, Sequence
from copy import copy

import numpy as np
import onnxruntime as ort

from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.errors import failing_as
from pipeline_runtime.generation.replayed import ReplayedStep
from pipeline_runtime.generation.rules import (
    ENCODED,
    LOGITS_TO_KEEP,
    NEXT_TOKEN,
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
    beyond ``short_positions`` tokens empties the cache, and reads all the tokens again. A model
    that takes up to ``positions`` tokens may get a larger cache, which an earlier text has used.
    """

    def __init__(
        self,
        session: Session,
        batch: int,
        capacity: int,
        encoded: Arrays,
        short_positions: int | None = None,
        positions: int | None = None,
    ) -> None:
        self._session, self._encoded, self._short_positions = session, encoded, short_positions
        self.mask = np.ones((batch, capacity), np.int64)
        self._tokens, self._positions = np.zeros_like(self.mask), positions
        self._replayed = ReplayedStep.lent(self, session, batch, capacity, positions or capacity)
        self._whole: Decoding | None = None
        """The batch that owns the memory of this part's cache."""
        self._empty_the_cache()

    def _empty_the_cache(self) -> None:
        session, (batch, capacity) = self._session, self.mask.shape
        self.length = 0
        """The number of cached tokens. Lowering it forgets some, if ``can_guess`` says so."""
        empty: dict[str, np.ndarray | ort.OrtValue] = {}
        for name in filter(is_cache, session.input_shapes):
            length = capacity if self._is_shared(name) else 0
            sizes = [x if isinstance(x, int) else length for x in session.input_shapes[name][1:]]
            lent = self._replayed and self._replayed.cache[name]
            empty[name] = lent or np.zeros((batch, *sizes), np.float32)
        self._bind(empty)

    def _bind(self, cache: Mapping[str, np.ndarray | ort.OrtValue]) -> None:
        self._cache: dict[str, ort.OrtValue] = {}
        self._binding = self._session.new_binding()
        # The logits come first among the bound outputs.
        self._binding.bind_output("logits")
        for name, content in cache.items():
            self._bind_cache(name, content)
        self._copied = [(at, x) for at, x in enumerate(self._cache, 1) if not self._is_shared(x)]
        self._renewed = [(at, name) for at, name in self._copied if not is_cross(name)]
        # A binding does not keep the arrays alive.
        self._given = self._session.bind_inputs(self._binding, self._taken(self._encoded))

    def _is_shared(self, name: str) -> bool:
        return SHARES_CACHE in self._session.metadata and _grows(name)

    def _bind_cache(self, name: str, content: np.ndarray | ort.OrtValue) -> None:
        if isinstance(content, np.ndarray):
            content = self._session.bind_inputs(self._binding, {name: content})[name]
        else:
            self._binding.bind_ortvalue_input(name, content)
        self._cache[name] = content
        if self._is_shared(name):
            self._binding.bind_ortvalue_output(present_of(name), content)
        else:
            # Otherwise the next step would write into the last one's result.
            self._binding.bind_output(present_of(name), self._session.device)

    @property
    def is_on_cpu(self) -> bool:
        """Whether its cache can be read and written as it is, and each further row takes time."""
        return self._session.device == "cpu" and not self._replayed

    @property
    def can_guess(self) -> bool:
        """Whether a step on the CPU can give all its tokens' logits, and then take some back."""
        names = self._session.input_shapes
        is_shared = all(map(self._is_shared, self._cache))
        return self.is_on_cpu and (PAST_LENGTH in names or (LOGITS_TO_KEEP in names and is_shared))

    def reorder(self, rows: Sequence[int]) -> None:
        """Give each row the tokens of another one, which must have the same encoder's result."""
        moved = [index for index, row in enumerate(rows) if index != row]
        for name in filter(_grows, self._cache) if moved else ():
            array = self._cache[name].numpy()
            array[moved, :, : self.length] = array[np.take(rows, moved), :, : self.length]
            if not self.is_on_cpu:
                self._cache[name].update_inplace(array)
        self._tokens = self._tokens[[*rows]]

    def move(self, row: int, place: int) -> None:
        """Write one row of a language model's batch over another, on the CPU."""
        for name, value in self._cache.items():
            # Most of a shared cache is empty, and so takes no memory yet.
            filled = value.numpy()[:, :, : self.length if self._is_shared(name) else None]
            filled[place] = filled[row]
        self.mask[place], self._tokens[place] = self.mask[row], self._tokens[row]

    def part(self, rows: slice) -> "Decoding":
        """Return some rows of a language model's batch, which go on in the same memory."""
        part = copy(self)
        part.mask, part._tokens, part._whole = self.mask[rows], self._tokens[rows], self
        part._bind({name: value.numpy()[rows] for name, value in self._cache.items()})
        return part

    def anew(self) -> "Decoding":
        """Return a decoding with the same result of the encoder, and an empty cache."""
        (batch, capacity), limits = self.mask.shape, (self._short_positions, self._positions)
        return Decoding(self._session, batch, capacity, self._encoded, *limits)

    def step(self, tokens: np.ndarray, keep: int = 1) -> np.ndarray:
        """Feed tokens, and return the last ``keep`` ones' logits, or all if there is an encoder."""
        return self._step(tokens, "logits", keep).astype(np.float32, copy=False)

    def choose(self, tokens: np.ndarray) -> np.ndarray:
        """Feed tokens, and return each sample's likeliest next one."""
        return self._step(tokens, NEXT_TOKEN)[:, -1]

    def _step(self, tokens: np.ndarray, wanted: str, keep: int = 1) -> np.ndarray:
        end = self.length + tokens.shape[1]
        self._tokens[:, self.length : end] = tokens
        if self._short_positions and 0 < self.length <= self._short_positions < end:
            self._empty_the_cache()
            tokens = self._tokens[:, :end]
        inputs = self._of_step(tokens) | self._taken({LOGITS_TO_KEEP: np.array([keep], np.int64)})
        replayed = self._replayed
        is_single = self.length and tokens.shape[1] == 1 and not self._session.is_profiling
        with failing_as(f"the model failed at token {end}"):
            if replayed and is_single:
                result = replayed.run(inputs, wanted)
            else:
                result = self._run(inputs)
                result = result.argmax(axis=-1) if wanted == NEXT_TOKEN else result
        self.length = end
        return result

    def _run(self, inputs: Arrays) -> np.ndarray:
        """Run the graph plainly, and return its logits."""
        session, binding, is_first = self._session, self._binding, not self.length
        if session.replays:
            session.replays.note(inputs)
        self._given |= session.bind_inputs(binding, inputs)
        session.run_bound(binding)
        # Wrapping every output would take a twentieth of a small model's step.
        outputs = binding.get_outputs_as_ortvaluevector()
        result = outputs[0].numpy().copy()
        for place, name in self._copied if is_first else self._renewed:
            self._bind_cache(name, ort.OrtValue(outputs[place]))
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
        if "position_ids" in self._session.input_shapes:
            arrays["position_ids"] = np.maximum(mask.cumsum(axis=1)[:, self.length :] - 1, 0)
        return arrays | self._taken({MASK: mask})

    def _taken(self, arrays: Arrays) -> Arrays:
        return {name: x for name, x in arrays.items() if name in self._session.input_shapes}


def _grows(cache: str) -> bool:
    """Tell whether this part of the cache gains a row with each token."""
    return cache.startswith(PAST) and not is_cross(cache)
