"""Speech recognition by an encoder and a decoder that generates, such as Whisper."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pipeline.hooks.registry import Registry
from pipeline.tasks.generative import GenerativeTask, choices_in, texts_in, without_logits
from pipeline.tasks.scores import Scores
from pipeline.tasks.transcripts import Transcription
from pipeline_runtime.batching import Batch
from pipeline_runtime.signature import Signature


@Registry.register_task("speech-to-text")
class SpeechToText(GenerativeTask, Transcription):
    hub_task = "automatic-speech-recognition"
    advice = ("Whisper detects each recording's language, unless you set generation.language.",)
    optimum = "ORTModelForSpeechSeq2Seq", "logits"

    def fits_config(self, config: Mapping[str, Any]) -> bool:
        return bool(config.get("is_encoder_decoder"))

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        light = without_logits(batches)
        return replace(self.score_texts(texts_in(light)), predictions=choices_in(light))
