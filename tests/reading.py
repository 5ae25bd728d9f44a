"""Tiny vision encoder-decoders, and pictures of words that they can learn to read."""

import csv

import numpy as np
import torch
import transformers
from PIL import Image

from tests import speech

SYMBOLS = [*"AB07.a", "Ġ"]
START, PAD, END = 0, 1, 2
ID = {x: i for i, x in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", *SYMBOLS])}
SIDE, PATCH, LONGEST = 16, 8, 4
GLYPHS = np.random.default_rng(0).integers(0, 2, (len(SYMBOLS), PATCH, PATCH)) * 200

_LIKE_BART = {"d_model": 64, "decoder_layers": 2, "decoder_attention_heads": 2}
_LIKE_BART |= {"decoder_ffn_dim": 128, "dropout": 0.0}
_LIKE_BERT = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
DECODERS = {
    "trocr": _LIKE_BART | {"cross_attention_hidden_size": 48},
    "trocr sinusoidal": _LIKE_BART
    | {"use_learned_position_embeddings": False, "scale_embedding": True},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2},
    "mbart": _LIKE_BART | {"encoder_layers": 2},
    "roberta": _LIKE_BERT | {"hidden_size": 64},
}


def word(number):
    random = np.random.default_rng(number)
    symbols = random.choice(SYMBOLS, random.integers(2, LONGEST + 1))
    return " ".join("".join(symbols).replace("Ġ", " ").split())


def ids_of(text):
    return [ID[x] for x in text.replace(" ", "Ġ")]


def picture(number):
    """Each patch holds one symbol of the word."""
    pixels = np.random.default_rng(number).integers(0, 50, (LONGEST, PATCH, PATCH))
    for place, token in enumerate(ids_of(word(number))):
        pixels[place] += GLYPHS[token - ID[SYMBOLS[0]]]
    grid = pixels.reshape(2, 2, PATCH, PATCH).swapaxes(1, 2).reshape(SIDE, SIDE)
    return Image.fromarray(grid.astype(np.uint8)).convert("RGB")


def write(folder, numbers, text=word):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        picture(number).save(folder / f"{number}.png")
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("file_name", "text"), *((f"{n}.png", text(n)) for n in numbers)]
        )
    return folder


class Reading:
    def __init__(self, folder, decoder="trocr", steps=0, positions=32, samples=8):
        torch.manual_seed(0)
        tokens = {"bos_token_id": START, "pad_token_id": PAD, "eos_token_id": END}
        sizes = {"vocab_size": len(ID), "max_position_embeddings": positions}
        spread = {} if steps else dict.fromkeys(("init_std", "initializer_range"), 0.3)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            transformers.ViTConfig(image_size=SIDE, patch_size=PATCH, hidden_size=48, **_LIKE_BERT),
            transformers.AutoConfig.for_model(
                decoder.split()[0], **DECODERS[decoder], **tokens, **sizes, **spread
            ),
            decoder_start_token_id=END,
            pad_token_id=PAD,
        )
        self.folder, self.module = folder, transformers.VisionEncoderDecoderModel(config)
        # With random weights, it might write nothing else.
        banned = None if steps else [ID[x] for x in ID if x not in SYMBOLS]
        self.module.generation_config = transformers.GenerationConfig(
            **tokens, decoder_start_token_id=END, max_new_tokens=8, suppress_tokens=banned
        )
        self.processor = transformers.ViTImageProcessor(size=SIDE)
        self.tokenizer = transformers.RobertaTokenizer(vocab=dict(ID), merges=[])
        self._train(steps)
        for part in (self.module.eval(), self.processor, self.tokenizer):
            part.save_pretrained(folder / "model")
        write(folder / "data/train", range(16))
        write(folder / "data/validation", range(16, 16 + samples))

    def batch(self, numbers):
        """Inputs and labels, as a loader for training gives them."""
        rows = [[*ids_of(word(n)), END, *[-100] * LONGEST][: LONGEST + 1] for n in numbers]
        pixels = self.processor([*map(picture, numbers)], return_tensors="pt").pixel_values
        return {"pixel_values": pixels, "labels": torch.tensor(rows)}

    def _train(self, steps):
        for name, weight in self.module.named_parameters():
            # Where a symbol stands is then learnt sooner.
            if "position" in name and steps:
                torch.nn.init.normal_(weight, std=0.3 if "encoder" in name else 0.05)
        optimizer = torch.optim.Adam(self.module.parameters(), 2e-3)
        every = self.batch(range(1000, 1512)) if steps else {}
        for rows in torch.randint(512, (steps, 32)):
            self.module(**{name: x[rows] for name, x in every.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def run(self, data=None, **sections):
        return speech.run(
            self.folder, self.folder / "model", self.folder / "data", data, **sections
        )

    def read(self, number, **options):
        """What transformers writes."""
        tokens = self.module.generate(self.batch([number])["pixel_values"], **options)[0]
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()
