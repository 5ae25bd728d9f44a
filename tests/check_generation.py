"""Generating folders under Optimum and onnxruntime-genai: ``make check-optimum``.

Each report's lines run there as they are, but for the sample, and must write what ``predict`` does.
"""

import json
import os
import subprocess

import pytest

import pipeline
from tests.generating import Generating
from tests.tasks.test_whisper import WAVES
from tests.whisper import Whisper

# The end of a text is also what onnxruntime-genai takes for padding.
TEXT = "ccc7 </s> ddd1 ddd2 ddd3"
INT8 = ["optimize", "quantize"]
CASES = {
    "llama": ("llama", INT8),
    "llama-export": ("llama", ["export"]),
    "gpt2": ("gpt2", INT8),
    "gemma2": ("gemma2", INT8),
    "bloom": ("bloom", INT8),
    "t5": ("t5", INT8),
    "bart": ("bart", INT8),
    "whisper": ("whisper", INT8),
    "whisper-pooled": ("whisper", ["optimize", {"reduce_tokens": {"pool": 2}}, "quantize"]),
}
RUN_SNIPPETS = """
import pathlib, traceback

for file in pathlib.Path().glob("*.py"):
    try:
        exec(file.read_text(), scope := {})
        file.with_suffix(".txt").write_text(scope["text"].strip())
    except Exception:
        file.with_suffix(".txt").write_text(traceback.format_exc())
"""


@pytest.mark.parametrize("case", CASES)
def test_each_library_writes_what_predict_does(case, tmp_path):
    (kind, passes), folder = CASES[case], tmp_path / "out"
    if kind == "whisper":
        report = (model := Whisper(tmp_path)).run(passes, language=None if passes == INT8 else "de")
        sample = model.clip("out/speech", WAVES[0])
    else:
        report, sample = Generating(tmp_path, kind).run(passes=passes), TEXT
    (expected,) = pipeline.load(folder).predict([sample])
    # As the older transformers there calls the class.
    config = json.loads((file := folder / "tokenizer_config.json").read_text())
    config.pop("extra_special_tokens", None)
    file.write_text(json.dumps(config).replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    libraries = ["optimum"] + ["onnxruntime-genai"] * (report.task == "text-generation")
    for library in libraries:
        (folder / f"{library}.py").write_text(report.usage[library].replace("Your text.", TEXT))
    command = [os.environ["OPTIMUM_PYTHON"], "-P", "-c", RUN_SNIPPETS]
    subprocess.run(command, check=True, cwd=folder, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    for library in libraries:
        assert (found := (folder / f"{library}.txt").read_text()) == expected.strip(), found
    assert expected
