"""How a model generates, by its config files and the recipe."""

from typing import Any

from pydantic import ValidationError

from pipeline.core.generation import GenerationOptions
from pipeline.models.configs import loading, read_config
from pipeline.models.languages import set_source_language, target_language_rules
from pipeline.models.positions import decoder_positions, short_positions, source_positions
from pipeline.models.spec import ModelSpec
from pipeline.models.whisper import is_whisper, whisper_rules
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import USUAL_POSITIONS, Generation, UsualRules

_USUAL_NEW_TOKENS = 256
_LIBRARY_MAX_LENGTH = 20
_CONFIG, _GENERATION, _TOKENIZER = "config.json", "generation_config.json", "tokenizer_config.json"
_OF_BEAMS = ("length_penalty", "early_stopping")
_ONE_OR_MANY = ("eos_token_id", "forced_eos_token_id", "stop_strings")
# These settings change greedy text unless they have the given value, and cannot be honoured.
_REFUSED = {
    "guidance_scale": (1, "runs the model a second time without its prompt"),
    "watermarking_config": (None, "draws on PyTorch's random numbers"),
    "token_healing": (False, "rewrites the end of the prompt"),
    "max_time": (None, "makes the text depend on the machine's speed"),
    "penalty_alpha": (0, "asks for contrastive search"),
    "dola_layers": (None, "reads the model's inner layers"),
    "constraints": (None, "asks for constrained beam search"),
    "force_words_ids": (None, "asks for constrained beam search"),
}


def generation_of(
    model: ModelSpec, options: GenerationOptions, text_length: int | None = None
) -> Generation:
    """Gather the rules. ``text_length`` is the recipe's ``data.max_length``."""
    paths = {file.name: file for file in model.companion_files}
    config, tokenizer = (read_config(paths[x]) if x in paths else {} for x in (_CONFIG, _TOKENIZER))
    saved = _saved_settings(config, read_config(paths[_GENERATION]) if _GENERATION in paths else {})
    where = f"{_GENERATION if _GENERATION in paths else _CONFIG} of {model.name}"
    for key, (neutral, effect) in _REFUSED.items():
        if saved.get(key, neutral) != neutral:
            raise PipelineError(
                f"model: the {where} sets {key}, which {effect}, and so cannot be honoured. "
                "Remove it in a copy of the model's folder."
            )
    asked_lengths = (options.max_length, options.max_new_tokens, text_length)
    most = options.max_positions or max(USUAL_POSITIONS, *(x or 0 for x in asked_lengths))
    with loading(f"the {where}"):
        fields = _with_the_recipes(saved, options)
        fields["positions"] = min(decoder_positions(config) or most, most)
        fields["short_positions"] = short_positions(config)
        if not config.get("is_encoder_decoder"):
            if options.language:
                raise PipelineError(f"generation.language: {model.name} takes no language")
        elif is_whisper(config, saved):
            fields |= whisper_rules(_start(config, saved), config, saved, options.language)
            if "max_length" in fields and not options.max_length:
                # transformers does not count Whisper's prompt towards the saved limit.
                fields["max_length"] += len(fields["start"])
        else:
            start = _start(config, saved)
            fields["start"] = [start]
            # A tokenizer's limit is only advice, which the recipe may overrule.
            own = source_positions(config, {} if text_length else tokenizer)
            fields["source_length"] = min(filter(None, (own, text_length or most)))
            fields |= {key: saved[key] for key in _OF_BEAMS if key in saved}
            if options.language:
                fields |= target_language_rules(model.tokenizer, start, options.language)
    if (options.num_beams or 1) > 1 and "source_length" not in fields:
        raise PipelineError(
            "generation.num_beams: beams are for models that translate, summarize or read images"
        )
    fields["num_beams"] = options.num_beams or 1
    if options.source_language:
        set_source_language(model.tokenizer, options.source_language, model.name)
    try:
        return Generation(**fields, source_language=options.source_language)
    except ValidationError as error:
        fault = error.errors()[0]
        raise PipelineError(
            f"model: the {where} has an invalid {fault['loc'][0]}: {fault['msg']}"
        ) from error


def _saved_settings(config: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the saved settings. As in transformers, generation_config.json hides config.json."""
    parts = [own] if own else [config.get("decoder"), config.get("text_config"), config]
    saved = {key: x for part in parts if part for key, x in part.items() if x is not None}
    if saved.get("force_bos_token_to_be_generated") and (not own or own.get("_from_model_config")):
        saved["forced_bos_token_id"] = saved.get("bos_token_id")
    # Before its version 5, transformers saved its own default as if it were the model's.
    is_deliberate = str(own.get("transformers_version", "")).startswith(tuple("56789"))
    if saved.get("max_length") == _LIBRARY_MAX_LENGTH and not is_deliberate:
        del saved["max_length"]
    # Contrastive search needs candidates, and gives way to sampling and beams, which are not used.
    if saved.get("top_k", 2) < 2 or saved.get("do_sample") or saved.get("num_beams", 1) > 1:
        saved.pop("penalty_alpha", None)
    return saved


def _with_the_recipes(saved: dict[str, Any], options: GenerationOptions) -> dict[str, Any]:
    asked = options.model_dump(include={*UsualRules.model_fields}, exclude_none=True)
    fields = {key: saved[key] for key in UsualRules.model_fields if key in saved} | asked
    for bound in ("max", "min"):
        # The recipe's limit replaces the model's, in whichever of the two forms that has it.
        new, whole = f"{bound}_new_tokens", f"{bound}_length"
        if whole in asked and new not in asked:
            fields.pop(new, None)
        elif new in fields:
            fields.pop(whole, None)
    if not fields.keys() & {"max_new_tokens", "max_length"}:
        least = (fields.get(key, 0) for key in ("min_new_tokens", "min_length"))
        fields["max_new_tokens"] = max(_USUAL_NEW_TOKENS, *least)
    return fields | {k: [fields[k]] for k in _ONE_OR_MANY if isinstance(fields.get(k), int | str)}


def _start(config: dict[str, Any], saved: dict[str, Any]) -> int:
    for settings in (saved, config):
        for key in ("decoder_start_token_id", "bos_token_id"):
            if settings.get(key) is not None:
                return settings[key]
    raise ValueError("it has no decoder_start_token_id")
