"""How a model generates, by its config files and the recipe."""

from collections.abc import Callable
from typing import Any

from pipeline.core.errors import PipelineError, suggestion
from pipeline.core.generation import Generation, GenerationOptions
from pipeline.models.configs import loading, read_config
from pipeline.models.spec import ModelSpec

_POSITIONS = ("max_target_positions", "max_position_embeddings", "n_positions")
_USUAL_NEW_TOKENS = 256
# Older releases of transformers saved their own default as if it were the model's.
_LIBRARY_MAX_LENGTH = 20


def position_limit(config: dict[str, Any]) -> int | None:
    return next((config[key] for key in _POSITIONS if (config.get(key) or 0) > 0), None)


def generation_of(model: ModelSpec, options: GenerationOptions) -> Generation:
    files = {
        file.name: read_config(file) for file in model.companion_files if _is_config(file.name)
    }
    own = files.get("config.json", {})
    config = own | _given(files.get("generation_config.json", {}))
    if config.get("max_length") == _LIBRARY_MAX_LENGTH:
        del config["max_length"]
    asked = options.model_dump(exclude_none=True)
    for bound in ("max", "min"):
        # The recipe's limit replaces the model's, in whichever of the two forms that has it.
        if asked.keys() & (forms := {f"{bound}_length", f"{bound}_new_tokens"}):
            config = {key: value for key, value in config.items() if key not in forms}
    fields = {k: v for k, v in _given(config | asked).items() if k in Generation.model_fields}
    if "max_new_tokens" in fields:
        fields.pop("max_length", None)
    elif "max_length" not in fields:
        fields["max_new_tokens"] = max(_USUAL_NEW_TOKENS, fields.get("min_new_tokens", 0))
    fields["positions"] = position_limit(own)
    if isinstance(end := fields.get("eos_token_id"), int):
        fields["eos_token_id"] = [end]
    if options.language and not own.get("is_encoder_decoder"):
        raise PipelineError(f"generation.language: {model.name} takes no language")
    with loading(f"the generation config of {model.name}"):
        if own.get("is_encoder_decoder"):
            fields["start"] = _start(config, options.language, lambda: model.tokenizer.get_vocab())
            fields["languages"] = sorted(config.get("lang_to_id", {}).values())
        return Generation(**fields)


def _is_config(name: str) -> bool:
    return name in ("config.json", "generation_config.json")


def _given(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _start(
    config: dict[str, Any], language: str | None, vocabulary: Callable[[], dict[str, int]]
) -> list[int | None]:
    start = _given(config).get("decoder_start_token_id", config.get("bos_token_id"))
    if start is None:
        raise ValueError("it has no decoder_start_token_id")
    if "no_timestamps_token_id" in config:
        return [start, *_whisper_prompt(config, language), config["no_timestamps_token_id"]]
    if config.get("model_type") == "whisper":
        raise ValueError("Whisper's prompt is unknown. Put its generation_config.json beside it")
    if language is None:
        return [start, *(x for x in [config.get("forced_bos_token_id")] if x is not None)]
    # As mBART and NLLB spell a language, and as M2M100 does.
    names = [name for name in (f"__{language}__", language) if "_" in name]
    if known := [token for name in names if (token := vocabulary().get(name))]:
        return [start, known[0]]
    raise PipelineError(f"generation.language: the tokenizer has no token for {language!r}")


def _whisper_prompt(config: dict[str, Any], language: str | None) -> list[int | None]:
    known = {token.strip("<|>"): index for token, index in config.get("lang_to_id", {}).items()}
    code = language and language.strip("<|> ").lower()
    if code and code not in (codes := known or ["en"]):
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if (code := TO_LANGUAGE_CODE.get(code, code)) not in codes:
            raise PipelineError(
                f"generation.language: the model does not know {language!r}. "
                + suggestion(code, codes)
            )
    if not known or not config.get("is_multilingual", True):
        return []
    return [known.get(code or ""), config["task_to_id"]["transcribe"]]
