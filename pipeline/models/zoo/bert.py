"""A two-layer BERT under each of its heads."""

from functools import partial
from typing import Any

from pipeline.models.zoo.registry import ModelAttribute, ModelZooRegistry, Untrained

_INPUTS = ("input_ids", "token_type_ids", "attention_mask")


def _small_bert(class_name: str) -> Any:
    import transformers

    # With SDPA, PyTorch and ONNX Runtime disagree on the fully masked rows of the example.
    config = transformers.BertConfig(
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_hidden_layers=2,
        attn_implementation="eager",
    )
    return getattr(transformers, class_name)(config)


def _blank_sentences() -> dict[str, Any]:
    import torch

    return {name: torch.zeros(2, 16, dtype=torch.int64) for name in _INPUTS}


def _sentence_pairs(*shape: int) -> dict[str, Any]:
    """Return synthetic ids of sentence pairs, so that no tokenizer has to be downloaded."""
    import torch

    ids = torch.randint(1000, 30000, shape)
    second = (torch.arange(shape[-1]) >= shape[-1] // 2).long().expand(shape).clone()
    return dict(zip(_INPUTS, (ids, second, torch.ones_like(ids)), strict=True))


_ENTRIES: dict[str, tuple[str, Any]] = {
    "": ("BertModel", _blank_sentences),
    "_for_pretraining": ("BertForPreTraining", _blank_sentences),
    "_lm_head_model": ("BertLMHeadModel", _blank_sentences),
    "_for_masked_lm": ("BertForMaskedLM", _blank_sentences),
    "_for_sequence_classification": ("BertForSequenceClassification", _blank_sentences),
    "_for_token_classification": ("BertForTokenClassification", _blank_sentences),
    "_for_next_sentence": ("BertForNextSentencePrediction", partial(_sentence_pairs, 1, 32)),
    "_for_mcq": ("BertForMultipleChoice", partial(_sentence_pairs, 1, 2, 32)),
}


def register(zoo: ModelZooRegistry) -> None:
    for suffix, (class_name, data_gen_fn) in _ENTRIES.items():
        zoo.register(
            f"transformers_bert{suffix}",
            Untrained(partial(_small_bert, class_name), tokenizer="google-bert/bert-base-uncased"),
            data_gen_fn,
            lambda output: output,
            model_attribute=ModelAttribute(has_control_flow=True),
        )
