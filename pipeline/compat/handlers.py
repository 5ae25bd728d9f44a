"""The model objects that Olive hands to a script's functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from pipeline_runtime.errors import PipelineError, listing


class Framework(StrEnum):
    ONNX = "ONNX"
    PYTORCH = "PyTorch"


class ModelHandler:
    framework: Framework
    model_path: str | None


class OnnxHandler(ModelHandler):
    """Stands for Olive's ONNX model, which an ``evaluate_func`` gets."""

    framework = Framework.ONNX

    def __init__(self, model_path: str) -> None:
        self.model_path = model_path

    def load_model(self) -> Any:
        import onnx

        return onnx.load(str(self.model_path))

    def prepare_session(
        self,
        inference_settings: Any = None,
        device: str = "cpu",
        execution_providers: str | Sequence[str] | None = None,
    ) -> Any:
        """Create a plain ONNX Runtime session, since a script may use all of its interface."""
        import onnxruntime

        if inference_settings:
            raise PipelineError("prepare_session: inference_settings are not supported")
        providers = execution_providers or "CPUExecutionProvider"
        names = [providers] if isinstance(providers, str) else providers
        return onnxruntime.InferenceSession(self.model_path, providers=names)

    def run_session(self, session: Any, inputs: Mapping[str, Any]) -> Any:
        return session.run(None, dict(inputs))


@dataclass(eq=False)
class TorchHandler(ModelHandler):
    """Stands for Olive's ``PyTorchModel``, both as a zoo entry and for the script's functions."""

    framework = Framework.PYTORCH
    model_path: str | None
    _loader: Callable[[Any], Any]
    _io_config: Mapping[str, Any] | Callable[[Any], Any] | None
    _dummy_inputs: Callable[[Any], Any] | None

    @cached_property
    def io_config(self) -> Mapping[str, Any]:
        return (self._io_config(self) if callable(self._io_config) else self._io_config) or {}

    def load_model(self) -> Any:
        return self._loader(self.model_path)

    def example(self) -> dict[str, Any]:
        names = self.io_config.get("input_names") or ()
        given = self._dummy_inputs(self) if self._dummy_inputs else self._shaped_inputs()
        if isinstance(given, Mapping):
            return {name: given[name] for name in names if name in given} or dict(given)
        tensors = list(given) if isinstance(given, tuple | list) else [given]
        if len(names) != len(tensors):
            raise PipelineError(
                f"input_model.io_config.input_names: {listing(names)} for {len(tensors)} inputs"
            )
        return dict(zip(names, tensors, strict=True))

    def _shaped_inputs(self) -> list[Any]:
        import torch

        if not (shapes := self.io_config.get("input_shapes")):
            raise PipelineError("input_model: give io_config.input_shapes or a dummy_inputs_func")
        types = self.io_config.get("input_types") or ["float32"] * len(shapes)
        return [
            torch.randn(shape, dtype=getattr(torch, kind))
            if np.dtype(kind).kind == "f"
            else torch.ones(shape, dtype=getattr(torch, kind))
            for shape, kind in zip(shapes, types, strict=True)
        ]

    def named_outputs(self, output: Any) -> Any:
        if not (names := self.io_config.get("output_names")):
            return output
        if isinstance(output, Mapping):
            output = [output[n] for n in names] if {*names} <= {*output} else [*output.values()]
        tensors = output if isinstance(output, tuple | list) else [output]
        if len(names) > len(tensors):
            raise PipelineError(
                f"input_model.io_config.output_names: {listing(names)} for {len(tensors)} outputs"
            )
        return dict(zip(names, tensors, strict=False))
