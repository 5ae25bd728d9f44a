"""Describing a tokenizer, and checking the description on texts, tokens and chats."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tokenizers

from pipeline_runtime.preprocessing.processors import Processors
from pipeline_runtime.preprocessing.specs import TokenizerSpec
from pipeline_runtime.preprocessing.tokenizer import Tokenizer

TOKENIZER_FILE = "pipeline_tokenizer.json"

_TEXT = " The café's 3,141 ÉCLAIRS  don't cost $2.50!\n\tЖидж 東京 🙂 a b c good day "
_TEXTS = ("", "a", _TEXT, _TEXT * 9)
_CHATS = (
    [{"role": "user", "content": _TEXT}],
    [{"role": role, "content": "a b"} for role in ("system", "user", "assistant", "user")],
)
_ALL_FIELDS = dict.fromkeys(
    (
        "return_attention_mask",
        "return_token_type_ids",
        "return_special_tokens_mask",
        "return_offsets_mapping",
    ),
    True,
)


def described_tokenizer(tokenizer: Any, is_decoded: bool) -> tuple[TokenizerSpec, str] | None:
    """Return the description and the text of its file, unless they fail any of the checks."""
    is_known = type(tokenizer).__module__.startswith("transformers.")
    if not (is_known and hasattr(tokenizer, "backend_tokenizer")):
        return None
    # A call settles the tokens that some classes put around a text, such as its language.
    tokenizer("a")
    core = bare(tokenizer.backend_tokenizer.to_str())
    own = {name: getattr(tokenizer, name, None) for name in TokenizerSpec.model_fields}
    if isinstance(own["chat_template"], dict):
        own["chat_template"] = own["chat_template"].get("default")
    marks = {name: x for name, x in tokenizer.special_tokens_map.items() if isinstance(x, str)}
    added = tokenizer.added_tokens_decoder
    unwritten = [x for x in added if added[x].content.strip() and not tokenizer.decode([x])]
    own |= {"file": TOKENIZER_FILE, "special_tokens": marks, "unwritten": unwritten}
    for tidies_spaces in dict.fromkeys([tokenizer.clean_up_tokenization_spaces, False]):
        spec = TokenizerSpec.model_validate(own | {"tidies_spaces": bool(tidies_spaces)})
        ours, checks = Tokenizer(spec, core), _checks(tokenizer, is_decoded)
        if all(_outcome(check, ours) == _outcome(check, tokenizer) for check in checks):
            return spec, core
    return None


def bare(text: str) -> str:
    """Return a tokenizer's file in a canonical form, without the settings of its last call."""
    core = tokenizers.Tokenizer.from_str(text)
    core.no_truncation()
    core.no_padding()
    return str(core.to_str())


def _outcome(check: Callable[[Any], Any], tokenizer: Any) -> Any:
    """Return a check's result, or ``None`` for an error: two tokenizers that both fail agree."""
    try:
        return check(tokenizer)
    except Exception:
        return None


def _checks(tokenizer: Any, is_decoded: bool) -> Iterator[Callable[[Any], Any]]:
    cut = {"truncation": True, "max_length": 16}
    windows = {**cut, "stride": 4, "return_overflowing_tokens": True}
    for text in (*_TEXTS, " a ".join(tokenizer.all_special_tokens[:20])):
        for options in (
            {},
            {"add_special_tokens": False},
            cut,
            {**cut, "padding": "max_length"},
            windows,
        ):
            yield partial(_encoded, [text], options)
        yield partial(_encoded, [_TEXT, text], cut)
    yield partial(_encoded, ["a", _TEXT], {**windows, "truncation": "only_second"})
    yield partial(_encoded, [_TEXT.split()], {"is_split_into_words": True})
    if not is_decoded:
        return
    for chat in _CHATS if tokenizer.chat_template else ():
        yield partial(_prompt, chat)
    random, added = np.random.default_rng(0), [*tokenizer.added_tokens_decoder]
    plain = tokenizer("a , b . it 's " + _TEXT, verbose=False)["input_ids"]
    for tokens in (plain, random.integers(len(tokenizer), size=400), random.permutation(added)):
        yield partial(_decoded, [*plain[-4:], *map(int, tokens)])


def _encoded(texts: list[Any], options: dict[str, Any], tokenizer: Any) -> Any:
    found = tokenizer(*texts, verbose=False, **_ALL_FIELDS, **options)
    fields = {name: x for name, x in found.items() if name != "overflow_to_sample_mapping"}
    return fields, found.word_ids(0), found.sequence_ids(0)


def _prompt(chat: Any, tokenizer: Any) -> str:
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def _decoded(tokens: list[int], tokenizer: Any) -> list[str]:
    decode = Processors("", tokenizer).decode
    return [decode(tokens), decode(tokens, is_raw=True), tokenizer.decode(tokens)]
