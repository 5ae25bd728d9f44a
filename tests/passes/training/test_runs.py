"""Whole runs that prune and distill, and the samples that they may use."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import pipeline
from pipeline import PipelineError
from tests.graphs import graph, operators, outputs
from tests.small import Small
from tests.tasks.test_text_tasks import TOKENIZER, jsonl, sentences, special, trained

LEARNING = ["optimize", {"prune": {"keep": 0.6}}, {"distill": {"samples": 640}}, "quantize"]
NOISY = """
import numpy as np

@Registry.register_pre_process()
def noisy(rows):
    rows = [*rows] if {hides_rows} else rows
    for row in rows[::-1] if {hides_rows} else rows:
        pixels = np.asarray(row["image"], np.float32).transpose(2, 0, 1)
        yield pixels + np.random.rand(3, 4, 4).astype(np.float32) / 4, 0
"""


def details(report, name):
    (stage,) = (stage for stage in report.stages if stage.name == name)
    assert not stage.details.get("declined")
    return stage.details


def test_a_text_classifier_keeps_its_inputs_its_fused_attention_and_its_answers(run, tmp_path):
    targets = lambda ids: {"labels": (ids == 5).any(1).long()}  # noqa: E731
    model = trained(tmp_path, "BertForSequenceClassification", targets)
    rows = [{"text": " ".join(words), "label": int("good" in words)} for words in sentences(900)]
    report = run({"source": jsonl(tmp_path, rows)}, model=model, passes=LEARNING)
    layers, learned = details(report, "prune")["layers"], details(report, "distill")
    assert [layer["unit"] for layer in layers[:4]] == ["heads", "neurons"] * 2
    assert learned["measure"] == "KL" and learned["after"] < learned["before"]
    assert report.stages[2].size_bytes < report.stages[1].size_bytes
    assert report.stages[-1].metrics["accuracy"].value > 0.95
    assert "held-out samples" in (tmp_path / "out/report.md").read_text()
    final, texts = onnx.load(tmp_path / "out/model.onnx"), ["a good sky", "the bad river rests"]
    assert not operators(final)["Softmax"]
    padded = outputs(final, **TOKENIZER(texts, padding=True, return_tensors="np"))[0]
    assert padded.argmax(axis=1).tolist() == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("passes", [LEARNING, [*LEARNING[1:3], "optimize", "quantize"]])
def test_a_tagger_is_trained_on_its_real_tokens(run, tmp_path, passes):
    model = trained(tmp_path, "BertForTokenClassification", lambda x: {"labels": special(x).long()})
    source = jsonl(tmp_path, [{"text": " ".join(words)} for words in sentences(900)])
    report = run({"source": source}, model=model, passes=passes)
    assert details(report, "distill")["after"] < details(report, "distill")["before"]
    assert report.stages[-1].metrics["agreement"].value > 0.99
    assert any("no attention heads" in x for x in report.warnings) == (passes != LEARNING)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        [{"prune": {"keep": 0.7}}],
        [{"reduce_tokens": {"keep": [4, 4]}}],
        [{"reduce_tokens": {"keep": [8, 8]}}, {"prune": {"keep": 0.8}}],
    ],
    ids=["pruned", "fewer tokens", "both"],
)
def test_a_vision_transformer_comes_closer_to_fp32(run, changes):
    plain, taught = (
        run(passes=["optimize", *changes, *more, "quantize"]).stages[-1].metrics["kl"].value
        for more in ([], [{"distill": {"samples": 3000}}])
    )
    assert taught < 0.8 * plain


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["static", "auto"])
def test_a_quantized_mobile_network_from_a_live_loader(tmp_path, pixels, digits, mode):
    torch.manual_seed(0)
    nn, x, y = torch.nn, torch.from_numpy(pixels), torch.from_numpy(digits[1])
    module = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.Hardswish()),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.SiLU(), nn.Conv2d(16, 32, 1), nn.ReLU6()),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )
    optimizer = torch.optim.Adam(module.parameters(), 1e-2)
    for rows in torch.randint(1200, (100, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
        optimizer.step()
    # One huge weight, in a channel that nothing reads, leaves few levels for all the others.
    with torch.no_grad():
        module[5].weight[0] = 0
        module[5].weight[0, 0] = -20 * module[5].weight.abs().max()
        module[5].bias[0], module[8].weight[:, :16] = -1, 0
    coarse = {"mode": mode, "per_channel": False, "reduce_range": True}
    passes = ["optimize", {"quantize": coarse}, {"distill": {"samples": 3000}}]
    report = pipeline.run(
        module.eval(),
        data={"train": (x[:1200], y[:1200]), "val": (x[1200:], y[1200:])},
        overrides={"passes": passes, "latency.runs": 2, "report.diagnose": "always"},
        output=str(tmp_path / "out"),
        cache=str(tmp_path / "cache"),
    )
    learned = details(report, "distill")
    assert learned["different"] > 500 and learned["after"] < 0.9 * learned["before"]
    # Its output is not known to be class scores, so it was trained on the squared error.
    before, after = (stage.metrics["snr_db"].value for stage in report.stages[-2:])
    assert after > before + 0.5
    assert report.stages[-1].precision == "int8"


@pytest.mark.parametrize("script", [None, *(NOISY.format(hides_rows=x) for x in (False, True))])
def test_training_gets_no_row_of_the_evaluation_or_the_search(tmp_path, script):
    small, random = Small(tmp_path), np.random.default_rng(0)
    for index, pixels in enumerate(random.integers(0, 256, (240, 4, 4, 3), np.uint8)):
        (folder := tmp_path / f"one_split/{index % 6}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    sizes = {"calibration": {"size": 16}, "evaluation": {"size": 60}}
    data = {"source": str(tmp_path / "one_split"), **sizes, "pre_process": script and "noisy"}
    inputs = small.inputs(data, script, passes=["distill"])

    def rows(part):
        pixels = (batch.arrays["pixel_values"] for batch in part.data)
        return {(np.floor(x) if script else x).tobytes() for x in pixels}

    assert len(rows(inputs.evaluation)) == 60
    assert not rows(inputs.training) & rows(inputs.evaluation)
    search = inputs.plan.prepare_search(32, inputs.calibration, inputs.evaluation, inputs.training)
    if script and "if True" in script:
        assert search is None
        assert rows(inputs.training) == rows(inputs.calibration)
        return
    assert len(rows(inputs.training)) > 50
    assert len(rows(search)) >= 8
    assert not rows(search) & (rows(inputs.training) | rows(inputs.evaluation))


@pytest.mark.parametrize("rows", ["rows", "list(rows)"])
def test_other_data_that_holds_the_evaluations_rows_does_not_teach_them(tmp_path, rows):
    script = f"""
    import numpy as np

    @Registry.register_pre_process()
    def plain(rows):
        for row in rows:
            yield np.float32([row["v"], 0]), row["gold"]

    @Registry.register_pre_process()
    def other(rows):
        for row in {rows}:
            yield np.float32([row["v"], 1]), None
    """
    text = "g (float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }"
    onnx.save(graph(text, w=(2, 2)), tmp_path / "m.onnx")
    table = jsonl(tmp_path, [{"v": number, "gold": number % 2} for number in range(400)])
    data = {"source": table, "pre_process": "plain", "label_column": "gold"}
    data["calibration"] = {"size": 16, "data": {"source": table, "pre_process": "other"}}
    data["evaluation"] = {"size": 200}
    sections = {"model": str(tmp_path / "m.onnx"), "passes": ["distill"]}
    inputs = Small(tmp_path).inputs(data, script, **sections)
    taught, judged = (
        {batch.arrays["x"][0, 0] for batch in part.data}
        for part in (inputs.training, inputs.evaluation)
    )
    # Where the rows cannot be traced, only calibration's own are known to be safe.
    assert (len(taught) > 16) == (rows == "rows")
    assert len(judged) == 200 and not taught & judged


@pytest.mark.parametrize("options", [{}, {"keep": 7}, {"keep": 0.5}, {"below": 0.1}])
def test_a_scripts_own_prune_still_wins(tmp_path, options):
    script = """
    @Registry.register_pass()
    def prune(model, keep=None, below=None):
        model.doc_string = f"{keep} {below}"
        return model
    """
    report = Small(tmp_path).run(script=script, passes=["float16", {"prune": options}])
    assert report.recipe["passes"][-1] == {"prune": options}
    said = onnx.load(tmp_path / "out/model.onnx").doc_string
    assert said == f"{options.get('keep')} {options.get('below')}"


def test_pruning_comes_before_a_lower_precision(tmp_path):
    with pytest.raises(PipelineError, match="'prune' reads float32 weights"):
        Small(tmp_path).run(passes=["float16", "prune"])
