"""A text model's own tokenizer."""

import warnings
from pathlib import Path
from typing import Any

from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.configs import loading, read_config
from pipeline.models.positions import embedded_positions
from pipeline.models.sentence import ENCODER_SETTINGS, SentenceFolder

# Attention's memory grows with the square of the length.
_LONGEST, _LONGEST_IF_UNSTATED = 2048, 512
# transformers gives a tokenizer without a limit a far larger one than this.
_NO_LIMIT = 10**9


def tokenizer_in_folder(folder: Path, trusts_code: bool = False) -> Any:
    config = read_config(folder / "config.json")
    return load_tokenizer(folder, config, SentenceFolder.read(folder), trusts_code)


def load_tokenizer(
    folder: Path, config: dict[str, Any], sentence: SentenceFolder | None, trusts_code: bool
) -> Any:
    """Return the folder's tokenizer, or ``None`` if it has none."""
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    with loading(f"the tokenizer in {folder}"), warnings.catch_warnings():
        # Marian's tokenizer asks for this package, and never uses it on a text.
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
        if hasattr(tokenizer, "canonicalize_text") and "text_config" in config:
            from pipeline.models.tokenizer_core import with_core

            tokenizer = with_core(tokenizer)
        if not sentence and (
            length := read_config(folder / ENCODER_SETTINGS).get("max_seq_length")
        ):
            tokenizer.model_max_length = min(tokenizer.model_max_length, length)
        return fitted(tokenizer, config, sentence)


def fitted(tokenizer: Any, config: dict[str, Any], sentence: SentenceFolder | None) -> Any:
    """Give the tokenizer the model's ``prompts``, and a ``model_max_length`` that it can take."""
    tokenizer.prompts = sentence.prompts if sentence else {}
    tokenizer.default_prompt = sentence.default_prompt if sentence else ""
    tokenizer.similarity = sentence.settings.get("similarity_fn_name") if sentence else None
    tokenizer.position_limit = embedded_positions(config)
    lengths = (
        tokenizer.position_limit or config.get("max_position_embeddings"),
        (sentence and sentence.max_length) or tokenizer.model_max_length,
    )
    stated = min((x for x in lengths if x and 0 < x < _NO_LIMIT), default=_LONGEST_IF_UNSTATED)
    tokenizer.model_max_length = min(stated, _LONGEST)
    # SigLIP 2 learnt lower case, and names Gemma's tokenizer, which ignores that setting.
    is_lower = "text_config" in config and tokenizer.init_kwargs.get("do_lower_case")
    if (is_lower and tokenizer.is_fast) or (
        sentence and sentence.encoder_settings.get("do_lower_case")
    ):
        from tokenizers import normalizers

        core = tokenizer.backend_tokenizer
        own = [core.normalizer] if core.normalizer else []
        core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer
