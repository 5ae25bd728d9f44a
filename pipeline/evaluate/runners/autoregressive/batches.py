"""Whether a language model's prompts can share a batch.

Padding must not shift fp32's positions, and no row of the final model may depend on another. The
final model is not asked the first, since a sum in another order already changes its rounding.
"""

from pathlib import Path

import numpy as np

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import code_digest
from pipeline.sessions import Settings, session_for
from pipeline_runtime.batching import Batching
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.sessions.session import VERSION, Session

_LENGTH, _PADDING = 7, 3
_TOLERANCE, _IN_FLOAT16 = 1e-3, 1e-2


def find_batching(final: Artifact, settings: Settings, cache: Cache) -> Batching:
    def build(folder: Path) -> None:
        try:
            is_fit = _ignores_padding(final.export or final) and _has_own_rows(final, settings)
        except PipelineError:
            is_fit = False
        write_json(folder / "found.json", "padded" if is_fit else "alone")

    key = [final.key, settings.model_dump(exclude={"threads"}), code_digest(), VERSION]
    return read_json(cache.entry("batching", key, build, quiet=True) / "found.json")


def _ignores_padding(export: Artifact) -> bool:
    tokens = _tokens(session := session_for(export.model_path), 2)
    alone = _logits(session, tokens[:1, _PADDING:], 0)
    return _are_close(_logits(session, tokens, _PADDING), alone, _TOLERANCE)


def _has_own_rows(final: Artifact, settings: Settings) -> bool:
    tokens = _tokens(session := session_for(final.model_path, settings), 3)
    one, other = (_logits(session, tokens[[0, row]], _PADDING) for row in (1, 2))
    return _are_close(one, other, _IN_FLOAT16 if "fp16" in final.precision else _TOLERANCE)


def _tokens(session: Session, count: int) -> np.ndarray:
    vocabulary = session.output_shapes["logits"][-1]
    return np.random.default_rng(0).integers(vocabulary, size=(count, _LENGTH))


def _logits(session: Session, tokens: np.ndarray, padding: int) -> np.ndarray:
    """Return the first row's logits after a prompt and after one more token."""
    decoding = Decoding(session, len(tokens), tokens.shape[1], {})
    decoding.mask[0, :padding] = 0
    return np.stack([decoding.step(part)[0] for part in (tokens[:, :-1], tokens[:, -1:])])


def _are_close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    return bool(np.abs(found - expected).max() <= tolerance * np.abs(expected).max())
