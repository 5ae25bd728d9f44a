"""The recipe's ``generation`` section."""

from typing import Annotated

from pydantic import Field

from pipeline.core.options import Count, Options, Text

Length = Annotated[int, Field(ge=0, strict=True)]


class GenerationOptions(Options):
    """The recipe's ``generation`` section. The defaults come from the model's own config."""

    language: Text | None = None
    """The language of Whisper's speech, which it otherwise detects, or the one to translate to."""
    source_language: Text | None = None
    """The language that mBART, M2M100 or NLLB translates from. The default is the tokenizer's."""
    max_positions: Count | None = None
    """The most tokens that are judged and that predict accepts: the model's own, up to 4096."""
    max_new_tokens: Count | None = None
    min_new_tokens: Length | None = None
    max_length: Count | None = None
    """The most tokens, with the prompt's. max_new_tokens wins."""
    min_length: Length | None = None
    repetition_penalty: Annotated[float, Field(gt=0, strict=True)] | None = None
    no_repeat_ngram_size: Length | None = None
    num_beams: Count | None = None
    """The beams of a model that translates or summarizes. By default it decodes greedily."""
