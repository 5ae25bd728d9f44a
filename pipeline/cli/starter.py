"""A first recipe for a model."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.verbosity import quiet_libraries
from pipeline.recipe.load import load_recipe, shipped_recipes
from pipeline.recipe.schema import Recipe
from pipeline.recipe.text import SUFFIXES, read_recipe_file
from pipeline.recipe.writing import as_yaml, refuse_existing, write_new
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.paths import from_home

_IMAGENET_CLASSES = 1000
_OTHER_DATA = "an .npz file with an array for each of {inputs}, and optionally labels"
_AUDIO_DATA = "a folder of WAV, FLAC or MP3 files, with file_name and text in a metadata.csv"
_TEXT_DATA = "a CSV, TSV, JSON Lines or parquet file, a folder of those, or a hub id"
_PROMPTS = 'If the model needs prompts, set data.prompts: {query: "query: ", document: "passage: "}'


def write_starter(model: str, data: str | None, task: str | None, target: Path | None) -> Path:
    recipe = load_recipe({"model": model, "task": task, "data": {"made_up": {}}}, {}, data)
    name = Path(model).absolute().name.removesuffix(".onnx")
    target = from_home(target or f"{name}.yaml")
    if target.suffix.lower() not in SUFFIXES:
        raise PipelineError(f"--output {target}: the name must end in .json, .yaml or .yml")
    refuse_existing([target])
    folder = target.resolve().parent
    content, advice = _content(recipe, folder)
    usual = Path("outputs", target.stem).resolve()
    if Path(recipe.model).is_relative_to(usual):
        content["output"] = _relative(f"{usual}-next", folder)
    if target.suffix.lower() == ".json":
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    else:
        text = as_yaml(content, [*advice, "`pipeline schema` describes every field."])
    write_new({target: text})
    return target


@quiet_libraries()
def _content(recipe: Recipe, folder: Path) -> tuple[dict[str, Any], list[str]]:
    """Return the recipe's fields, and advice on what to do next."""
    from pipeline.data.sources.find import find_source
    from pipeline.models.find import find_model
    from pipeline.runner.data_plan import FoundRows
    from pipeline.runner.task_choice import with_task_for_data

    source = find_source(recipe.data, None, set()) if recipe.data.source else None
    model = find_model(recipe.model, recipe.task)
    with TemporaryDirectory() as scratch:
        cache, rows = Cache(Path(scratch)), FoundRows(recipe.data, False, set(), source)
        signature = with_task_for_data(model.signature(cache), rows, cache, recipe.task)
    takes_images = signature.inputs[0].role == "image" and model.image_processor is not None
    task = TASKS[signature.task]
    has_other_labels = task.fits_output("detections") or task.decodes_tokens
    takes_classes = takes_images and not (has_other_labels or task.label_rule.dense)
    data: dict[str, Any]
    if recipe.data.source:
        data, advice = {"source": _relative(recipe.data.source, folder)}, []
        if source and source.corpus and not getattr(model.tokenizer, "prompts", None):
            advice = [_PROMPTS]
    elif takes_classes and model.trained and signature.class_count == _IMAGENET_CLASSES:
        data = read_recipe_file(shipped_recipes()["resnet-50"])["data"]
        advice = ["The data is a part of ImageNet. For your own images, change data.source."]
    elif takes_classes and (folder / "images").is_dir():
        data, advice = {"source": "./images"}, []
    elif takes_images:
        data = {"fallback": "sample"}
        advice = [
            f"Set data.source to {task.image_data}.",
            "Until then the run uses a built-in sample without labels, and measures no accuracy.",
        ]
    else:
        reads_text = "input_ids" in signature.names and model.tokenizer is not None
        kinds = _TEXT_DATA if reads_text else _OTHER_DATA.format(inputs=", ".join(signature.names))
        kinds = _AUDIO_DATA if signature.inputs[0].role == "audio" else kinds
        data = {"made_up": {}}
        advice = [
            "Synthetic inputs show speed and size, but no accuracy. Before you ship the model,",
            "replace made_up with a source:",
            f"{kinds}.",
        ]
    content = {
        "model": _relative(recipe.model, folder),
        "task": signature.task,
        "data": data,
        "passes": [item.name for item in recipe.passes],
    }
    budget = "With labels, the main metric may lose one point. goals: {max_drop: 0.5} changes that."
    return content, [*advice, *TASKS[signature.task].advice, budget]


def _relative(location: str, folder: Path) -> str:
    """Return a path inside the folder as ``./path``, so that it cannot pass for a model's name."""
    path = Path(location)
    return f"./{path.relative_to(folder).as_posix()}" if path.is_relative_to(folder) else location
