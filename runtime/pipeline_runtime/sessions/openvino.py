"""OpenVINO behind the part of ONNX Runtime's session that ``Session`` uses."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from threading import Lock
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from pipeline_runtime.batching import Arrays
from pipeline_runtime.sessions.settings import SessionSettings

# Where a CPU has bfloat16, OpenVINO would take it for all that is not int8.
PRECISION = {"INFERENCE_PRECISION_HINT": "f32"}
_TYPES = {"f32": "float", "f16": "float16", "bf16": "bfloat16", "u8": "uint8", "i8": "int8"}
_OPERATORS = {"FullyConnected": "MatMul"}


def import_openvino() -> Any:
    # It sends a usage event as it is imported, unless it takes itself to be in CI.
    with patch.dict(os.environ, CI="true"):
        return import_module("openvino")


class OpenVinoSession:
    def __init__(self, model: Path | bytes, settings: SessionSettings) -> None:
        self._settings, self._provider = settings, settings.backend.execution_providers[0]
        self._inputs, self._outputs = _interface(model)
        # A request serves one call at a time.
        self._lock = Lock()
        self.compile(model)

    def compile(self, model: Path | bytes) -> None:
        core = import_openvino().Core()
        config = {**PRECISION, "INFERENCE_NUM_THREADS": self._settings.threads}
        # Pinned threads would leave the calling one on a single core, for whatever runs next.
        config["ENABLE_CPU_PINNING"] = False
        self._model = core.compile_model(core.read_model(model), "CPU", config)
        self._request = self._model.create_infer_request()

    def run(self, names: Sequence[str], inputs: Arrays) -> list[np.ndarray]:
        # It drops an input that nothing reads.
        taken = {name for port in self._model.inputs for name in port.get_names()}
        with self._lock:
            results = self._request.infer({name: x for name, x in inputs.items() if name in taken})
        return [results[name] for name in names]

    def get_inputs(self) -> list[Any]:
        return self._inputs

    def get_outputs(self) -> list[Any]:
        return self._outputs

    def get_overridable_initializers(self) -> list[Any]:
        return []

    def get_providers(self) -> list[str]:
        return [self._provider]

    def get_modelmeta(self) -> Any:
        return SimpleNamespace(custom_metadata_map={})

    def kernels(self) -> list[dict[str, Any]]:
        """Return the compiled graph's nodes as a profile's events, without times."""
        events = []
        for node in self._model.get_runtime_model().get_ordered_ops():
            facts = node.get_rt_info()
            kind, precision = (facts[key].astype(str) for key in ("layerType", "runtimePrecision"))
            arguments: dict[str, Any] = {
                "op_name": _OPERATORS.get(kind, kind),
                "provider": self._provider,
                "input_type_shape": [{_TYPES.get(precision, precision): []}],
            }
            if kind not in ("Const", "Input", "Output"):
                name = f"{node.get_friendly_name()}_kernel_time"
                events.append({"name": name, "ts": 0, "dur": 0, "args": arguments})
        return events


def _interface(model: Path | bytes) -> tuple[list[Any], list[Any]]:
    """Read the inputs and outputs from the file, since OpenVINO gives a tensor several names."""
    import onnx

    graph = onnx.load_from_string(model.read_bytes() if isinstance(model, Path) else model).graph

    def described(value: Any) -> Any:
        tensor = value.type.tensor_type
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        shape = [axis.dim_value or axis.dim_param or None for axis in tensor.shape.dim]
        return SimpleNamespace(name=value.name, shape=shape, type=f"tensor({kind})")

    return [*map(described, graph.input)], [*map(described, graph.output)]
