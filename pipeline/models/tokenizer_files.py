"""A tokenizer's files, changed so that other libraries read them as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.models.sentence.drop_in import Files, as_text, content_of

CORE_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"


def with_portable_tokenizer(files: Mapping[str, str | Path]) -> Files:
    """Return a model's files, with a tokenizer config that Optimum can load."""
    config = content_of(files.get(CONFIG_FILE))
    changed = portable_config(config)
    return {**files} if changed == config else {**files, CONFIG_FILE: as_text(changed)}


def portable_config(config: dict[str, Any]) -> dict[str, Any]:
    """Use the names that transformers 4 knows. Optimum needs it, and version 5 reads them too."""
    config = dict(config)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Version 4 would add token_type_ids.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):
        extra = config.pop("extra_special_tokens")
        config["additional_special_tokens"] = extra or config.get("additional_special_tokens") or []
    return config


def in_source_language(files: Mapping[str, str | Path], tokenizer: Any) -> Files:
    """Return the files that change when the loaded tokenizer's ``src_lang`` is saved in them."""
    contents = {CONFIG_FILE: content_of(files.get(CONFIG_FILE)) | {"src_lang": tokenizer.src_lang}}
    if CORE_FILE in files and hasattr(tokenizer, "backend_tokenizer"):
        marks = content_of(tokenizer.backend_tokenizer.to_str())["post_processor"]
        contents[CORE_FILE] = content_of(files[CORE_FILE]) | {"post_processor": marks}
    return {name: as_text(content) for name, content in contents.items()}
