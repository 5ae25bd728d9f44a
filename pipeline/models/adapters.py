"""A peft adapter: where its base model is, and merging it into that."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from pipeline.core.progress import say, step
from pipeline.models.configs import architecture, loading, read_config, weight_files
from pipeline.models.hub import download
from pipeline.models.sentence import listed_modules
from pipeline_runtime.errors import PipelineError

ADAPTER_FILE = "adapter_config.json"
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_IN_HUB_CACHE = re.compile(r"models--([^/]+)/snapshots/(\w+)")
_PARENTS_SEARCHED = 3


@dataclass(frozen=True)
class PeftAdapter:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "PeftAdapter | None":
        if not (config := read_config(folder / ADAPTER_FILE)):
            return None
        if not (adapter := cls(folder, config)).files[1:]:
            raise PipelineError(f"model: {folder} has {ADAPTER_FILE}, but no adapter_model file")
        return adapter

    @property
    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_FILE, *sorted(self.folder.glob("adapter_model.*"))]

    def trained_class(self, base: Mapping[str, Any]) -> str:
        """Return the class that the adapter was trained in. The base often lacks that head."""
        named = (self.config.get("auto_mapping") or {}).get("base_model_class")
        head, own = _HEADS.get(self.config.get("task_type") or ""), architecture(base)
        if head and "vocab_size" in base and not own.endswith("EncoderModel"):
            return re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", own) + head
        return named or own

    def find_base(self, with_weights: bool, trusts_code: bool) -> Path:
        """Find the base model where peft would look, or where it may have been moved to."""
        name = str(self.config.get("base_model_name_or_path") or "")
        if not name:
            raise self._lost("does not name its base model")
        places = [self.folder, *self.folder.parents[:_PARENTS_SEARCHED]]
        # A relative path started where training ran, which is likelier near the adapter.
        starts = [Path.cwd(), *places] if Path.cwd() in places else [*places, Path.cwd()]
        exact = (start / Path(name).expanduser() for start in starts)
        if base := next(filter(_holds_a_model, exact), None):
            return base.resolve()
        parts, problem = PureWindowsPath(name).parts, "was not found"
        hub_id, revision = name, self.config.get("revision")
        if cached := _IN_HUB_CACHE.search("/".join(parts)):
            hub_id, revision = cached[1].replace("--", "/"), cached[2]
        if _HUB_ID.fullmatch(hub_id):
            try:
                with step(f"Finding {hub_id}"):
                    return download(hub_id, with_weights, revision, trusts_code)
            except OSError as error:
                problem = f"is no folder, and the hub did not serve it ({error})"
        if base := next(filter(_holds_a_model, _moved(parts, places)), None):
            say(f"The adapter's base, {name}, was not found. Using {base}.", "yellow")
            return base.resolve()
        raise self._lost(f"needs the base model {name!r}, which {problem}")

    def _lost(self, problem: str) -> PipelineError:
        return PipelineError(
            f"model: the adapter in {self.folder} {problem}. Put the base model's folder beside "
            f"it, or correct base_model_name_or_path in {ADAPTER_FILE}."
        )

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the stored tensors, under the base model's names."""
        from peft import load_peft_weights

        with loading(f"the adapter in {self.folder}"):
            tensors = load_peft_weights(str(self.folder), device="cpu")
        wrapping = re.compile(r"^base_model\.model\.|base_layer\.")
        return {wrapping.sub("", name): tuple(item.shape) for name, item in tensors.items()}

    def stored_size(self, build: Callable[[int], Any], usual: int) -> int:
        """Return the size, such as a class count, at which ``build`` fits the stored layers."""
        import torch

        with torch.device("meta"):
            one, other = (build(usual + extra).state_dict() for extra in (1, 2))
        grown = (name for name in one if one[name].shape[:1] != other[name].shape[:1])
        return next((self.shapes[name][0] for name in grown if name in self.shapes), usual)

    def merged_into(self, module: Any) -> Any:
        from peft import PeftConfig, PeftModel

        with loading(f"the adapter in {self.folder}"):
            config = PeftConfig.from_pretrained(str(self.folder))
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise PipelineError(
                    f"model: the adapter in {self.folder} is {config.peft_type.value}, which "
                    "cannot be merged into its base's weights as LoRA can"
                )
            # With this set, peft imports whichever module the file names.
            config.megatron_config = None
            adapted = PeftModel.from_pretrained(
                module, self.folder, config=config, torch_device="cpu", strict_adapter_check="error"
            )
            return adapted.merge_and_unload(safe_merge=True)


def _holds_a_model(folder: Path) -> bool:
    encoder = folder / next((module.path for module in listed_modules(folder)), "")
    return (encoder / "config.json").is_file() and bool(weight_files(encoder))


def _moved(parts: tuple[str, ...], places: list[Path]) -> Iterator[Path]:
    """Yield each tail of the path, longest first, inside each of the places."""
    for start in range(1, len(parts)):
        yield from (place.joinpath(*parts[start:]) for place in places)
