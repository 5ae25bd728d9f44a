"""Peak memory as the evaluation grows: ``python -m benchmarks.many_images FOLDER [COUNT...]``."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.processes import run_command

_COUNTS = (5_000, 50_000)
_CALIBRATION, _CLASSES, _SIDE, _NOISE = 128, 1000, 32, 160


def _make_inputs(folder: Path, count: int) -> None:
    """Each class is a pattern. An image is one under noise, and the model looks for them all."""
    import onnx
    from PIL import Image

    random = np.random.default_rng(0)
    coarse = random.choice([-1.0, 1.0], (_CLASSES, _SIDE // 4, _SIDE // 4, 3))
    patterns = coarse.repeat(4, axis=1).repeat(4, axis=2)
    for split, size in (("train", _CALIBRATION), ("val", count)):
        for index in range(size):
            label = index % _CLASSES
            pixels = random.normal(128 + 16 * patterns[label], _NOISE).clip(0, 255)
            path = folder / "images" / split / str(label) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)

    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 20]>
        g (float[n, 3, {_SIDE}, {_SIDE}] pixel_values) => (float[n, {_CLASSES}] logits) {{
            pooled = AveragePool<kernel_shape=[4, 4], strides=[4, 4]>(pixel_values)
            flat = Flatten(pooled)
            logits = MatMul(flat, patterns)
        }}""")
    weights = coarse.transpose(3, 1, 2, 0).reshape(-1, _CLASSES).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "patterns"))
    (folder / "model").mkdir(exist_ok=True)
    onnx.save(model, folder / "model/model.onnx")
    processor = {"image_processor_type": "ViTImageProcessor", "size": _SIDE}
    (folder / "model/preprocessor_config.json").write_text(json.dumps(processor), "utf-8")


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _measure(folder: Path, count: int) -> Iterator[list[str]]:
    if not (folder / "model").exists():
        # In a process of its own, whose memory is gone before the runs start.
        process = get_context("spawn").Process(target=_make_inputs, args=[folder, count])
        process.start()
        process.join()
    data = {"source": "./images", "evaluation": {"size": count}}
    recipe = {"model": "./model", "data": data, "output": "out", "cache": "cache"}
    (folder / "many.json").write_text(json.dumps(recipe), "utf-8")
    shutil.rmtree(folder / "cache", ignore_errors=True)
    # Only a first run imports torch, whose memory could hide a growth that the second shows.
    for name in ("first", "repeated"):
        command = [sys.executable, "-m", "pipeline", "run", folder / "many.json"]
        before = _cpu_seconds()
        cost = run_command(command, folder / f"{name}.log")
        times = (cost.seconds, _cpu_seconds() - before)
        cache = sum(file.stat().st_size for file in folder.glob("cache/**/*") if file.is_file())
        sizes = (cost.peak_bytes, cache, (folder / "out/report.json").stat().st_size)
        yield [
            f"{count:,}",
            name,
            *(f"{t:.0f}" for t in times),
            *(f"{size / 1e6:.1f}" for size in sizes),
        ]


def main() -> None:
    print("| Images | Run | Seconds | CPU seconds | Peak, MB | Cache, MB | report.json, MB |")
    print("|---|---|---|---|---|---|---|")
    for count in [*map(int, sys.argv[2:])] or _COUNTS:
        for cells in _measure(Path(sys.argv[1], str(count)).absolute(), count):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
