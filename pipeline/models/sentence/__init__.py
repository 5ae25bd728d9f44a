"""What a sentence-transformers folder declares. Reading it needs neither that library nor torch."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.core.cache import read_json
from pipeline.models.configs import loading, read_config
from pipeline_runtime.errors import PipelineError

MODULES_FILE = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
ENCODER_SETTINGS = "sentence_bert_config.json"
ROUTER_FILE = "router_config.json"
_OLDER_FAMILIES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ENCODER_FILES = (ENCODER_SETTINGS, *(f"sentence_{x}_config.json" for x in _OLDER_FAMILIES))
SETTINGS_FILES = (MODEL_SETTINGS, *_ENCODER_FILES)
MODULE_FILE = r"(\w[\w -]*/)?\w[\w.-]*\.(json|safetensors|bin)"
"""A file's path in a module's folder. A Router has a subfolder for each of its modules."""


@dataclass(frozen=True)
class Module:
    """An entry of ``modules.json``."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """The class's name. Its package differs between the library's releases."""
        return self.type.rpartition(".")[2]

    @property
    def is_builtin(self) -> bool:
        return self.type.startswith("sentence_transformers.")


def listed_modules(folder: Path) -> list[Module]:
    if not (file := folder / MODULES_FILE).is_file():
        return []
    with loading(str(file)):
        paths = [(entry["type"], PurePosixPath(entry["path"])) for entry in read_json(file)]
    if outside := [path for _, path in paths if path.is_absolute() or ".." in path.parts]:
        raise PipelineError(f"model: {file} names {outside[0]}, which is outside its folder")
    return [Module(str(kind), "/".join(path.parts)) for kind, path in paths]


@dataclass(frozen=True)
class SentenceFolder:
    root: Path
    first: Module
    later: list[Module]
    settings: dict[str, Any]
    """The whole model's settings: its type, prompts and ``truncate_dim``."""
    encoder_settings: dict[str, Any]
    """The first module's settings: ``max_seq_length`` and ``do_lower_case``."""

    @classmethod
    def read(cls, root: Path) -> "SentenceFolder | None":
        if not (modules := listed_modules(root)):
            return None
        first, *later = modules
        own = next(filter(None, (read_config(root / first.path / x) for x in _ENCODER_FILES)), {})
        return cls(root, first, later, read_config(root / MODEL_SETTINGS), own)

    @property
    def encoder_folder(self) -> Path:
        return self.root / self.first.path

    @property
    def model_type(self) -> str:
        return self.settings.get("model_type") or "SentenceTransformer"

    @property
    def is_cross_encoder(self) -> bool:
        return self.model_type == "CrossEncoder"

    @property
    def hub_task(self) -> str:
        return "text-classification" if self.is_cross_encoder else "feature-extraction"

    @property
    def prompts(self) -> dict[str, str]:
        return {name: text for name, text in (self.settings.get("prompts") or {}).items() if text}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.settings.get("default_prompt_name") or "", "")

    def option(self, new_name: str, old_name: str) -> dict[str, Any]:
        """Return the folder's keyword arguments for transformers, less ``trust_remote_code``."""
        given = self.encoder_settings.get(old_name) or self.encoder_settings.get(new_name) or {}
        return {key: value for key, value in given.items() if key != "trust_remote_code"}

    @property
    def max_length(self) -> int | None:
        own = self.option("processor_kwargs", "tokenizer_args").get("model_max_length")
        return own or self.encoder_settings.get("max_seq_length")

    def files_of(self, module: Module) -> dict[str, Path]:
        """Return a later module's configs and weights, under their paths inside its folder."""
        folder = self.root / module.path
        files = sorted(folder.rglob("*")) if module.path else []
        named = {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}
        return {name: file for name, file in named.items() if re.fullmatch(MODULE_FILE, name)}

    @property
    def files(self) -> list[Path]:
        """All the files but the encoder's own."""
        own = [self.root / MODULES_FILE, self.root / MODEL_SETTINGS]
        own += [self.encoder_folder / name for name in _ENCODER_FILES]
        later = (file for module in self.later for file in self.files_of(module).values())
        return [*filter(Path.is_file, own), *later]
