"""Models of two towers, against transformers' own results."""

# ruff: noqa: F811

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers
from sklearn.metrics import top_k_accuracy_score
from typer.testing import CliRunner

import pipeline
from pipeline import PipelineError
from pipeline.cli import app
from pipeline.data.stock_texts import stock_text
from pipeline.evaluate.runners.two_towers.texts import _padded
from pipeline.models.tokenizer_core import with_core
from pipeline.tasks.two_towers.scoring import score_captions
from pipeline_runtime.batching import Batch
from pipeline_runtime.signature import Signature, TensorSpec
from pipeline_runtime.towers.inputs import sorted_out
from tests.towers import (
    COLOURS,
    LONGEST,
    PROMPTS,
    caption,
    picture,
    trials,  # noqa: F401
    write_captions,
    write_classes,
)

TASK = "zero-shot-image-classification"
KINDS = ["siglip", pytest.param("clip", marks=pytest.mark.slow)]
EXPORT = {"passes": ["export"], "data.evaluation.size": 60}
MIRROR = """
from pipeline import Registry

@Registry.register_pre_process
def mirror(rows, processor):
    return ((processor(row["image"].transpose(0)), row["label"]) for row in rows)
"""


@pytest.fixture(scope="module")
def finished(trials, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "out"
    return trials.run("siglip", trials.classes, out, **{"latency.batch_sizes": [1, 4]}), out


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words)])
    return result.exit_code, result.output


def test_each_tower_is_quantized_judged_and_timed(finished):
    report, out = finished
    assert (report.task, report.verdict) == (TASK, "pass")
    assert [x.name for x in report.outputs] == ["image_embeds", "text_embeds", "logits"]
    assert report.stages[0].metrics["top1"].value > 0.95
    timed = [(x.graph, x.batch_size) for x in report.stages[-1].latency]
    assert timed == [(graph, n) for graph in ("vision_model", "text_model") for n in (1, 4)]
    assert all(x.products["int8"] for x in report.stages[-1].latency if x.batch_size == 1)
    (text,) = ort.InferenceSession(out / "text_model.onnx").get_inputs()
    assert (text.name, text.shape[1]) == ("input_ids", LONGEST)
    assert pipeline.compare(out, out).verdict == "pass"


def test_the_constant_query_of_a_pooling_head_is_not_blamed_for_the_noise(finished):
    noise = finished[0].diagnosis.predicted_noise
    assert len(noise) > 4 and max(noise.values()) < 1


@pytest.mark.filterwarnings("ignore:The model in")
@pytest.mark.parametrize("kind", KINDS)
def test_vectors_and_scores_equal_those_of_transformers(trials, kind, tmp_path):
    trials.run(kind, trials.classes, tmp_path, **EXPORT)
    model, source = pipeline.load(tmp_path), trials.model(kind)
    images, texts = [*map(picture, range(3))], ["Red, or <b>blue</b>?", caption(7), "a"]
    expected = source(images, texts)
    found = model.predict([images[0], *texts, *images[1:]])
    np.testing.assert_allclose([found[0], *found[4:]], expected.image_embeds, atol=1e-4)
    np.testing.assert_allclose(found[1:4], expected.text_embeds, atol=1e-4)

    theirs = transformers.pipeline(TASK, str(source.folder))
    for own, named in (({}, {}), ({"template": "{}!"}, {"hypothesis_template": "{}!"})):
        (ours,) = model.predict(images[:1], labels=["blue", "red", "a cat"], **own)
        wanted = theirs(images[0], ["blue", "red", "a cat"], **named)
        assert [x["label"] for x in ours] == [x["label"] for x in wanted]
        assert [x["score"] for x in ours] == pytest.approx([x["score"] for x in wanted], abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model in")
def test_siglip_2_reads_lower_case_as_it_was_trained(trials, tmp_path):
    source = trials.model("siglip")
    for part in (source.model, source.images):
        part.save_pretrained(folder := tmp_path / "model")
    symbols = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *"ARCacdert"]
    # These are the settings of the published checkpoints.
    settings = {"padding_side": "right", "model_input_names": ["input_ids"], "add_eos_token": True}
    settings |= {"vocab": {x: n for n, x in enumerate(symbols)}, "do_lower_case": True}
    transformers.GemmaTokenizer(**settings).save_pretrained(folder)
    trials.run("siglip", trials.classes, tmp_path / "out", model=str(folder), **EXPORT)
    own = transformers.Siglip2Tokenizer(**settings)
    tokens = own(["A Red Cat"], padding="max_length", max_length=LONGEST, return_tensors="pt")
    expected = source.model(**tokens, **source.images([picture(0)], return_tensors="pt"))
    found = pipeline.load(tmp_path / "out").predict(["A Red Cat"])
    np.testing.assert_allclose(found, expected.text_embeds.detach(), atol=1e-4)


def test_top1_is_that_of_pytorch_among_all_the_classes(trials, tmp_path):
    # A template that the model has not learnt leaves it some mistakes.
    data = write_classes(tmp_path / "data", 60)
    shutil.move(data / "dark_grey/4.png", data / "red/4.png")
    changes = EXPORT | {"data.label_template": "{} one"}
    report = trials.run("siglip", data, tmp_path / "out", **changes | {"data.calibration.size": 1})
    texts = [f"{name.replace('_', ' ')} one" for name in COLOURS]
    said = trials.model("siglip")([*map(picture, range(60))], texts).logits_per_image.argmax(1)
    hits = int((said == torch.tensor([0 if n == 4 else n % 6 for n in range(60)])).sum())
    top1 = report.stages[0].metrics["top1"]
    assert top1.n == 59 and round(top1.value * 59) in (hits, hits - 1) and hits < 60
    assert report.signature.towers.matching.template == "{} one"
    usual = trials.run("siglip", data, tmp_path / "usual", **EXPORT | {"data.calibration.size": 1})
    assert usual.stages[0].metrics["top1"].value > top1.value


@pytest.mark.parametrize(("end", "length"), [("[PAD]", 4), ("[SEP]", 3)])
def test_a_loaders_padding_is_attended_only_where_it_ends_the_text(end, length):
    tokenizer = transformers.BertTokenizer(eos_token=end)
    spec = TensorSpec(name="input_ids", dtype="INT64", shape=("batch", "tokens"), padding=0)
    found = _padded([2, 9, 3, 0, 0, 0], Signature(inputs=(spec,)), tokenizer)
    assert found["attention_mask"].sum() == length


def test_retrieval_equals_scikit_learns_in_both_directions():
    logits = np.random.default_rng(0).normal(size=(40, 40)) + 2 * np.eye(40)
    labels = [[f"text {n}"] for n in range(40)]
    batches = (Batch({"logits": logits[n : n + 8]}, labels[n : n + 8]) for n in range(0, 40, 8))
    found = {name: x.table.mean() for name, x in score_captions(batches).statistics.items()}
    assert found == {
        "top1": top_k_accuracy_score(range(40), logits, k=1),
        "top5": top_k_accuracy_score(range(40), logits, k=5),
        "text_to_image_top1": top_k_accuracy_score(range(40), logits.T, k=1),
    }


def test_any_of_an_images_captions_is_right_and_no_report_holds_one(trials, tmp_path):
    data = write_captions(tmp_path / "data", 90, lambda n: [f"secret {n}", caption(n)])
    report = trials.run("siglip", data, tmp_path / "out", **{"passes": ["export"]})
    metrics = report.stages[0].metrics
    assert metrics["top1"].value > 0.8 and metrics["text_to_image_top1"].n > metrics["top1"].n
    texts = [(tmp_path / "out" / name).read_text() for name in ("report.json", "pipeline.json")]
    assert not re.search("secret|beside a", "".join(texts))


def test_a_hook_prepares_the_images_and_not_the_texts(trials, tmp_path):
    (script := tmp_path / "hooks.py").write_text(MIRROR)
    changes = {"user_script": str(script), "data.pre_process": "mirror"}
    changes |= {"data.text_columns": ["text"]}
    report = trials.run("siglip", trials.captions, tmp_path / "out", **EXPORT | changes)
    assert report.stages[0].metrics["top1"].value < 0.5
    found = pipeline.load(tmp_path / "out", user_script=script).predict([picture(1), "red"])
    expected = trials.model("siglip")([picture(1).transpose(0)], ["red"])
    np.testing.assert_allclose(found, [*expected.image_embeds, *expected.text_embeds], atol=1e-4)


def test_synsets_and_mapped_classes_become_words_in_predict_too(trials, tmp_path):
    data = write_classes(tmp_path / "data", 60)
    (data / "Blue.").mkdir()
    (data / "blue/2.png").rename(data / "Blue./2.png")
    for old, new in {"red": "r", "green": "n04399382"}.items():
        (data / old).rename(data / new)
    report = trials.run(
        "siglip", data, tmp_path / "out", **EXPORT, **{"data.label_map": {"r": "red"}}
    )
    assert {"red", "teddy"} <= {*report.signature.class_names}
    assert len({*report.samples.labels}) == len(COLOURS)
    model = pipeline.load(tmp_path / "out")
    found, plain = (
        model.predict([picture(0)], labels=x)[0] for x in (["r", "n04399382"], ["red", "teddy"])
    )
    assert [x["score"] for x in found] == [x["score"] for x in plain]
    with pytest.raises(PipelineError, match="'n01443537' is no class of the run"):
        model.predict([picture(0)], labels=["n01443537"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.label_template": "a photo"}, "with {} in the label's place"),
        ({"data.max_length": 99}, f"at most {LONGEST} tokens"),
        ({"data.label_map": {"red": 0}}, "expected the class in words"),
        ({"passes": [{"prune": {"keep": 0.5}}]}, "a model of two towers cannot have this"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(trials, tmp_path, changes, message):
    with pytest.raises(PipelineError, match=message):
        trials.run("siglip", trials.classes, tmp_path, **changes)


def test_a_table_alone_is_no_source(trials, tmp_path):
    table = write_captions(tmp_path / "data", 4) / "metadata.jsonl"
    with pytest.raises(PipelineError, match="name the folder of the images"):
        trials.run("siglip", table, tmp_path / "out", **EXPORT)


def test_folders_that_are_numbers_need_words_or_a_template(trials, tmp_path):
    data, out = write_classes(tmp_path / "data", 60), tmp_path / "out"
    for number, name in enumerate(COLOURS):
        (data / name).rename(data / str(number))
    report = trials.run("siglip", data, out, **EXPORT, **{"data.label_template": "the digit {}"})
    assert report.signature.class_names == (*"012345",)
    with pytest.raises(PipelineError, match="needs its classes in words"):
        trials.run("siglip", data, out, **EXPORT)


def test_a_string_is_a_text_or_an_image_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dog").mkdir()
    for name in ("my cat.JPG", "cat", "dog/7"):
        Path(name).touch()
    for text in ("dog", "a cat.", "black/white", "St. Bernard", "3.14", "", "a\0b", "long " * 999):
        assert sorted_out(text, False) == (True, text)
    assert sorted_out({"text": "my cat.JPG"}, False) == (True, "my cat.JPG")
    for image in ("my cat.JPG", Path("cat"), b"cat", io.BytesIO(), {"pixel_values": 1}):
        assert sorted_out(image, False) == (False, image)
    assert sorted_out("cat", True) == (False, "cat")
    unclear = "cat", "dog/8", "/no/img1", r"C:\a b", "~/x", "https://a.org/b", "a.jpgg", "a b.heic"
    for string in ("my kat.jpg", "gone.png\n", *unclear):
        with pytest.raises(PipelineError, match=r'For a text, pass \{"text"'):
            sorted_out(string, False)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a", {"text": "b", "image": b""}], {}, r"not both.*\(input 2\)"),
        (["a", b"no image"], {}, r"cannot read the image.*\(input 2\)"),
        ([{"text": "a"}], {"labels": ["a"]}, "labels are for images"),
        (["a cat"], {"labels": ["a"]}, "cannot read the image a cat"),
        ([], {"labels": "cat"}, "expected a list of texts"),
        ([], {"labels": []}, "expected a list of texts"),
        ([], {"labels": ["a", "a"]}, "Give each once"),
        ([], {"labels": ["a"], "template": "a"}, "in the label's place"),
        ([], {"template": "{}"}, "it is for labels"),
        (["a"], {"temperature": 1}, "only a model that generates"),
        ("a cat", {}, "takes a list of inputs"),
    ],
)
def test_predict_refuses_what_it_cannot_be_sure_of(finished, inputs, options, message):
    with pytest.raises(PipelineError, match=message):
        pipeline.load(finished[1]).predict(inputs, **options)


def test_a_text_or_a_label_that_is_cut_gets_a_warning(finished):
    model = pipeline.load(finished[1])
    with pytest.warns(UserWarning, match=f"Input 2: Only {LONGEST} of its tokens"):
        model.predict([picture(0), "red " * 99])
    with pytest.warns(UserWarning, match="The label 'red red.*Only"):
        model.predict([picture(0)], labels=["red " * 99, "blue"])


def test_a_lone_label_gets_a_warning_where_it_must_score_1(finished, recwarn):
    ((only,),) = pipeline.load(finished[1]).predict([picture(0)], labels=["blue"])
    assert any("A lone label" in str(x.message) for x in recwarn) == (only["score"] == 1)


def test_the_command_classifies_and_embeds(finished, trials):
    out, image = finished[1], trials.classes / "blue/2.png"
    code, printed = command("predict", out, image, "--label", "red", "--label", "blue", "--json")
    assert (code, json.loads(printed)[0][0]["label"]) == (0, "blue")
    vectors = json.loads(command("predict", out, image, PROMPTS[2], "--json")[1])
    np.testing.assert_allclose(vectors, pipeline.load(out).predict([image, PROMPTS[2]]), atol=1e-6)
    assert command("predict", out, "gone.jpg")[0] == 1
    assert command("predict", out, "gone.jpg", "--texts")[0] == 0


def test_a_package_runs_by_its_card_and_with_one_tower_and_no_torch(
    finished, tmp_path, monkeypatch
):
    assert command("package", finished[1], "--output", tmp_path)[0] == 0
    monkeypatch.chdir(tmp_path)
    card, names = Path("README.md").read_text(), {}
    assert f'pipeline_tag: "{TASK}"' in card and "transformers.js" not in card
    for code in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(code, names)
    assert names["logits"].shape == (1, 1)
    Path("onnx/vision_model_quantized.onnx").unlink()
    code = """import sys, pipeline_runtime
(vector,) = pipeline_runtime.load(".").predict(["red"])
print(vector.shape, {"torch", "pipeline"} & {*sys.modules})"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "(32,) set()\n", result.stderr


@pytest.mark.slow
def test_both_towers_are_built_for_a_gpu(trials, tmp_path):
    changes = {"build_for": ["cuda"], "data.evaluation.size": 60}
    report = trials.run("clip", trials.classes, tmp_path, **changes).other_providers["cuda"]
    assert "fp16" in report.stages[-1].precision
    assert [output.goal.verdict for output in report.outputs] == ["pass"] * 3


def test_siglips_tokenizer_is_described_token_for_token(trials):
    own = trials.model("siglip").tokenizer
    texts = [stock_text(str(n), "evaluation") for n in range(50)] + ["", "...", "A/B  <i>é 🙂"]
    converted = with_core(own)
    assert converted is not own
    assert converted(texts, verbose=False)["input_ids"] == own(texts, verbose=False)["input_ids"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model in")
def test_a_live_module_is_judged_on_its_loaders_tokens(trials, tmp_path):
    source, settings = trials.model("clip"), trials.settings(tmp_path, passes=["export"])
    images = [*map(picture, range(144))]
    batch = source.inputs(images, [*map(caption, range(144))])
    rows = torch.utils.data.DataLoader(torch.utils.data.StackDataset(**batch), batch_size=8)
    # It was built from a config, and so has no tokenizer and no image processor.
    report = pipeline.run(source.model, data=rows, overrides=settings)
    assert report.task == TASK and report.stages[0].metrics["top1"].value > 0.9
    (vector,) = pipeline.load(tmp_path).predict([batch["pixel_values"][0].numpy()])
    np.testing.assert_allclose(vector, source(images[:1], ["a"]).image_embeds[0], atol=1e-4)
    with pytest.raises(PipelineError, match="has no tokenizer"):
        pipeline.run(source.model, data=[*batch["pixel_values"]], overrides=settings)


@pytest.mark.slow
def test_a_live_module_needs_its_classes_in_words_and_its_usual_forward(trials, tmp_path):
    source, settings = trials.model("siglip"), trials.settings(tmp_path, passes=["export"])
    loaded = transformers.AutoModel.from_pretrained(source.folder)
    numbered = [(picture(number), number % 6) for number in range(144)]
    with pytest.raises(PipelineError, match="needs its classes in words"):
        pipeline.run(loaded, data=numbered, overrides=settings)
    named = settings | {"data.label_map": dict(enumerate(COLOURS))}
    report = pipeline.run(loaded, data=numbered, overrides=named)
    assert report.task == TASK and report.stages[0].metrics["top1"].value > 0.9
    assert loaded.config._attn_implementation == "sdpa"

    def negate(module, inputs, outputs):
        outputs.logits_per_image.neg_()

    loaded.register_forward_hook(negate)
    with pytest.raises(PipelineError, match="cannot be taken apart"):
        pipeline.run(loaded, data=trials.classes, overrides=settings)
