"""A speech model's own feature extractor."""

from pathlib import Path
from typing import Any

from pipeline.models.configs import loading, read_config


def extractor_in_folder(folder: Path, trusts_code: bool = False) -> Any:
    """Return the folder's audio feature extractor, or ``None`` if it has none."""
    nested = read_config(folder / "processor_config.json")
    configs = [read_config(folder / "preprocessor_config.json"), *nested.values()]
    if not any(isinstance(config, dict) and "sampling_rate" in config for config in configs):
        return None
    from transformers import AutoFeatureExtractor

    with loading(f"the feature extractor in {folder}"):
        return AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=trusts_code)
