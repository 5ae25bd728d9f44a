"""A text model's own tokenizer and pooling."""

from pathlib import Path
from typing import Any

from pipeline.core.cache import read_json
from pipeline.core.errors import PipelineError
from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.configs import loading, read_config

_LONGEST = 512


def tokenizer_in_folder(folder: Path, trusts_code: bool = False) -> Any:
    """``None`` if there is none. Its ``model_max_length`` is one that the model can take."""
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    with loading(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
    limits = {
        "config.json": "max_position_embeddings",
        "sentence_bert_config.json": "max_seq_length",
    }
    lengths = (read_config(folder / file).get(key) for file, key in limits.items())
    tokenizer.model_max_length = min(_LONGEST, tokenizer.model_max_length, *filter(None, lengths))
    return tokenizer


def sentence_pooling(folder: Path) -> tuple[str, bool]:
    """The pooling that a sentence-transformers model declares, and whether it normalizes."""
    if not (folder / "modules.json").is_file():
        return "mean", False
    with loading(str(folder / "modules.json")):
        modules = read_json(folder / "modules.json")
        steps = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    config = read_config(folder / steps["Pooling"] / "config.json") if "Pooling" in steps else {}
    modes = [k.split("_")[2] for k, on in config.items() if k.startswith("pooling_mode_") and on]
    mode = config.get("pooling_mode") or "+".join(modes) or "mean"
    extra = steps.keys() - {"Transformer", "Pooling", "Normalize"}
    if extra or mode not in ("mean", "cls"):
        raise PipelineError(
            f"model: only mean and cls pooling are supported, but {folder} uses {extra or mode}. "
            "Register the whole module with model_zoo.register."
        )
    return mode, "Normalize" in steps


def sentence_encoder(encoder: Any, mode: str, normalize: bool) -> Any:
    import torch

    class SentenceEncoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = encoder

        def forward(self, **inputs: Any) -> dict[str, Any]:
            tokens = self.encoder(**inputs).last_hidden_state
            real = inputs["attention_mask"].unsqueeze(-1).to(tokens.dtype)
            mean = (tokens * real).sum(1) / real.sum(1).clamp(min=1)
            pooled = tokens[:, 0] if mode == "cls" else mean
            if normalize:
                pooled = torch.nn.functional.normalize(pooled, dim=1)
            return {"last_hidden_state": tokens, "sentence_embedding": pooled}

    return SentenceEncoder()
