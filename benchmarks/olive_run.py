"""Olive on the same work as our run: export, static int8, and both models evaluated and timed."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from olive.data.registry import Registry
from olive.workflows import run

from benchmarks.peers import samples


@Registry.register_dataset()
def stored_samples(folder: str) -> list[Any]:
    return [({k: v[0] for k, v in x.items()}, int(label)) for x, label in samples(Path(folder))]


@Registry.register_post_process()
def best_class(output: Any) -> Any:
    return getattr(output, "logits", output).argmax(1)


def run_olive(work: Path) -> Path:
    example, _ = next(samples(work / "calibration"))

    def data(name: str) -> dict[str, Any]:
        return {
            "name": name,
            "load_dataset_config": {"type": "stored_samples", "folder": str(work / name)},
            "post_process_data_config": {"type": "best_class"},
        }

    top1 = {
        "name": "accuracy_score",
        "priority": 1,
        "metric_config": {"task": "multiclass", "num_classes": 1000},
    }
    metrics = [
        {"name": kind, "type": kind, "data_config": "evaluation", "sub_types": [sub_type]}
        for kind, sub_type in (("accuracy", top1), ("latency", {"name": "avg", "priority": 2}))
    ]
    run(
        {
            "input_model": {
                "type": "HfModel",
                "model_path": "google/vit-base-patch16-224",
                "task": "image-classification",
                "io_config": {
                    "input_names": list(example),
                    "input_shapes": [list(np.shape(array)) for array in example.values()],
                    "output_names": ["logits"],
                    "dynamic_axes": {name: {"0": "batch"} for name in example},
                },
            },
            "data_configs": [data("calibration"), data("evaluation")],
            "evaluators": {"both": {"metrics": metrics}},
            "evaluator": "both",
            "passes": {
                "export": {"type": "OnnxConversion"},
                "int8": {"type": "OnnxStaticQuantization", "data_config": "calibration"},
            },
            "cache_dir": str(work / "olive-cache"),
            "output_dir": str(work / "olive-output"),
        }
    )
    result = work / "olive-output" / "single-file.onnx"
    onnx.save(onnx.load(work / "olive-output" / "model.onnx"), result)
    return result
