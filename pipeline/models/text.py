"""A text model's own tokenizer and pooling."""

import re
from pathlib import Path
from typing import Any

from pipeline.core.cache import read_json
from pipeline.core.errors import PipelineError
from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.configs import loading, read_config

_LONGEST = 512
_AFTER_PADDING = re.compile("roberta|camembert|mpnet|longformer|luke|data2vec|xmod|^ibert|^esm")


def tokenizer_in_folder(folder: Path, trusts_code: bool = False) -> Any:
    """``None`` if there is none. Its ``model_max_length`` is one that the model can take."""
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    with loading(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
    config = read_config(folder / "config.json")
    tokenizer.position_limit = _position_limit(config)
    lengths = (
        tokenizer.position_limit or config.get("max_position_embeddings"),
        read_config(folder / "sentence_bert_config.json").get("max_seq_length"),
    )
    tokenizer.model_max_length = min(_LONGEST, tokenizer.model_max_length, *filter(None, lengths))
    return tokenizer


def _position_limit(config: dict[str, Any]) -> int | None:
    """The rows of the position embedding. Rotary and relative positions have no such end."""
    rows = config.get("max_position_embeddings") or config.get("n_positions")
    is_open = (
        any(re.search("(^|_)(rope|rotary|alibi)|auto_map", key) for key in config)
        or config.get("position_embedding_type") in ("rotary", "rope", "alibi")
        or config.get("position_biased_input") is False
    )
    if is_open or not isinstance(rows, int) or rows < 1:
        return None
    counts_from_padding = _AFTER_PADDING.search(str(config.get("model_type")))
    return rows - (config.get("pad_token_id", 1) or 0) - 1 if counts_from_padding else rows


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
