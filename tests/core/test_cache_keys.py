"""Every ingredient of a key, changed alone, makes a new entry for its stage."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.core import fingerprint
from pipeline.data.options import DataOptions
from pipeline.passes import PASSES
from tests.graphs import graph, normal

SCRIPT = """
from pipeline import Registry
import helper

@Registry.register_pre_process
def rows(dataset, gain=1):
    return [({"x": row["x"] * gain * helper.GAIN}, row["label"]) for row in dataset]

@Registry.register_dataloader
def loader(dataset, start=0):
    return [({"x": inputs["x"][None]}, [label]) for inputs, label in dataset[start:]]

@Registry.register_dataset
def arrays(count=9):
    return [{"x": helper.np.full(32, index, "f"), "label": 0} for index in range(count)]

Registry.register_post_process("best")(lambda scores: scores.argmax(1))
Registry.register_pass("same")(lambda model, note=0: model)
"""
RECIPE = {
    "model": "m.onnx",
    "user_script": "hooks.py",
    "data": {
        "source": "./data",
        "pre_process": "rows",
        "calibration": {"size": 8},
        "evaluation": {"size": 4},
    },
    "passes": ["export", "optimize", "quantize"],
    "latency": {"runs": 1, "warmup": 0},
    "report": {"diagnose": "never"},
    "threads": 1,
}
# A setting, and the stage that it must redo.
SETTINGS = [
    ("data.seed", 1, "samples"),
    ("data.calibration.size", 7, "quantize"),
    ("data.calibration.split", "test", "quantize"),
    ("data.calibration.data", {"made_up": {}}, "quantize"),
    ("data.evaluation.size", 3, "outputs"),
    ("data.evaluation.split", "test", "outputs"),
    ("data.batch_size", 2, "outputs"),
    ("data.source", "data/test.npz", "samples"),
    ("data.subset", "other", "samples"),
    ("data.labels", "none", "samples"),
    ("data.label_column", "other", "samples"),
    ("data.label_map", {0: 1}, "samples"),
    ("data.label_offset", 1, "samples"),
    ("data.ignore_index", 7, "samples"),
    ("data.image_column", "x", "samples"),
    ("data.text_columns", ["x"], "samples"),
    ("data.max_length", 5, "samples"),
    ("data.prompts", {"input": "a"}, "samples"),
    ("data.corpus_size", 9, "samples"),
    ("data.candidates", 3, "samples"),
    ("data.skip_unreadable", True, "samples"),
    ("data.dataset", "arrays", "samples"),
    ("data.pre_process.gain", 2, "quantize"),
    ("data.dataloader", "loader", "batches"),
    ("data.dataloader", {"name": "loader", "start": 1}, "batches"),
    ("data.post_process", "best", "outputs"),
    ("passes.export.opset", 21, "export"),
    ("passes.optimize.add", ["fold"], "optimize"),
    ("passes.optimize.skip", ["fold"], "optimize"),
    ("passes.quantize.bits", 4, "quantize"),
    ("passes.quantize.mode", "static", "quantize"),
    ("passes.quantize.keep_float", ["head"], "quantize"),
    ("passes.quantize.activations", {"head": "per_token"}, "quantize"),
    ("passes.quantize.min_snr_db", 0, "quantize"),
    ("passes.quantize.target", "tensorrt", "quantize"),
    ("passes.quantize.activation_type", "int8", "quantize"),
    ("passes.quantize.weight_type", "uint8", "quantize"),
    ("passes.quantize.per_channel", False, "quantize"),
    ("passes.quantize.reduce_range", True, "quantize"),
    ("passes.quantize.symmetric", True, "quantize"),
    ("passes.quantize.calibration", "entropy", "quantize"),
    ("passes.quantize.operators", ["MatMul"], "quantize"),
    ("passes", ["float16"], "float16"),
    ("passes", [{"float16": {"keep_io_types": False}}], "float16"),
    ("passes", [{"float16": {"keep_float": ["head"]}}], "float16"),
    ("passes", [{"fix_shapes": {"axes": {"n": 1}}}], "fix_shapes"),
    ("passes", [{"fix_shapes": {"inputs": {"x": [2, 32]}}}], "fix_shapes"),
    ("passes", ["factorize"], "factorize"),
    ("passes", [{"factorize": {"error": 0.01}}], "factorize"),
    ("passes", [{"float16": {"keep_cache_type": False}}], "float16"),
    *(("passes", [{"prune": x}], "prune") for x in ({}, {"keep": 0.7}, {"augment": False})),
    *(("passes", [{"distill": x}], "distill") for x in ({}, {"rate": 0.1}, {"samples": 64})),
    *(("passes", [{"first_look": x}], "first_look") for x in ({}, {"margin": 2}, {"max_drop": 2})),
    ("passes", ["same"], "custom"),
    ("passes", [{"same": {"note": 1}}], "custom"),
]
# These choose a source, whose own fingerprint is the ingredient, or only how it is fetched.
NOT_INGREDIENTS = {"revision", "streaming", "fallback"}


def save_model(folder, seed=0):
    text = "g (float[n, 32] x) => (float[n, 4] y) { a = MatMul(x, v) [head] y = MatMul(a, w) }"
    onnx.save(graph(text, v=normal(32, 32, seed=seed), w=(32, 4)), folder / "m.onnx")


def save_split(folder, name, seed):
    labels = np.arange(20) % 3
    np.savez(folder / f"data/{name}.npz", x=normal(20, 32, seed=seed), labels=labels, other=labels)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "data").mkdir()
    save_model(folder)
    for seed, name in enumerate(("train", "val", "test")):
        save_split(folder, name, seed)
    (folder / "hooks.py").write_text(SCRIPT)
    (folder / "helper.py").write_text("import numpy as np\nGAIN = 1\n")
    return folder


@pytest.fixture
def redone(project, monkeypatch):
    def redone(overrides=None):
        before = set(project.glob("cache/*/*/"))
        pipeline.run(RECIPE, overrides=overrides)
        return {entry.parent.name for entry in set(project.glob("cache/*/*/")) - before}

    monkeypatch.chdir(project)
    redone()
    yield redone
    fingerprint.code_digest.cache_clear()


def test_every_option_is_accounted_for():
    tried = repr(SETTINGS)
    sections = [
        DataOptions,
        *(kind for name, kind in PASSES.built_in.items() if name != "reduce_tokens"),
    ]
    fields = {field for section in sections for field in section.model_fields}
    untried = {f for f in fields if not any(x in tried for x in (f".{f}'", f".{f}.", f"'{f}'"))}
    # It needs two towers, and is tried with their tests.
    assert untried - {"label_template"} == NOT_INGREDIENTS


def test_each_setting(redone):
    assert redone() == set()
    assert [setting for setting in SETTINGS if setting[2] not in redone(dict([setting[:2]]))] == []


def test_each_file(redone, project):
    def append(name, text):
        (project / name).write_text((project / name).read_text() + text)

    for change, stages in (
        (lambda: save_model(project, seed=5), {"signature", "export", "optimize", "quantize"}),
        (lambda: (project / "config.json").write_text("{}"), {"signature", "samples"}),
        (lambda: save_split(project, "train", 7), {"samples", "calibration", "quantize"}),
        (lambda: save_split(project, "val", 8), {"samples", "outputs"}),
        (lambda: append("hooks.py", "# edited"), {"samples"}),
        (lambda: append("helper.py", "GAIN = 3"), {"samples", "quantize", "outputs"}),
    ):
        change()
        assert stages <= redone()


@pytest.mark.parametrize(
    ("library", "stage"), [("torch", "export"), ("onnx", "export"), ("pillow", "samples")]
)
def test_a_librarys_version(redone, monkeypatch, library, stage):
    real = fingerprint.version
    monkeypatch.setattr(fingerprint, "version", lambda name: real(name) + "+" * (name == library))
    fingerprint.code_digest.cache_clear()
    assert stage in redone()


@pytest.mark.parametrize(
    ("name", "value", "stage"),
    [
        ("pipeline.passes.chain.VERSION", "0", "export"),
        ("pipeline.evaluate.outputs.VERSION", "0", "outputs"),
        ("pipeline.evaluate.outputs.cpu_name", lambda: "another", "outputs"),
    ],
)
def test_the_runtime_and_the_machine(redone, monkeypatch, name, value, stage):
    monkeypatch.setattr(name, value)
    assert stage in redone()


def test_our_own_code(redone, monkeypatch, tmp_path):
    source = Path(pipeline.__file__).parent
    copy = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(fingerprint, "_PACKAGE", copy)

    def digest_after_editing(folder):
        with (folder / "__init__.py").open("a") as file:
            file.write("# edited")
        fingerprint.code_digest.cache_clear()
        return fingerprint.code_digest()

    assert all((source / name).is_dir() for name in fingerprint.ONLY_READERS)
    (copy / "passes/quantize").rename(copy / "moved")
    packages = [file.parent for file in copy.rglob("__init__.py")]
    covered = [p for p in packages if not set(p.parts) & set(fingerprint.ONLY_READERS)]
    assert copy / "moved" in covered
    assert len({digest_after_editing(folder) for folder in covered}) == len(covered)
    assert {"signature", "samples", "export", "optimize", "quantize", "outputs"} <= redone()
    digest_after_editing(copy / "report")
    assert redone() == set()
