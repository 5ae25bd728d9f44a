"""Speech recognition with CTC: each frame's best symbol, without repeats and blanks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.hooks.registry import Registry
from pipeline.tasks.scores import Scores
from pipeline.tasks.transcripts import Transcription
from pipeline_runtime.batching import Batch, first
from pipeline_runtime.predictors.ctc import CtcRecognizer, transcript
from pipeline_runtime.signature import Signature

# A tokenizer may add special tokens that the head lacks, and a head may be padded.
_SPARE_SYMBOLS = 8


def _symbols(tokenizer: Any) -> tuple[str, ...]:
    """Return the text that each id adds. Decoding it between two letters shows its spaces too."""
    blank, count = tokenizer.pad_token_id, len(tokenizer)
    silent = {blank, tokenizer.unk_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id}

    def decoded(*ids: int) -> str:
        apart = [x for index in ids for x in (index, blank) if x is not None]
        return str(tokenizer.decode(apart, clean_up_tokenization_spaces=False))

    letter = next(i for i in range(count) if i not in silent and decoded(i).isalpha())
    before = decoded(letter)
    after = decoded(letter, letter).removeprefix(before)
    return tuple(
        "" if i in silent else decoded(letter, i, letter).removeprefix(before).removesuffix(after)
        for i in range(count)
    )


@Registry.register_task("speech-recognition")
class SpeechRecognition(CtcRecognizer, Transcription):
    hub_task = "automatic-speech-recognition"
    hook_result = "a row of scores for each frame", 3

    def fits_config(self, config: Mapping[str, Any]) -> bool:
        return not config.get("is_encoder_decoder")

    def fits_parts(self, parts: Any, shape: Sequence[object]) -> bool:
        if len(shape) != 3 or not parts.audio_processor or parts.tokenizer is None:
            return False
        width = shape[2]
        return not isinstance(width, int) or abs(width - len(parts.tokenizer)) <= _SPARE_SYMBOLS

    def symbols(self, parts: Any) -> tuple[str, ...] | None:
        return None if parts.tokenizer is None else _symbols(parts.tokenizer)

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        samples = (row for b in batches for row in zip(first(b.arrays), b.labels, strict=True))
        return self.score_texts((transcript(frames, model), label) for frames, label in samples)
