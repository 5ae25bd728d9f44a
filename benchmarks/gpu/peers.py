"""The peer of an encoder: ONNX Runtime's transformer optimizer, and its conversion to float16."""

from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.gpu import sources
from pipeline_runtime.batching import MASK, Arrays


def _dividing(module: Any, query: Any, key: Any, value: Any, mask: None, **_: Any) -> Any:
    """Attend as transformers once did. Without a mask, the optimizer knows only this form."""
    weights = (query @ key.transpose(2, 3) / module.scaling**-1).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


transformers.AttentionInterface.register("dividing", _dividing)
ATTENTIONS = {"vit": "dividing", "bert": "eager"}


class _Logits(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, *inputs: Any) -> Any:
        return self.model(**dict(zip(self._names, inputs, strict=True))).logits


def build_peer(name: str, folder: Path, batch: Arrays, target: Path) -> None:
    """Write the peer, with the fusions of Optimum's O4 and fused embeddings if it attends."""
    attention, plain = ATTENTIONS.get(name), target.with_suffix(".fp32")
    module = sources.load(name, folder, dtype=torch.float32, attn_implementation=attention)
    axes = {0: "batch", 1: "tokens"} if MASK in batch else {0: "batch"}
    # The optimizer's patterns are those of the older exporter.
    torch.onnx.export(
        _Logits(module, [*batch]).eval(),
        tuple(map(torch.from_numpy, batch.values())),
        plain,
        input_names=[*batch],
        output_names=["logits"],
        dynamic_axes=dict.fromkeys(batch, axes) | {"logits": {0: "batch"}},
        opset_version=18,
        dynamo=False,
    )
    model = _fused(name, plain, module.config) if attention else OnnxModel(onnx.load(plain))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(target))


def _fused(name: str, plain: Path, config: Any) -> OnnxModel:
    options, layers = FusionOptions(name), config.num_hidden_layers
    options.enable_gelu_approximation = True
    sizes = config.num_attention_heads, config.hidden_size
    model = optimize_model(str(plain), name, *sizes, options)
    found = model.get_fused_operator_statistics()
    for operator, count in (("Attention", 1), ("FastGelu", 1), ("SkipLayerNormalization", 2)):
        if found[operator] < count * layers:
            problem = f"{found[operator]} {operator} nodes in {layers} layers"
            raise RuntimeError(f"the peer did not fuse, and would flatter us: it has {problem}")
    return model
