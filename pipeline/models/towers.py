"""Models such as CLIP and SigLIP, taken apart into a tower for images and one for texts."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.modalities.text import EXAMPLE_TOKENS, example_tokens
from pipeline.models.positions import embedded_positions
from pipeline.models.spec import ModelSpec, TorchModel, input_specs
from pipeline.models.structured import Tensors
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.matching import (
    IMAGE_GRAPH,
    IMAGE_VECTOR,
    TEXT_GRAPH,
    TEXT_VECTOR,
    Matching,
)
from pipeline_runtime.signature import Signature, Towers

_PARTS = {
    IMAGE_GRAPH: ("get_image_features", IMAGE_VECTOR),
    TEXT_GRAPH: ("get_text_features", TEXT_VECTOR),
}
_TOLERANCE = 1e-3


def has_towers(module: Any) -> bool:
    """Tell whether a module embeds images and texts, and scores them by their scaled cosine."""
    return all(hasattr(module, x) for x in ("logit_scale", *(x for x, _ in _PARTS.values())))


def with_towers(images: Signature, spec: ModelSpec) -> Signature:
    """Add the text tower and the scoring to the signature of the image tower."""
    import torch

    whole = spec.load()
    if isinstance(whole, Path) or not has_towers(module := whole.module):
        raise PipelineError(
            f"task: {images.task!r} takes a transformers model such as CLIP or SigLIP, with a "
            f"tower for images, one for texts and a logit_scale. {spec.name} is not one."
        )
    if "spatial_shapes" in inspect.signature(module.get_image_features).parameters:
        raise PipelineError(
            f"model: {spec.name} takes images as patches of any shape, as NaFlex does, which is "
            "not supported. Use a SigLIP 2 of one resolution."
        )
    config, tokenizer = module.config.text_config, spec.tokenizer
    longest = embedded_positions(config.to_dict()) or config.max_position_embeddings
    # SigLIP reads the last position, so any other padding than it was trained with is wrong.
    is_fixed = "siglip" in config.model_type
    has_mask = not is_fixed or (tokenizer is not None and MASK in tokenizer.model_input_names)
    texts = _example(config, longest if is_fixed else min(longest, EXAMPLE_TOKENS), has_mask)
    specs = input_specs(texts, config)
    if is_fixed:
        specs = tuple(x.model_copy(update={"shape": ("batch", longest)}) for x in specs)
    if tokenizer is not None and tokenizer.pad_token_id is not None:
        specs = (specs[0].model_copy(update={"padding": tokenizer.pad_token_id}), *specs[1:])
    bias = module.logit_bias.item() if hasattr(module, "logit_bias") else None
    matching = Matching(scale=module.logit_scale.exp().item(), bias=bias)
    with failing_as(f"model: {spec.name} does not run on an image and a text"), torch.no_grad():
        _require_same_logits(spec.name, module, matching, whole.example, texts)
    towers = Towers(text_inputs=specs, longest_text=longest, matching=matching)
    return images.model_copy(update={"towers": towers})


def _example(config: Any, length: int, has_mask: bool) -> Tensors:
    import torch

    example = example_tokens(config, length, torch.Generator().manual_seed(0))
    return example if has_mask else {"input_ids": example["input_ids"]}


def _require_same_logits(
    name: str, module: Any, matching: Matching, images: Tensors, texts: Tensors
) -> None:
    """Refuse a model whose ``forward`` does more than compare its towers' vectors."""
    inputs = {IMAGE_GRAPH: images, TEXT_GRAPH: texts}
    vectors = (_embedder(module, graph)(**x)[_PARTS[graph][1]] for graph, x in inputs.items())
    found = matching.logits(*(x.numpy() for x in vectors))
    own = getattr(module(**images, **texts, return_dict=True), "logits_per_image", None)
    if own is None or not abs(own.numpy() - found).max() <= _TOLERANCE * matching.scale:
        raise PipelineError(
            f"model: the logits_per_image of {name} are not the scaled cosines of its towers' "
            "vectors, so it cannot be taken apart. To keep it whole, pass it as a module, with "
            "task set to 'tensors'."
        )


def _embedder(whole: Any, graph: str) -> Any:
    import torch

    method, output = _PARTS[graph]

    class Embedder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # The layers keep their names, and another tower's never have the same.
            self._modules, self._parameters = whole._modules, whole._parameters

        def forward(self, **inputs: Any) -> Tensors:
            vectors = getattr(whole, method)(**inputs, return_dict=True).pooler_output
            return {output: torch.nn.functional.normalize(vectors, dim=-1)}

    return Embedder()


class Tower(ModelSpec):
    """One tower as a model of its own, which gives unit vectors."""

    def __init__(self, whole: ModelSpec, model: Signature, graph: str) -> None:
        self.name, self.loads_anew = whole.name, whole.loads_anew
        self._whole, self._graph = whole, graph
        self.own = model.text_tower if graph == TEXT_GRAPH else model.image_tower
        self._longest = model.longest_text

    @classmethod
    def both(cls, whole: ModelSpec, model: Signature) -> Mapping[str, "Tower"]:
        return {graph: cls(whole, model, graph) for graph in _PARTS}

    @cached_property
    def fingerprint(self) -> str:
        return f"{self._whole.fingerprint} {self._graph}"

    @property
    def longest_text(self) -> int | None:
        return self._longest

    def _read_signature(self) -> Signature:
        return self.own

    def load(self) -> TorchModel:
        whole = self._whole.load()
        assert isinstance(whole, TorchModel) and self._longest
        example, length = whole.example, self.own.inputs[0].shape[-1]
        if self._graph == TEXT_GRAPH:
            length = length if isinstance(length, int) else min(self._longest, EXAMPLE_TOKENS)
            example = _example(whole.module.config.text_config, length, MASK in self.own.names)
            # With SDPA, PyTorch and ONNX Runtime disagree on a fully masked row.
            whole.module.set_attn_implementation("eager")
        return TorchModel(_embedder(whole.module, self._graph), example)
