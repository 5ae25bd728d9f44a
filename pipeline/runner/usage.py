"""The few lines that run a final model, from inside its output folder."""

import json
from collections.abc import Iterator

import onnx

from pipeline.artifact import MODEL_FILE, Artifact
from pipeline.batching import MASK, jagged_pairs
from pipeline.cache import read_json
from pipeline.models.text import TOKENIZER_FILES
from pipeline.report.model import Execution
from pipeline.runner.inputs import Inputs
from pipeline.runtime import LEVELS, PROVIDERS, Settings

# Each task's class in Optimum, and the output that the class reads.
_OPTIMUM = {
    "image-classification": ("ORTModelForImageClassification", "logits"),
    "text-classification": ("ORTModelForSequenceClassification", "logits"),
    "token-classification": ("ORTModelForTokenClassification", "logits"),
    "question-answering": ("ORTModelForQuestionAnswering", "start_logits"),
    "fill-mask": ("ORTModelForMaskedLM", "logits"),
    "embeddings": ("ORTModelForFeatureExtraction", "last_hidden_state"),
}
_TOKENS = {"input_ids", MASK, "token_type_ids"}


def usage(
    final: Artifact, execution: Execution, inputs: Inputs, sets_threads: bool
) -> dict[str, str]:
    """Under the name of each library that can run it."""
    graph, settings = (
        onnx.load(final.model_path, load_external_data=False).graph,
        execution.settings,
    )
    setup = list(_setup(settings, sets_threads or bool(execution.trials)))
    snippets = {
        "onnxruntime": _plain(graph, settings, setup, inputs),
        "optimum": _optimum(graph, settings, setup, inputs),
    }
    return {library: text for library, lines in snippets.items() if (text := "\n".join(lines))}


def _output_names(graph: onnx.GraphProto) -> list[str]:
    return [value.name for value in graph.output]


def _quoted(names: str | list[str]) -> str:
    return json.dumps(names, ensure_ascii=False)


def _setup(settings: Settings, with_threads: bool) -> Iterator[str]:
    if settings.provider != "cpu":
        yield "ort.preload_dlls()"
    yield "options = ort.SessionOptions()"
    if with_threads:
        yield f"options.intra_op_num_threads = {settings.threads}"
    if settings.optimization != "all":
        level = LEVELS[settings.optimization]
        yield f"options.graph_optimization_level = ort.GraphOptimizationLevel.{level}"
    if settings.parallel:
        yield "options.execution_mode = ort.ExecutionMode.ORT_PARALLEL"


def _plain(
    graph: onnx.GraphProto, settings: Settings, setup: list[str], inputs: Inputs
) -> Iterator[str]:
    yield from ("import numpy as np", "import onnxruntime as ort", "", *setup)
    providers = repr(settings.providers).replace("'", '"')
    yield f'session = ort.InferenceSession("{MODEL_FILE}", options, providers={providers})'
    if settings.provider != "cpu":
        # ONNX Runtime falls back to the CPU with no more than a line in its log.
        yield f'assert "{PROVIDERS[settings.provider]}" in session.get_providers()'
    yield "inputs = {  # stand-ins for your own"
    batch = inputs.evaluation.samples.batches_to_time(inputs.signature.fixed_batch or 1)[0]
    jagged = jagged_pairs(batch)
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    for name, array in batch.items():
        shape = (batch[jagged[name]].size,) if name in jagged else array.shape
        fill = "ones" if name == MASK or name in jagged.values() else "zeros"
        dtype = onnx.helper.tensor_dtype_to_np_dtype(types[name])
        yield f"    {_quoted(name)}: np.{fill}({shape}, np.{dtype}),"
    yield from ("}", f"outputs = session.run({_quoted(_output_names(graph))}, inputs)")


def _optimum(
    graph: onnx.GraphProto, settings: Settings, setup: list[str], inputs: Inputs
) -> Iterator[str]:
    """Nothing, unless the folder has the config, processor and names that the class needs."""
    signature, files = inputs.signature, {file.name: file for file in inputs.model.companion_files}
    name, output = _OPTIMUM.get(signature.task, ("", ""))
    config = read_json(files["config.json"]) if "config.json" in files else {}
    shape, is_image = signature.inputs[0].shape, signature.task == "image-classification"
    if is_image:
        fits = signature.names == ["pixel_values"] and "preprocessor_config.json" in files
    else:
        fits = set(signature.names) <= _TOKENS and not files.keys().isdisjoint(TOKENIZER_FILES)
    is_known = "model_type" in config and "pretrained_cfg" not in config
    if not (fits and is_known and output in _output_names(graph)):
        return
    processor = "AutoImageProcessor" if is_image else "AutoTokenizer"
    yield from ("import onnxruntime as ort", f"from optimum.onnxruntime import {name}")
    yield from ["from PIL import Image"] if is_image else []
    yield from (f"from transformers import {processor}", "", *setup)
    flags = f", provider_options={settings.provider_options}" if settings.provider_options else ""
    yield f"model = {name}.from_pretrained("
    yield f'    ".", provider="{PROVIDERS[settings.provider]}", session_options=options{flags}'
    yield from (")", f'processor = {processor}.from_pretrained(".")')
    samples = '[Image.new("RGB", (256, 256))]' if is_image else '["Your text."]'
    samples += f" * {signature.fixed_batch}" if (signature.fixed_batch or 1) > 1 else ""
    if not is_image:
        is_fixed = isinstance(shape[-1], int)
        padding = f'"max_length", max_length={shape[-1]}' if is_fixed else "True"
        samples += f", truncation=True, padding={padding}"
    yield f'outputs = model(**processor({samples}, return_tensors="pt"))'
