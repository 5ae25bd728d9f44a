"""``input_model``."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.compat.translate.draft import local_or_name
from pipeline.compat.translate.section import Names, OpenShapes, Section
from pipeline_runtime.errors import suggestion

_TASKS = {
    "image-classification": "image-classification",
    "text-classification": "text-classification",
    "sentiment-analysis": "text-classification",
    "token-classification": "token-classification",
    "ner": "token-classification",
    "question-answering": "question-answering",
    "fill-mask": "fill-mask",
    "feature-extraction": "embeddings",
    "sentence-similarity": "embeddings",
}
_AXES = {"batch_size": "batch", "sequence_length": "sequence", "batch": "batch"}
_KEPT_IO = {
    "input_names": Names,
    "input_shapes": OpenShapes,
    "input_types": Names,
    "output_names": Names,
}
_TORCH_TYPES = (
    *("float16", "float32", "float64", "half", "float", "double"),
    *("bool", "uint8", "int8", "int16", "int32", "int64", "short", "int", "long"),
)


@dataclass(frozen=True)
class InputModel:
    """Holds what the other sections need to know about the input model."""

    is_onnx: bool = False
    task: str | None = None
    about: dict[str, Any] = field(default_factory=dict)
    """What Olive tells the pre-process hooks of a Hugging Face model."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    axes: dict[str, str] = field(default_factory=lambda: dict(_AXES))
    """Our name for each of the recipe's dynamic axes."""


def translate_model(section: Section) -> InputModel:
    kinds = {"HfModel": _hugging_face, "PyTorchModel": _pytorch, "ONNXModel": _onnx}
    model = (section.choice("type", kinds) or section.require("type"))(section)
    section.idle("model_attributes")
    section.finish()
    return model


def _hugging_face(section: Section) -> InputModel:
    draft = section.draft
    path = section.location("model_path", local_or_name) or section.require("model_path")
    olive_task = section.choice("task", {name: name for name in _TASKS})
    draft.recipe["model"], task = path, _TASKS.get(olive_task)
    draft.recipe |= {"task": task} if task else {}
    loading = section.inner("load_kwargs", nested="extra_args")
    revision = loading.take("revision", str)
    trust = {"trust_remote_code": True} if loading.take("trust_remote_code", bool) else {}
    draft.recipe |= trust
    for key in ("torch_dtype", "dtype"):
        loading.only(key, "float32", "torch.float32", "auto")
    loading.idle("attn_implementation", "device_map", "use_safetensors")
    loading.finish()
    io, shapes, axes = _io_config(section.inner("io_config"), ("int64", "float32"))
    inputs, outputs = io.get("input_names", []), io.get("output_names", [])
    if revision or inputs not in ([], ["pixel_values"]) or outputs not in ([], ["logits"]):
        draft.call("hf_model", path, revision=revision, inputs=inputs, outputs=outputs)
    about = {"model_name": str(path), **({"task": olive_task} if olive_task else {}), **trust}
    return InputModel(False, task, about, shapes, axes)


def _pytorch(section: Section) -> InputModel:
    script, loader = section.script("model_script"), section.take("model_loader", str)
    if not script or not loader:
        missing = "model_loader" if script else "model_script"
        raise section.refusal(missing, "a PyTorchModel needs a model_script and a model_loader")
    if not loader.isidentifier():
        raise section.refusal("model_loader", f"expected a function's name, got {loader!r:.80}")
    given = section.take("io_config", str | dict)
    declared = None if isinstance(given, str) else given
    io_config = Section(declared, section.path("io_config"), section.draft)
    io, shapes, axes = _io_config(io_config, _TORCH_TYPES)
    name = section.draft.recipe["model"] = f"{Path(script.arguments[0]).stem}:{loader}"
    section.draft.call(
        "pytorch_model",
        name,
        script,
        loader,
        model_path=section.location("model_path", local_or_name),
        io_config=io if declared else given,
        dummy_inputs_func=section.take("dummy_inputs_func", str),
    )
    section.idle("model_file_format")
    return InputModel(shapes=shapes, axes=axes)


def _onnx(section: Section) -> InputModel:
    path = section.location("model_path") or section.require("model_path")
    if file := section.location("onnx_file_name", lambda name: (path / name).resolve()):
        path = file
    elif len(files := list(path.glob("*.onnx"))) == 1:
        path = files[0]
    section.draft.recipe["model"] = path
    return InputModel(is_onnx=True)


def _io_config(
    section: Section, types: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, list[int]], dict[str, str]]:
    io = {key: value for key, kind in _KEPT_IO.items() if (value := section.take(key, kind))}
    names, axes = io.get("input_names", []), dict(_AXES)
    for key in ("input_shapes", "input_types"):
        if key in io and len(io[key]) != len(names):
            raise section.refusal(key, "there must be one for each of input_names")
    for kind in io.get("input_types", ()):
        if kind not in types:
            advice = suggestion(kind, types)
            raise section.refusal("input_types", f"{kind!r} is not supported. {advice}")
    shapes = dict(zip(names, io.get("input_shapes", ()), strict=False))
    for key in ("dynamic_axes", "dynamic_shapes"):
        given = section.take(key, dict | list, {})
        by_input = given if isinstance(given, dict) else dict(zip(names, given, strict=False))
        for name in names:
            labels = Section(by_input.get(name), section.path(f"{key}.{name}"), section.draft)
            for axis, given_label in labels.rest().items():
                # In dynamic_shapes, the bounds of an axis follow its name.
                label = (given_label or [None])[0] if isinstance(given_label, list) else given_label
                if not isinstance(label, str):
                    raise labels.refusal(axis, f"expected a name, got {given_label!r:.80}")
                if axis == "0" or (axis == "1" and len(shapes.get(name, ())) < 4):
                    axes[label] = "batch" if axis == "0" else "sequence"
                else:
                    section.note(
                        key,
                        f"axis {axis} of {name!r} stays fixed. Only the batch "
                        "and a sequence's length can be dynamic.",
                    )
    section.idle("output_shapes", "output_types")
    section.finish()
    return io, shapes, axes
