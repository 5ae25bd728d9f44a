"""The files that make an output folder open in sentence-transformers as the original did."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.models.configs import read_config
from pipeline.models.sentence import ENCODER_SETTINGS, MODEL_SETTINGS, MODULES_FILE, SentenceFolder

Files = dict[str, str | Path]

# The library's ONNX backend needs its version 5, and every version knows the first name of a class.
_LIBRARY = "sentence_transformers"
_OLDER_NAMES = {f"{_LIBRARY}.base.modules.normalize.Normalize": f"{_LIBRARY}.models.Normalize"}


def with_modules(files: Mapping[str, str | Path], folder: SentenceFolder) -> Files:
    """Add the modules' files to the encoder's, which go at the top whatever the original layout."""
    result: Files = {**files, **_tokenizer_files(files, folder)}
    entries = [{"idx": 0, "name": "0", "path": "", "type": folder.first.type}]
    for index, module in enumerate(folder.later, 1):
        path = f"{index}_{module.kind}"
        kind = _OLDER_NAMES.get(module.type, module.type)
        entries.append({"idx": index, "name": str(index), "path": path, "type": kind})
        result |= {f"{path}/{name}": file for name, file in folder.files_of(module).items()}
    settings = {
        MODULES_FILE: entries,
        MODEL_SETTINGS: folder.settings,
        ENCODER_SETTINGS: folder.encoder_settings,
    }
    return result | {name: as_text(content) for name, content in settings.items() if content}


def _tokenizer_files(files: Mapping[str, str | Path], folder: SentenceFolder) -> Files:
    """Return tokenizer files with the length and lower-casing built in, for standalone use."""
    core, config = (content_of(files.get(x)) for x in ("tokenizer.json", "tokenizer_config.json"))
    if folder.max_length:
        config["model_max_length"] = folder.max_length
    # The last call before saving leaves its own length behind, often 128.
    if core.get("truncation"):
        limits = [config.get("model_max_length")]
        if not folder.max_length:
            limits.append(content_of(files.get("config.json")).get("max_position_embeddings"))
        length = min((x for x in limits if x and 0 < x < 2**32), default=None)
        core["truncation"] = length and core["truncation"] | {"max_length": length}
        config |= {"max_length": length} if "max_length" in config else {}
    if core.get("padding"):
        core["padding"]["strategy"] = "BatchLongest"
    if folder.encoder_settings.get("do_lower_case"):
        _lower_case(core, config)
    both = {"tokenizer.json": core, "tokenizer_config.json": config}
    changed = (name for name in both.keys() & files.keys() if both[name] != content_of(files[name]))
    return {name: as_text(both[name]) for name in sorted(changed)}


def _lower_case(core: dict[str, Any], config: dict[str, Any]) -> None:
    normalizer = core.get("normalizer") or {"type": "Sequence", "normalizers": []}
    steps = normalizer.get("normalizers", [normalizer])
    if not any(step["type"] == "Lowercase" or step.get("lowercase") for step in steps):
        core["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
    # BERT's tokenizer builds its normalizer anew, and would strip accents along with the case.
    if config.get("do_lower_case") is False:
        config |= {"do_lower_case": True, "strip_accents": bool(config.get("strip_accents"))}


def content_of(file: str | Path | None) -> dict[str, Any]:
    return read_config(file) if isinstance(file, Path) else json.loads(file or "{}")


def as_text(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
