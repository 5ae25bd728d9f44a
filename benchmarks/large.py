"""Peak memory for a model over 2 GB. Run it with ``python -m benchmarks.large FOLDER``."""

import json
import shutil
import sys
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.processes import run_command

_VOCABULARY, _LENGTH, _SAMPLES = 1000, 32, 32


def _make_model(folder: Path) -> None:
    """A BERT classifier with 0.55 billion random weights."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 11}
    config = BertConfig(vocab_size=_VOCABULARY, num_attention_heads=16, num_labels=8, **sizes)
    BertForSequenceClassification(config).save_pretrained(folder)


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    if not (folder / "model").exists():
        # In a process of its own, whose memory is gone before the run starts.
        process = get_context("spawn").Process(target=_make_model, args=[folder / "model"])
        process.start()
        process.join()
    ids = np.random.default_rng(0).integers(1, _VOCABULARY, (_SAMPLES, _LENGTH))
    np.savez(folder / "data.npz", input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
    data = {"source": "data.npz", "calibration": {"size": _SAMPLES // 2}}
    recipe = {"model": "./model", "data": data, "latency": {"runs": 3}, "output": "out"}
    recipe["report"] = {"diagnose": "never"}
    (folder / "large.json").write_text(json.dumps(recipe | {"cache": "cache"}), "utf-8")
    shutil.rmtree(folder / "cache", ignore_errors=True)
    command = [sys.executable, "-m", "pipeline", "run", str(folder / "large.json"), *sys.argv[2:]]
    cost = run_command(command, folder / "run.log")
    size = sum(file.stat().st_size for file in (folder / "model").glob("*.safetensors"))
    print(
        f"A model of {size / 1e9:.2f} GB took {cost.seconds:.0f} s and "
        f"{cost.peak_bytes / 1e9:.2f} GB, {cost.peak_bytes / size:.2f} times its size."
    )


if __name__ == "__main__":
    main()
