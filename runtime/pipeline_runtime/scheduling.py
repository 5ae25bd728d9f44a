"""Running inputs in batches and in threads, while their results keep their order.

Samples of one shape fill a batch first, since padding is wasted work. Those that are left over
are sorted by length and padded, if the run found that this changes none of their outputs.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from pipeline_runtime.adapter import Adapter, Request
from pipeline_runtime.batching import MASK, Arrays, can_join, shape_key
from pipeline_runtime.errors import PipelineError, noting
from pipeline_runtime.runners import Runner, run_together

Item = TypeVar("Item")
Group = list[tuple[Request, int]]
"""Samples, each given as its request and its index in that request."""

# More than this in one call no longer fits a CPU's caches, and runs no faster.
_TOKENS_A_CALL, _VALUES_A_CALL = 1024, 8 * 3 * 224**2
_MOST_SAMPLES = 256
# A GPU is busy with 32 images, or with some 4,000 tokens.
_MORE_ON_A_GPU = 4
_BATCH_ON_A_GPU = 32
_MOST_PADDING = 1.75
_WAITING_INPUTS, _WAITING_BYTES = 2048, 64 * 2**20


def in_threads(
    work: Callable[[Item], Item], items: Iterable[Item], threads: int, is_for_gpu: bool
) -> Iterator[Item]:
    """Yield what ``map`` would, while threads work ahead on the next few items.

    A GPU leaves them the cores, so they prepare all of its next batch while it runs.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    ahead: deque[Future[Item]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > 2 * threads + _BATCH_ON_A_GPU * is_for_gpu:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class Batcher:
    """Sorts the samples of one call of ``predict`` by their shape, and runs each full batch."""

    def __init__(self, runner: Runner, adapter: Adapter, size: int | None, is_on_gpu: bool) -> None:
        self._runner, self._adapter, self._size = runner, adapter, size
        self._room = _MORE_ON_A_GPU if is_on_gpu else 1
        self._groups: dict[object, Group] = defaultdict(list)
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
        for index, sample in enumerate(request.samples):
            group = self._groups[key := shape_key(sample.arrays)]
            group.append((request, index))
            self._bytes += _bytes_of(sample.arrays)
            if len(group) >= self._batch_size(sample.arrays):
                self._run(self._groups.pop(key))

    def _batch_size(self, sample: Arrays) -> int:
        manifest = self._adapter.manifest
        if manifest.batching == "alone":
            return 1
        if size := self._fixed_batch or self._size or self._runner.batch_size:
            return min(size, self._size or size)
        if manifest.signature.takes_text:
            fitting = _TOKENS_A_CALL // max(sample["input_ids"].size, 1)
        else:
            fitting = _VALUES_A_CALL // max(sum(array.size for array in sample.values()), 1)
        return self._room * max(min(fitting, _MOST_SAMPLES), 1)

    def _run_all(self) -> None:
        groups, self._groups = [*self._groups.values()], defaultdict(list)
        for group in (
            self._padded(groups) if self._adapter.manifest.batching == "padded" else groups
        ):
            self._run(group)

    def _padded(self, groups: list[Group]) -> Iterator[Group]:
        """Join groups of nearly the same length, from the shortest on."""
        batch: Group = []
        tokens = 0
        for group in sorted(groups, key=lambda own: _first_of(own)[MASK].size):
            sample, size = _first_of(group), len(batch) + len(group)
            own = len(group) * sample[MASK].size
            is_wasteful = size * sample[MASK].size > _MOST_PADDING * self._room * (tokens + own)
            is_full = size > self._batch_size(sample)
            if batch and (is_full or is_wasteful or not can_join(_first_of(batch), sample)):
                yield batch
                batch, tokens = [], 0
            batch, tokens = batch + group, tokens + own
        yield from [batch] if batch else ()

    def _run(self, group: Group) -> None:
        adapter, samples = self._adapter, [request.samples[index] for request, index in group]
        try:
            with noting(group[0][0].name):
                outputs = run_together(self._runner, [x.arrays for x in samples], adapter.signature)
        except PipelineError:
            if len(group) == 1:
                raise
            # Running each sample alone lets the error name the input at fault.
            for member in group:
                self._run([member])
            return
        for (request, index), sample, own in zip(group, samples, outputs, strict=True):
            self._bytes -= _bytes_of(sample.arrays)
            with noting(request.name):
                request.outputs[index] = adapter.kept(own, sample)
                if len(request.outputs) == len(request.samples):
                    self._results[request.number] = adapter.result(request)
                    request.samples, request.outputs, request.row = [], {}, {}


def _first_of(group: Group) -> Arrays:
    request, index = group[0]
    return request.samples[index].arrays


def _bytes_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())
