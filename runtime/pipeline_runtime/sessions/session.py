"""A model that its target's runtime has loaded."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import onnxruntime as ort

from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.sessions.replay import Replays, open_for_replays
from pipeline_runtime.sessions.settings import LEVELS, SessionSettings
from pipeline_runtime.verbosity import is_verbose

VERSION: str = ort.__version__

NOISE_INPUT = "pipeline_noise_start"
"""The extra input of a model whose noise is fixed. The session feeds it by itself."""

_WARNINGS, _FATAL_ONLY = 2, 4


class Session:
    """Takes and gives float32, also where the model's own inputs and outputs are float16.

    Maps and sequences come out as arrays.
    """

    def __init__(
        self,
        model: Path | bytes,
        settings: SessionSettings,
        optimize: bool = True,
        profile_in: Path | None = None,
        skipped_optimizers: Sequence[str] = (),
        engine: Callable[..., Any] | None = None,
    ) -> None:
        """Load the model. ``engine`` stands in for ONNX Runtime's ``InferenceSession``."""
        self.settings, self.threads, self.device = (
            settings,
            settings.threads,
            settings.backend.device,
        )
        self.replays: Replays | None = None
        options = _session_options(settings, optimize)
        options.enable_profiling = self.is_profiling = profile_in is not None
        if profile_in:
            options.profile_file_prefix = str(profile_in / str(id(self)))
        if settings.backend.runtime == "openvino":
            from pipeline_runtime.sessions.openvino import OpenVinoSession

            with failing_as("OpenVINO cannot load the model"):
                self.engine: Any = OpenVinoSession(model, settings)
        else:
            opener = partial(
                engine or ort.InferenceSession,
                model,
                options,
                enable_fallback=False,
                disabled_optimizers=set(skipped_optimizers),
            )
            self.replays = open_for_replays(opener, settings)
            with failing_as("ONNX Runtime cannot load the model"):
                replays = self.replays
                self.engine = replays.session if replays else opener(providers=settings.providers)
        if settings.backend.execution_providers[0] not in self.engine.get_providers():
            raise PipelineError(f"provider {settings.provider!r} is installed but did not start")
        inputs = [*self.engine.get_inputs(), *self.engine.get_overridable_initializers()]
        outputs = self.engine.get_outputs()
        self.metadata: dict[str, str] = self.engine.get_modelmeta().custom_metadata_map
        self.output_names: list[str] = [output.name for output in outputs]
        self.input_shapes = {value.name: tuple(value.shape) for value in inputs}
        self.output_shapes = {value.name: tuple(value.shape) for value in outputs}
        self._stored_ranks = {name: len(shape) + 1 for name, shape in self.input_shapes.items()}
        self.types: dict[str, str] = {value.name: value.type for value in (*inputs, *outputs)}
        self.half_inputs = {value.name for value in inputs if value.type == "tensor(float16)"}

    def run(self, inputs: Arrays, outputs: Sequence[str] | None = None) -> Arrays:
        names, replays = list(outputs or self.output_names), self.replays
        with _naming_shapes(inputs):
            typed = self.typed(inputs)
            if not replays:
                results = self.engine.run(names, typed)
            elif outputs or self.is_profiling:
                results = replays.run_plainly(typed, names).values()
            else:
                results = replays.run(typed, names).values()
        return {
            name: result.astype(np.float32)
            if self.types[name] == "tensor(float16)"
            else _as_array(result)
            for name, result in zip(names, results, strict=True)
        }

    def calls_to_time(self, batches: Sequence[Arrays]) -> Sequence[Callable[[], object]]:
        """Return a function for each batch that runs it, as a CUDA graph where ``run`` would."""
        with _naming_shapes(batches[0]):
            replays = self.replays
            calls = replays and replays.calls([*map(self.typed, batches)], self.output_names)
        return calls or [*map(self.call_to_time, batches)]

    def call_to_time(self, inputs: Arrays) -> Callable[[], object]:
        """Return a function that runs the model once, and converts or copies no tensor."""
        if self.device == "cpu":
            run = partial(self.engine.run, self.output_names, self.typed(inputs))
        else:
            run = partial(self.run_bound, self.bind(inputs))

        def call() -> object:
            try:
                return run()
            except Exception as error:
                raise _failure(inputs, error) from error

        return call

    def bind(self, inputs: Arrays) -> ort.IOBinding:
        """Put the inputs and outputs in the provider's own memory, and run once to warm up."""
        device, binding = self.device, self.new_binding()
        with _naming_shapes(inputs):
            self.bind_inputs(binding, inputs)
            for name in self.output_names:
                binding.bind_output(name, device)
            binding.synchronize_inputs()
            # The first run at a shape allocates, chooses kernels or builds an engine.
            self.run_bound(binding)
        return binding

    def new_binding(self) -> ort.IOBinding:
        return self.engine.io_binding()

    def bind_inputs(self, binding: ort.IOBinding, inputs: Arrays) -> dict[str, ort.OrtValue]:
        """Bind the inputs and return their values, which on the CPU share the arrays' memory."""
        device, values = self.device, {}
        for name, array in self.typed(inputs).items():
            values[name] = ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"), device)
            binding.bind_ortvalue_input(name, values[name])
        return values

    def run_bound(self, binding: ort.IOBinding) -> None:
        self.engine.run_with_iobinding(binding, self.replays and self.replays.plainly)
        binding.synchronize_outputs()

    def feed(self, inputs: Arrays) -> Arrays:
        """Drop the extra axis 0 under which an input that is not batch-first is stored."""
        ranks = self._stored_ranks
        return {name: x[0, ...] if x.ndim == ranks.get(name) else x for name, x in inputs.items()}

    def typed(self, inputs: Arrays) -> Arrays:
        """Return the inputs as the runtime takes them."""
        inputs = self.feed(inputs)
        if NOISE_INPUT in self.input_shapes:
            content = b"".join(array.tobytes() for array in inputs.values() if array.ndim)
            inputs[NOISE_INPUT] = np.array(crc32(content), np.int64)
        inputs |= {name: x.astype(object) for name, x in inputs.items() if x.dtype.kind == "U"}
        return inputs | {n: inputs[n].astype(np.float16) for n in self.half_inputs & inputs.keys()}

    def end_profiling(self) -> list[dict[str, Any]]:
        self.is_profiling = False
        if self.settings.backend.runtime == "openvino":
            return self.engine.kernels()
        file = Path(self.engine.end_profiling())
        try:
            return json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise PipelineError(
                f"ONNX Runtime could not write its profile in {file.parent.parent}. If that disk "
                "is full, free some space or set TMPDIR."
            ) from error


def _as_array(output: Any) -> np.ndarray:
    """Return an output as an array.

    A map gives its values by sorted key, and a sequence a row for each item, padded with NaN.
    """
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)])
    if not isinstance(output, list):
        return np.zeros(0) if output is None else output
    rows = [_as_array(item).ravel() for item in output]
    if len({len(row) for row in rows}) == 1:
        return np.stack(rows)
    is_text = any(row.dtype == object for row in rows)
    shape = len(rows), max(map(len, rows), default=0)
    table = np.full(shape, "", object) if is_text else np.full(shape, np.nan)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table


def _session_options(settings: SessionSettings, optimize: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = _WARNINGS if is_verbose() else _FATAL_ONLY
    # An idle session's spinning threads would steal the cores from whatever runs next.
    for key, value in {"session.force_spinning_stop": "1", **settings.config}.items():
        options.add_session_config_entry(key, value)
    level = LEVELS[settings.optimization if optimize else "off"]
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    if settings.parallel:
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    if not optimize:
        options.add_session_config_entry("session.disable_prepacking", "1")
        # Runs Shape nodes first; left to the end, they would keep every tensor alive.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return options


@contextmanager
def _naming_shapes(inputs: Arrays) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _failure(inputs, error) from error


def _failure(inputs: Arrays, error: Exception) -> PipelineError:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    return PipelineError(f"the model failed on {shapes}: {' '.join(str(error).split())}")
