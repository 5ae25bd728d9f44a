"""``python -m benchmarks.generation.reading OUT FLOAT... --data PATH``, beside ONNX Runtime's int8.

The peers are the graphs of each float folder after ``quantize_dynamic``, which is what Optimum
calls. They decode through ``predict`` too, so only the graphs differ.
"""

import shutil
from pathlib import Path
from typing import Annotated, Any

import jiwer
import onnx
import onnxruntime as ort
import typer
from onnxruntime.quantization import QuantType, quantize_dynamic

from benchmarks.generation.turns import compared, listed_files, writer

_LIKE_OPTIMUM: dict[str, Any] = {"op_types_to_quantize": ["MatMul", "Gather"]}
_PEERS: dict[str, dict[str, Any]] = {
    "Optimum's avx2": {"weight_type": QuantType.QUInt8, "per_channel": True, **_LIKE_OPTIMUM},
    "per channel, reduced range": {"per_channel": True, "reduce_range": True, **_LIKE_OPTIMUM},
}


def _quantize(source: Path, target: Path, options: dict[str, Any]) -> None:
    shutil.copytree(source, target)
    for graph in source.glob("*.onnx"):
        # The quantizer skips a weight that is transposed in the graph, as a tied head is.
        folding = ort.SessionOptions()
        folding.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        folding.optimized_model_filepath = str(target / graph.name)
        ort.InferenceSession(graph, folding, disabled_optimizers=["MatMulAddFusion"])
        model = onnx.load(target / graph.name)
        (target / f"{graph.name}.data").unlink(missing_ok=True)
        # The exporter's shape notes clash with the quantizer's own shape inference.
        del model.graph.value_info[:]
        floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(model, target / graph.name, extra_options=floats, **options)


def _cer(said: list[str], meant: list[str]) -> float:
    said, meant = ([" ".join(text.lower().split()) for text in texts] for texts in (said, meant))
    return 100 * float(jiwer.cer(meant, said))


def main(
    final: Annotated[Path, typer.Argument(help="The output folder to compare.")],
    floats: Annotated[list[Path], typer.Argument(help="Those of the same model in float32.")],
    data: Annotated[Path, typer.Option(exists=True, help="The data of their runs.")],
    split: str = "validation",
    samples: Annotated[int | None, typer.Option(help="Only the first so many.")] = None,
    peers: Annotated[Path, typer.Option(help="Where the peers are kept.")] = Path("outputs/peers"),
) -> None:
    """Time each from an image's file to its text, one sample after another and in turn."""
    folders = {floats[0].name: floats[0]}
    for source in floats:
        for number, (name, options) in enumerate(_PEERS.items()):
            if not (target := peers / f"{source.name}-{number}").exists():
                _quantize(source, target, options)
            folders[f"ORT dynamic of {source.name}, {name}"] = target
    writers = {name: writer(folder) for name, folder in {**folders, final.name: final}.items()}
    print(compared(writers, listed_files(data / split)[:samples], _cer, ["× the first", "CER, %"]))


if __name__ == "__main__":
    typer.run(main)
