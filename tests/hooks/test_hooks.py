from pathlib import Path

import pytest

from pipeline import PipelineError, Registry
from pipeline.compat import bridge
from pipeline.data.preprocessing import preprocessor
from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.registry import find_hook
from pipeline.hooks.scripts import user_script
from tests.small import Small

ALL_HOOKS = """
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

@Registry.register_dataset
def in_memory(rows):
    data = load_digits()
    pairs = zip(data.images[:rows], data.target[:rows])
    return [{"pixels": pixels, "label": label} for pixels, label in pairs]

@Registry.register_pre_process("to_inputs")
def whatever(dataset, processor, size=5, brightness=1, **options):
    assert size == len(dataset)
    for row in dataset:
        image = Image.fromarray((row["pixels"] * brightness).astype(np.uint8))
        yield {**processor(image), "unused": 0}, row["label"]

@Registry.register_dataloader(name="shuffled")
def loader(dataset, batch_size, drop_last):
    return torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, drop_last=drop_last)

@Registry.register_post_process()
def shifted(output, by=0):
    return (torch.from_numpy(output).argmax(1) + by) % 10

@Registry.register_metric()
def errors(predictions, labels, per):
    return per * np.mean(predictions != labels)
"""


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


def test_every_kind_of_hook_gets_its_options(run):
    data = {
        "source": None,
        "batch_size": 8,
        "dataset": {"name": "in_memory", "rows": 200},
        "pre_process": {"name": "to_inputs", "brightness": 15.9},
        "dataloader": {"name": "shuffled", "drop_last": True},
        "post_process": "shifted",
    }
    metrics = run(data, ALL_HOOKS, metrics=[{"name": "errors", "per": 100}]).stages[-1].metrics
    assert metrics["top1"].n == 96
    assert metrics["top1"].value > 0.85
    assert metrics["errors"].value == pytest.approx(100 * (1 - metrics["top1"].value))

    wrong = run({**data, "post_process": {"name": "shifted", "by": 1}}, ALL_HOOKS)
    assert wrong.stages[0].metrics["top1"].value < 0.1
    assert "top5" not in wrong.stages[0].metrics
    assert wrong.verdict == "inconclusive"


PAIRS = "[(processor(row['image']), row['label']) for row in x]"
ROWS = "[{'pixel_values': np.full((3, 4, 4), n), 'label': 0} for n in range(9)]"
FILE = r"'\d+\.png'"
LATE_ROWS = """
    class Rows:
        __len__ = lambda self: 9
        __getitem__ = lambda self, index: {"pixel_values": [np.ones((3, 4, 4))][index]}
    return Rows()"""
# The kind of hook, its body, which starts in line 5, the line to blame and the message.
FAULTS = [
    ("dataset", "return None", 4, "expected a dataset, a sequence.*got None"),
    ("dataset", "return x", 4, "expected a dataset, a sequence.*got '"),
    ("dataset", "return []", 4, "has no rows"),
    ("dataset", f"yield from {ROWS}\n    1 / 0", 6, r"ZeroDivisionError.*\(row 9\)"),
    (
        "dataset",
        "return [1, 2, 3]",
        None,
        r"expected a dict or \(image, label\).*script.py:4, sample 0",
    ),
    ("dataset", LATE_ROWS.lstrip(), 7, r"IndexError.*\(row \d\)"),
    ("pre_process", "yield 1 / 0", 5, "ZeroDivisionError.*sample 0"),
    ("pre_process", "return [row['photo'] for row in x]", 5, f"KeyError.*row 0, {FILE}"),
    ("pre_process", f"yield from {PAIRS}[:2]\n    sys.exit(3)", 6, r"exit\(3\).*sample 2"),
    ("pre_process", "x.map(lambda row: 1 / 0)", 5, "ZeroDivisionError"),
    ("pre_process", "pass", 4, r"expected \(inputs dict, label\) pairs.*got None"),
    ("pre_process", "return []", 4, "got no samples"),
    ("pre_process", f"return {PAIRS}[:3] + [3]", 4, f"label\\), but got 3.*sample 3, {FILE}"),
    ("pre_process", "return [({'x': 1}, 0)]", 4, "needs the input 'pixel_values'"),
    (
        "pre_process",
        "return ((np.array(r['image']), 0) for r in x)",
        4,
        rf"takes \[3, 4, 4\].*{FILE}",
    ),
    ("pre_process", "return [({'pixel_values': 'a.png'}, 0)]", 4, "is a str, not numbers"),
    ("pre_process", "return [([[1, 2], [3]], 0)]", 4, "inhomogeneous"),
    ("pre_process", "return [(np.log(np.eye(4)[None].repeat(3, 0)), 0)]", 4, "NaN or infinity"),
    ("pre_process", "return [(np.ones((3, 4, 4)), 'cat')]", 4, "a class index.*'cat'"),
    ("pre_process", "return [(np.ones((3, 4, 4)), [0, 1])]", 4, "each of 1 samples, but got 2"),
    (
        "pre_process",
        f"return [(a, 7) for a, _ in {PAIRS}]",
        None,
        "label 7.*'hook' at .*script.py:4",
    ),
    ("dataloader", "return 5", 4, "expected .* pairs.*got 5"),
    (
        "dataloader",
        "return x",
        4,
        r"shape \[3, 4, 4\]; the model takes \['n', 3, 4, 4\] \(batch 0\)",
    ),
    (
        "dataloader",
        "return [(np.ones((n, 3, 4, 4)), [0]) for n in (1, 2)]",
        4,
        r"got 1 \(batch 1\)",
    ),
    ("dataloader", "yield np.ones((0, 3, 4, 4)), []", 4, "one or more samples"),
    ("post_process", "return x[0]", 4, rf"each of the 1 samples.*shape \[6\].*sample 0, {FILE}"),
    ("post_process", "return x[5]", 5, f"IndexError.*sample 0, {FILE}"),
    ("post_process", "return {'best': x}", 4, "a class index.*got a dict"),
    ("post_process", "return x.max(1)", 4, r"a class index.*got float32 of shape \[1\]"),
    ("post_process", "return x.argsort(1)[:, -5:]", 4, r"got int64 of shape \[1, 5\]"),
    ("post_process", "return x * np.nan", 4, "got NaN"),
    ("post_process", "return (row.argmax() for row in x)", 4, "got a generator"),
    ("metric", "return x == y", 4, r"one finite number, but got bool of shape \[12\]"),
    ("metric", "return np.nan", 4, r"one finite number, but got nan \(on the 12 samples"),
    ("metric", "return {'a': 1}['b']", 5, "KeyError"),
    ("pass", "return 'model.onnx'", 4, "expected an onnx.ModelProto"),
    ("pass", "sys.exit()", 5, r"exit\(\)"),
    ("pass", "x.graph.output[0].name = 'z'", 4, "keep its outputs"),
    ("pass", "x.graph.output[0].type.tensor_type.shape.dim.pop()", 4, "keep its outputs"),
    ("pass", "x.graph.node[0].op_type = 'Nothing'", 4, "expected a valid model"),
]
PARAMETERS = {"dataset": "source", "pre_process": "x, processor", "metric": "x, y"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "body", "line", "message"), FAULTS)
def test_a_misbehaving_hook_is_named(small, kind, body, line, message):
    body = body.replace("return x", "return source") if kind == "dataset" else body
    head = f"@Registry.register_{kind}\ndef hook({PARAMETERS.get(kind, 'x')}):"
    script = f"import sys, numpy as np\n{head}\n    {body}"
    named = {"metric": {"metrics": ["hook"]}, "pass": {"passes": ["hook"]}}
    blamed = rf"^hook 'hook' failed at \S*script\.py:{line}: .*" if line else ""
    with pytest.raises(PipelineError, match=blamed + message) as raised:
        small.run(script=script, **named.get(kind, {"data": {kind: "hook"}}))
    assert "\n" not in str(raised.value)


def test_the_sample_that_is_named_is_the_one_at_fault(small):
    script = """
    @Registry.register_pre_process
    def picky(rows, processor, lazy):
        def sample(row):
            return processor(row["image"]), "?" if row["image"].filename.endswith("/7.png") else 0
        return map(sample, rows) if lazy else [*map(sample, rows)]
    """
    for lazy in (True, False):
        with pytest.raises(PipelineError, match=r"'7\.png'"):
            small.inputs({"pre_process": {"name": "picky", "lazy": lazy}}, script)


def test_nan_that_the_model_passes_on_is_traced_to_its_hook(small):
    script = """import numpy as np
@Registry.register_pre_process
def gaps(rows, processor):
    for number, row in enumerate(rows):
        pixels = processor(row["image"])["pixel_values"]
        pixels[0, 0, 0] = np.nan if number == 5 else 0
        yield pixels, 0
    """
    with pytest.raises(PipelineError, match=rf"NaN.*sample 5, {FILE}, from hook 'gaps' at .*py:4"):
        small.run({"pre_process": "gaps"}, script, task="tensors")


def test_hooks_that_leave_samples_out_get_a_warning(small):
    script = """
    Registry.register_pre_process("few")(lambda x, processor: [*map(processor, x[:3]["image"])])
    Registry.register_dataloader("one")(lambda x: [(x[0][0]["pixel_values"][None], [0])])
    """
    warnings = " ".join(
        small.inputs({"pre_process": "few", "dataloader": "one"}, script).warnings()
    )
    assert "'few' gave only 3 samples for 12 rows" in warnings
    assert "dataloader gave 1 samples for 3" in warnings


def test_a_post_process_hook_may_work_in_place(small):
    script = "Registry.register_post_process('best')(lambda y: (y.argmax(1), y.fill(0))[0])"
    plain, hooked = (
        small.run(data, script, passes=[{"quantize": {"mode": "dynamic"}}]).stages[-1].metrics
        for data in ({}, {"post_process": "best"})
    )
    assert hooked == plain


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("file", ["rows.arrow", "arrays.bin", "own"])
def test_a_full_disk_is_not_blamed_on_the_data_or_a_hook(small, monkeypatch, file):
    script = """
    @Registry.register_pre_process
    def saving(rows, processor, file):
        with open(file, "w") as copy:
            copy.write("x")
        return ((processor(row["image"]), 0) for row in rows)
    """
    make = preprocessor.mkdtemp

    def on_a_full_disk(dir, **options):
        scratch = make(dir=dir, **options)
        for folder in (dir, scratch, small.folder):
            Path(folder, file).symlink_to("/dev/full")
        return scratch

    monkeypatch.setattr(preprocessor, "mkdtemp", on_a_full_disk)
    with pytest.raises(OSError, match=r"^cannot write to .*No space left"):
        small.inputs({"pre_process": {"name": "saving", "file": str(small.folder / "own")}}, script)


def test_hook_options_are_checked_up_front(tmp_path):
    (tmp_path / "empty.py").touch()
    with user_script(tmp_path / "empty.py"):
        Registry.register_post_process("scaled")(lambda output, factor: output * factor)
        assert find_hook("post_process", "scaled", {"factor": 2}, "field")(3) == 6
        with pytest.raises(PipelineError, match=r"field\.facter.*'factor'"):
            find_hook("post_process", "scaled", {"facter": 2}, "field")
        with pytest.raises(PipelineError, match=r"missing.*'factor'"):
            find_hook("post_process", "scaled", {}, "field")
    assert "scaled" not in CATALOGS["post_process"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import no_such_module", "2: ModuleNotFoundError"),
        ("a = 1\ndef hook(:", "3: SyntaxError"),
        ("import sys\nsys.exit('usage')", r"3: it called exit\(usage\)"),
    ],
)
def test_a_broken_script_is_named(small, script, message):
    with pytest.raises(PipelineError, match=rf"script\.py:{message}"):
        small.run(script=script)


def test_a_scripts_pass_keeps_a_name_that_is_also_built_in(small):
    script = "Registry.register_pass('float16')(lambda model: model)"
    final = small.run(script=script, passes=["float16"]).stages[-1]
    assert (final.name, final.precision) == ("float16", "fp32")


def test_no_switches_a_switch_off_and_stays_text_elsewhere(tmp_path):
    (tmp_path / "empty.py").touch()
    with user_script(tmp_path / "empty.py"):
        Registry.register_post_process("own")(lambda x, flip=True, language="": (flip, language))
        hook = find_hook("post_process", "own", {"flip": "No", "language": "no"}, "field")
        assert hook(0) == (False, "no")


@pytest.mark.parametrize("result", ["float('nan')", "{'other': 1}", "[1, 2]"])
def test_an_olive_metric_without_a_value_is_named_with_its_line(tmp_path, result):
    (tmp_path / "own.py").write_text(f"\ndef score(model, device, providers):\n    return {result}")
    with user_script(tmp_path / "own.py"):
        bridge.custom_metric("m", ["a"], bridge.script(tmp_path / "own.py"), evaluate_func="score")
        with pytest.raises(PipelineError, match=r"'m' failed at .*own\.py:2: expected a finite"):
            find_hook("metric", "m-a", {}, "metrics")(tmp_path / "m.onnx", "cpu")
