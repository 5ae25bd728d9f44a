"""A tokenizer that needs only the tokenizers library.

It answers the calls that the tasks make of a transformers tokenizer, under the same names, so the
same code serves a model whose own tokenizer cannot be described.
"""

from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any

import tokenizers

from pipeline_runtime.errors import PipelineError
from pipeline_runtime.preprocessing.specs import TokenizerSpec

_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Encoded(dict[str, Any]):
    """The inputs for one text, or a list of them for each of its windows."""

    windows: Sequence[tokenizers.Encoding]

    def word_ids(self, window: int = 0) -> list[int | None]:
        return self.windows[window].word_ids

    def sequence_ids(self, window: int = 0) -> list[int | None]:
        return self.windows[window].sequence_ids


class Tokenizer:
    def __init__(self, spec: TokenizerSpec, core: str) -> None:
        """Build the tokenizer from ``core``, the text of a ``tokenizer.json``."""
        self._spec, self._core = spec, tokenizers.Tokenizer.from_str(core)
        vars(self).update(spec)
        self._core.no_padding()
        self._core.encode_special_tokens = spec.split_special_tokens
        # Truncation is a state of the core, which two threads must not set at once.
        self._lock, self._unwritten = Lock(), frozenset(spec.unwritten)

    def __call__(
        self,
        text: str | list[str],
        pair: str | None = None,
        *,
        add_special_tokens: bool = True,
        is_split_into_words: bool = False,
        truncation: bool | str = False,
        padding: bool | str = False,
        max_length: int | None = None,
        stride: int = 0,
        return_attention_mask: bool = True,
        return_token_type_ids: bool = False,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        return_overflowing_tokens: bool = False,
        verbose: bool = False,
    ) -> Encoded:
        spec, length = self._spec, max_length or self._spec.model_max_length
        with self._lock:
            if truncation:
                strategy = "longest_first" if truncation is True else truncation
                self._core.enable_truncation(
                    length, stride=stride, strategy=strategy, direction=spec.truncation_side
                )
            else:
                self._core.no_truncation()
            head = self._core.encode(text, pair or None, is_split_into_words, add_special_tokens)
        if padding:
            self._pad(head, length)
        fields = {
            "input_ids": "ids",
            "attention_mask": return_attention_mask and "attention_mask",
            "token_type_ids": return_token_type_ids and "type_ids",
            "special_tokens_mask": return_special_tokens_mask and "special_tokens_mask",
            "offset_mapping": return_offsets_mapping and "offsets",
        }
        encoded = Encoded()
        encoded.windows = [head, *head.overflowing] if return_overflowing_tokens else [head]
        for name, field in fields.items():
            if field:
                rows = [getattr(window, field) for window in encoded.windows]
                encoded[name] = rows if return_overflowing_tokens else rows[0]
        return encoded

    def _pad(self, encoding: tokenizers.Encoding, length: int) -> None:
        spec = self._spec
        if spec.pad_token_id is None:
            raise PipelineError("model: it takes one length only, and its tokenizer cannot pad")
        encoding.pad(
            length,
            direction=spec.padding_side,
            pad_id=spec.pad_token_id,
            pad_type_id=spec.pad_token_type_id,
        )

    def num_special_tokens_to_add(self) -> int:
        with self._lock:
            return int(self._core.num_special_tokens_to_add(False))

    def decode(
        self,
        tokens: Sequence[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool = True,
    ) -> str:
        written = [token for token in tokens if token not in self._unwritten]
        with self._lock:
            text: str = self._core.decode(written, skip_special_tokens)
        for loose in _LOOSE if clean_up_tokenization_spaces and self._spec.tidies_spaces else ():
            text = text.replace(loose, loose.strip())
        return text

    def apply_chat_template(self, chat: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        from pipeline_runtime.preprocessing.chat import rendered

        known = {"tools": None, "documents": None, **self._spec.special_tokens, **variables}
        return rendered(self._spec.chat_template or "", messages=chat, **known)
