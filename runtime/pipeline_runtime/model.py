"""A finished model, open and ready to predict."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from pipeline_runtime.adapter import Adapter, Request
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError, listing, noting
from pipeline_runtime.generation.text import pieces
from pipeline_runtime.manifest import Bundle
from pipeline_runtime.messages import clean_errors
from pipeline_runtime.runners import Runner, open_runner
from pipeline_runtime.scheduling import Batcher, in_threads
from pipeline_runtime.sessions.availability import require_backend
from pipeline_runtime.sessions.settings import SessionSettings

_MOST_THREADS = 16
# A tokenizer that tidies spaces turns " n ' t" into "n't".
_TIDIED = 5


class Model:
    """What ``load`` returns. Several threads may use one model at once."""

    def __init__(self, bundle: Bundle, adapter: Adapter, settings: SessionSettings) -> None:
        require_backend(settings)
        self.adapter, self._settings = adapter, settings
        self._runner = open_runner(bundle, settings, adapter.decode)
        self._is_on_gpu = settings.backend.device != "cpu"
        self.can_stream = self._runner.can_stream
        self.task: str = bundle.manifest.signature.task

    def predict(
        self,
        inputs: Iterable[Any],
        batch_size: int | None = None,
        *,
        prompt: str | None = None,
        **options: Any,
    ) -> list[Any]:
        """Return a result for each input, in their order.

        An input is a text, a pair of texts, a path, a file's bytes, an open file, a PIL image, an
        array or a dict. ``batch_size`` is the most samples in one call of the model. ``prompt``
        names one of the run's prompts, such as ``"query"``. A model that generates takes the
        ``options`` ``max_new_tokens``, ``temperature``, ``top_p``, ``top_k``, ``seed``,
        ``stop_strings``, ``repetition_penalty``, ``num_beams`` and ``speculate``. A model of two
        towers classifies images by ``labels``, each of which is put into a ``template``.
        """
        results, doubts = [], defaultdict(list)
        for request, result in self._results(inputs, batch_size, prompt, options):
            results.append(result)
            for doubt in dict.fromkeys(request.doubts):
                doubts[doubt].append(request.number)
        for doubt, numbers in doubts.items():
            _warn(numbers, doubt)
        return results

    def predict_each(
        self,
        inputs: Iterable[Any],
        batch_size: int | None = None,
        *,
        prompt: str | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """Yield the results of ``predict`` one by one, so that none has to be kept."""
        for request, result in self._results(inputs, batch_size, prompt, options):
            for doubt in dict.fromkeys(request.doubts):
                _warn([request.number], doubt)
            yield result

    def stream(self, input: Any, *, prompt: str | None = None, **options: Any) -> Iterator[str]:
        """Yield the text for one input piece by piece, as the model generates it."""
        if isinstance(input, list):
            raise PipelineError('stream takes one input. Give a chat as {"messages": [...]}.')
        runner, tokenizer = self._runner_for(options), self.adapter.manifest.preprocessing.tokenizer
        with clean_errors():
            (request,) = self._prepared([input], prompt)
            streams = [runner.stream(sample.arrays) for sample in request.samples]
        for doubt in dict.fromkeys(request.doubts):
            _warn([request.number], doubt)
        is_final = tokenizer and not tokenizer.tidies_spaces
        return pieces(self._texts(request, streams), 0 if is_final else _TIDIED)

    def _texts(self, request: Request, streams: list[Iterator[Arrays]]) -> Iterator[str]:
        with clean_errors(), noting(request.name):
            for index, stream in enumerate(streams):
                for request.outputs[index] in stream:
                    yield self.adapter.result(request)

    def _runner_for(self, options: Mapping[str, Any]) -> Runner:
        return self._runner.with_options({k: x for k, x in options.items() if x is not None})

    def _results(
        self,
        inputs: Iterable[Any],
        batch_size: int | None,
        prompt: str | None,
        options: Mapping[str, Any],
        start: int = 1,
    ) -> Iterator[tuple[Request, Any]]:
        """Yield each input's request and result. ``start`` is the first one's number."""
        self._check(inputs, batch_size)
        batcher = Batcher(self._runner_for(options), self.adapter, batch_size, self._is_on_gpu)
        with clean_errors():
            yield from batcher.results(self._prepared(inputs, prompt, start))

    def _check(self, inputs: Iterable[Any], batch_size: int | None) -> None:
        is_single = isinstance(inputs, str | bytes | bytearray | Mapping)
        if (
            is_single
            or self.adapter.reader.is_one_input(inputs)
            or not isinstance(inputs, Iterable)
        ):
            raise PipelineError("predict takes a list of inputs. Put a single one in a list.")
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise PipelineError(f"batch_size: expected a whole number above 0, not {batch_size!r}")

    def _prepared(
        self, inputs: Iterable[Any], prompt: str | None, start: int = 1
    ) -> Iterator[Request]:
        adapter = self.adapter

        def started(number: int, item: Any) -> Request:
            request = Request(number, None, prompt)
            with noting(request.name):
                request.item = adapter.detached(item)
            return request

        def early(request: Request) -> Request:
            with noting(request.name):
                adapter.read(request)
                if adapter.can_prepare_in_threads:
                    adapter.prepare(request)
            return request

        requests = (started(number, item) for number, item in enumerate(inputs, start))
        is_threaded = adapter.reader.is_slow and not (isinstance(inputs, Sized) and len(inputs) < 2)
        threads = min(self._settings.threads, _MOST_THREADS)
        for request in (
            in_threads(early, requests, threads, self._is_on_gpu)
            if is_threaded
            else map(early, requests)
        ):
            if not adapter.can_prepare_in_threads:
                with noting(request.name):
                    adapter.prepare(request)
            yield request


def _warn(numbers: list[int], doubt: str) -> None:
    warnings.warn(f"Input{'s' * (len(numbers) > 1)} {listing(numbers)}: {doubt}", stacklevel=3)
