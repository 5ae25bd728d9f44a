"""Tiny generating models, briefly trained to count upwards in a toy language."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import pipeline

PAD, END, START = 0, 1, 2
NUMBERS = [f"{letter * 3}{digit}" for letter in "abcdef" for digit in range(10)]
WORDS = ["<pad>", "</s>", "<s>", "<unk>", *NUMBERS, "yes", "no"]
IDS = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": START, "vocab_size": len(WORDS)}
DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 48,
}
KIN = {**DECODER, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
PAIR = {
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 128),
    "d_model": 64,
    "dropout": 0.0,
    "decoder_start_token_id": START,
}
CONFIGS = {
    "llama": KIN,
    "qwen3": KIN,
    "mistral": {**KIN, "sliding_window": 8},
    "gemma2": {**KIN, "sliding_window": 8, "attn_logit_softcapping": 5.0},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 48},
    "gpt_neox": {**DECODER, "num_attention_heads": 16, "rotary_pct": 0.5},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "phi3": {
        **{**DECODER, "original_max_position_embeddings": 8},
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}
        | {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8},
    },
    "qwen3_moe": {**KIN, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "lfm2": {**DECODER, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "t5": {
        **{"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4},
        **{"dropout_rate": 0.0, "n_positions": 48, "decoder_start_token_id": PAD},
    },
    "bart": {**PAIR, "max_position_embeddings": 48, "forced_eos_token_id": None},
}


def counting(random, length):
    """Mostly one up, so that a model can learn it and is never sure."""
    places = random.integers(len(NUMBERS)) + random.choice([1, 1, 1, 2], length).cumsum()
    return " ".join(NUMBERS[place % len(NUMBERS)] for place in places)


def pair(random):
    """A number, and the few that follow it."""
    start, filler = random.integers(len(NUMBERS) - 6), counting(random, random.integers(1, 6))
    return f"{NUMBERS[start]} {filler}", " ".join(NUMBERS[start : start + 3 + start % 4])


def tokenizer(ends_texts):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends_texts:
        core.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def trained(folder, kind, steps=80, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | IDS | changes)
    has_encoder, random = config.is_encoder_decoder, np.random.default_rng(0)
    maker = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model, words = maker.from_config(config), tokenizer(has_encoder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    for _ in range(steps):
        if has_encoder:
            texts, targets = zip(*(pair(random) for _ in range(24)), strict=True)
            batch = words(texts, text_target=targets, padding=True, return_tensors="pt")
        else:
            batch = words([counting(random, 48) for _ in range(4)], return_tensors="pt")
            batch["labels"] = batch["input_ids"]
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "model")
    words.save_pretrained(folder / "model")
    return model.eval()


class Generating:
    def __init__(self, folder, kind, steps=80, **changes):
        self.folder, self.module = folder, trained(folder, kind, steps, **changes)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
        (folder / "data").mkdir()
        random = np.random.default_rng(1)
        for split, count in (("train", 16), ("validation", 40)):
            if self.module.config.is_encoder_decoder:
                rows = (dict(zip(("a", "b"), pair(random), strict=True)) for _ in range(count))
                (folder / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            else:
                (folder / f"data/{split}.txt").write_text(counting(random, 48 * count))

    def run(self, data=None, output="out", baseline=None, **sections):
        has_pairs = self.module.config.is_encoder_decoder
        columns = {"text_columns": ["a"], "label_column": "b"} if has_pairs else {"max_length": 48}
        recipe = {
            "model": str(self.folder / "model"),
            "data": {"source": str(self.folder / "data"), **columns, **(data or {})},
            "generation": {"max_new_tokens": 12},
            "latency": {"runs": 2, "warmup": 1},
            "report": {"diagnose": "never"},
            "output": str(self.folder / output),
            "cache": str(self.folder / "cache"),
            **sections,
        }
        return pipeline.run(recipe, baseline=baseline)

    def greedy(self, text, **options):
        """Return what transformers generates. A language model's text starts with its space."""
        inputs = self.tokenizer(text, return_tensors="pt")
        tokens = self.module.generate(**inputs, do_sample=False, **{"max_new_tokens": 12} | options)
        texts = self.tokenizer.batch_decode(
            [*tokens, *inputs["input_ids"]], skip_special_tokens=True
        )
        return (
            texts[0] if self.module.config.is_encoder_decoder else texts[0].removeprefix(texts[1])
        )
