"""An encoder and the sentence-transformers modules after it, as one module to export."""

import pkgutil
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

import torch

from pipeline.models.configs import loading, read_config, untrusted
from pipeline.models.sentence import Module, SentenceFolder
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError, listing

_TOKENS, _VECTOR = "token_embeddings", "sentence_embedding"
_PLAIN_OUTPUTS = ("last_hidden_state", "logits")


def mean_of_tokens(tokens: Any, mask: Any) -> Any:
    real = mask.unsqueeze(-1).to(tokens.dtype)
    return (tokens * real).sum(1) / real.sum(1).clamp(min=1)


class MeanOfRows(torch.nn.Module):
    """A ``StaticEmbedding`` that takes padded ids, as every text model does, and not offsets."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding.from_pretrained(table)

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        return {_VECTOR: mean_of_tokens(self.embedding(features["input_ids"]), features[MASK])}


class SentenceEncoder(torch.nn.Module):
    """Computes ``encode``'s vectors or a cross-encoder's logits. With no modules, it mean-pools."""

    def __init__(
        self,
        encoder: Any,
        folder: SentenceFolder | None = None,
        tokenizer: Callable[[], Any] = lambda: None,
        trusts_code: bool = False,
    ) -> None:
        super().__init__()
        listed = folder.later if folder else []
        self.encoder, self._folder = encoder, folder
        self.later = torch.nn.ModuleList(build(folder, m, trusts_code) for m in listed if folder)
        # The library's ONNX backend has no hidden layers to mix, so it gets them mixed.
        self._mixers = sum(module.kind == "WeightedLayerPooling" for module in listed[:1])
        self._poolings = [m for m in self.later.modules() if not getattr(m, "include_prompt", True)]
        self._prompts = _prompt_tokens(folder, tokenizer()) if folder and self._poolings else []

    def forward(self, **inputs: Any) -> dict[str, Any]:
        features = {**inputs, **self._encoded(inputs)}
        if self._prompts:
            # The library's own way branches on the data, and takes one length for a whole batch.
            mask = _without_prompt(inputs["input_ids"], inputs[MASK], self._prompts)
            features["prompt_length"] = 1
            for pooling in self._poolings:
                pooling._exclude_prompt_from_mask = lambda *_: mask
        for module in self.later[: self._mixers]:
            features = module(features)
        tokens = {"last_hidden_state": features[_TOKENS]} if _TOKENS in features else {}
        for module in self.later[self._mixers :]:
            features = module(features)
        for pooling in self._poolings:
            vars(pooling).pop("_exclude_prompt_from_mask", None)
        if self._folder and self._folder.is_cross_encoder:
            return {"logits": features["scores"].reshape(inputs[MASK].shape[0], -1), **tokens}
        if _VECTOR not in features:
            features[_VECTOR] = mean_of_tokens(features[_TOKENS], inputs[MASK])
        width = self._folder.settings.get("truncate_dim") if self._folder else None
        return {**tokens, _VECTOR: features[_VECTOR][:, :width] if width else features[_VECTOR]}

    def _encoded(self, inputs: dict[str, Any]) -> Mapping[str, Any]:
        if not hasattr(self.encoder, "base_model_prefix"):  # one of the library's kind
            return self.encoder(dict(inputs))
        output = self.encoder(**inputs)
        found = {
            _TOKENS: output.get("last_hidden_state"),
            "all_layer_embeddings": output.get("hidden_states"),
            "scores": output.get("logits"),
        }
        return {name: value for name, value in found.items() if value is not None}


def build(folder: SentenceFolder, module: Module, trusts_code: bool) -> Any:
    """Load a module with sentence-transformers, which imports outside classes only if trusted."""
    from sentence_transformers.util import import_module_class

    where, root = f"the module {module.kind} of {folder.root}", str(folder.root)
    configs = (file for name, file in folder.files_of(module).items() if "config.json" in name)
    for config in map(read_config, configs):
        # In place of an activation that it does not trust, the library would take tanh.
        if not trusts_code and not config.get("activation_function", "torch.").startswith("torch."):
            raise untrusted(where)
        if "structure" in config and not config.get("parameters", {}).get("default_route"):
            raise PipelineError(
                f"model: {where} has no default route, and one ONNX model can hold only one of "
                f"{listing(config['structure'])}. Save the model with that as default_route."
            )
    # Pooling only reports its width, which configs written by hand leave out.
    defaults = {"init_defaults": {"embedding_dimension": 0}} if module.kind == "Pooling" else {}
    options = {"trust_remote_code": trusts_code, "local_files_only": True}
    with loading(where):
        kind = import_module_class(module.type, root, **options)
        if not issubclass(kind, torch.nn.Module):
            raise TypeError(f"{module.type} is not a torch module")
        if not hasattr(kind, "load_config"):  # written for an older release
            return kind.load(str(folder.root / module.path)).float().eval()
        return kind.load(root, subfolder=module.path, **options, **defaults).float().eval()


def require_plain_text(folder: SentenceFolder) -> None:
    """Refuse a model that our tokenizer and one forward call would not reproduce."""
    settings = folder.encoder_settings
    modalities = settings.get("modality_config") or {"text": {}}
    text = {"method": "forward", "method_output_name": "logits"} | modalities.get("text", {})
    problems = {
        f"is a {folder.model_type}": folder.model_type != "SentenceTransformer"
        and not folder.is_cross_encoder,
        "puts its texts in a chat template": "message" in modalities,
        "sets processing_kwargs": settings.get("processing_kwargs"),
        "scores with a language model's head": settings.get("transformer_task")
        in ("text-generation", "any-to-any"),
        f"reads {text['method_output_name']!r} of its encoder's {text['method']}": (
            text["method"] != "forward" or text["method_output_name"] not in _PLAIN_OUTPUTS
        ),
    }
    if problem := next((text for text, applies in problems.items() if applies), None):
        raise PipelineError(
            f"model: {folder.root} {problem}, which cannot be exported from its folder. "
            "Wrap it in a torch module, and register that with model_zoo.register."
        )


def score_activation(
    folder: SentenceFolder | None, config: Any, trusts_code: bool
) -> Callable[[Any], Any] | None:
    """Return the activation that ``CrossEncoder.predict`` applies to the logits, if any."""
    is_declared = folder is not None and folder.is_cross_encoder
    name = (
        (folder and folder.settings.get("activation_fn"))
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not name:
        return torch.sigmoid if is_declared and config.num_labels == 1 else None
    if name.startswith("torch.nn."):
        name = f"torch.nn.{name.rpartition('.')[2]}"
    elif not trusts_code:
        # A plain classifier's logits are right without it.
        if not is_declared:
            return None
        raise untrusted(f"the activation {name}")
    with loading(f"the activation {name}"):
        activation = pkgutil.resolve_name(name)()
    return None if isinstance(activation, torch.nn.Identity) else activation


def _prompt_tokens(folder: SentenceFolder, tokenizer: Any) -> list[tuple[list[int], int]]:
    """Return for each prompt the ids that start a text with it, and how many pooling leaves out.

    The two differ where the prompt's last space joins the text's first word.
    """
    found = []
    for prompt in folder.prompts.values():
        alone, followed = tokenizer([prompt, f"{prompt}a"])["input_ids"]
        length = len(alone) - (alone[-1] in tokenizer.all_special_ids)
        same = takewhile(lambda ids: ids[0] == ids[1], zip(alone[:length], followed, strict=False))
        found.append(([token for token, _ in same], length))
    return sorted(found, key=lambda pair: len(pair[0]))


def _without_prompt(ids: Any, mask: Any, prompts: list[tuple[list[int], int]]) -> Any:
    """Return the mask without the longest of the prompts that each text begins with."""
    place = mask.cumsum(1) * mask
    left_out = torch.zeros_like(mask[:, :1])
    for start, length in prompts:
        expected = torch.tensor([-1, *start, -1])[place.clamp(max=len(start) + 1)]
        matches = (ids == expected).long().sum(1, keepdim=True)
        left_out = torch.where(matches == len(start), length, left_out)
    return (place > left_out).to(mask.dtype)
