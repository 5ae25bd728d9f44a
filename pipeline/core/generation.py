"""How a model generates, and what its graphs and their tensors are called: as in Optimum."""

from typing import Annotated

from pydantic import BaseModel, Field

from pipeline.core.options import Count, Options, Text

ENCODER, MERGED_DECODER = "encoder_model", "decoder_model_merged"
PAST, PRESENT = "past_key_values.", "present."
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
USE_CACHE = "use_cache_branch"
PAST_LENGTH = "past_length"
"""An optional input of a merged decoder: how much of a longer cache is filled."""
SHARES_CACHE = "past_present_share_buffer"
"""In a model's metadata, if it writes new keys and values into the cache that it was given."""

_PASSAGE = 256

Length = Annotated[int, Field(ge=0, strict=True)]


class GenerationOptions(Options):
    """The recipe's ``generation`` section. The defaults come from the model's own config."""

    language: Text | None = None
    """That of Whisper's speech, which it otherwise detects, or the one to translate into."""
    max_new_tokens: Count | None = None
    min_new_tokens: Length | None = None
    max_length: Count | None = None
    """The most tokens, with the prompt's. max_new_tokens wins."""
    min_length: Length | None = None
    repetition_penalty: Annotated[float, Field(gt=0, strict=True)] | None = None
    no_repeat_ngram_size: Length | None = None


class Generation(BaseModel, frozen=True):
    """Greedy decoding. The fields mean what those of transformers' ``GenerationConfig`` do."""

    start: tuple[int | None, ...] = ()
    """An encoder-decoder's prompt. ``None`` stands for the likeliest of ``languages``."""
    languages: tuple[int, ...] = ()
    positions: int | None = None
    """The most tokens that the decoder takes."""
    eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    max_length: int | None = None
    min_length: int = 0
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0

    @property
    def passage_length(self) -> int:
        """The tokens of a text that a language model is judged on, unless the recipe says."""
        return min(_PASSAGE, self.positions or _PASSAGE)

    def longest(self, prompt: int) -> int:
        """The most tokens of a prompt and its continuation."""
        limits = (
            self.positions,
            self.max_length,
            self.max_new_tokens and prompt + self.max_new_tokens,
        )
        return min(filter(None, limits))


def present_of(past: str) -> str:
    return PRESENT + past.removeprefix(PAST)


def is_cross(cache: str) -> bool:
    """Whether it holds the encoder's keys or values, which are computed once."""
    return ".encoder." in cache
