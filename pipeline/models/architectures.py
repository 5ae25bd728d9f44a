"""Which task a model is for, and which class loads it. Optimum keeps the tables."""

from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from pipeline.models.configs import architecture
from pipeline.models.saved import SavedModel
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.signature import DEFAULT_TASK, OutputKind, TensorSpec

_NO_HEAD = "feature-extraction"
_IMAGE_TOWER = "VisionModelWithProjection"


def auto_class(hub_task: str, config: Any) -> Any:
    """Return the transformers class that loads a model of this config for the task."""
    import transformers
    from optimum.exporters.tasks import TasksManager

    # No auto class keeps the projection, without which the vectors would not be the model's.
    if hub_task == _NO_HEAD and (name := (config.architectures or [""])[0]).endswith(_IMAGE_TOWER):
        tower = getattr(transformers, name)
        return SimpleNamespace(
            from_pretrained=tower.from_pretrained,
            from_config=lambda config, **_: tower(config),
        )
    # The encoder alone, which is all that an embedding model saves of a T5.
    has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if hub_task == _NO_HEAD and has_encoder and hasattr(config, "num_decoder_layers"):
        return transformers.AutoModelForTextEncoding
    return TasksManager.get_model_class_for_task(hub_task, model_type=config.model_type)


def hub_task_of(class_name: str) -> str | None:
    """Return a class's hub task. One that Optimum does not know is judged by its name."""
    import transformers
    from optimum.exporters.tasks import TasksManager
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

    _, found, head = class_name.rpartition("For")
    # Optimum would take BART for a masked model, which it is also listed as.
    if class_name in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values():
        return "text2text-generation"
    heads = (head[:end] for end in range(len(head), 0, -1) if found)
    for name in (*(f"AutoModelFor{start}" for start in heads), class_name):
        with suppress(AttributeError, ImportError, ValueError):
            return TasksManager.infer_task_from_model(getattr(transformers, name))
    return (
        _NO_HEAD
        if class_name.endswith(("Model", _IMAGE_TOWER)) and "Head" not in class_name
        else None
    )


def task_of_folder(name: str, saved: SavedModel, named: Task | None) -> Task:
    tasks = [task for task in TASKS.values() if task.hub_task]
    fitting = [named] if named else [t for t in tasks if t.fits_folder(saved.base, saved.config)]
    if not fitting:
        sentence = saved.sentence
        hub_task = sentence.hub_task if sentence else hub_task_of(architecture(saved.config))
        fitting = [task for task in tasks if task.hub_task == hub_task]
    if task := next((task for task in fitting if task.fits_config(saved.config)), None):
        return task
    kind = f"task: {name} is a {architecture(saved.config) or 'model of unknown class'}"
    writes = "Generation" in architecture(saved.config)
    if {"text_config", "vision_config"} <= saved.config.keys() and not writes:
        raise PipelineError(
            f"{kind}, which has one part for images and one for texts. A model such as CLIP or "
            "SigLIP needs no task, and gives a graph for each. To get only one, save it as a "
            "folder of its own, beside its processor: for CLIP's images, that is "
            "CLIPVisionModelWithProjection.from_pretrained(model).save_pretrained(folder)."
        )
    unfit = f", which does not fit {named.name!r}" if named else ""
    others = listing((task.name for task in tasks if task is not named), limit=20)
    raise PipelineError(
        f"{kind}{unfit}. Hub ids and folders can {'also ' * bool(named)}be used for {others}. Name "
        "one of those, or bring the model as an .onnx file or with model_zoo.register."
    )


def infer_task(
    inputs: Sequence[TensorSpec], output: Sequence[object], class_name: str, parts: Any
) -> str:
    """Infer a model's task from its first ``output``'s shape and the processors in ``parts``."""
    width = output[1] if len(output) == 2 and isinstance(output[1], int) else None
    reads_text = any(spec.name == "input_ids" for spec in inputs)
    hub_task = hub_task_of(class_name) if reads_text and class_name else None
    if hub_task == _NO_HEAD and any(spec.name == "pixel_values" for spec in inputs):
        hub_task = None  # it has a tower for images too, and is no text embedder
    # A module or a file that could generate is judged as it is, without a cache.
    # A single file is a single graph.
    tasks = (x for x in TASKS.values() if x.hub_task == hub_task and x.runner == "single_call")
    named = [task.name for task in tasks if hub_task]
    named += [name for name, task in TASKS.items() if task.fits_class(class_name)]
    # Asking for the parts may download a text model's tokenizer, which the run may never need.
    named += [n for n, task in TASKS.items() if not reads_text and task.fits_parts(parts, output)]
    fitting = (name for name, task in TASKS.items() if task.fits_graph(inputs, width))
    return named[0] if named else next(fitting, DEFAULT_TASK)


def map_facts(
    inputs: Sequence[TensorSpec], output: Sequence[Any], is_float: bool
) -> dict[str, Any]:
    """Return the signature's fields on a first output that could be a map of an image's pixels."""
    if len(inputs[0].shape) != 4 or len(output) not in (3, 4):
        return {}
    shape = tuple(axis if isinstance(axis, int) else "any" for axis in output[1:])
    return {"map_shape": shape, "gives_integers": not is_float}


def output_kind(shape: Sequence[Any], is_float: bool, problem_type: str | None) -> OutputKind:
    """Classify the first output by one sample's ``shape`` and the config's ``problem_type``."""
    if tuple(shape) in ((), (1,)):
        return "number" if is_float else "label"
    kinds: dict[Any, OutputKind] = {
        "regression": "number",
        "multi_label_classification": "multi_label",
    }
    return kinds.get(problem_type, "other")
