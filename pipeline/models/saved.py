"""Where the parts of a saved model are: trainers spread them over several folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.progress import say
from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.adapters import PeftAdapter
from pipeline.models.configs import WEIGHT_PATTERNS, architecture, read_config, weight_files
from pipeline.models.sentence import ENCODER_SETTINGS, SentenceFolder
from pipeline_runtime.errors import PipelineError, listing

_TRAINER_STATE = "trainer_state.json"
_PROCESSOR_FILES = {*TOKENIZER_FILES, "preprocessor_config.json", "processor_config.json"}
_PROCESSOR_FILES -= {ENCODER_SETTINGS}


@dataclass(frozen=True)
class SavedModel:
    base: Path
    """The folder with the transformer's weights."""
    config_file: Path
    config: dict[str, Any]
    """The content of the config file, naming the class that any adapter was trained in."""
    processor: Path
    """The folder with the tokenizer or the image processor, if any folder has one."""
    adapter: PeftAdapter | None
    sentence: SentenceFolder | None


def read_saved(name: str, root: Path, with_weights: bool, trusts_code: bool) -> SavedModel:
    sentence = SentenceFolder.read(root)
    own = base = sentence.encoder_folder if sentence else root
    adapter, inherited = PeftAdapter.read(own), None
    if adapter and Path(name).is_absolute() and weight_files(own):
        say(f"{own} has weights and an adapter. As in transformers, it is added to them.", "yellow")
    elif adapter:
        base = adapter.find_base(with_weights, trusts_code)
        inherited = SentenceFolder.read(base)
        base = inherited.encoder_folder if inherited else base
    config_file = (own if (own / "config.json").is_file() else base) / "config.json"
    if not (config := read_config(config_file)):
        raise PipelineError(f"model: no readable config.json in {name}{_advice(root, sentence)}")
    if with_weights and not weight_files(base):
        owner = f"the base of {name}" if adapter else name
        raise PipelineError(f"model: {owner} holds no weights ({listing(WEIGHT_PATTERNS)})")
    if adapter:
        config["architectures"] = [adapter.trained_class(config)]
        # With a head of its own, the adapter has no use for its base's pooling and prompts.
        sentence = sentence or (inherited if architecture(config).endswith("Model") else None)
    # Trainer puts the tokenizer in a checkpoint only if it was given one.
    places = [own, *([root.parent] if (root / _TRAINER_STATE).is_file() else []), base]
    holding = (place for place in places if any((place / x).is_file() for x in _PROCESSOR_FILES))
    return SavedModel(base, config_file, config, next(holding, own), adapter, sentence)


def _advice(root: Path, sentence: SentenceFolder | None) -> str:
    if sentence and sentence.first.kind != "Transformer":
        return (
            f". Its first module is a {sentence.first.kind}, and only a Transformer or a "
            "StaticEmbedding can be exported. Save each route of a Router as a model of its own."
        )
    inside = sorted({file.parent.name for file in root.glob("*/*config.json")})
    return f". Name one of the folders in it: {listing(inside)}." if inside else ""
