"""An edit to any of the user's modules that a run loads gives a new model."""

import importlib
import os
import shutil
import subprocess
import sys
from textwrap import dedent

import onnx
import pytest

import pipeline
from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.self_contained import is_self_contained
from pipeline.recipe.load import shipped_scripts
from tests.small import Small

SCRIPT = """
import importlib.util, runpy, sys
from pathlib import Path
HERE = Path(__file__).parent
{top}

@Registry.register_pass
def mark(model):
    {inside}
    model.doc_string = str(VALUE)
"""
ADD = "sys.path.insert(0, str(HERE.parent / 'lib'))"
BY_FILE = (
    "spec = importlib.util.spec_from_file_location('any', HERE / 'x/h.py'); "
    "h = importlib.util.module_from_spec(spec); spec.loader.exec_module(h); VALUE = h.VALUE"
)
# The script's first lines, the pass's first line, and the file that holds the value.
WAYS = {
    "top": ("from h import VALUE", "", "h.py"),
    "inside": ("", "from h import VALUE", "h.py"),
    "path": (f"{ADD}; import h", "VALUE = h.VALUE", "../lib/h.py"),
    "path inside": ("", f"{ADD}; from h import VALUE", "../lib/h.py"),
    "python path": ("import h", "VALUE = h.VALUE", "../installed/h.py"),
    "computed name": ("", "VALUE = importlib.import_module(chr(104)).VALUE", "h.py"),
    "spec": ("", BY_FILE, "x/h.py"),
    "runpy": ("", "VALUE = runpy.run_path(str(HERE / 'x/h.py'))['VALUE']", "x/h.py"),
    "exec": ("", "exec((HERE / 'h.py').read_text(), d := {}); VALUE = d['VALUE']", "h.py"),
    "namespace": ("", "from space import h; VALUE = h.VALUE", "../installed/space/h.py"),
    "relative": ("", "from package import VALUE", "package/h.py"),
}


def write(file, text):
    """An edit keeps the file's date, so that Python would take its old byte code."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    os.utime(file, (10**9, 10**9))


def entries(small):
    return {file: file.stat().st_ino for file in small.folder.glob("cache/*/*/manifest.json")}


def marked(small, **sections):
    recipe = small.recipe(passes=["export", "mark", "optimize"], **sections)
    pipeline.run(recipe)
    return onnx.load(small.folder / "out/model.onnx").doc_string


@pytest.fixture
def small(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path / "installed")
    monkeypatch.setattr(CATALOGS["pass"], "added", {})
    yield Small(tmp_path / "project")
    for name in ("h", "space", "space.h", "program"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("way", WAYS)
def test_an_edited_module_gives_a_new_model(small, way):
    top, inside, name = WAYS[way]
    script, file = SCRIPT.format(top=top, inside=inside), small.folder / name
    write(small.folder / "package/__init__.py", "from .h import VALUE")
    write(file, "VALUE = 1")
    assert marked(small, script=script) == "1"
    built = entries(small)
    write(small.folder / "unrelated.py", "")
    assert marked(small, script=script) == "1"
    assert entries(small) == built
    write(file, "VALUE = 2")
    assert marked(small, script=script) == "2"


def test_a_module_that_two_hooks_import_counts_for_both(small):
    script = SCRIPT.format(top="", inside="from h import VALUE") + dedent("""
        @Registry.register_pre_process
        def rows(dataset, processor):
            from h import VALUE
            return [(processor(row["image"]), VALUE) for row in dataset]
    """)
    for value in (1, 2):
        write(small.folder / "h.py", f"VALUE = {value}")
        data = {"pre_process": "rows"}
        assert marked(small, script=script, data=data) == str(value)
        assert {label for _, label in small.samples(data, script)} == {value}


def test_a_name_that_leads_to_another_file(small, tmp_path, monkeypatch):
    script = SCRIPT.format(top="", inside="from h import VALUE")
    for value in "12":
        write(tmp_path / value / "h.py", f"VALUE = {value}")
        monkeypatch.syspath_prepend(tmp_path / value)
        assert marked(small, script=script) == value
        del sys.modules["h"]


def test_a_module_from_an_added_folder_is_loaded_once(small, tmp_path):
    def script(folder):
        top = f"sys.path.insert(0, str(HERE.parent / {folder!r})); from h import VALUE"
        return SCRIPT.format(top=top, inside="")

    log = tmp_path / "log"
    for value in "12":
        text = f"VALUE = {value}\nwith open({str(log)!r}, 'a') as log: log.write('{value}')"
        write(tmp_path / value / "h.py", text)
    scripts = [script("1"), script("1"), script("1") + "# edited", script("2"), script("2")]
    assert [marked(small, script=text) for text in scripts] == list("11122")
    assert log.read_text() == "12"


def test_hooks_from_an_added_folder_serve_every_run(small, tmp_path):
    hook = "functools.partial(lambda model, text: setattr(model, 'doc_string', text), text='1')"
    text = f"import functools, pipeline\npipeline.Registry.register_pass('mark')({hook})"
    write(tmp_path / "lib/h.py", text)
    script = f"import sys; sys.path.insert(0, {str(tmp_path / 'lib')!r}); import h"
    assert [marked(small, script=script) for _ in range(2)] == ["1", "1"]


def test_two_checkouts_share_a_cache(small, tmp_path):
    script = SCRIPT.format(top="", inside="from h import VALUE")
    write(small.folder / "h.py", "VALUE = 1")
    marked(small, script=script)
    write(tmp_path / "copy/h.py", "VALUE = 2")
    copy = shutil.copy(small.folder / "script.py", tmp_path / "copy")
    assert marked(small, user_script=copy) == "2"


def test_hooks_from_a_module_on_the_python_path_serve_every_run(small, tmp_path):
    hooks = "from pipeline import Registry" + SCRIPT.format(top="VALUE = 1", inside="")
    write(tmp_path / "installed/h.py", hooks)
    assert [marked(small, script="import h") for _ in range(2)] == ["1", "1"]


def test_a_program_registers_the_hook(small, tmp_path, capsys):
    file = tmp_path / "installed/h.py"
    text = SCRIPT.format(top="from pipeline import Registry", inside="from h import VALUE")
    write(tmp_path / "installed/program.py", text)
    importlib.import_module("program")
    for value in "12":
        write(file, f"VALUE = {value}")
        assert marked(small) == value
    helper = importlib.reload(sys.modules["h"])
    write(file, "VALUE = 3")
    assert marked(small) == "2"
    assert "Reload it" in capsys.readouterr().err
    importlib.reload(helper)
    assert marked(small) == "3"


def test_a_forward_method_imports(tmp_path):
    script = """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                from h import VALUE
                return x * VALUE

        model_zoo.register("net", Net, lambda: {"x": torch.ones(2, 4)}, lambda output: output)
    """
    small, digests = Small(tmp_path), []
    sizes = {"calibration": {"size": 2}, "evaluation": {"size": 2}}
    for value in (2, 2, 3):
        write(tmp_path / "h.py", f"VALUE = {value}")
        before = entries(small)
        report = small.run({"source": None, "made_up": {}, **sizes}, script, model="net")
        digests.append((report.provenance.model, entries(small) == before))
    assert [is_cached for _, is_cached in digests] == [False, True, False]
    assert digests[0][0] != digests[2][0]


@pytest.mark.slow
def test_another_process_and_another_folder(small, tmp_path):
    inside = f"{ADD}; from h import VALUE; assert 'a' in {{'a', 'b', 'c', 'd', 'e'}}"
    recipe = small.recipe(script=SCRIPT.format(top="", inside=inside), passes=["mark"])
    write(tmp_path / "lib/h.py", "VALUE = 1")
    hooks = pipeline.run(recipe).provenance.hooks
    built = entries(small)
    code = f"""if True:
        import pathlib, sys, pipeline
        pipeline.run({recipe!r})
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert entries(small) == built
    (tmp_path / "copy").mkdir()
    recipe["user_script"] = shutil.copy(recipe["user_script"], tmp_path / "copy")
    assert pipeline.run(recipe).provenance.hooks == hooks


READERS = {
    "at the top": ("BY = float((HERE / 'by.txt').read_text())", "BY"),
    "in the hook": ("", "float((HERE / 'by.txt').read_text())"),
    "in a module": ("import h", "h.BY"),
    "by native code": ("import pyarrow", "float(pyarrow.OSFile(str(HERE / 'by.txt')).read())"),
}


@pytest.mark.parametrize("way", READERS)
def test_samples_and_passes_follow_a_data_file(small, way):
    top, value = READERS[way]
    script = SCRIPT.format(top=top, inside=f"VALUE = {value}") + dedent(f"""
        @Registry.register_pre_process
        def scaled(rows, processor):
            return [({value} * processor(x["image"])["pixel_values"], x["label"]) for x in rows]
    """)
    write(small.folder / "h.py", f"BY = float(open({str(small.folder / 'by.txt')!r}).read())")
    data, found = {"pre_process": "scaled"}, []
    for text in ("1.0", "1.0", "2.0"):
        write(small.folder / "by.txt", text)
        assert marked(small, script=script, data=data) == text
        found.append((small.samples(data, script), entries(small)))
    assert found[0] == found[1]
    assert found[1][0] != found[2][0]


def test_a_self_contained_hook_is_not_called_again(small, capsys):
    script = """
        import h

        @Registry.register_pass
        def mark(model):
            print("called")
            model.doc_string = str(h.VALUE)
    """
    for value, calls in (("1", 1), ("1", 0), ("2", 1)):
        write(small.folder / "h.py", f"VALUE = {value}")
        assert marked(small, script=script) == value
        assert capsys.readouterr().out.count("called") == calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (shipped_scripts()["imagenet.py"].read_text(), True),
        ("from torch.utils.data import DataLoader\nfrom PIL import Image\nnet.eval()", True),
        ("import helper\nfrom helper import GAIN", True),
        ("def hook():\n    import other", False),
        ("from . import helper", False),
        ("import os", False),
        ("from PIL import ImageFont", False),
        ("from numpy import loadtxt as table", False),
        ("import numpy\nnumpy.genfromtxt('a')", False),
        ("import torchvision.transforms\ntorchvision.io.decode_image('a')", False),
        ("open('a')", False),
        ("eval(text)", False),
        ("__import__('other')", False),
    ],
)
def test_only_a_script_that_reads_nothing_is_self_contained(text, expected):
    assert is_self_contained(text.encode(), ["helper"]) == expected
