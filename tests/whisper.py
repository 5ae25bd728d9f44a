"""A tiny Whisper with random weights, which hears two seconds at a time."""

import numpy as np
import soundfile
import torch
import transformers

from tests import speech

RATE, SECONDS, TOKENS = 16000, 2, 100
LETTERS = [*"abcdefghijklmnopqrstuvwxyz", "Ġ"]
LANGUAGES = ["<|en|>", "<|zh|>", "<|de|>"]
SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", *LANGUAGES, "<|translate|>", "<|transcribe|>"]
SPECIAL += ["<|startofprev|>", "<|notimestamps|>"]
ID = {token: index for index, token in enumerate([*LETTERS, *SPECIAL])}


def generation_config(is_multilingual):
    end = ID["<|endoftext|>"]
    tasks = {name: ID[f"<|{name}|>"] for name in ("translate", "transcribe")}
    languages = {"lang_to_id": {x: ID[x] for x in LANGUAGES}, "task_to_id": tasks}
    return transformers.GenerationConfig(
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end),
        decoder_start_token_id=ID["<|startoftranscript|>"],
        no_timestamps_token_id=ID["<|notimestamps|>"],
        suppress_tokens=[ID[token] for token in SPECIAL[1:]],
        begin_suppress_tokens=[ID["Ġ"], end],
        is_multilingual=is_multilingual,
        **(languages if is_multilingual else {}),
    )


class Whisper:
    def __init__(self, folder, is_multilingual=True, timestamps=0, positions=32):
        torch.manual_seed(0)
        self.folder, rules = folder, generation_config(is_multilingual)
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
        config = transformers.WhisperConfig(
            **{f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in sizes.items()},
            **{key: x for key, x in rules.to_diff_dict().items() if key.endswith("s_token_id")},
            decoder_start_token_id=rules.decoder_start_token_id,
            pad_token_id=rules.pad_token_id,
            begin_suppress_tokens=None,
            vocab_size=len(ID) + timestamps,
            d_model=64,
            max_source_positions=TOKENS,
            max_target_positions=positions,
            init_std=0.15,
        )
        self.module = transformers.WhisperForConditionalGeneration(config).eval()
        self.module.generation_config = rules
        self.extractor = transformers.WhisperFeatureExtractor(chunk_length=SECONDS)
        self.tokenizer = transformers.WhisperTokenizer(vocab=dict(ID), merges=[])
        self.tokenizer.add_special_tokens({"extra_special_tokens": SPECIAL[1:]})
        for part in (self.module, self.extractor, self.tokenizer):
            part.save_pretrained(folder / "model")
        speech.record(folder / "data/train", range(8))
        speech.record(folder / "data/validation", range(8, 12))

    def run(self, passes=("optimize",), build_for=(), **generation):
        sections = {"passes": [*passes], "generation": {"max_new_tokens": 10, **generation}}
        sections["build_for"] = [*build_for]
        return speech.run(self.folder, self.folder / "model", self.folder / "data", **sections)

    def clip(self, name, wave):
        soundfile.write(path := self.folder / f"{name}.wav", wave, RATE, "FLOAT")
        return path

    def features(self, *waves):
        return np.asarray(self.extractor([*waves], sampling_rate=RATE).input_features)

    def greedy(self, wave, **options):
        """What transformers writes."""
        features = torch.tensor(self.features(wave))
        options |= {"task": "transcribe"} if self.module.generation_config.is_multilingual else {}
        tokens = self.module.generate(features, **{"max_new_tokens": 10} | options)[0]
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()
