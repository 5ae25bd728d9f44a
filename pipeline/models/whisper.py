"""Whisper's prompt and its other rules, from the settings that it was saved with."""

from typing import Any

from pipeline_runtime.errors import PipelineError, listing, suggestion
from pipeline_runtime.generation.rules import Silence, Timestamps

# Whisper's own code tries these after greedy decoding.
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_NO_TIMESTAMPS = "no_timestamps_token_id"


def is_whisper(config: dict[str, Any], saved: dict[str, Any]) -> bool:
    return _NO_TIMESTAMPS in saved or config.get("model_type") == "whisper"


def whisper_rules(
    start: int, config: dict[str, Any], saved: dict[str, Any], language: str | None
) -> dict[str, Any]:
    """Return fields of ``Generation``. ``language`` is the recipe's, and replaces the saved one."""
    forced = saved.get("forced_decoder_ids") or config.get("forced_decoder_ids") or []
    if _NO_TIMESTAMPS not in saved and not forced:
        raise ValueError("Whisper's prompt is unknown. Put its generation_config.json beside it")
    marker = saved.get(_NO_TIMESTAMPS)
    prompt = [x for x in _language_and_task(saved, forced, language) if x is None or x != marker]
    rules: dict[str, Any] = {
        "languages": sorted(saved.get("lang_to_id", {}).values()),
        "retry_temperatures": _TEMPERATURES,
    }
    if saved.get("return_timestamps"):
        for key in ("condition_on_prev_tokens", "force_unique_generate_call"):
            if saved.get(key):
                raise ValueError(f"{key} cannot be honoured together with return_timestamps")
        latest = saved.get("max_initial_timestamp_index")
        rules["timestamps"] = Timestamps(first_token=saved[_NO_TIMESTAMPS] + 1, latest_start=latest)
    elif marker is not None:
        prompt.append(marker)
    if {"no_speech_threshold", "logprob_threshold"} <= saved.keys():
        rules["silence"] = Silence(
            token=saved[_NO_TIMESTAMPS] - 1,
            least_chance=saved["no_speech_threshold"],
            most_log_chance=saved["logprob_threshold"],
        )
    return rules | {"start": [start, *prompt]}


def _language_and_task(
    saved: dict[str, Any], forced: list[list[Any]], asked: str | None
) -> list[int | None]:
    """Return the tokens after the start. ``None`` stands for a language that is to be detected."""
    known = {token.strip("<|>"): index for token, index in saved.get("lang_to_id", {}).items()}
    language, task = asked or saved.get("language"), saved.get("task")
    if forced and not (language or task) and forced[0][0] == 1:
        if [place for place, _ in forced] != [*range(1, len(forced) + 1)]:
            raise ValueError("its forced_decoder_ids leave a gap in the prompt")
        first, *others = (token for _, token in forced)
        return [*([first] if first is not None or known else []), *filter(None, others)]
    if not known and forced[1:]:
        raise ValueError("it has no lang_to_id, so only its forced_decoder_ids can set a language")
    field = "generation.language" if asked else "model: the language in generation_config.json"
    code = language and _code(language, [*known] or ["en"], field)
    if not known or not saved.get("is_multilingual", True):
        return []
    if (task := task or "transcribe") not in (tasks := saved["task_to_id"]):
        raise ValueError(f"its task is {task!r}, and not one of {listing(tasks)}")
    return [known.get(code or ""), tasks[task]]


def _code(language: str | list[str], codes: list[str], field: str) -> str:
    (name,) = [language] if isinstance(language, str) else language
    if (code := name.strip("<|> ").lower()) not in codes:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if (code := TO_LANGUAGE_CODE.get(code, code)) not in codes:
            raise PipelineError(
                f"{field}: the model does not know {name!r}. {suggestion(code, codes)}"
            )
    return code
