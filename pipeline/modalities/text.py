"""Texts, as token ids with a mask."""

from collections.abc import Collection
from typing import Any

from pipeline.modalities.base import Modality, ModelParts, ProcessorCall
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.text import TextReader
from pipeline_runtime.signature import Signature

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "spm.model"),
    *("sentencepiece.bpe.model", "sentence_bert_config.json"),
    *("tokenizer.model", "source.spm", "target.spm", "target_vocab.json"),
)
_INPUTS = {"input_ids", MASK, "token_type_ids"}
EXAMPLE_TOKENS = 16


def example_tokens(config: Any, length: int, random: Any) -> dict[str, Any]:
    """Make up the ids and the mask of two texts, the second half as long as the first."""
    import torch

    ids = torch.randint(config.vocab_size, (2, length), generator=random)
    lengths = torch.tensor([[length], [length // 2]])
    mask = torch.arange(length) < lengths
    end, padding = (getattr(config, f"{k}_token_id", None) for k in ("eos", "pad"))
    # Some heads read the token that ends a text, and others the one before the padding.
    special = [i for i in (end, padding) if type(i) is int and 0 <= i < config.vocab_size]
    is_special = torch.isin(ids, torch.tensor(special, dtype=ids.dtype))
    ids[is_special] = ids[~is_special][0]
    if end in special:
        ids.scatter_(1, lengths - 1, end)
    if padding in special:
        ids[~mask] = padding
    return {"input_ids": ids, MASK: mask.long()}


class Texts(TextReader, Modality):
    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        import torch

        if not hasattr(model.config, "vocab_size"):
            raise PipelineError(f"task: it needs a text model, and {model.name} is not one")
        example = example_tokens(model.config, EXAMPLE_TOKENS, random)
        tokenizer = model.takes("token_type_ids") and model.tokenizer
        if tokenizer and "token_type_ids" in tokenizer("a"):
            example["token_type_ids"] = torch.zeros_like(example[MASK])
        return example

    def processor_call(self, model: Signature, files: Collection[str]) -> ProcessorCall | None:
        if not set(model.names) <= _INPUTS or set(files).isdisjoint(TOKENIZER_FILES):
            return None
        samples = '["Your text."]'
        samples += f" * {model.fixed_batch}" if (model.fixed_batch or 1) > 1 else ""
        length = model.inputs[0].shape[-1]
        padding = f'"max_length", max_length={length}' if isinstance(length, int) else "True"
        return ProcessorCall("AutoTokenizer", f"{samples}, truncation=True, padding={padding}")
