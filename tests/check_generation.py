"""Generating folders under Optimum and onnxruntime-genai: ``make check-optimum``.

The lines of each report and card run there as they are, but for the sample. They must write what
``predict`` does.
"""

import os
import re
import subprocess

import pytest

import pipeline
from tests import translators
from tests.generating import Generating
from tests.reading import Reading, picture
from tests.tasks.test_whisper import WAVES
from tests.translators import LANGUAGES, Translator
from tests.whisper import Whisper

# The end of a text is also what onnxruntime-genai takes for padding.
TEXT = "ccc7 </s> ddd1 ddd2 ddd3"
INT8 = ["optimize", "quantize"]
CASES = {
    "llama": ("llama", INT8),
    "llama-export": ("llama", ["export"]),
    "llama-chat": ("llama", INT8),
    "gpt2": ("gpt2", INT8),
    "gemma2": ("gemma2", INT8),
    "bloom": ("bloom", INT8),
    "t5": ("t5", INT8),
    "bart": ("bart", INT8),
    "qwen3_moe": ("qwen3_moe", INT8),
    **{kind: (kind, INT8) for kind in LANGUAGES},
    "trocr": ("trocr", INT8),
    "whisper-saved": ("whisper", INT8),
    "whisper": ("whisper", INT8),
    "whisper-pooled": ("whisper", ["optimize", {"reduce_tokens": {"pool": 2}}, "quantize"]),
}
RUN_SNIPPETS = """
import pathlib, traceback

for file in pathlib.Path().glob("*.py"):
    try:
        exec(file.read_text(), scope := {})
        file.with_suffix(".out").write_text(scope["text"].removeprefix("__fr__").strip())
    except Exception:
        file.with_suffix(".out").write_text(traceback.format_exc())
"""


@pytest.mark.parametrize("case", CASES)
def test_each_library_writes_what_predict_does(case, tmp_path, cli):
    (kind, passes), folder, text = CASES[case], tmp_path / "out", TEXT
    if kind == "whisper":
        model = Whisper(tmp_path)
        if case == "whisper-saved":
            model.module.generation_config.update(
                language="zh", task="translate", allow_custom_entries=True
            )
            model.module.generation_config.save_pretrained(tmp_path / "model")
        report = model.run(passes, language=None if passes == INT8 else "de")
        sample = model.clip("speech", WAVES[0])
    elif kind == "trocr":
        report, sample = Reading(tmp_path, steps=120).run(passes=passes), picture(18)
    elif kind in LANGUAGES:
        report, text = Translator(tmp_path, kind).run(passes=passes), translators.TEXTS[0]
        sample = text
    else:
        model = Generating(tmp_path, kind)
        if case == "llama-chat":
            (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }} eee1")
        report, sample = model.run(passes=passes), text
    (expected,) = pipeline.load(folder).predict([sample])
    libraries = ["optimum"] + ["onnxruntime-genai"] * (report.task == "text-generation")
    assert cli("package", folder, "--output", tmp_path / "hub", "--allow-failed")[0] == 0
    card = re.findall(r"```python\n(.*?)```", (tmp_path / "hub/README.md").read_text(), re.S)
    for place, lines in ((folder, map(report.usage.get, libraries)), (tmp_path / "hub", card)):
        if kind == "whisper":
            model.clip(place.name + "/speech", WAVES[0])
        if kind == "trocr":
            sample.save(place / "image.png")
        for library, code in zip(libraries, lines, strict=False):
            (place / f"{library}.py").write_text(code.replace("Your text.", text))
        command = [os.environ["OPTIMUM_PYTHON"], "-P", "-c", RUN_SNIPPETS]
        subprocess.run(command, check=True, cwd=place, env={**os.environ, "HF_HUB_OFFLINE": "1"})
        for library in libraries:
            assert (found := (place / f"{library}.out").read_text()) == expected.strip(), found
    assert expected
