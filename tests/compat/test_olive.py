"""Olive recipes and scripts, run on a small linear classifier of digits."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from tests.conftest import NAMES, TRAINING_ROWS
from tests.graphs import graph, operators

SCRIPT = """
from pathlib import Path

import numpy as np
import torch
from olive.data.registry import Registry

NAMES = "zero one two three four five six seven eight nine".split()

def pixels_of(image):
    return np.asarray(image, np.float32).reshape(-1) / 255

@Registry.register_pre_process("Flatten")
def flatten(dataset, **kwargs):
    size, key = kwargs.get("size", 16), kwargs.get("cache_key")
    file = Path(f"{key}-{size}.npz")
    if key and file.exists():
        return list(zip(*np.load(file).values()))
    rows = list(dataset.shuffle(seed=3))[:size]
    labels = [row["label"] for row in rows]
    if dataset.info.dataset_name == "mini-digits":
        labels = [NAMES.index(dataset.features["label"].names[label]) for label in labels]
    images = [pixels_of(row["image"]) for row in rows]
    if key:
        np.savez(file, images, labels)
    return [({"x": torch.tensor(x), "unused": 0}, torch.tensor(y)) for x, y in zip(images, labels)]

@Registry.register_post_process()
def best(output):
    return torch.max(output, dim=1)[1]

class Shelf:
    def __init__(self, file):
        self.images, self.labels = np.load(file).values()

@Registry.register_dataset()
def shelf(data_dir, file):
    assert data_dir is None
    return Shelf(file)

@Registry.register_pre_process()
def unpack(shelf, rows):
    return [{"grey": shelf.images[row] * 255, "digit": shelf.labels[row]} for row in range(*rows)]

@Registry.register_dataloader()
def scaled(dataset, batch_size):
    for batch in torch.utils.data.DataLoader(dataset, batch_size):
        yield [batch["grey"] / 255], batch["digit"]

def errors(output, targets, scale):
    assert output.logits.shape == (len(targets), 10)
    return {"rate": scale * (output.preds != targets).float().mean().item()}

def largest_score(model, device, execution_providers, level):
    session = model.prepare_session(device=device, execution_providers=execution_providers)
    inputs = {session.get_inputs()[0].name: np.full((1, 64), level, np.float32)}
    return model.run_session(session, inputs)[0].max()

def load(path):
    layer = torch.nn.Linear(64, 10, bias=False)
    layer.weight.data = torch.tensor(np.load(path).T)
    return torch.nn.Sequential(layer)
"""
ACCURACY = {"name": "accuracy_score", "priority": 1, "metric_config": {"task": "multiclass"}}
TIMING = {"name": "avg", "metric_config": {"warmup_num": 1, "repeat_test_num": 7}}


@pytest.fixture(scope="module")
def files(tmp_path_factory, digits):
    root = tmp_path_factory.mktemp("olive")
    images = np.stack([np.asarray(image, np.float32).reshape(-1) / 255 for image in digits[0]])
    known, wanted = images[:TRAINING_ROWS], np.eye(10)[digits[1][:TRAINING_ROWS]]
    weights = np.linalg.solve(known.T @ known + np.eye(64), known.T @ wanted).astype(np.float32)
    text = """g (float[n, 64] x) => (float[n, 10] y) {
        [first] a = MatMul(x, same)  b = Relu(a)  [head] y = MatMul(b, w)
    }"""
    (root / "model").mkdir()
    onnx.save(graph(text, same=np.eye(64, dtype="f"), w=weights), root / "model/model.onnx")
    (root / "model/config.json").write_text(json.dumps({"id2label": dict(enumerate(NAMES))}))
    np.save(root / "weights.npy", weights)
    np.savez(root / "shelf.npz", images, digits[1])
    (root / "hooks.py").write_text(SCRIPT)
    return root


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def hub_data(name, folder, split, size):
    return {
        "name": name,
        "type": "HuggingfaceContainer",
        "user_script": "hooks.py",
        "load_dataset_config": {"data_name": str(folder), "split": split, "streaming": True},
        "pre_process_data_config": {"type": "flatten", "size": size, "cache_key": "digits"},
        "post_process_data_config": {"params": {"type_of": "unused"}, "type": "best"},
    }


def shelf_data(name, start, stop):
    return {
        "name": name,
        "user_script": "hooks.py",
        "load_dataset_config": {"type": "shelf", "file": "shelf.npz"},
        "pre_process_data_config": {"type": "unpack", "rows": [start, stop]},
        "dataloader_config": {"type": "scaled", "batch_size": 4},
        "post_process_data_config": {"type": "best"},
    }


def metric(kind, *sub_types, **fields):
    return {"name": kind, "type": kind, "data_config": "test", "sub_types": sub_types, **fields}


def olive_recipe(calibration, evaluation, metrics=(), **sections):
    metrics = metrics or [metric("accuracy", ACCURACY)]
    recipe = {
        "input_model": {"type": "ONNXModel", "model_path": "model"},
        "data_configs": [calibration, evaluation],
        "evaluators": {"all": {"metrics": [*metrics, metric("latency", TIMING)]}},
        "evaluator": "all",
        "passes": {"int8": {"type": "OnnxStaticQuantization", "data_config": calibration["name"]}},
        "output_dir": "out",
        **sections,
    }
    return json.loads(json.dumps(recipe))


def top1(report):
    return [stage.metrics["top1"].value for stage in (report.stages[0], report.stages[-1])]


@pytest.mark.parametrize(("name", "match"), [("mini-digits", "hook"), ("renamed", "name")])
def test_labels_are_mapped_once_whether_or_not_the_script_does_it(hub_layout, name, match):
    folder = shutil.copytree(hub_layout, Path(name))
    # One cache key and one size: the script's own cache would serve both from one file.
    recipe = olive_recipe(
        hub_data("few", folder, "train", 60), hub_data("test", folder, "test", 60)
    )
    report = pipeline.run(recipe)
    assert min(top1(report)) > 0.8
    assert report.data.label_match == match
    assert (report.data.calibration.split, report.data.evaluation.split) == ("train", "test")
    assert report.data.evaluation.n == 60
    assert len(set(report.samples.labels)) == 10, "the files are sorted by class"
    assert report.stages[-1].precision == "int8"
    assert report.stages[-1].latency[0].runs == 7
    assert "olive" not in sys.modules


def test_synsets_are_matched_without_the_scripts_table(digits):
    import datasets

    synsets = [f"n0000000{digit}" for digit in range(10)]
    Path("model/config.json").write_text(json.dumps({"id2label": dict(enumerate(synsets))}))
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=synsets[::-1])}
    rows = {"image": digits[0][:100], "label": 9 - digits[1][:100]}
    dataset = datasets.Dataset.from_dict(rows, datasets.Features(features))
    dataset.to_parquet("mini-digits/data/train-00000-of-00001.parquet")
    # Under this name the script would look the synsets up, and its table has none.
    few, test = (
        hub_data(n, "mini-digits", "train", size) for n, size in (("few", 30), ("test", 50))
    )
    report = pipeline.run(olive_recipe(few, test))
    assert (report.data.label_match, report.data.evaluation.n) == ("synset", 50)
    assert min(top1(report)) > 0.8


def test_one_data_config_is_divided_between_calibration_and_evaluation(hub_layout):
    data = hub_data("test", hub_layout, "validation", 150)
    report = pipeline.run(olive_recipe(data, data))
    assert (report.data.calibration.n, report.data.evaluation.n) == (100, 100)
    assert not any("calibration holds them too" in warning for warning in report.warnings)


def test_the_samples_flag_reaches_a_hook_that_cuts_its_data_short(hub_layout):
    few, test = hub_data("few", hub_layout, "train", 20), hub_data("test", hub_layout, "test", 30)
    data = pipeline.run(olive_recipe(few, test), samples=50).data
    assert (data.calibration.n, data.evaluation.n) == (20, 50)


def test_a_native_recipe_can_name_an_olive_script(hub_layout):
    recipe = {
        "model": "model",
        "user_script": "hooks.py",
        "data": {
            "source": str(hub_layout),
            "calibration": {"size": 40},
            "evaluation": {"size": 40},
            "pre_process": {"name": "Flatten", "cache_key": "digits"},
            "post_process": "best",
        },
        "latency": {"runs": 2},
    }
    report = pipeline.run(recipe)
    assert report.data.evaluation.n == 40
    assert min(top1(report)) > 0.8


def test_each_hook_gets_what_the_last_returned_and_shared_samples_are_left_out():
    report = pipeline.run(olive_recipe(shelf_data("few", 0, 40), shelf_data("test", 30, 130)))
    assert (report.data.calibration.n, report.data.evaluation.n) == (40, 90)
    assert "10 evaluation samples were left out" in " ".join(report.warnings)
    assert min(top1(report)) > 0.8
    assert report.stages[-1].latency[0].batch_size == 4


def goal(name, kind, value, **fields):
    return {"name": name, "goal": {"type": kind, "value": value}, **fields}


def test_metrics_and_their_goals(digits):
    from sklearn.metrics import f1_score, roc_auc_score

    macro = {"metric_config": {"task": "multiclass", "average": "macro"}}
    script = {"user_script": "hooks.py"}
    metrics = [
        metric(
            "accuracy",
            goal("accuracy_score", "threshold", 0.5),
            goal("f1_score", "min-improvement", 0.3, **macro),
            {"name": "auroc", **macro},
        ),
        metric("throughput", goal("p50", "threshold", 0.001)),
        metric("size_on_disk", goal("bytes", "percent-min-improvement", 99)),
        metric(
            "custom",
            goal("rate", "max-degradation", 1.5),
            name="errors",
            user_config={**script, "metric_func": "errors", "metric_func_kwargs": {"scale": 2}},
        ),
        metric(
            "custom",
            goal("score", "threshold", 50, higher_is_better=True),
            name="largest",
            user_config={
                **script,
                "evaluate_func": "largest_score",
                "evaluate_func_kwargs": {"level": 0.5},
            },
        ),
    ]
    report = pipeline.run(
        olive_recipe(shelf_data("few", 0, 40), shelf_data("test", 1200, 1400), metrics),
        overrides={"report.diagnose": "never"},
    )
    weights, labels = np.load("weights.npy"), digits[1][1200:1400]
    scores = np.load("shelf.npz")["arr_0"][1200:1400] @ weights
    chances = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    expected = {
        "f1_score": f1_score(labels, scores.argmax(1), average="macro"),
        "auroc": roc_auc_score(labels, chances, multi_class="ovr"),
        "errors-rate": 2 * np.mean(scores.argmax(1) != labels),
        "largest-score": (0.5 * weights.sum(axis=0)).max(),
    }
    fp32, final = report.stages[0].metrics, report.stages[-1].metrics
    assert {name: fp32[name].value for name in expected} == pytest.approx(expected, abs=1e-4)
    assert {goal.name: goal.verdict for goal in report.goals} == {
        "max_drop": "pass",
        "min_top1": "pass",
        "min_f1_score_change": "fail",
        "min_throughput_p50": "pass",
        "max_size_bytes_ratio": "fail",
        "max_errors-rate_change": "pass",
        "min_largest-score": "fail",
    }
    assert (
        f"largest-score: {final['largest-score'].value:.4g}, below the goal of 50."
        in report.summary
    )
    ratio = next(goal.measured.value for goal in report.goals if "size" in goal.name)
    assert ratio == pytest.approx(report.stages[-1].size_bytes / report.stages[0].size_bytes)


def test_a_vendors_recipe_is_refused_or_retargeted_and_converts(cli, hub_layout):
    few, test = hub_data("few", hub_layout, "train", 30), hub_data("test", hub_layout, "test", 40)
    accelerator = {"device": "npu", "execution_providers": ["QNNExecutionProvider"]}
    passes = {
        "prepare": {"type": "QNNPreprocess"},
        "fixed": {"type": "DynamicToFixedShape", "dim_param": ["n"], "dim_value": [1]},
        "qdq": {"type": "OnnxQuantization", "data_config": "few", "activation_type": "uint16"},
        "tuning": {"type": "OrtSessionParamsTuning"},
        "name": {"type": "AddOliveMetadata", "graph_name": "digits"},
    }
    systems = {"phone": {"type": "LocalSystem", "accelerators": [accelerator]}}
    Path("recipes").mkdir()
    Path("recipes/qnn.json").write_text(
        json.dumps(olive_recipe(few, test, passes=passes, systems=systems, target="phone"))
    )
    code, _, error = cli("run", "recipes/qnn.json")
    assert code == 2
    assert "QNNExecutionProvider is not supported. Use --provider cpu" in error

    code, printed, _ = cli("run", "recipes/qnn.json", "--provider", "cpu")
    first, model = json.loads(Path("out/report.json").read_text()), onnx.load("out/model.onnx")
    assert code == 0
    for name in ("QNNExecutionProvider", "QNNPreprocess"):
        assert name in printed
        assert name in " ".join(first["warnings"])
    assert model.graph.name == "digits"
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    assert onnx.TensorProto.UINT16 in {tensor.data_type for tensor in model.graph.initializer}

    assert cli("convert", "recipes/qnn.json", "--provider", "cpu")[0] == 0
    written = Path("recipes/qnn.pipeline.yaml").read_text()
    assert "QNNPreprocess" in written
    second = pipeline.run("recipes/qnn.pipeline.yaml", output="again", cache="another")
    assert second.provenance.model == first["provenance"]["model"]
    assert second.model_dump(mode="json")["samples"] == first["samples"]

    Path("recipes/qnn.pipeline.yaml").unlink()
    Path("recipes/qnn.pipeline.py").write_text("mine")
    code, _, error = cli("convert", "recipes/qnn.json", "--provider", "cpu")
    assert (code, "exists already" in error) == (2, True)
    assert Path("recipes/qnn.pipeline.py").read_text() == "mine"
    assert not Path("recipes/qnn.pipeline.yaml").exists()


@pytest.mark.parametrize("has_dummy_data", [False, True])
def test_synthetic_inputs_pass_no_model(has_dummy_data):
    shapes = {"input_names": ["x"], "input_shapes": [[1, 64]]}
    dummy = {"name": "d", "type": "DummyDataContainer", "load_dataset_config": shapes}
    static = {"type": "OnnxStaticQuantization", "data_config": dummy}
    recipe = {
        "input_model": {"type": "onnxmodel", "config": {"model_path": "model/model.onnx"}},
        "passes": {"int8": static if has_dummy_data else {"type": "OnnxDynamicQuantization"}},
    }
    report = pipeline.run(recipe, overrides={"latency.runs": 2})
    assert (report.verdict, report.stages[-1].precision) == ("inconclusive", "int8")
    assert "synthetic" in report.summary
    assert any("calibrated on synthetic" in text for text in report.warnings) == has_dummy_data


def test_a_pytorch_model_gets_the_names_in_its_io_config():
    io_config = {"input_names": ["x"], "input_shapes": [[1, 64]], "output_names": ["scores"]}
    model = {"type": "PyTorchModel", "model_script": "hooks.py", "model_loader": "load"}
    recipe = olive_recipe(
        shelf_data("few", 0, 40),
        shelf_data("test", 1200, 1260),
        input_model={**model, "model_path": "weights.npy", "io_config": io_config},
        passes={"onnx": {"type": "OnnxConversion"}, "half": {"type": "OnnxFloatToFloat16"}},
    )
    before = set(pipeline.model_zoo)
    report = pipeline.run(recipe)
    exported = onnx.load("out/model.onnx")
    assert [value.name for value in (*exported.graph.input, *exported.graph.output)] == [
        "x",
        "scores",
    ]
    assert min(top1(report)) > 0.8
    # As in Olive, the inputs and outputs are float16 too.
    assert (report.stages[-1].precision, operators(exported)["Cast"]) == ("fp16", 0)
    assert exported.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    assert set(pipeline.model_zoo) == before


def test_an_error_in_a_hook_names_its_line_and_takes_the_shim_away():
    Path("shelf.npz").unlink()
    line = (
        SCRIPT.splitlines().index("        self.images, self.labels = np.load(file).values()") + 1
    )
    with pytest.raises(pipeline.PipelineError, match=f"hook 'shelf' failed at .*hooks.py:{line}"):
        pipeline.run(olive_recipe(shelf_data("few", 0, 40), shelf_data("test", 40, 80)))
    assert not [name for name in sys.modules if name.partition(".")[0] == "olive"]
