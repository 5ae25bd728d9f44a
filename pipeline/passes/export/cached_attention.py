"""Tracing one step of a transformers model, whose attention becomes ONNX's Attention operator.

The operator takes the cache and returns it extended. The model's own code only sees stand-ins,
whose length comes from the mask. So one graph serves every length of prompt and cache, zero
included, and the cache may be longer than what it holds.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache, LinearAttentionLayer
from transformers.masking_utils import eager_mask

from pipeline.models.structured import Tensors
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import ENCODED, ENCODER_MASK

OPSET = 23
_IMPLEMENTATION = "onnx_attention"
_HIDDEN = -1e30
_OF_BARTS_ATTENTION = ("q_proj", "k_proj", "v_proj", "out_proj", "head_dim", "scaling", "layer_idx")


class _Layer(DynamicLayer):
    """A cache layer that only holds the new keys and values for the attention that follows."""

    def __init__(self, step: "Step", past: Sequence[Any]) -> None:
        super().__init__()
        self.step, self.past = step, past

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if not self.step.is_fused:
            pairs = zip(self.past, (keys, values), strict=True)
            self.keys, self.values = (torch.cat(pair, dim=2) for pair in pairs)
            return self.keys, self.values
        total = self.get_seq_length() + keys.shape[2]
        self.keys, self.values, self.step.waiting = keys, values, self
        self.stand_ins = [x.new_empty(*x.shape[:2], total, x.shape[3]) for x in (keys, values)]
        return self.stand_ins[0], self.stand_ins[1]

    def get_seq_length(self) -> Any:
        return self.step.past_length if self.past else 0

    @property
    def present(self) -> tuple[Any, ...]:
        return self.keys, self.values


class _ConvolutionLayer(LinearAttentionLayer):
    """Holds the last few inputs of a causal convolution. Before a text starts they are zeros."""

    def __init__(self, step: "Step", past: Sequence[Any]) -> None:
        super().__init__()
        self.step, self.present = step, tuple(past)

    def update_conv_state(self, inputs: Any, *_: Any, **__: Any) -> Any:
        (past,) = self.present
        whole = torch.cat([past, inputs], dim=-1)
        self.present = (whole[..., -past.shape[-1] :],)
        return whole

    def get_seq_length(self) -> Any:
        return self.step.past_length


class Step(torch.nn.Module):
    """One call of the model, with its cache as plain tensors.

    ``layers`` names the inputs of each layer's cache: keys and values, or a convolution's state.
    Unless the step ``is_fused``, the model's own attention reads a cache that is concatenated.
    """

    def __init__(
        self, model: Any, names: Sequence[str], layers: Sequence[Sequence[str]], is_fused: bool
    ) -> None:
        super().__init__()
        self.model, self._names, self._layers, self.is_fused = model, names, layers, is_fused
        self.waiting: _Layer | None = None

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        inputs = dict(zip(self._names, tensors, strict=True))
        pasts = [[inputs.pop(name) for name in names] for names in self._layers]
        self.past_length = inputs[MASK].shape[1] - inputs["input_ids"].shape[1]
        self._masks: dict[Any, Any] = {}
        self._encoder_mask = inputs.pop(ENCODER_MASK, None)
        own = [(_ConvolutionLayer if len(x) == 1 else _Layer)(self, x) for x in pasts]
        cross = [_Layer(self, ()) for _ in own] if ENCODED in inputs else []
        cache = Cache(layers=own)
        if cross:
            cache = EncoderDecoderCache(cache, Cache(layers=cross))
        with self._attending(), _with_interchangeable_attention(self.model if cross else None):
            logits = logits_of(self.model, inputs, cache)
        layers = [layer for pair in zip(own, cross, strict=False) for layer in pair] or own
        self.waiting, self.past_length, self._masks, self._encoder_mask = None, 0, {}, None
        return logits, *(x for layer in layers for x in layer.present)

    @contextmanager
    def _attending(self) -> Iterator[None]:
        AttentionInterface.register(_IMPLEMENTATION, self._attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
        parts = self.model.modules() if self.is_fused else ()
        configs = [x.config for x in parts if hasattr(getattr(x, "config", None), "to_dict")]
        before = [config._attn_implementation for config in configs]
        try:
            for config in configs:
                config._attn_implementation = _IMPLEMENTATION
            yield
        finally:
            for config, implementation in zip(configs, before, strict=True):
                config._attn_implementation = implementation
            AttentionInterface.register(_IMPLEMENTATION, None)

    def _attend(self, _: Any, query: Any, key: Any, value: Any, mask: Any, **more: Any) -> Any:
        layer, self.waiting = self.waiting, None
        if layer is None or layer.stand_ins[0] is not key or more.get("s_aux") is not None:
            raise PipelineError("its attention does more than read the keys that it caches")
        options = {"scale": more.get("scaling"), "softcap": more.get("softcap")}
        shapes = [(*query.shape[:3], value.shape[3])]
        if layer.past:
            shapes += [key.shape, value.shape]
            mask = self._own_mask(mask, more.get("position_bias"))
        else:
            mask = self._cross_mask(query)
        result, *present = torch.onnx.ops.symbolic_multi_out(
            "Attention",
            [query, layer.keys, layer.values, *([] if mask is None else [mask]), *layer.past],
            {name: float(x) for name, x in options.items() if x},
            dtypes=[query.dtype] * len(shapes),
            shapes=shapes,
            version=OPSET,
        )
        layer.keys, layer.values = present or (layer.keys, layer.values)
        return result.transpose(1, 2), None

    def _own_mask(self, mask: Any, bias: Any) -> Any:
        """Return a mask in which padding sees itself: kernels disagree on a fully masked row."""
        if (key := (id(mask), id(bias))) not in self._masks:
            queries, keys = (torch.arange(size) for size in mask.shape[2:])
            is_own = (queries + self.past_length)[:, None] == keys
            shown = torch.where(is_own | (mask == 0), 0.0, _HIDDEN)
            self._masks[key] = shown if bias is None else shown + bias, mask, bias
        return self._masks[key][0]

    def _cross_mask(self, query: Any) -> Any:
        if self._encoder_mask is not None and ENCODER_MASK not in self._masks:
            hidden = torch.where(self._encoder_mask[:, None, None] != 0, 0.0, _HIDDEN)
            self._masks[ENCODER_MASK] = hidden.expand(-1, 1, query.shape[2], -1)
        return self._masks.get(ENCODER_MASK)


@contextmanager
def _with_interchangeable_attention(model: Any) -> Iterator[None]:
    """Lend BART's code to its older copies, such as TrOCR's, whose attention cannot be replaced.

    The export is checked against the model's own code.
    """
    from transformers.models.bart.modeling_bart import BartAttention

    parts = model.modules() if model else ()
    copies = [x for x in parts if all(hasattr(x, name) for name in _OF_BARTS_ATTENTION)]
    copies = [x for x in copies if not hasattr(x, "config")]
    for part in copies:
        part.config = SimpleNamespace(_attn_implementation=_IMPLEMENTATION)
        part.forward = MethodType(BartAttention.forward, part)
    try:
        yield
    finally:
        for part in copies:
            del part.config, part.forward


def logits_of(model: Any, inputs: Tensors, cache: Any = None) -> Any:
    """Return the logits of every position, or of the last if there is no encoder."""
    options = {"use_cache": cache is not None, _cache_parameter(model): cache}
    if ENCODED in inputs:
        return model(
            decoder_input_ids=inputs["input_ids"],
            encoder_outputs=(inputs[ENCODED],),
            **({MASK: inputs[ENCODER_MASK]} if ENCODER_MASK in inputs else {}),
            **options,
        ).logits
    if takes(model, "logits_to_keep"):
        return model(**inputs, **options, logits_to_keep=1).logits
    return model(**inputs, **options).logits[:, -1:]


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _cache_parameter(model: Any) -> str:
    return "cache" if takes(model, "cache") else "past_key_values"
