"""How many tokens a model takes, by its config."""

import re
from typing import Any

_AFTER_PADDING = re.compile(
    "roberta|camembert|mpnet|longformer|luke|data2vec|xmod|^ibert|^esm|^altclip"
)
_OF_BOTH = ("max_position_embeddings", "n_positions", "max_seq_len")
_OF_DECODERS = ("max_target_positions", "max_decoder_position_embeddings")
_OF_ENCODERS = ("max_encoder_position_embeddings",)


def embedded_positions(config: dict[str, Any]) -> int | None:
    """Count the rows of the position embedding. Rotary and relative positions have no such end."""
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


def decoder_positions(config: dict[str, Any]) -> int | None:
    """Return the most tokens that a generating model's decoder is said to take."""
    return _stated(config.get("decoder") or config.get("text_config") or config, _OF_DECODERS)


def source_positions(config: dict[str, Any], tokenizer_config: dict[str, Any]) -> int | None:
    """Return the most tokens that a generating model's encoder is said to take."""
    stated = _stated(config.get("encoder") or config, _OF_ENCODERS)
    return stated or int(tokenizer_config.get("model_max_length") or 0) or None


def short_positions(config: dict[str, Any]) -> int | None:
    """Return the length beyond which a model like Phi-3 turns to its long rotary factors."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return config.get("original_max_position_embeddings") if "long_factor" in rope else None


def _stated(config: dict[str, Any], own_keys: tuple[str, ...]) -> int | None:
    values = [*map(config.get, own_keys), embedded_positions(config), *map(config.get, _OF_BOTH)]
    return next((value for value in values if isinstance(value, int) and value > 0), None)
