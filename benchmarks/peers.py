"""Builds one peer's int8 model: ``python -m benchmarks.peers NAME WORK_FOLDER``.

The folder holds ``fp32/model.onnx``, and ``calibration`` and ``evaluation`` folders with one
``.npz`` file for each sample. This runs in the peers' environment, and imports none of our code.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx


def samples(folder: Path) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
    for path in sorted(folder.glob("*.npz")):
        arrays = dict(np.load(path))
        label = arrays.pop("label")
        yield arrays, label


def _fp32(work: Path) -> onnx.ModelProto:
    model = onnx.load(work / "fp32" / "model.onnx")
    # The exporter's shape notes clash with the quantizers' own shape inference.
    del model.graph.value_info[:]
    return model


def _ort_dynamic(work: Path, target: Path, **options: Any) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(_fp32(work), target, **options)


def _ort_static(work: Path, target: Path, model: Any = None, **options: Any) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    batches = (inputs for inputs, _ in samples(work / "calibration"))

    class Reader(CalibrationDataReader):
        def get_next(self) -> Any:
            return next(batches, None)

    quantize_static(
        model or _fp32(work), target, Reader(), activation_type=QuantType.QUInt8, **options
    )


def _ort_mixed(work: Path, target: Path) -> None:
    """Static ranges up to the last convolution, and dynamic ones for the linear layers after it."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.shape_inference import quant_pre_process

    # This folds the normalizations into the convolutions.
    folded = work / "folded.onnx"
    onnx.save(_fp32(work), plain := work / "plain.onnx")
    quant_pre_process(plain, folded, skip_symbolic_shape=True)
    model = onnx.load(folded)
    last = [node for node in model.graph.node if node.op_type == "Conv"][-1]
    needed, backbone = {*last.output}, []
    for node in reversed(model.graph.node):
        if needed & {*node.output}:
            needed |= {*node.input}
            backbone.append(node.name)
    _ort_static(work, target, model, nodes_to_quantize=backbone, **_TUNED)
    quantize_dynamic(onnx.load(target), target, **_PRODUCTS)


def _nncf(work: Path, target: Path, transformer: bool) -> None:
    import nncf

    batches = [inputs for inputs, _ in samples(work / "calibration")]
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    model = nncf.quantize(
        _fp32(work), nncf.Dataset(batches), subset_size=len(batches), model_type=kind
    )
    onnx.save(model, target)


def _nncf_openvino(work: Path, target: Path, transformer: bool) -> None:
    """In OpenVINO's own format, where NNCF has all its algorithms."""
    # OpenVINO's switch for telemetry.
    os.environ["CI"] = "true"
    import nncf
    import openvino

    batches = [inputs for inputs, _ in samples(work / "calibration")]
    model = nncf.quantize(
        openvino.Core().read_model(work / "fp32" / "model.onnx"),
        nncf.Dataset(batches),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )
    openvino.save_model(model, target.with_suffix(".xml"), compress_to_fp16=False)


def _olive(work: Path, target: Path) -> None:
    from benchmarks.olive_run import run_olive

    shutil.copyfile(run_olive(work), target)


_TUNED: dict[str, Any] = {"per_channel": True, "reduce_range": True}
_PRODUCTS: dict[str, Any] = {"op_types_to_quantize": ["MatMul"], **_TUNED}

PEERS: dict[str, tuple[str, Callable[[Path, Path], None]]] = {
    "ort-dynamic-tuned": (
        "ORT dynamic, MatMul only, per channel, reduced range",
        partial(_ort_dynamic, **_PRODUCTS),
    ),
    "ort-dynamic": ("ORT dynamic, defaults", _ort_dynamic),
    "ort-dynamic-per-channel": (
        "ORT dynamic, per channel, reduced range",
        partial(_ort_dynamic, **_TUNED),
    ),
    "ort-static-tuned": (
        "ORT static, uint8 activations, per channel, reduced range",
        partial(_ort_static, **_TUNED),
    ),
    "ort-mixed": (
        "ORT static for the folded convolutions, dynamic for MatMul, per channel, reduced range",
        _ort_mixed,
    ),
    "nncf": ("NNCF, defaults", partial(_nncf, transformer=False)),
    "ort-static-products": (
        "ORT static, MatMul only, per channel, reduced range",
        partial(_ort_static, **_PRODUCTS),
    ),
    "nncf-transformer": ("NNCF, transformer preset", partial(_nncf, transformer=True)),
    "nncf-openvino": ("NNCF, defaults", partial(_nncf_openvino, transformer=False)),
    "nncf-openvino-transformer": (
        "NNCF, transformer preset",
        partial(_nncf_openvino, transformer=True),
    ),
    "olive": ("Olive, default static int8", _olive),
}

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    PEERS[name][1](folder, folder / f"{name}.onnx")
