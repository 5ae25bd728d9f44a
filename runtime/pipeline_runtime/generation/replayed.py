"""A decoder's step of one token as a CUDA graph, with a cache that outlasts each text."""

from threading import get_ident
from weakref import ref

import numpy as np
import onnxruntime as ort

from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.generation.rules import NEXT_TOKEN, is_cache, present_of
from pipeline_runtime.sessions.replay import Replay, Replays, agree
from pipeline_runtime.sessions.session import Session

_LEAST_CAPACITY = 256
# Each size of batch and of cache has a step of its own.
_MOST_IDLE_BYTES = 2**30


class ReplayedStep:
    def __init__(self, session: Session, replays: Replays, batch: int, capacity: int) -> None:
        self._replays, self._capacity = replays, capacity
        self._key = get_ident(), batch, capacity
        logits = np.zeros((batch, 1, session.output_shapes["logits"][-1]), np.float32)
        is_half = session.types["logits"] == "tensor(float16)"
        self._outputs = {
            "logits": logits.astype(np.float16) if is_half else logits,
            NEXT_TOKEN: np.zeros((batch, 1), np.int64),
        }
        self.cache: dict[str, ort.OrtValue] = {}
        for name in filter(is_cache, session.input_shapes):
            _, heads, _, width = session.input_shapes[name]
            (empty,) = session.typed(
                {name: np.zeros((batch, heads, capacity, width), "f")}
            ).values()
            self.cache[name] = ort.OrtValue.ortvalue_from_numpy(empty, session.device)
        self._bytes = sum(x.tensor_size_in_bytes() for x in self.cache.values())
        self._replay: Replay | None = None
        self._is_proven = False
        self._user: ref[object] | None = None

    @classmethod
    def lent(
        cls, user: object, session: Session, batch: int, length: int, longest: int
    ) -> "ReplayedStep | None":
        """Return a step that is the user's own while that lives, if the session can replay one.

        Its cache holds at least ``length`` tokens, and no more than the model's ``longest``.
        """
        replays = session.replays
        if not (replays and replays.most and NEXT_TOKEN in session.output_names):
            return None
        capacity = max(min(max(2 ** (length - 1).bit_length(), _LEAST_CAPACITY), longest), length)
        step = replays.kept.get((get_ident(), batch, capacity))
        if not step or (step._user and step._user()):
            idle = (x for x in replays.kept.values() if not (x._user and x._user()))
            if sum(x._bytes for x in idle) > _MOST_IDLE_BYTES:
                replays.drop()
            if not replays.has_room:
                return None
            step = cls(session, replays, batch, capacity)
        step._user = ref(user)
        return step

    def run(self, inputs: Arrays, wanted: str) -> np.ndarray:
        """Run a step, and return one of its outputs."""
        mask = np.zeros((len(inputs[MASK]), self._capacity), np.int64)
        mask[:, : inputs[MASK].shape[1]] = inputs[MASK]
        inputs, replay, replays = inputs | {MASK: mask}, self._replay, self._replays
        if replay is None or (replay.number is None and replays.most):
            replays.note(inputs)
            shared = {(name, present_of(name)): x for name, x in self.cache.items()}
            replay = self._replay = replays.new(inputs, self._outputs, shared)
            self._is_proven, replays.kept[self._key] = False, self
            replay.run()
        else:
            replay.write(inputs)
            replay.run()
            if not self._is_proven:
                self._prove(replay)
        return replay.read([wanted])[wanted]

    def _prove(self, replay: Replay) -> None:
        """Compare a replay on new inputs with a plain run, which rewrites the same cache rows."""
        replayed = replay.read(["logits"])
        replay.run_plainly()
        self._is_proven = True
        if not agree(replay.read(["logits"]), replayed):
            self._replays.give_up()
