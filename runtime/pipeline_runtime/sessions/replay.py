"""CUDA graphs: a run is captured once, and then replayed with one launch.

A replay reads and writes the addresses that it was captured with, and looks at nothing else. So it
has buffers of its own, it is compared with a plain run before it is trusted, and it is dropped
once a kernel may have freed what it points at. Where any of that fails, the model runs plainly.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from threading import get_ident
from typing import Any

import numpy as np
import onnxruntime as ort

from pipeline_runtime.batching import Arrays
from pipeline_runtime.sessions.settings import SessionSettings

Shapes = tuple[tuple[int, ...], ...]
Shared = Mapping[tuple[str, str], ort.OrtValue]
"""Buffers that a run updates in place, each under its names as an input and as an output."""

_NUMBERS = count(1)
# The same kernels run, but some add in an order that varies.
_TOLERANCE = 1e-2
_MOST_SHAPES_REMEMBERED = 256


def run_options(graph: int = -1) -> ort.RunOptions:
    """Return the options that name a CUDA graph. The default names none, and so runs plainly."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options


def agree(expected: Arrays, found: Arrays) -> bool:
    def is_close(x: np.ndarray, y: np.ndarray) -> bool:
        if x.dtype.kind != "f":
            return np.array_equal(x, y)
        # What stands for minus infinity would hide any difference.
        largest = np.abs(x[np.isfinite(x) & (x > -1e4)]).max(initial=0)
        return np.allclose(y, x, 0, _TOLERANCE * float(largest), equal_nan=True)

    return all(is_close(x, found[name]) for name, x in expected.items())


class Replay:
    """A run on fixed buffers, which are made in the likeness of ``inputs`` and ``outputs``."""

    def __init__(self, owner: "Replays", inputs: Arrays, outputs: Arrays, shared: Shared) -> None:
        self._owner, self._binding = owner, owner.session.io_binding()
        # The session's own memory would also serve as scratch space for other graphs.
        self._inputs, self._outputs = (
            {k: ort.OrtValue.ortvalue_from_numpy(x.copy(), owner.device) for k, x in side.items()}
            for side in (inputs, outputs)
        )
        for name, value in (self._inputs | {k: x for (k, _), x in shared.items()}).items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in (self._outputs | {k: x for (_, k), x in shared.items()}).items():
            self._binding.bind_ortvalue_output(name, value)
        self.number: int | None = next(_NUMBERS) if owner.most else None
        """Its graph's id, or ``None`` once that has been dropped."""
        self._options = run_options(self.number or -1)

    def write(self, inputs: Arrays) -> None:
        for name, array in inputs.items():
            self._inputs[name].update_inplace(array)

    def run(self) -> None:
        """Replay the graph, which the first call captures. A dropped one runs plainly."""
        if self.number is not None:
            try:
                self._owner.session.run_with_iobinding(self._binding, self._options)
                return
            except Exception:
                # A fault of the model itself shows again in the plain run.
                self._owner.give_up()
        self.run_plainly()

    def run_plainly(self) -> None:
        self._owner.session.run_with_iobinding(self._binding, self._owner.plainly)

    def read(self, names: Sequence[str] = ()) -> Arrays:
        return {name: self._outputs[name].numpy().copy() for name in names or self._outputs}


class Replays:
    """The CUDA graphs of one session. Only one thread may use it at a time."""

    def __init__(self, session: Any, device: str, most: int) -> None:
        self.session, self.device, self.most = session, device, most
        self.plainly = run_options()
        self.kept: dict[object, Any] = {}
        """What callers keep of their graphs. It is emptied whenever those are dropped."""
        self._live: list[Replay] = []
        self._largest: list[Shapes] = []
        self._witnesses: dict[object, tuple[Arrays, Arrays]] = {}
        """The inputs and outputs of a first run, for each shape that has no graph yet."""

    @property
    def has_room(self) -> bool:
        return len(self._live) < self.most

    def new(self, inputs: Arrays, outputs: Arrays, shared: Shared | None = None) -> Replay:
        self._live.append(Replay(self, inputs, outputs, shared or {}))
        return self._live[-1]

    def note(self, inputs: Arrays) -> None:
        """Drop the graphs before a plain run on these inputs, if that could spoil them.

        Some kernels keep a buffer, and replace it when a larger input comes. A convolution keeps
        the plan for one shape only, which is why such a model is allowed only one graph.
        """
        shapes = _shapes(inputs)
        covers = _fits_in if self.most > 1 else tuple.__eq__
        if not any(covers(shapes, seen) for seen in self._largest):
            others = self._largest[-_MOST_SHAPES_REMEMBERED:] if self.most > 1 else []
            self._largest = [*(seen for seen in others if not _fits_in(seen, shapes)), shapes]
            self.drop()

    def give_up(self) -> None:
        self.most = 0
        self.drop()

    def drop(self) -> None:
        for replay in self._live:
            # One that has not run has no graph yet.
            with suppress(Exception):
                self.session.release_captured_graph(replay.number)
            replay.number = None
        self._live, self.kept, self._witnesses = [], {}, {}

    def run(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        """Run plainly until two different inputs have had these shapes, and from then on replay."""
        key = get_ident(), _shapes(inputs)
        if replay := self.kept.get(key):
            replay.write(inputs)
            replay.run()
            return replay.read()
        outputs = self.run_plainly(inputs, names)
        if self.has_room:
            self._learn(key, inputs, outputs)
        return outputs

    def run_plainly(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        self.note(inputs)
        return dict(zip(names, self.session.run(names, inputs, self.plainly), strict=True))

    def _learn(self, key: object, inputs: Arrays, outputs: Arrays) -> None:
        """Capture a graph on earlier inputs, and keep it if it gives these outputs for these."""
        if not (witness := self._witnesses.get(key)):
            if len(self._witnesses) >= self.most:
                del self._witnesses[next(iter(self._witnesses))]
            self._witnesses[key] = _copied(inputs), _copied(outputs)
        elif _shapes(witness[1]) != _shapes(outputs):
            self.give_up()
        elif not all(np.array_equal(x, inputs[name]) for name, x in witness[0].items()):
            replay = self.new(*self._witnesses.pop(key))
            replay.run()
            replay.write(inputs)
            replay.run()
            if replay.number is not None and agree(outputs, replay.read()):
                self.kept[key] = replay
            else:
                self.give_up()

    def calls(self, batches: Sequence[Arrays], names: Sequence[str]) -> list[Callable[[], None]]:
        """Return a replay of each batch for timing, or none if ``run`` would not replay them."""
        outputs = [self.run_plainly(inputs, names) for inputs in batches]
        if len({_shapes(inputs) for inputs in batches}) > self.most:
            return []
        self.drop()
        calls = [self.new(*pair).run for pair in zip(batches, outputs, strict=True)]
        for call in calls:
            call()
        return calls


def open_for_replays(opener: Callable[..., Any], settings: SessionSettings) -> Replays | None:
    """Open a session that can capture, or return ``None`` if it should not or cannot."""
    if not settings.cuda_graphs:
        return None
    try:
        session = opener(providers=settings.capturing.providers)
    except Exception:
        # The runtime refuses a model with work on the CPU. Any other fault shows on the next try.
        return None
    # An input that is read on the CPU would be read only once, as the graph is captured.
    on_cpu = [place.name == "Cpu" for place in session.get_input_memory_infos()]
    is_fit = settings.backend.device == "cpu" or not any(on_cpu)
    return Replays(session, settings.backend.device, settings.cuda_graphs if is_fit else 0)


def _shapes(arrays: Arrays) -> Shapes:
    return tuple(arrays[name].shape for name in sorted(arrays))


def _fits_in(shapes: Shapes, others: Shapes) -> bool:
    ranks = [[*map(len, side)] for side in (shapes, others)]
    sizes = zip(sum(shapes, ()), sum(others, ()), strict=False)
    return ranks[0] == ranks[1] and all(size <= other for size, other in sizes)


def _copied(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}
