"""What it takes to work through a large language model block by block."""

from collections.abc import Mapping
from typing import Any

from pipeline.core.needs import Needs

_FLOAT_BYTES = 4
# Python with its libraries, and one stage's weights.
_BASE_BYTES = 1.5e9
# GPTQ holds a layer's covariance several times, twice of them in float64. With the samples
# that wait for the next stage, that was measured at fourteen times its size.
_COVARIANCES = 14
# The tokens of a batch of evaluation samples.
_BATCH_TOKENS = 4096
# As shares of the float32 weights. The cache holds the export, its optimized and its rotated form.
_QUANTIZED, _IN_CACHE, _TEMPORARY = 0.25, 3.25, 1.1


def needs_of(float32_bytes: int, config: Mapping[str, Any], positions: int) -> Needs:
    """Estimate the needs of the steps that take most. A size that the config lacks counts as 0."""
    config = {**config, **(config.get("text_config") or {})}
    width, heads = config.get("hidden_size") or 0, config.get("num_attention_heads") or 0
    head = config.get("head_dim") or width // max(heads, 1)
    keys = (config.get("num_hidden_layers") or 0) * (config.get("num_key_value_heads") or heads)
    cache = 2 * keys * head * max(positions, _BATCH_TOKENS) * _FLOAT_BYTES
    scores = heads * positions**2 * _FLOAT_BYTES
    widest = max(width, *(x for x in [config.get("intermediate_size"), 0] if isinstance(x, int)))
    quantized = _QUANTIZED * float32_bytes
    steps = (
        _COVARIANCES * widest**2 * _FLOAT_BYTES,
        # The export's step holds the cache before and after it, and the blocks of the one before.
        3 * cache + scores,
        quantized + cache + scores,
    )
    return Needs(
        _BASE_BYTES + max(steps),
        _IN_CACHE * float32_bytes,
        _TEMPORARY * float32_bytes,
        "A smaller generation.max_positions may take less.",
    )
