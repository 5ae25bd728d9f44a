"""Tiny models of two towers, and pictures of plain colours that they can be taught to name."""

import io
import json
from functools import cache

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from PIL import Image

import pipeline
from pipeline.data.stock_texts import stock_text

SIDE, LONGEST = 16, 64
COLOURS = {
    "red": (210, 40, 40),
    "green": (40, 190, 60),
    "blue": (40, 60, 210),
    "yellow": (220, 210, 50),
    "dark_grey": (70, 70, 70),
    "white": (220, 220, 220),
}
PROMPTS = [f"This is a photo of {name.replace('_', ' ')}." for name in COLOURS]
_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_SMALL |= {"num_attention_heads": 2}
_VISION = _SMALL | {"image_size": SIDE, "patch_size": 8}


def picture(number):
    """Its left half has the colour of its class, and its right half another."""
    random, colours = np.random.default_rng(number), np.array([*COLOURS.values()])
    halves = colours[[number % 6, number // 6 % 6]] + random.normal(0, 12, (2, 3))
    pixels = halves.repeat(SIDE // 2, axis=0) + random.normal(0, 10, (SIDE, SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def caption(number):
    names = [name.replace("_", " ") for name in COLOURS]
    return f"{names[number % 6]} beside a {names[number // 6 % 6]}ish one"


def write_classes(folder, count):
    for number in range(count):
        (place := folder / [*COLOURS][number % 6]).mkdir(parents=True, exist_ok=True)
        picture(number).save(place / f"{number}.png")
    return folder


def write_captions(folder, count, text=caption):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture(number).save(folder / f"{number}.png")
    rows = ({"file_name": f"{number}.png", "text": text(number)} for number in range(count))
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def _corpus():
    own = [*PROMPTS, *map(caption, range(36))]
    return [
        text.lower() for text in own * 5 + [stock_text(str(n), "calibration") for n in range(80)]
    ]


def _siglip(folder):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=pieces,
        vocab_size=600,
        byte_fallback=True,
        num_threads=1,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    tokenizer = transformers.SiglipTokenizer(
        str(folder / "spiece.model"), model_max_length=LONGEST, model_input_names=["input_ids"]
    )
    text = {"vocab_size": 600, "max_position_embeddings": LONGEST}
    text |= {"bos_token_id": None, "eos_token_id": None}
    model = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=_SMALL | text, vision_config=_VISION)
    )
    model.logit_scale.data.fill_(2.3), model.logit_bias.data.fill_(-5)
    return model, tokenizer, transformers.SiglipImageProcessor(size={"height": SIDE, "width": SIDE})


def _clip(folder):
    tokenizer = transformers.CLIPTokenizer().train_new_from_iterator(
        _corpus(), 600, show_progress=False
    )
    text = {f"{k}_token_id": getattr(tokenizer, f"{k}_token_id") for k in ("bos", "eos", "pad")}
    text |= {"vocab_size": len(tokenizer), "max_position_embeddings": LONGEST}
    config = transformers.CLIPConfig(
        text_config=_SMALL | text, vision_config=_VISION, projection_dim=32
    )
    images = transformers.CLIPImageProcessor(size=SIDE, crop_size=SIDE)
    return transformers.CLIPModel(config), tokenizer, images


class Towers:
    """A saved model that has learnt the colours' prompts and the captions."""

    def __init__(self, kind, folder):
        torch.manual_seed(0)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.is_siglip = folder, kind == "siglip"
        self.model, self.tokenizer, self.images = (_siglip if self.is_siglip else _clip)(folder)
        numbers = torch.arange(144)
        inputs = self.inputs([*map(picture, range(144))], [*PROMPTS, *map(caption, range(36))])
        optimizer = torch.optim.Adam(self.model.parameters(), 3e-3)
        for _ in range(60):
            logits = self.model(**inputs).logits_per_image
            loss = torch.nn.functional.cross_entropy(logits[:, :6], numbers % 6)
            loss += torch.nn.functional.cross_entropy(logits[:, 6:], numbers % 36)
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        for part in (self.model.eval(), self.tokenizer, self.images):
            part.save_pretrained(folder)

    def inputs(self, images, texts):
        padding = "max_length" if self.is_siglip else True
        tokens = self.tokenizer(texts, padding=padding, return_tensors="pt")
        return {**tokens, **self.images(images, return_tensors="pt")}

    @torch.no_grad()
    def __call__(self, images, texts):
        return self.model(**self.inputs(images, texts))


class Trials:
    """Both kinds of model and of data, which a test session makes once, and runs of them."""

    def __init__(self, root):
        self.root = root
        self.classes = write_classes(root / "classes", 480)
        self.captions = write_captions(root / "captions", 480)

    @cache  # noqa: B019
    def model(self, kind):
        return Towers(kind, self.root / kind)

    def settings(self, output, **changes):
        sizes = {"data.calibration.size": 48, "data.batch_size": 16, "threads": 1}
        quick = {"latency": {"runs": 1, "warmup": 0}, "report.diagnose": "never"}
        return {
            **sizes,
            **quick,
            "cache": str(self.root / "cache"),
            "output": str(output),
            **changes,
        }

    def run(self, kind, data, output, baseline=None, **changes):
        recipe = {"model": str(self.model(kind).folder), "data": {"source": str(data)}}
        return pipeline.run(recipe, overrides=self.settings(output, **changes), baseline=baseline)


@cache
def trials_in(base):
    return Trials(base / "towers")


@pytest.fixture(scope="session")
def trials(tmp_path_factory):
    return trials_in(tmp_path_factory.getbasetemp())
