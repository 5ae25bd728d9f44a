"""What the script of a translated recipe calls. Converted recipes depend on these signatures."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from math import isfinite
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from pipeline.compat.handlers import OnnxHandler, TorchHandler
from pipeline.compat.hooks import as_tensors, marked
from pipeline.compat.shim import lend_model
from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.faults import fault, place, user_code
from pipeline.hooks.hook import Function
from pipeline.hooks.scripts import run_script, user_code_digest
from pipeline.models.zoo.registry import Pretrained, ZooEntry
from pipeline.targets import TARGETS
from pipeline_runtime.errors import PipelineError, suggestion

__all__ = ["built_in_hooks", "custom_metric", "hf_model", "pytorch_model", "script"]


def built_in_hooks() -> None:
    """Register the components, passes and metrics that come with Olive."""
    from pipeline.compat.class_metrics import METRICS
    from pipeline.compat.components import COMPONENTS
    from pipeline.compat.surgeries import PASSES

    passes = {function.__name__: function for function in PASSES}
    for kind, functions in {**COMPONENTS, "pass": passes, "metric": METRICS}.items():
        for name, function in functions.items():
            CATALOGS[kind].add(name, function)


def script(path: Path, script_dir: Path | None = None) -> ModuleType:
    """Run an Olive script, unless it has run already."""
    return run_script(path.resolve(), [script_dir.resolve()] if script_dir else [])


def hf_model(
    model: str | Path,
    revision: str | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> None:
    """Choose a hub or folder model's revision, and the names of its inputs and outputs."""
    name = str(model.resolve()) if isinstance(model, Path) else model
    factory = Pretrained(name, revision, tuple(inputs), tuple(outputs))
    lend_model(name, ZooEntry(factory, dict, lambda output: output, None, None))


def pytorch_model(
    name: str,
    module: ModuleType,
    model_loader: str,
    model_path: str | Path | None = None,
    io_config: Mapping[str, Any] | str | None = None,
    dummy_inputs_func: str | None = None,
) -> None:
    """Put the model that a script loads in the zoo."""
    handler = TorchHandler(
        str(model_path) if model_path else None,
        _function(module, model_loader),
        _function(module, io_config) if isinstance(io_config, str) else io_config,
        _function(module, dummy_inputs_func) if dummy_inputs_func else None,
    )

    loader = user_code_digest(getattr(module, model_loader))

    def outputs(output: Any, loader: str = loader) -> Any:
        """Name the outputs. The default of ``loader`` puts the user's code into the cache key."""
        return handler.named_outputs(output)

    lend_model(name, ZooEntry(handler.load_model, handler.example, outputs, None, None))


def custom_metric(
    name: str,
    sub_types: Sequence[str],
    module: ModuleType,
    metric_func: str | None = None,
    evaluate_func: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Register a metric hook named ``<name>-<sub-type>`` for each sub-type."""
    function, options = _function(module, str(evaluate_func or metric_func)), kwargs or {}

    @cache
    def evaluate(model_path: Path, provider: str) -> Any:
        target = TARGETS[provider]
        device = "gpu" if target.is_gpu else "cpu"
        provider = target.execution_provider if target.is_gpu else "CPUExecutionProvider"
        return function(OnnxHandler(str(model_path)), device, [provider], **options)

    def pick(result: Any, sub_type: str) -> float:
        is_named = isinstance(result, Mapping) and sub_type in result
        value = result[sub_type] if is_named else result if len(sub_types) == 1 else None
        with suppress(TypeError, ValueError, RuntimeError):
            # A resample may leave a metric undefined; a whole evaluation may not.
            if isfinite(number := float(value)) or not evaluate_func:  # type: ignore[arg-type]
                return number
        where = place(getattr(module, str(evaluate_func or metric_func)))
        problem = f"expected a finite number for {sub_type!r}, but got {result!r:.80}"
        raise fault(f"metric {name!r}", where, problem)

    def hook(sub_type: str) -> Function:
        def of_outputs(predictions: Any, labels: Any, scores: Any) -> float:
            output = SimpleNamespace(preds=as_tensors(predictions), logits=as_tensors(scores))
            return pick(function(output, as_tensors(labels), **options), sub_type)

        def of_model(model_path: Path, provider: str) -> float:
            return pick(evaluate(model_path, provider), sub_type)

        return marked(of_model, ["model_path"]) if evaluate_func else of_outputs

    for sub_type in sub_types:
        CATALOGS["metric"].add(f"{name}-{sub_type}", hook(sub_type))


def _function(module: ModuleType, name: str) -> Function:
    """Return a script's function, wrapped so that its errors name their line."""
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise PipelineError(
            f"{module.__file__} has no function {name!r}. {suggestion(name, functions)}"
        )
    function = functions[name]

    def call(*arguments: Any, **options: Any) -> Any:
        with user_code(name, function):
            return function(*arguments, **options)

    return call
