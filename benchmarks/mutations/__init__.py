"""Damage a sound model in many ways, and let the real run judge it."""

from pathlib import Path
from typing import Any

import pipeline
from benchmarks.mutations.models import MODELS, SAMPLES, save
from pipeline.core.progress import silenced

SOUND: dict[str, list[Any]] = {
    "unchanged": ["export"],
    "int8": ["quantize"],
    "dynamic int8": [{"quantize": {"mode": "dynamic"}}],
}


def verdict(name: str, passes: list[Any], is_labelled: bool, seed: int, folder: Path) -> str:
    case, file = MODELS[name], folder / f"{name} {seed}" / "model.onnx"
    if not file.exists():
        file.parent.mkdir()
        save(name, seed, file)
    hook = {"name": "samples", "model": name, "seed": seed, "is_labelled": is_labelled}
    recipe = {
        "model": str(file),
        "task": case.task,
        "outputs": {case.output: case.role} if case.role else {},
        "user_script": str(Path(__file__).with_name("script.py")),
        "data": {"dataset": "numbers", "pre_process": hook, "batch_size": 64},
        "passes": passes,
        "latency": {"runs": 1, "warmup": 0},
        "report": {"diagnose": "never", "gallery": 0},
    }
    with silenced():
        places = {"output": folder / "out", "cache": folder / "cache"}
        return pipeline.run(recipe, samples=SAMPLES, **places).verdict  # type: ignore[arg-type]


def damaged(name: str, how: str) -> list[Any]:
    """The damage comes on top of int8's own noise."""
    return ["quantize", {"damage": {"how": how, "has_softmax": MODELS[name].has_softmax}}]
