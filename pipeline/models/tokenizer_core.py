"""Making a ``tokenizer.json`` for a tokenizer that was saved without one."""

import re
import string
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_BPE = 2
_CHECKED_TOKENS = 500
_UNTIDY = " The café's 3,141 ÉCLAIRS / <b>  a_b - don't!\n\tЖидж ΟΔΟΣ 東京 🙂 "


def core_of(tokenizer: Any) -> Tokenizer | None:
    """Return the tokenizer in the form of the tokenizers library, or ``None`` if it has none."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.backend_tokenizer
    if hasattr(tokenizer, "word_delimiter_token"):
        return _of_letters(tokenizer)
    # The first is Marian's name for it, and the second is that of M2M100 and others.
    pieces = getattr(tokenizer, "spm_source", None) or getattr(tokenizer, "sp_model", None)
    if not pieces or getattr(tokenizer, "separate_vocabs", False):
        return None
    core = _of_pieces(tokenizer, pieces)
    # A class may do more to a text than its SentencePiece model does.
    text = pieces.decode([*range(3, min(len(pieces), _CHECKED_TOKENS))]).replace("\u2047", "")
    words = [word for word in text.split() if tokenizer.unk_token_id not in tokenizer.encode(word)]
    text = " ".join(words)
    return core if core.encode(text).ids == tokenizer.encode(text, verbose=False) else None


def with_core(tokenizer: Any) -> Any:
    """Return SigLIP's tokenizer as one that can be described, if that gives the same tokens.

    The ``tokenizer.json`` on the hub does not: it keeps slashes and angle brackets.
    """
    from transformers import TokenizersBackend

    core = core_of(tokenizer)
    if not core or core.encode(_UNTIDY).ids != tokenizer.encode(_UNTIDY, verbose=False):
        return tokenizer
    names = "model_max_length", "model_input_names", "padding_side", "truncation_side"
    own = {name: getattr(tokenizer, name) for name in names}
    return TokenizersBackend(tokenizer_object=core, **own, **tokenizer.special_tokens_map)


def _canonical(tokenizer: Any) -> list[Any]:
    """Return the steps that SigLIP's tokenizer takes before SentencePiece."""
    if not hasattr(tokenizer, "canonicalize_text"):
        return []
    # Python gives a sigma its other form at the end of a word.
    lower = [normalizers.Replace(Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς"), normalizers.Lowercase()]
    return [
        *(lower if tokenizer.do_lower_case else ()),
        normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""),
        normalizers.Replace(Regex(r"[\s▁]+"), " "),
    ]


def _of_letters(tokenizer: Any) -> Tokenizer:
    """Convert the tokenizer of a CTC model, which only ever decodes."""
    core = Tokenizer(models.WordLevel(tokenizer.get_vocab(), tokenizer.unk_token))
    core.decoder = decoders.CTC(tokenizer.pad_token, str(tokenizer.word_delimiter_token))
    return core


def _of_pieces(tokenizer: Any, pieces: Any) -> Tokenizer:
    """Convert a tokenizer that splits with SentencePiece, and numbers the pieces its own way."""
    from transformers.convert_slow_tokenizer import import_protobuf
    from transformers.tokenization_utils_base import generate_merges

    proto = import_protobuf().ModelProto.FromString(pieces.serialized_model_proto())
    languages = getattr(tokenizer, "lang_token_to_id", {})
    vocabulary = tokenizer.get_vocab() | languages
    scores = {x.piece: x.score for x in proto.pieces if x.piece in vocabulary}
    if proto.trainer_spec.model_type == _BPE:
        merges = generate_merges(vocabulary, scores)
        core = Tokenizer(
            models.BPE(vocabulary, merges, unk_token=tokenizer.unk_token, fuse_unk=True)
        )
    else:
        # The pieces of the other language must never win over those of the source.
        names, least = {index: name for name, index in vocabulary.items()}, -1e4
        every = (names.get(index, f"<unused{index}>") for index in range(max(names) + 1))
        table = [(name, scores.get(name, least)) for name in every]
        has_bytes = proto.trainer_spec.byte_fallback
        core = Tokenizer(models.Unigram(table, tokenizer.unk_token_id, has_bytes))
    characters = proto.normalizer_spec.precompiled_charsmap
    steps = _canonical(tokenizer) + ([normalizers.Precompiled(characters)] if characters else [])
    steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    core.normalizer = normalizers.Sequence(steps)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.add_special_tokens([*tokenizer.all_special_tokens, *languages])
    ids = tokenizer.build_inputs_with_special_tokens([-1])
    marks = {tokenizer.convert_ids_to_tokens(index): index for index in ids if index >= 0}
    template = ["$A" if index < 0 else tokenizer.convert_ids_to_tokens(index) for index in ids]
    core.post_processor = processors.TemplateProcessing(template, None, [*marks.items()])
    return core
