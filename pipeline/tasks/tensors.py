"""Rows that already hold the model's inputs."""

from collections.abc import Mapping
from typing import Any

from pipeline.hooks.registry import Registry
from pipeline.tasks.base import Task
from pipeline_runtime.predictors.tensors import TensorPredictor
from pipeline_runtime.signature import DEFAULT_TASK, Signature


@Registry.register_task(DEFAULT_TASK)
class Tensors(TensorPredictor, Task):
    role = "unknown"
    can_be_cut = True

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return row.get("label")
