"""The few lines that run a final model, from inside its output folder."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.core.artifact import MODEL_FILE, Artifact
from pipeline.core.cache import Cache
from pipeline.models.sentence import MODEL_SETTINGS, MODULES_FILE
from pipeline.models.sentence.drop_in import content_of
from pipeline.report.interface import Interface, interface_of, quoted, session_setup
from pipeline.report.model import Execution
from pipeline.sessions import Settings
from pipeline.tasks import TASKS
from pipeline_runtime.batching import MASK, Arrays, jagged_pairs
from pipeline_runtime.sessions.openvino import PRECISION
from pipeline_runtime.sessions.settings import CPU_PROVIDER, SessionSettings
from pipeline_runtime.signature import Signature

_READ_BY_OPTIMUM = {"last_hidden_state", "logits"}
_SENTENCE_CALLS = {
    "SentenceTransformer": 'encode(["Your text."])',
    "CrossEncoder": 'predict([("Your query.", "Your text.")])',
}


def usage(
    final: Artifact,
    execution: Execution,
    signature: Signature,
    batch: Arrays,
    files: Mapping[str, str | Path],
    sets_threads: bool,
    cache: Cache,
) -> dict[str, str]:
    """Return the lines that run the model, under the name of each library that can run it.

    ``batch`` shows the inputs' shapes.
    """
    model, settings = interface_of(final, cache), execution.settings
    setup = list(session_setup(settings, sets_threads or bool(execution.trials)))
    # An input that has no batch axis is stored with one.
    ranks = {spec.name: len(spec.shape) for spec in signature.inputs if spec.has_rank}
    batch = {n: x[0, ...] if x.ndim > ranks.get(n, x.ndim) else x for n, x in batch.items()}
    if not settings.target.uses_onnxruntime:
        return {settings.target.runtime: "\n".join(_openvino(model, batch))}
    snippets = {
        "onnxruntime": _plain(model, settings, setup, batch),
        "cuda-graph": _replayed(model, settings, setup, batch),
        "optimum": _optimum(model, settings, setup, signature, files),
        "sentence-transformers": _sentence(model, settings, setup, signature, files),
    }
    return {library: text for library, lines in snippets.items() if (text := "\n".join(lines))}


def without_processors(lines: Mapping[str, str]) -> dict[str, str]:
    """Leave out the libraries that would prepare inputs with the model's own processor."""
    kept = "onnxruntime", "cuda-graph", "openvino", "pipeline"
    return {name: x for name, x in lines.items() if name in kept}


def _opening(settings: SessionSettings, setup: list[str]) -> Iterator[str]:
    yield from ("import numpy as np", "import onnxruntime as ort", "", *setup)
    yield from session_lines(settings, MODEL_FILE)


def session_lines(settings: SessionSettings, file: str) -> Iterator[str]:
    providers, own = (
        repr(settings.providers).replace("'", '"'),
        settings.backend.execution_providers[0],
    )
    yield f'session = ort.InferenceSession("{file}", options, providers={providers})'
    if own != CPU_PROVIDER:
        # ONNX Runtime falls back to the CPU with no more than a line in its log.
        yield f'assert "{own}" in session.get_providers()'


def _plain(model: Interface, settings: Settings, setup: list[str], batch: Arrays) -> Iterator[str]:
    yield from _opening(settings.with_backend, setup)
    yield from stand_ins(model, batch)
    yield f"outputs = session.run({quoted(model.outputs)}, inputs)"


def _replayed(
    model: Interface, settings: Settings, setup: list[str], batch: Arrays
) -> Iterator[str]:
    """Yield the lines that run the model as it was timed, if that was as a CUDA graph."""
    if not settings.cuda_graphs:
        return
    device = quoted(settings.target.device)
    yield from _opening(settings.with_backend.capturing, setup)
    yield from stand_ins(model, batch)
    yield from (
        "# Some kernels of earlier releases read freed memory in a replay.",
        'assert [*map(int, ort.__version__.split(".")[:2])] >= [1, 32]',
        "binding, buffers = session.io_binding(), {}",
        "for name, array in inputs.items():",
        f"    buffers[name] = ort.OrtValue.ortvalue_from_numpy(array, {device})",
        "    binding.bind_ortvalue_input(name, buffers[name])",
        f"for name in {quoted(model.outputs)}:",
        f"    binding.bind_output(name, {device})",
        "session.run_with_iobinding(binding)  # captures the graph",
        "",
        "# Repeat this for new inputs of the same shapes. Others need a session of their own.",
        "for name, array in inputs.items():",
        "    buffers[name].update_inplace(array)",
        "session.run_with_iobinding(binding)",
        "outputs = binding.copy_outputs_to_cpu()",
    )


def _openvino(model: Interface, batch: Arrays) -> Iterator[str]:
    yield from ("import numpy as np", "import openvino as ov", "")
    yield f'model = ov.Core().compile_model("{MODEL_FILE}", "CPU", {json.dumps(PRECISION)})'
    yield from stand_ins(model, batch)
    yield "outputs = model(inputs).to_tuple()"


def stand_ins(model: Interface, batch: Arrays) -> Iterator[str]:
    yield "inputs = {  # stand-ins for your own"
    jagged = jagged_pairs(batch)
    for name, array in batch.items():
        shape = (batch[jagged[name]].size,) if name in jagged else array.shape
        # A speed or a length of 0 would fail.
        is_setting = array.ndim < 2 and name not in jagged
        fill = "ones" if name == MASK or name in jagged.values() or is_setting else "zeros"
        kind = model.input_types[name]
        value = f'full({shape}, "", object)' if kind == "object" else f"{fill}({shape}, np.{kind})"
        yield f"    {quoted(name)}: np.{value},"
    yield "}"


def _optimum(
    model: Interface,
    settings: Settings,
    setup: list[str],
    signature: Signature,
    files: Mapping[str, str | Path],
) -> Iterator[str]:
    """Yield the lines for Optimum, if the folder has the config, processor and names it needs."""
    task = TASKS[signature.task].input_task(signature)
    name, output = task.optimum or ("", "")
    config = content_of(files.get("config.json"))
    call = task.modality.processor_call(signature, files)
    is_known = "model_type" in config and "pretrained_cfg" not in config
    if not (call and is_known and output in model.outputs):
        return
    yield from ("import onnxruntime as ort", f"from optimum.onnxruntime import {name}")
    yield from (*call.imports, f"from transformers import {call.class_name}", "", *setup)
    flags = f", provider_options={settings.provider_options}" if settings.provider_options else ""
    provider = settings.target.execution_provider
    yield f"model = {name}.from_pretrained("
    yield f'    ".", provider="{provider}", session_options=options{flags}'
    yield from (")", f'processor = {call.class_name}.from_pretrained(".")')
    yield f'outputs = model(**processor({call.arguments}, return_tensors="pt"))'


def _sentence(
    model: Interface,
    settings: Settings,
    setup: list[str],
    signature: Signature,
    files: Mapping[str, str | Path],
) -> Iterator[str]:
    """Yield the lines for sentence-transformers, if it can load the folder and use any batch."""
    is_free = all(isinstance(size, str) for spec in signature.inputs for size in spec.shape)
    if MODULES_FILE not in files or not is_free or not {*model.outputs} & _READ_BY_OPTIMUM:
        return
    name = content_of(files.get(MODEL_SETTINGS)).get("model_type")
    name = name if name in _SENTENCE_CALLS else "SentenceTransformer"
    yield from (
        "import onnxruntime as ort",
        f"from sentence_transformers import {name}",
        "",
        *setup,
    )
    flags = (
        f', "provider_options": {settings.provider_options}' if settings.provider_options else ""
    )
    provider = settings.target.execution_provider
    yield f'runtime = {{"provider": "{provider}", "session_options": options{flags}}}'
    yield f'model = {name}(".", backend="onnx", model_kwargs=runtime)'
    yield f"outputs = model.{_SENTENCE_CALLS[name]}"
