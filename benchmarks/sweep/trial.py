"""One model's run, and the written model beside PyTorch on inputs that the run never saw."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import tokenizers
import torch
import transformers
from torch import nn

import pipeline
from benchmarks.sweep.architectures import (
    END,
    SIDE,
    SIDES,
    START,
    TEXT,
    VOCABULARY,
    build,
)
from pipeline.sessions import session_for

LEAST_DB = 20
_SAMPLES = 64
_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")
# Samples and most words of a fresh batch. The run's own texts have up to 30 words.
_FRESH = ((7, 230), (5, 70), (1, 5))


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    """``sound``, ``flagged`` or ``refused``; or one of the faults ``silent`` and ``crashed``."""
    note: str = ""
    snr_db: float | None = None
    optimized_snr_db: float | None = None
    int8_share: float | None = None


def try_model(name: str, folder: Path) -> Result:
    module = build(name)
    _initialize(module)
    is_text = name.removeprefix("transformers/") in TEXT
    prepare = _prepare_texts if is_text else _prepare_images
    source, fresh = prepare(name, module, folder)
    with torch.no_grad():
        outputs = [module(*batch.values()) if "x" in batch else module(**batch) for batch in fresh]
    expected = np.concatenate([getattr(output, "logits", output) for output in outputs])
    sizes = {"calibration": {"size": _SAMPLES}, "evaluation": {"size": _SAMPLES}}
    recipe = {
        "model": _publish(module, fresh[0], folder),
        "data": {"source": str(source), "batch_size": 8, **sizes},
        "threads": 1,
        "latency": {"runs": 1, "warmup": 0},
        "report": {"diagnose": "never", "gallery": 0},
    }
    try:
        report = pipeline.run(recipe, output=folder / "out", cache=folder / "cache")
    except pipeline.PipelineError as error:
        return Result(name, "refused", str(error))
    final, (optimized,) = folder / "out/model.onnx", folder.glob("cache/optimize/*/model.onnx")
    snr_db, optimized_snr_db = (_snr_db(expected, path, fresh) for path in (final, optimized))
    # One timed run says nothing.
    warnings = [warning for warning in report.warnings if "slower than fp32" not in warning]
    is_told = report.verdict == "fail" or (report.verdict != "pass" and warnings)
    outcome = "sound" if snr_db >= LEAST_DB else "flagged" if is_told else "silent"
    way = report.stages[0].details.get("way")
    note = " ".join([f"{way}; {report.verdict}.", *warnings])
    return Result(name, outcome, note, snr_db, optimized_snr_db, _int8_share(final))


def _initialize(module: nn.Module) -> None:
    """Libraries start heads, layer scales and biases at zero, which would hide those layers."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d) and name == "weight":
                nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
            elif weight.abs().max() < 1e-3:
                is_scale = name == "weight" or "gamma" in name or "scale" in name
                nn.init.normal_(weight, mean=0.3 * is_scale, std=0.05)
    module.eval()


def _prepare_texts(name: str, module: Any, folder: Path) -> tuple[Path, list[Any]]:
    random = np.random.default_rng(0)
    words = [str(index) for index in range(VOCABULARY - len(_SPECIAL))]
    ids = {word: index for index, word in enumerate([*_SPECIAL, *words])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.BertProcessing(("</s>", END), ("<s>", START))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    tokenizer.save_pretrained(folder / "model")
    # For some architectures, such as Qwen2, transformers loads a tokenizer class of their own.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", config=module.config)

    def texts(count: int, longest: int) -> list[str]:
        lengths = [longest, *random.integers(3, longest, count - 1)]
        return [" ".join(random.choice(words, length)) for length in lengths]

    source = folder / "texts.jsonl"
    lines = (json.dumps({"text": text}) for text in texts(2 * _SAMPLES, 30))
    source.write_text("\n".join(lines), "utf-8")
    return source, [tokenizer(texts(*shape), padding=True, return_tensors="pt") for shape in _FRESH]


def _prepare_images(name: str, module: nn.Module, folder: Path) -> tuple[Path, list[Any]]:
    side = SIDES.get(name, SIDE)

    def images(count: int) -> torch.Tensor:
        """With detail at several scales: white noise would give every image the same scores."""
        layers = (torch.randn(count, 3, cells, cells) for cells in (1, 4, 16, side))
        resized = [nn.functional.interpolate(x, side, mode="bilinear") for x in layers]
        return torch.stack(resized).sum(0) * 0.6

    norms = [part for part in module.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            module(images(_SAMPLES))
    module.eval()
    key = "pixel_values" if isinstance(module, transformers.PreTrainedModel) else "x"
    arrays: dict[str, Any] = {key: images(2 * _SAMPLES).numpy()}
    np.savez(folder / "images.npz", **arrays)
    return folder / "images.npz", [{key: images(count)} for count, _ in _FRESH]


def _publish(module: nn.Module, example: Any, folder: Path) -> str:
    """What the recipe calls the model: a saved folder, or a zoo entry."""
    if isinstance(module, transformers.PreTrainedModel):
        module.save_pretrained(folder / "model")
        return str(folder / "model")
    pipeline.model_zoo.register("swept", lambda: module, lambda: example, lambda y: {"logits": y})
    return "swept"


def _snr_db(expected: np.ndarray, model: Path, batches: list[Any]) -> float:
    """Of the worst batch. A model that does not run on one has minus infinity."""
    session, worst = session_for(model), math.inf
    for batch in batches:
        inputs = {name: batch[name].numpy() for name in session.input_shapes}
        try:
            actual = session.run(inputs)["logits"].astype(np.float64)
        except pipeline.PipelineError:
            return -math.inf
        wanted, expected = np.split(expected, [len(actual)])
        noise = max(np.nan_to_num(np.square(wanted - actual).sum(), nan=math.inf), 1e-30)
        worst = min(worst, 10 * float(np.log10(np.square(wanted).sum() / noise)))
    return worst


def _int8_share(model: Path) -> float:
    """Of the numbers in float and int8 tensors of at least 1,024: no biases or scales."""
    tensors = [value.const_value for value in ir.load(model).graph.initializers.values()]
    large = [tensor for tensor in tensors if tensor is not None and tensor.size >= 1024]
    small = sum(t.size for t in large if t.dtype in (ir.DataType.INT8, ir.DataType.UINT8))
    return small / (small + sum(t.size for t in large if t.dtype.is_floating_point()))
