"""``python -m benchmarks.predict --texts FILE --images FOLDER`` prints the table.

``FILE`` is a table with a column of sentences, and ``FOLDER`` is laid out as ImageNet is.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import pipeline
from benchmarks.predict import by_hand
from benchmarks.predict.by_hand import THREADS, Predict
from pipeline.report import markdown
from pipeline.report.tables import Table
from pipeline_runtime.preprocessing.resampling import resampled

_ROUNDS = 11
_HOOK = """
from pipeline import Registry

@Registry.register_pre_process
def prepared(rows, processor):
    return ((processor(row["image"].convert("RGB")), row["label"]) for row in rows)
"""
_BARE = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1] + '/model.onnx')"
_FIRST = "import pipeline_runtime, sys; pipeline_runtime.load(sys.argv[1]).predict(sys.argv[2:])"


def _built(folder: Path, model: str, source: Path, script: Path | None = None) -> Path:
    data: dict[str, Any] = {"source": str(source), "evaluation": {"size": 200}}
    recipe = {"model": model, "data": data, "output": str(folder), "report": {"diagnose": "never"}}
    if script:
        data["pre_process"], recipe["user_script"] = "prepared", str(script)
    pipeline.run(recipe | {"cache": str(folder.with_name("cache")), "latency": {"runs": 2}})
    return folder


def _row(
    case: str, peer: str, ours: Callable[[], object], theirs: Callable[[], object]
) -> list[str]:
    """Time the two in turn, after a round that warms them up."""
    times = np.empty((_ROUNDS + 1, 2))
    for number, side in np.ndindex(times.shape):
        started = time.perf_counter()
        (ours, theirs)[side]()
        times[number, side] = time.perf_counter() - started
    low, ratio, high = np.quantile(times[1:, 1] / times[1:, 0], [0.25, 0.5, 0.75])
    milliseconds = (f"{1000 * x:.1f}" for x in np.median(times[1:], axis=0))
    return [case, peer, *milliseconds, f"{ratio:.2f} [{low:.2f}, {high:.2f}]"]


def _fastembed(folder: Path) -> Predict:
    """Return fastembed on our own int8 file, so that only the code around the model differs."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(
        "ours", PoolingType.MEAN, True, ModelSource(hf="ours"), 384, "model.onnx"
    )
    model = TextEmbedding("ours", threads=THREADS, specific_model_path=str(folder))
    return lambda texts: [*model.embed(texts, batch_size=32)]


def _rows(texts: Path, images: Path, work: Path) -> Iterator[list[str]]:
    import datasets

    work.mkdir(parents=True, exist_ok=True)
    (script := work / "hook.py").write_text(_HOOK, "utf-8")
    minilm = _built(work / "minilm", "sentence-transformers/all-MiniLM-L6-v2", texts)
    resnet = _built(work / "resnet", "timm/resnet18.a1_in1k", images)
    hooked = _built(work / "hooked", "timm/resnet18.a1_in1k", images, script)
    table = datasets.load_dataset(str(texts.parent), data_files=texts.name, split="train")
    column = next(name for name, cell in table[0].items() if isinstance(cell, str) and " " in cell)
    sentences, photos = table[column][:512], sorted(images.glob("val/*/*"))[:100]
    Image.open(photos[0]).convert("RGB").resize((4000, 3000)).save(large := work / "large.jpg")

    def case(
        name: str, folder: Path, peer: str, theirs: Predict, inputs: Sequence[Any]
    ) -> list[str]:
        model = pipeline.load(folder, threads=THREADS, user_script=script)
        return _row(name, peer, partial(model.predict, inputs), partial(theirs, inputs))

    for count in (512, 32, 1):
        name = f"MiniLM, {count} sentence{'s' * (count > 1)}"
        yield case(name, minilm, "A script", by_hand.embedder(minilm), sentences[:count])
    yield case("MiniLM, 512 sentences", minilm, "fastembed", _fastembed(minilm), sentences)
    yield case("ResNet-18, 100 photos", resnet, "A script", by_hand.classifier(resnet), photos)
    yield case("ResNet-18, 1 photo", resnet, "A script", by_hand.classifier(resnet), photos[:1])
    name = "ResNet-18, a photo of 12 megapixels through a hook"
    yield case(name, hooked, "A script", by_hand.classifier(hooked), [large])
    yield from _resizing_rows(large)
    yield from _start_rows(minilm, sentences[0], resnet, photos[0])


def _resizing_rows(file: Path) -> Iterator[list[str]]:
    photo = Image.open(file).convert("RGB")
    for kind in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        name = f"Resizing 12 megapixels as torchvision does, {kind.name.lower()}"
        ours = partial(resampled, photo, 224, 224, kind)
        yield _row(name, "Pillow", ours, partial(photo.resize, (224, 224), kind))


def _start_rows(minilm: Path, sentence: str, resnet: Path, photo: Path) -> Iterator[list[str]]:
    for name, folder, item in (("MiniLM", minilm, sentence), ("ResNet-18", resnet, photo)):
        ours, bare = (
            partial(subprocess.run, [sys.executable, "-c", code, folder, item], check=True)
            for code in (_FIRST, _BARE)
        )
        yield _row(f"{name}, from a new process to a result", "Opening a session", ours, bare)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("outputs/benchmark-predict"))
    given = parser.parse_args()
    rows = [*_rows(given.texts.resolve(), given.images.resolve(), given.work.resolve())]
    print(
        markdown.table(Table(["Case", "Against", "Ours, ms", "Theirs, ms", "× their speed"], rows))
    )
