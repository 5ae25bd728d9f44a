"""A model's generation rules, and the names of its graphs and tensors, which follow Optimum."""

from typing import Annotated, Literal

from pipeline_runtime.records import Check, Record

MAIN_GRAPH = "model"
ENCODER, MERGED_DECODER = "encoder_model", "decoder_model_merged"
PAST, PRESENT = "past_key_values.", "present."
PAST_CONV = "past_conv."
"""The prefix of the inputs that hold what a convolution layer saw last, as in transformers.js."""
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
USE_CACHE = "use_cache_branch"
PAST_LENGTH = "past_length"
"""An optional input of a merged decoder: how much of a longer cache is filled."""
LOGITS_TO_KEEP = "logits_to_keep"
"""An optional input of a language model: for how many of the last tokens it gives logits."""
NEXT_TOKEN = "next_token"
"""An output that marks a decoder whose mask may be as long as its cache: the best of the logits."""
SHARES_CACHE = "past_present_share_buffer"
"""A metadata key that marks a model which writes new keys and values into its input cache."""

NO_TOKEN = -1

USUAL_POSITIONS = 4096
"""The most tokens that are judged and accepted, unless the recipe asks for more."""

_PASSAGE = 256

_Tokens = Annotated[tuple[Annotated[int, Check(ge=0)], ...], Check(min_length=1)]
_Penalty = Annotated[float, Check(gt=0)]
# A report is JSON, which has no infinity.
_Bias = Annotated[float, Check(lambda bias: min(max(bias, -1e30), 1e30))]


class Timestamps(Record, frozen=True):
    """How a Whisper that was saved with ``return_timestamps`` marks its segments."""

    first_token: int
    """The token of the time zero. Each later token stands for two more frames of features."""
    latest_start: int | None = None
    """The most tokens by which the first timestamp may come after ``first_token``."""


class Silence(Record, frozen=True):
    """When Whisper takes a recording for silence, and so writes nothing."""

    token: int
    least_chance: float
    """The probability of ``token`` at the start must be higher than this."""
    most_log_chance: float
    """The mean log probability of the tokens that were written must be lower than this."""


class UsualRules(Record, frozen=True):
    """The rules that have the names and the meanings of transformers' ``GenerationConfig``."""

    eos_token_id: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[_Tokens, ...] = ()
    sequence_bias: tuple[tuple[_Tokens, _Bias], ...] = ()
    stop_strings: tuple[Annotated[str, Check(min_length=1)], ...] = ()
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    max_length: int | None = None
    min_length: int = 0
    exponential_decay_length_penalty: tuple[int, float] | None = None
    repetition_penalty: _Penalty = 1
    encoder_repetition_penalty: _Penalty = 1
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    remove_invalid_values: bool = False


class Generation(UsualRules, frozen=True):
    """The rules of decoding, as plain data."""

    start: tuple[int | None, ...] = ()
    """An encoder-decoder's prompt. ``None`` stands for the likeliest of ``languages``."""
    languages: tuple[int, ...] = ()
    positions: int | None = None
    """The most tokens that the decoder is given."""
    source_length: int | None = None
    """The most tokens that an encoder is given, if it takes texts. Whisper has no such limit."""
    source_language: str | None = None
    short_positions: int | None = None
    """The length beyond which the rotary frequencies change, so the cache is computed again."""
    retry_temperatures: tuple[float, ...] = ()
    """The temperatures at which a text that loops is sampled again, until it does not loop."""
    timestamps: Timestamps | None = None
    silence: Silence | None = None
    num_beams: Annotated[int, Check(gt=0)] = 1
    length_penalty: float = 1
    early_stopping: bool | Literal["never"] = False
    """With the two before it, as in transformers' beam search."""

    @property
    def can_search_beams(self) -> bool:
        """Whether it is a model that turns a text or an image into a text."""
        return self.source_length is not None

    @property
    def graphs(self) -> tuple[str, ...]:
        return (ENCODER, MERGED_DECODER) if self.start else (MAIN_GRAPH,)

    @property
    def passage_length(self) -> int:
        """The length of a language model's passages, if the recipe names none."""
        return min(_PASSAGE, self.positions or _PASSAGE)

    def longest(self, prompt: int) -> int:
        """Return the most tokens that a prompt of this length and its continuation may have."""
        limits = (
            self.positions,
            self.max_length,
            self.max_new_tokens and prompt + self.max_new_tokens,
        )
        return min(filter(None, limits))


def is_cache(name: str) -> bool:
    """Tell whether this input is part of the cache, which the previous step returned."""
    return name.startswith((PAST, PAST_CONV))


def present_of(past: str) -> str:
    """Return the name of the output that the next step takes as this input."""
    return past.replace(PAST, PRESENT).replace(PAST_CONV, "present_conv.")


def is_cross(cache: str) -> bool:
    """Tell whether this cache holds the encoder's keys or values, which are computed once."""
    return ".encoder." in cache
