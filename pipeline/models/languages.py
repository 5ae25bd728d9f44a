"""The languages of mBART, M2M100 and NLLB, each of which is a token."""

import re
from typing import Any

from pipeline_runtime.errors import PipelineError, suggestion

# M2M100 spells French __fr__, mBART fr_XX, and NLLB fra_Latn.
_LANGUAGE = re.compile(r"__([a-z]{2,3})__|([a-z]{2,3}_[A-Z][A-Za-z]{1,3})")


def target_language_rules(tokenizer: Any, start: int, language: str) -> dict[str, Any]:
    """Return the fields of ``Generation`` that make the model write in this language."""
    known = _languages(tokenizer)
    token = known[_code(language, known, "language")]
    # The first mBART starts from its language, and the others write it as their first token.
    if start in known.values():
        return {"start": [token], "forced_bos_token_id": None}
    return {"forced_bos_token_id": token}


def set_source_language(tokenizer: Any, language: str, model_name: str) -> None:
    """Make the tokenizer mark every text as being in this language, for hooks too."""
    if not hasattr(tokenizer, "src_lang"):
        raise PipelineError(f"generation.source_language: {model_name} takes no source language")
    tokenizer.src_lang = _code(language, _languages(tokenizer), "source_language")


def _languages(tokenizer: Any) -> dict[str, int]:
    # M2M100 keeps its languages apart from its vocabulary.
    tokens = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {}) if tokenizer else {}
    matches = ((_LANGUAGE.fullmatch(token), index) for token, index in tokens.items())
    return {match[1] or match[2]: index for match, index in matches if match}


def _code(language: str, known: dict[str, int], option: str) -> str:
    if (code := language.strip("_ ")) not in known:
        advice = f" {suggestion(code, known)}" if known else ""
        raise PipelineError(
            f"generation.{option}: the tokenizer has no token for {language!r}.{advice}"
        )
    return code
