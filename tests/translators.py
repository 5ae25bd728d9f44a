"""Tiny translators with random weights, whose tokenizers are of their own real classes."""

import io
import json

import numpy as np
import sentencepiece
import torch
import transformers

import pipeline
from tests.generating import PAIR, counting

# The language of the source and of the result, where the model has a choice.
LANGUAGES = {
    "marian": (None, None),
    "m2m_100": ("de", "fr"),
    "mbart": ("hi_IN", "fr_XX"),
    "nllb": ("deu_Latn", "fra_Latn"),
}
TEXTS = [counting(np.random.default_rng(seed), 3 + seed % 5) for seed in range(40)]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def pieces_in(file, algorithm):
    """Train a SentencePiece model into the file, and return its ordinary pieces with scores."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=(data := io.BytesIO()),
        vocab_size=40,
        hard_vocab_limit=False,
        model_type=algorithm,
        minloglevel=2,
    )
    file.write_bytes(data.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())
    return [(model.id_to_piece(i), model.get_score(i)) for i in range(3, len(model))]


def tokenizer_of(kind, folder):
    pieces = pieces_in(spm := folder / "pieces", "bpe" if kind == "m2m_100" else "unigram")
    # In another order than that of the SentencePiece model, as in the real ones.
    vocabulary = {name: i for i, name in enumerate([*SPECIAL, *sorted(dict(pieces))])}
    (file := folder / "words.json").write_text(json.dumps(vocabulary))
    if kind == "marian":
        return transformers.MarianTokenizer(str(spm), str(spm), str(file))
    if kind == "m2m_100":
        return transformers.M2M100Tokenizer(str(file), str(spm))
    if kind == "mbart":
        return transformers.MBart50Tokenizer(vocab=[*((x, 0.0) for x in SPECIAL), *pieces])
    return transformers.NllbTokenizer(vocab=vocabulary, merges=[])


class Translator:
    def __init__(self, folder, kind):
        torch.manual_seed(0)
        self.folder, self.languages, tokenizer = folder, LANGUAGES[kind], tokenizer_of(kind, folder)
        languages = getattr(tokenizer, "lang_token_to_id", {})
        size = max((tokenizer.get_vocab() | languages).values()) + 1
        sizes = PAIR | {"vocab_size": size, "max_position_embeddings": 64, "init_std": 0.3}
        sizes |= {"pad_token_id": 1, "eos_token_id": 2, "encoder_layers": 1, "decoder_layers": 1}
        config = transformers.AutoConfig.for_model({"nllb": "m2m_100"}.get(kind, kind), **sizes)
        self.module = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        # Random weights would write mostly the names of languages, or one token over and over.
        unusual = sorted({*tokenizer.all_special_ids, *languages.values()})
        self.module.generation_config.update(
            bad_words_ids=[[token] for token in unusual if token != self._target(tokenizer)],
            no_repeat_ngram_size=1,
            forced_eos_token_id=2,
        )
        for part in (self.module, tokenizer):
            part.save_pretrained(folder / "model")
        (folder / "data.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in TEXTS))

    def _target(self, tokenizer):
        if hasattr(tokenizer, "get_lang_id"):
            return tokenizer.get_lang_id(self.languages[1])
        return self.languages[1] and tokenizer.convert_tokens_to_ids(self.languages[1])

    def run(self, passes, **options):
        languages = dict(zip(("source_language", "language"), self.languages, strict=True))
        recipe = {
            "model": str(self.folder / "model"),
            "data": {"source": str(self.folder / "data.jsonl")},
            "generation": {"max_new_tokens": 12, **languages, **options},
            "passes": passes,
            "latency": {"runs": 1, "warmup": 0},
            "report": {"diagnose": "never"},
        }
        return pipeline.run(recipe, output=self.folder / "out", cache=self.folder / "cache")

    def greedy(self, text, source=None):
        """Return what transformers writes, for a text in this language."""
        options = {"src_lang": source} if source else {}
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder / "model", **options)
        (tokens,) = self.module.generate(
            **tokenizer(text, return_tensors="pt"),
            max_new_tokens=12,
            forced_bos_token_id=self._target(tokenizer),
        )
        return tokenizer.decode(tokens, skip_special_tokens=True).removeprefix("__fr__").strip()
