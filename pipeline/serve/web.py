"""What transformers.js needs of a package, beyond what an output folder holds."""

from pathlib import Path

import onnx_ir as ir

from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.configs import read_config
from pipeline.models.sentence import ENCODER_SETTINGS
from pipeline.models.sentence.drop_in import as_text
from pipeline.models.text import load_tokenizer
from pipeline.models.tokenizer_files import CONFIG_FILE, CORE_FILE, portable_config
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import is_cache

_BATCH = "batch_size"
_PROCESSOR_FILE = "preprocessor_config.json"


def name_the_batch_axis(model: ir.Model) -> None:
    """Rename the cache's batch axis: transformers.js gives size 0 to an axis of any other name."""
    names = {str(x.shape[0]) for x in model.graph.inputs if is_cache(str(x.name)) and x.shape}
    made = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *made) if names else ():
        if value.shape is not None:
            sizes = [_BATCH if str(x) in names and type(x) is not int else x for x in value.shape]
            value.shape = ir.Shape(sizes)


def complete_the_processor(folder: Path) -> bool:
    """Write the files that transformers.js reads. Return whether it can then prepare inputs."""
    nested = read_config(folder / "processor_config.json")
    own = nested.get("feature_extractor") or nested.get("image_processor")
    if own and not (folder / _PROCESSOR_FILE).exists():
        (folder / _PROCESSOR_FILE).write_text(as_text(own), "utf-8")
    if not any((folder / name).exists() for name in {*TOKENIZER_FILES} - {ENCODER_SETTINGS}):
        return True
    config = read_config(folder / CONFIG_FILE)
    if not ((folder / CORE_FILE).exists() and "tokenizer_class" in config):
        config = _from_the_tokenizer(folder) | config
    config = read_config(folder / "special_tokens_map.json") | config
    if (template := folder / "chat_template.jinja").exists():
        config["chat_template"] = template.read_text("utf-8")
    if config:
        (folder / CONFIG_FILE).write_text(as_text(portable_config(config)), "utf-8")
    return (folder / CORE_FILE).exists()


def _from_the_tokenizer(folder: Path) -> dict[str, object]:
    """Write a ``tokenizer.json`` if there is none, and return the settings that a class implies."""
    from pipeline.models.tokenizer_core import core_of

    try:
        tokenizer = load_tokenizer(folder, {}, None, trusts_code=False)
    except PipelineError:
        # It needs code of its own, which no browser would run either.
        return {}
    if not (folder / CORE_FILE).exists() and (core := core_of(tokenizer)):
        (folder / CORE_FILE).write_text(core.to_str(), "utf-8")
    return {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
