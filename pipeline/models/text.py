"""A text model's own tokenizer."""

import re
from pathlib import Path
from typing import Any

from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.configs import loading, read_config
from pipeline.models.sentence import ENCODER_SETTINGS, SentenceFolder

_LONGEST = 512
_AFTER_PADDING = re.compile("roberta|camembert|mpnet|longformer|luke|data2vec|xmod|^ibert|^esm")


def tokenizer_in_folder(folder: Path, trusts_code: bool = False) -> Any:
    config = read_config(folder / "config.json")
    return load_tokenizer(folder, config, SentenceFolder.read(folder), trusts_code)


def load_tokenizer(
    folder: Path, config: dict[str, Any], sentence: SentenceFolder | None, trusts_code: bool
) -> Any:
    """``None`` if there is none."""
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    with loading(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
        if not sentence and (
            length := read_config(folder / ENCODER_SETTINGS).get("max_seq_length")
        ):
            tokenizer.model_max_length = min(tokenizer.model_max_length, length)
        return fitted(tokenizer, config, sentence)


def fitted(tokenizer: Any, config: dict[str, Any], sentence: SentenceFolder | None) -> Any:
    """With a ``model_max_length`` that the model can take, and the model's ``prompts``."""
    tokenizer.prompts = sentence.prompts if sentence else {}
    tokenizer.default_prompt = sentence.default_prompt if sentence else ""
    tokenizer.similarity = sentence.settings.get("similarity_fn_name") if sentence else None
    tokenizer.position_limit = _position_limit(config)
    lengths = (
        tokenizer.position_limit or config.get("max_position_embeddings"),
        (sentence and sentence.max_length) or tokenizer.model_max_length,
    )
    tokenizer.model_max_length = min(_LONGEST, *(x for x in lengths if x and x > 0))
    if sentence and sentence.encoder_settings.get("do_lower_case"):
        from tokenizers.normalizers import Lowercase, Sequence

        core = tokenizer.backend_tokenizer
        core.normalizer = Sequence([Lowercase(), *([core.normalizer] if core.normalizer else [])])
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
