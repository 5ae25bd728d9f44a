"""Runs the packages that ``check_install.py`` left, in an environment that has only the runtime."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

from pipeline_runtime import PipelineError, load

MOST_BYTES = 300 * 10**6

assert not any(map(find_spec, ("pipeline", "torch", "transformers", "datasets", "onnx")))
size = sum(file.lstat().st_size for file in Path(sys.prefix).rglob("*"))
assert size <= MOST_BYTES, size
cases = sorted(Path(sys.argv[1]).glob("*/case.json"))
assert len(cases) > 1
for case in cases:
    item, expected = json.loads(case.read_bytes())
    try:
        found = load(case.with_name("hub")).predict([item])
    except PipelineError as error:
        # Marian's tokenizer is written in Python.
        assert case.parent.name == "translator" and "install pipeline-onnx" in str(error), error
    else:
        assert json.loads(json.dumps(found, default=lambda array: array.tolist())) == expected, case
print(f"the runtime alone, in {size / 10**6:.0f} MB: ok")
