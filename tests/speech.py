"""A language of tones, and a hand-built CTC model that hears it."""

import csv
import json

import numpy as np
import onnx
import soundfile

import pipeline
from tests.graphs import graph, ints

LETTERS = "|ABCDE'"
VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", *LETTERS]
WORDS = ["BAD", "CAB", "BEE", "DEED", "ACE", "A", "BED", "DAD", "E'D", "ADD"]
RATE = 8000


def pitch(letter):
    return 400 * (LETTERS.index(letter) + 1)


def spoken(text, rate=RATE):
    """Each letter is 30 ms of its tone, and then as much silence."""
    times = np.arange(int(0.03 * rate)) / rate
    tones = (np.sin(2 * np.pi * pitch(x) * times) for x in text.replace(" ", "|"))
    return 0.4 * np.concatenate([part for tone in tones for part in (tone, 0 * tone)])


def sentence(number):
    return " ".join(np.random.default_rng(number).choice(WORDS, 4 + number % 5))


def save_processor(folder, extractor=None):
    from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2FeatureExtractor

    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(VOCABULARY)}))
    Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    (extractor or Wav2Vec2FeatureExtractor(sampling_rate=RATE)).save_pretrained(folder)


def listener(folder, deaf_to="", length="t"):
    """A letter's score is its tone's amplitude in 10 ms, and the blank's is a constant."""
    angles = 2 * np.pi * np.outer([*map(pitch, LETTERS)], np.arange(80) / RATE)
    head = np.eye(len(LETTERS), len(VOCABULARY), 4) * [[x not in deaf_to] for x in LETTERS]
    text = f"""g (float[n, {length}] input_values) => (float[n, f, {len(VOCABULARY)}] logits) {{
        x = Unsqueeze(input_values, one)
        a = Conv<strides=[80]>(x, sines)  b = Conv<strides=[80]>(x, cosines)
        aa = Mul(a, a)  bb = Mul(b, b)  power = Add(aa, bb)  size = Sqrt(power)
        frames = Transpose<perm=[0, 2, 1]>(size)  heard = MatMul(frames, head)
        logits = Add(heard, blank)
    }}"""
    weights = {"sines": np.sin(angles)[:, None] / 8, "cosines": np.cos(angles)[:, None] / 8}
    weights |= {"head": head, "blank": 4 * np.eye(len(VOCABULARY))[0]}
    save_processor(folder)
    model = graph(text, one=ints(1), **{k: x.astype(np.float32) for k, x in weights.items()})
    onnx.save(model, folder / "model.onnx")
    return str(folder / "model.onnx")


def record(folder, numbers, written=str, header=("file_name", "text"), **dialect):
    """Without a header, there is no table."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        soundfile.write(folder / f"{number}.wav", spoken(sentence(number)), RATE)
    if header:
        with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
            rows = [(f"{number}.wav", written(sentence(number))) for number in numbers]
            csv.writer(file, **dialect).writerows([header, *rows])
    return folder


def run(folder, model, source, data=None, **sections):
    recipe = {
        "model": str(model),
        "data": {"source": str(source), **(data or {})},
        "passes": ["export"],
        "latency": {"runs": 2, "warmup": 1},
        "report": {"diagnose": "never"},
        "output": str(folder / "out"),
        "cache": str(folder / "cache"),
    }
    return pipeline.run(recipe | sections)
