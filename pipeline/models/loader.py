"""From a saved model to a PyTorch module, in which no weight is left to chance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.core.paging import is_large
from pipeline.core.verbosity import quiet_streams
from pipeline.models.adapters import ADAPTER_FILE
from pipeline.models.architectures import auto_class
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.configs import ONLY_FOR_TRAINING, loading
from pipeline.models.large import float32_bytes, page_out_after_layers, paged_weights
from pipeline.models.saved import SavedModel
from pipeline.tasks.base import Task
from pipeline_runtime.errors import PipelineError, listing


@dataclass
class Loader:
    name: str
    saved: SavedModel
    task: Task
    checkpoint: Checkpoint | None
    trusts_code: bool

    @cached_property
    def _stored_config(self) -> Any:
        from transformers import AutoConfig

        sentence = self.saved.sentence
        with loading(self.name):
            config = AutoConfig.from_pretrained(
                self.saved.config_file.parent, trust_remote_code=self.trusts_code
            )
            config.update(sentence.option("config_kwargs", "config_args") if sentence else {})
            if "pretrained_cfg" in self.saved.config:
                # timm's save_for_hf repeats the class count, which transformers passes itself.
                (config.model_args or {}).pop("num_classes", None)
                if isinstance(names := self.saved.config.get("label_names"), dict):
                    config.id2label = {int(index): name for index, name in names.items()}
        return config

    @cached_property
    def _adapter_sizes(self) -> dict[str, int]:
        """The sizes that an adapter changed by storing its head or its embeddings whole."""
        stored, adapter = self._stored_config, self.saved.adapter
        sizes: dict[str, int] = {}
        for key in ("num_labels", "vocab_size"):

            def build(size: int, key: str = key) -> Any:
                setattr(config := deepcopy(stored), key, size)
                return self._class.from_config(config, trust_remote_code=self.trusts_code)

            if adapter and hasattr(stored, key):
                with loading(self.name):
                    size = adapter.stored_size(build, getattr(stored, key))
                sizes |= {key: size} if size != getattr(stored, key) else {}
        return sizes

    @cached_property
    def config(self) -> Any:
        config = deepcopy(self._stored_config)
        config.update(self._adapter_sizes)
        return config

    @property
    def adapted_config(self) -> dict[str, Any]:
        """``config.json`` as it would be with the adapter merged."""
        sizes = dict(self._adapter_sizes)
        if sizes.pop("num_labels", None) is None:
            return self.saved.config | sizes
        labels = {"id2label": self.config.id2label, "label2id": self.config.label2id}
        kept = {k: v for k, v in self.saved.config.items() if not k.endswith("num_labels")}
        return kept | sizes | labels

    @cached_property
    def _class(self) -> Any:
        settings = self.saved.sentence.encoder_settings if self.saved.sentence else {}
        hub_task = settings.get("transformer_task") or self.task.hub_task
        with loading(self.name):
            return auto_class(str(hub_task), self._stored_config)

    def whole(self, tokenizer: Callable[[], Any]) -> tuple[Any, Callable[[Any], dict[str, Any]]]:
        """Return the module to export, and a function from its result to the graph's outputs."""
        from pipeline.models.sentence import modules

        sentence = self.saved.sentence
        has_modules = self.task.pools_tokens or bool(sentence and sentence.later)
        if sentence:
            modules.require_plain_text(sentence)
        if sentence and not sentence.first.is_builtin:
            module = modules.build(sentence, sentence.first, self.trusts_code)
        else:
            module = self.transformer()
        if has_modules:
            module = modules.SentenceEncoder(module, sentence, tokenizer, self.trusts_code).eval()
        activation = modules.score_activation(sentence, self.config, self.trusts_code)

        def outputs(output: Any) -> dict[str, Any]:
            named = output if has_modules else self.task.outputs(output)
            return self.task.activated(named, activation) if activation else named

        return module, outputs

    def transformer(self) -> Any:
        import torch

        options = {"dtype": torch.float32, "trust_remote_code": self.trusts_code}
        if self.task.modality.is_padded:
            # With SDPA, PyTorch and ONNX Runtime disagree on a fully masked row.
            options["attn_implementation"] = "eager"
        # transformers draws a progress bar of its own.
        with loading(self.name), quiet_streams():
            if self.checkpoint:
                module = self._class.from_config(deepcopy(self.config), **options)
                self.checkpoint.load_into(module)
            else:
                module = self._from_files(options)
            return (self.saved.adapter.merged_into(module) if self.saved.adapter else module).eval()

    @property
    def _is_paged(self) -> bool:
        if self.task.runner != "autoregressive" or "quantization_config" in self.saved.config:
            return False
        return is_large(float32_bytes(self.name, self.saved.base))

    def _paged(self, config: Any, options: dict[str, Any], checks: dict[str, bool]) -> Any:
        import torch

        # An Auto class takes weights only from a folder, so its choice of class is asked for first.
        with torch.device("meta"):
            empty = self._class.from_config(config, **options)
        weights = paged_weights(self.saved.base)
        module, outcome = type(empty).from_pretrained(
            None, config=empty.config, state_dict=weights, **checks, **options
        )
        page_out_after_layers(module)
        return module, outcome

    def _from_files(self, options: dict[str, Any]) -> Any:
        checks = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        config = deepcopy(self.config)
        if self._is_paged:
            module, outcome = self._paged(config, options, checks)
        else:
            with _without_adapter(self.saved.base) as folder:
                load = self._class.from_pretrained
                module, outcome = load(folder, config=config, **checks, **options)
        replaced = self.saved.adapter.shapes.keys() if self.saved.adapter else set()
        if misfits := sorted({key for key, *_ in outcome["mismatched_keys"]} - replaced):
            raise PipelineError(
                f"model: in {self.name}, {listing(misfits)} do not have the shapes that "
                "config.json gives them"
            )
        absent = {
            k for k in outcome["missing_keys"] if not k.endswith(ONLY_FOR_TRAINING)
        } - replaced
        absent -= self.task.do_without(module, absent)
        unused = ("pooler.",) if self.task.pools_tokens or self.saved.sentence else ()
        if missing := sorted(key for key in absent if not key.startswith(unused)):
            # transformers would fill these with random numbers and carry on.
            raise PipelineError(f"model: {self.name} has no weights for {listing(missing)}")
        _restore_sinusoids(module)
        return module


def _restore_sinusoids(module: Any) -> None:
    """Compute the tables of positions that transformers leaves empty, as in the larger TrOCRs."""
    for part in module.modules():
        if hasattr(part, "get_embedding") and getattr(vars(part).get("weights"), "is_meta", False):
            part.weights = part.get_embedding(*part.weights.shape, part.padding_idx)


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """Yield a view of the folder without its adapter, which would otherwise be applied twice."""
    if not (folder / ADAPTER_FILE).is_file():
        yield folder
        return
    with TemporaryDirectory() as view:
        for file in folder.iterdir():
            if file.name != ADAPTER_FILE:
                Path(view, file.name).symlink_to(file)
        yield Path(view)
