"""``python -m benchmarks.lines TEXTS OUT``: images of printed lines, with their texts.

Half are a few words of a text, and half are generated in the manner of a receipt. Each gets a
font, a slant, a blur and noise of its own, and is saved as a JPEG file.
"""

import csv
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageDraw, ImageFilter, ImageFont

_RECEIPT = (
    "TOTAL {price}",
    "{count} x {word} {price}",
    "{word} {word} {price}",
    "Date: {day:02}/{month:02}/20{year:02}",
    "Invoice No: {code:07}",
    "Tel: 0{count}-{code}",
    "{price}",
    "{code:08}",
)


def _line(words: list[str], random: np.random.Generator) -> str:
    start, count = random.integers(len(words) - 8), random.integers(2, 8)
    if random.random() < 0.5:
        return " ".join(words[start : start + count])
    form = str(random.choice(_RECEIPT))
    for word in words[start : start + 2]:
        form = form.replace("{word}", word.upper(), 1)
    day, month, year, code, cents = random.integers(1, (29, 13, 30, 10**7, 10**4))
    price = f"{cents / 100:.2f}"
    return form.format(price=price, count=count, day=day, month=month, year=year, code=code)


def _printed(text: str, font_file: Path, random: np.random.Generator) -> Image.Image:
    font = ImageFont.truetype(font_file, int(random.integers(14, 33)))
    left, top, right, bottom = map(int, font.getbbox(text))
    margin, ink, paper = map(int, random.integers((2, 0, 180), (7, 100, 256)))
    image = Image.new("L", (right - left + 2 * margin, bottom - top + 2 * margin), paper)
    ImageDraw.Draw(image).text((margin - left, margin - top), text, ink, font)
    image = image.rotate(random.normal(0, 0.6), Image.Resampling.BICUBIC, True, fillcolor=paper)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.1))))
    noisy = pixels + random.normal(0, random.uniform(0, 20), pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def main(
    texts: Annotated[Path, typer.Argument(help="A folder with train.txt and validation.txt.")],
    output: Path,
    fonts: Annotated[Path, typer.Option(help="A folder of fonts.")] = Path("/usr/share/fonts"),
    count: Annotated[int, typer.Option(help="The lines of each split.")] = 1000,
    seed: int = 0,
) -> None:
    """Print lines in the DejaVu and Liberation fonts."""
    files = sorted(x for x in fonts.rglob("*.ttf") if re.match("DejaVuS|Liberation", x.name))
    if not files:
        raise typer.BadParameter(f"{fonts} holds no DejaVu or Liberation font")
    for number, split in enumerate(("train", "validation")):
        random = np.random.default_rng([seed, number])
        # WikiText puts a space before punctuation.
        text = re.sub(r" ([,.;:]|'s)", r"\1", (texts / f"{split}.txt").read_text("utf-8"))
        words = [
            word for word in text.split() if re.fullmatch(r"[A-Za-z0-9][\w,.;:']*", word, re.A)
        ]
        (folder := output / split).mkdir(parents=True, exist_ok=True)
        rows = [(f"{index:04}.jpg", _line(words, random)) for index in range(count)]
        for name, line in rows:
            image = _printed(line, files[random.integers(len(files))], random)
            image.save(folder / name, quality=int(random.integers(40, 96)))
        with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("file_name", "text"), *rows])


if __name__ == "__main__":
    typer.run(main)
