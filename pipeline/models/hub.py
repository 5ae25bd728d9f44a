"""Fetching a hub model's configs and one copy of its weights; repositories often hold several.

Files are asked for by name, as transformers does, because some mirrors serve no listing.
"""

import re
from contextlib import nullcontext, suppress
from pathlib import Path

from pipeline.models.configs import read_config
from pipeline.models.sentence import MODULES_FILE, ROUTER_FILE, SETTINGS_FILES, listed_modules
from pipeline.models.spec import COMPANION_FILES
from pipeline_runtime.errors import summary
from pipeline_runtime.verbosity import is_verbose

_MAIN_FILES = ("config.json", "adapter_config.json", MODULES_FILE)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_CLASS_IN_FILE = re.compile(r'"(\w+)\.[A-Z]\w*"')
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w*) import (\w*)", re.MULTILINE)


def download(
    hub_id: str, with_weights: bool = True, revision: str | None = None, with_code: bool = False
) -> Path:
    """Download a model and return its folder. If the hub is unreachable, use an earlier copy."""
    from huggingface_hub.utils import disable_progress_bars

    with nullcontext() if is_verbose() else disable_progress_bars():
        try:
            listed = _listing(hub_id, revision)
            return _Download(hub_id, revision, listed).model(with_weights, with_code)
        except Exception as error:
            with suppress(OSError, ValueError):
                cached = _Download(hub_id, revision, is_offline=True)
                return cached.model(with_weights, with_code)
            raise OSError(summary(error)) from error


def _listing(hub_id: str, revision: str | None) -> set[str] | None:
    from huggingface_hub import model_info
    from huggingface_hub.errors import HfHubHTTPError

    with suppress(HfHubHTTPError):
        siblings = model_info(hub_id, revision=revision).siblings or ()
        return {file.rfilename for file in siblings} or None
    return None


class _Download:
    folder: Path

    def __init__(
        self,
        hub_id: str,
        revision: str | None,
        listed: set[str] | None = None,
        is_offline: bool = False,
    ) -> None:
        self._hub_id, self._revision = hub_id, revision
        self._listed, self._is_offline = listed, is_offline

    def model(self, with_weights: bool, with_code: bool) -> Path:
        if not (main := next(filter(None, map(self._file, _MAIN_FILES)), None)):
            raise FileNotFoundError(f"{self._hub_id} was not found, or has no config.json")
        # The other files come from the same commit, and from the cache without a request.
        self.folder, self._revision = main.parent, main.parent.name
        self._file(MODULES_FILE)
        first, *later = [module.path for module in listed_modules(self.folder)] or [""]
        for name in {
            *SETTINGS_FILES,
            *(f"{first}/{x}" for x in (*COMPANION_FILES, *SETTINGS_FILES)),
        }:
            self._file(name)
        for path in later:
            self._module(path)
        if with_code:
            self._code()
        # The weights come last, so that a download which has them is whole.
        if self._file(f"{first}/adapter_config.json"):
            any(self._file(f"{first}/{name}") for name in _ADAPTER_WEIGHTS)
        elif with_weights and not self._weights(first) and self._is_offline:
            raise FileNotFoundError(f"the weights of {self._hub_id} were never downloaded")
        return self.folder

    def _file(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        name = name.lstrip("/")
        if self._listed is not None and name not in self._listed:
            return None
        revision, offline = self._revision, self._is_offline
        try:
            file = hf_hub_download(self._hub_id, name, revision=revision, local_files_only=offline)
        except EntryNotFoundError as error:
            # A failing server must not make a model lose its pooling or its adapter.
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            is_absent = response is not None and response.status_code in (403, 404)
            if self._is_offline or (is_absent and self._listed is None):
                return None
            raise
        return Path(file)

    def _weights(self, path: str) -> bool:
        for name in _WEIGHTS:
            if self._file(f"{path}/{name}"):
                return True
            if index := self._file(f"{path}/{name}.index.json"):
                shards = set(read_config(index).get("weight_map", {}).values())
                return all(self._file(f"{path}/{shard}") for shard in sorted(shards))
        return False

    def _module(self, path: str) -> None:
        configs = [self._file(f"{path}/{name}") for name in ("config.json", ROUTER_FILE)]
        for config in filter(None, configs):
            for route in read_config(config).get("types", ()):
                self._module(f"{path}/{route}")
        self._weights(path)

    def _code(self) -> None:
        """Download the Python files that the configs name, and those that they import."""
        configs = [self.folder / MODULES_FILE, *self.folder.glob("*config.json")]
        texts = (file.read_text("utf-8") for file in configs if file.is_file())
        names = [name for text in texts for name in _CLASS_IN_FILE.findall(text)]
        for name in names:  # grows as it goes
            if file := self._file(f"{name}.py"):
                imports = _RELATIVE_IMPORT.findall(file.read_text("utf-8"))
                names += {module or member for module, member in imports} - set(names)
