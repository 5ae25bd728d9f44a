"""Running inputs in batches and in threads, while their results keep their order.

Only samples of one shape share a batch. Padding would waste work, and would change the last digits
of a result, which a quantized model's rounding then enlarges.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from pipeline_runtime.adapter import Adapter, Request
from pipeline_runtime.batching import Arrays, Batch, join, shape_key
from pipeline_runtime.errors import PipelineError, noting
from pipeline_runtime.runners import Runnable, run_batch

Item = TypeVar("Item")

# More than this in one call no longer fits a CPU's caches, and runs no faster.
_TOKENS_A_CALL, _VALUES_A_CALL = 1024, 2**18
_MOST_SAMPLES, _MORE_ON_A_GPU = 256, 16
_WAITING_INPUTS, _WAITING_BYTES = 2048, 64 * 2**20


def in_threads(work: Callable[[Item], Item], items: Iterable[Item], threads: int) -> Iterator[Item]:
    """Like ``map``, but work on the next few items while the caller has the last."""
    from concurrent.futures import Future, ThreadPoolExecutor

    ahead: deque[Future[Item]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class Batcher:
    """Sorts the samples of one call of ``predict`` by their shape, and runs each full batch."""

    def __init__(
        self, runner: Runnable, adapter: Adapter, size: int | None, is_on_gpu: bool
    ) -> None:
        self._runner, self._adapter, self._size = runner, adapter, size
        self._room = _MORE_ON_A_GPU if is_on_gpu else 1
        self._groups: dict[object, list[tuple[Request, int]]] = defaultdict(list)
        self._results: dict[int, Any] = {}
        self._bytes, self._fixed_batch = 0, adapter.signature.fixed_batch

    def results(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Any]]:
        """Yield each prepared request with its result, in their order."""
        waiting: deque[Request] = deque()
        for request in requests:
            waiting.append(request)
            self._add(request)
            if len(waiting) >= _WAITING_INPUTS or self._bytes >= _WAITING_BYTES:
                self._run_all()
            while waiting and waiting[0].number in self._results:
                yield waiting[0], self._results.pop(waiting.popleft().number)
        self._run_all()
        yield from ((request, self._results.pop(request.number)) for request in waiting)

    def _add(self, request: Request) -> None:
        for index, sample in enumerate([*request.samples]):
            group = self._groups[key := shape_key(sample.arrays)]
            group.append((request, index))
            self._bytes += _bytes_of(sample.arrays)
            if len(group) >= self._batch_size(sample.arrays):
                self._run(self._groups.pop(key))

    def _batch_size(self, sample: Arrays) -> int:
        manifest = self._adapter.manifest
        if not manifest.can_batch:
            return 1
        if size := self._fixed_batch or self._size:
            return min(size, self._size or size)
        if manifest.signature.takes_text:
            fitting = _TOKENS_A_CALL // max(sample["input_ids"].size, 1)
        else:
            fitting = _VALUES_A_CALL // max(sum(array.size for array in sample.values()), 1)
        return self._room * max(min(fitting, _MOST_SAMPLES), 1)

    def _run_all(self) -> None:
        while self._groups:
            self._run(self._groups.pop(next(iter(self._groups))))

    def _run(self, group: list[tuple[Request, int]]) -> None:
        adapter, samples = self._adapter, [request.samples[index] for request, index in group]
        arrays = join([sample.arrays for sample in samples]) if samples[1:] else samples[0].arrays
        try:
            with noting(group[0][0].name):
                outputs = run_batch(self._runner, Batch(arrays, samples), adapter.signature)
        except PipelineError:
            if len(group) == 1:
                raise
            # Alone, the input that is at fault gets named.
            for member in group:
                self._run([member])
            return
        for place, (request, index) in enumerate(group):
            own = {k: x[place : place + 1] for k, x in outputs.items()} if samples[1:] else outputs
            self._bytes -= _bytes_of(samples[place].arrays)
            with noting(request.name):
                request.outputs[index] = adapter.kept(own, samples[place])
                if len(request.outputs) == len(request.samples):
                    self._results[request.number] = adapter.result(request)
                    request.samples, request.outputs, request.row = [], {}, {}


def _bytes_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())
