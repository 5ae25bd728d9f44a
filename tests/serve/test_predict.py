"""``predict`` gives, sample by sample, what the run's report recorded."""

import json
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy.special import expit, softmax

import pipeline
from pipeline import PipelineError
from pipeline.recipe.load import shipped_scripts
from tests.graphs import graph, normal
from tests.judging import INPUTS, WEIGHTS, Judged
from tests.small import CLASSES, WORDS, Small, picture

TEXTS = ["good day", "bad night", "very good", "very very bad day", "night", "good good night"]
FLIPPING = """
    from PIL import ImageOps

    @Registry.register_pre_process
    def flipped(rows, processor):
        import beside

        for row in rows.shuffle(seed=0):
            yield processor(ImageOps.flip(row["image"])), int(row["label"])

    @Registry.register_post_process
    def least_likely(logits):
        return logits.argmin(axis=1)
"""


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


def answers(model, small):
    results = model.predict([small.path(index) for index in range(12)])
    return Counter((i % CLASSES, int(result[0]["label"])) for i, result in enumerate(results))


def recorded(report):
    return Counter(zip(report.samples.labels, report.samples.final.predictions, strict=True))


def as_an_earlier_release_wrote_it(folder):
    content = json.loads((folder / "report.json").read_text())
    del content["signature"], content["data"]["columns"]
    (folder / "report.json").write_text(json.dumps(content))


def text_run(small, model, rows, **sections):
    (source := small.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"source": str(source), **sections.pop("data", {})}
    report = small.run(data, model=str(model), **sections)
    return report, small.folder / "out"


def table_model(small, table, body, outputs):
    folder = small.text_model()
    text = f"g (int64[n, s] input_ids, int64[n, s] attention_mask) => ({outputs}) {{ {body} }}"
    onnx.save(graph(text, table=table.astype(np.float32), zero=np.array(0)), folder / "model.onnx")
    return folder


def test_images_as_paths_pictures_and_arrays(small, tmp_path):
    report = small.run(passes=["optimize", "quantize"])
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    for folder in (small.model, tmp_path / "cache"):
        shutil.rmtree(folder)
    model = pipeline.load(moved)
    assert model.task == "image-classification" and answers(model, small) == recorded(report)

    turned, exif = picture(0).transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    pixels = (np.asarray(picture(0)).transpose(2, 0, 1) / 255 - 0.5) / 0.5
    np.savez(tmp_path / "one.npz", pixel_values=pixels)
    forms = [str(small.path(0)), picture(0).convert("RGBA"), tmp_path / "turned.png", pixels]
    forms += [{"pixel_values": torch.tensor(pixels[None])}, tmp_path / "one.npz"]
    first, *others = model.predict(iter(forms))
    scores = [item["score"] for item in first]
    assert scores == sorted(scores, reverse=True) and sum(scores) == pytest.approx(1)
    for other in others:
        assert [item["score"] for item in other] == pytest.approx(scores, abs=1e-4)
    assert model.predict([]) == []

    as_an_earlier_release_wrote_it(tmp_path / "moved")
    assert pipeline.load(moved).predict([picture(0)]) == [first]


def test_mistakes_are_named(small, tmp_path):
    small.run()
    model = pipeline.load(tmp_path / "out")
    (tmp_path / "broken.jpg").write_text("no picture")
    for inputs, message in (
        (str(small.path(0)), "takes a list"),
        ([picture(0), tmp_path / "broken.jpg"], r"cannot read the image .*broken.jpg.*\(input 2\)"),
        (["missing.png"], "cannot read the image missing.png"),
        ([np.zeros((3, 5, 5))], r"has shape \[3, 5, 5\]"),
        ([None], "expected an image"),
    ):
        with pytest.raises(PipelineError, match=message):
            model.predict(inputs)
    for folder, options, message in (
        (small.model, {}, "report.json"),
        (small.model / "model.onnx", {}, "is not a folder"),
        (tmp_path / "out", {"provider": "cdua"}, "Did you mean 'cuda'"),
        (tmp_path / "out", {"threads": 0}, "threads"),
    ):
        with pytest.raises(PipelineError, match=message):
            pipeline.load(folder, **options)


def test_hooks_run_only_from_a_script_that_the_caller_names(small, tmp_path):
    (tmp_path / "beside.py").touch()
    hooks = {"pre_process": "flipped", "post_process": "least_likely"}
    report, script = small.run(hooks, FLIPPING), tmp_path / "script.py"
    assert answers(pipeline.load(tmp_path / "out", user_script=script), small) == recorded(report)
    script.write_text(script.read_text().replace("argmin", "argmax"))
    with pytest.warns(UserWarning, match="may not be as it was"):
        pipeline.load(tmp_path / "out", user_script=script)
    script.write_text("raise SystemExit")
    with pytest.raises(
        PipelineError, match=r"'flipped', 'least_likely' of .*script.py.*user_script"
    ):
        pipeline.load(tmp_path / "out")


def test_a_shipped_recipes_hooks_need_no_script(small, tmp_path):
    hooks = {"pre_process": "imagenet_pre_process", "post_process": "imagenet_post_process"}
    report = small.run(hooks, user_script=str(shipped_scripts()["imagenet.py"]))
    assert answers(pipeline.load(tmp_path / "out"), small) == recorded(report)


def test_the_datas_class_names_serve_a_model_without_any(small, tmp_path):
    for folder in list(small.images.glob("*/*")):
        folder.rename(folder.with_name(f"kind {folder.name}"))
    small.run({"labels": "index"})
    (result,) = pipeline.load(tmp_path / "out").predict([picture(0)])
    assert {item["label"] for item in result} == {f"kind {i}" for i in range(CLASSES)}


@pytest.mark.filterwarnings("ignore:.*Only 3 of its tokens")
def test_texts_are_cut_as_they_were_and_hooks_get_their_column(small):
    rows = [{"review": text, "label": index % 2} for index, text in enumerate(TEXTS)]
    _, out = text_run(small, small.text_model(), rows, data={"max_length": 4})
    with pytest.warns(UserWarning, match="Inputs 1, 3: Only 4 of its tokens"):
        whole, cut, named = pipeline.load(out).predict(
            [TEXTS[3], "very very", {"review": TEXTS[3]}]
        )
    assert whole == cut == named and {item["label"] for item in cut} == {"no", "yes"}
    script = """
        @Registry.register_pre_process
        def first_word(rows, processor):
            return [(dict(processor(r["review"].split()[0])), r["label"]) for r in rows]
    """
    text_run(small, small.text_model(), rows, data={"pre_process": "first_word"}, script=script)
    model = pipeline.load(out, user_script=small.folder / "script.py")
    assert model.predict(["good day"]) == model.predict(["good night"]) != model.predict(["bad"])


def test_entities(small):
    folder = table_model(
        small,
        9 * np.eye(3)[[0, 0, 0, 0, 0, 1, 0, 2, 0, 0]],
        "y = Gather(table, input_ids)",
        "float[n, s, 3] y",
    )
    (folder / "config.json").write_text(json.dumps({"id2label": {0: "O", 1: "B-X", 2: "I-X"}}))
    _, out = text_run(small, folder, [{"text": x} for x in TEXTS], task="token-classification")
    ((one, two), none) = pipeline.load(out).predict(["very Good  day, night good", "bad"])
    assert (one["label"], one["text"], one["start"], one["end"]) == ("X", "Good  day", 5, 14)
    assert (two["text"], none) == ("good", []) and two["score"] > 0.99


def test_an_answer_comes_from_the_best_window(small, cli):
    body = "start = Gather(table, input_ids)  end = Gather(table, input_ids)"
    folder = table_model(small, np.eye(10)[5], body, "float[n, s] start, float[n, s] end")
    rows = [{"question": "day", "context": text, "answers": "good"} for text in TEXTS]
    _, out = text_run(small, folder, rows, task="question-answering", data={"max_length": 12})
    context = "night " * 30 + "Good day"
    expected = {"answer": "Good", "score": 2.0, "start": 180, "end": 184}
    assert pipeline.load(out).predict([("day", context)]) == [expected]
    assert json.loads(cli("predict", out, "day", context, "--json")[1]) == [expected]
    with pytest.raises(PipelineError, match="expected a pair"):
        pipeline.load(out).predict([context])


def test_hidden_words(small):
    table = normal(10, 10)
    folder = table_model(small, table, "y = Gather(table, input_ids)", "float[n, s, 10] y")
    _, out = text_run(small, folder, [{"text": text} for text in TEXTS], task="fill-mask")
    one, two = pipeline.load(out).predict(["good [MASK]", "[MASK] very [MASK]"])
    best = {"label": WORDS[table[4].argmax()], "score": pytest.approx(softmax(table[4]).max())}
    assert one[0] == best and two == [one, one]
    with pytest.raises(PipelineError, match=r"with \[MASK\] in it"):
        pipeline.load(out).predict(["good day"])


def test_a_vector_is_the_mean_of_the_tokens(small):
    table = normal(10, 8)
    folder = table_model(small, table, "y = Gather(table, input_ids)", "float[n, s, 8] y")
    _, out = text_run(small, folder, [{"text": text} for text in TEXTS], task="embeddings")
    (vector,) = pipeline.load(out).predict(["good day"])
    np.testing.assert_allclose(vector, table[[2, 5, 7, 3]].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_each_of_several_labels_has_its_own_chance(tmp_path, last):
    model = Judged(tmp_path, "float[n, 4] y", f"z = MatMul(x, four)  y = {last}(z)")
    model.run(task="multi-label", size=20)
    # Logits that could pass for chances.
    x = np.linalg.pinv(WEIGHTS["four"]).T @ [0.2, 0.4, 0.6, 0.8]
    (result,) = pipeline.load(tmp_path / "out").predict([x])
    assert [item["label"] for item in result] == ["3", "2", "1", "0"]
    assert [item["score"] for item in result] == pytest.approx(expit([0.8, 0.6, 0.4, 0.2]), 0.05)


def test_a_number_and_plain_tensors(tmp_path):
    Judged(tmp_path, "float[n, 1] y", "y = MatMul(x, one)").run(size=20)
    numbers = pipeline.load(tmp_path / "out").predict([INPUTS[0].tolist(), {"x": INPUTS[1]}])
    assert numbers == pytest.approx((INPUTS[:2] @ WEIGHTS["one"]).ravel(), abs=0.1)
    assert type(numbers[0]) is float
    outputs = "float[n, 4] y, float[n, 1] z"
    Judged(tmp_path, outputs, "y = MatMul(x, four)  z = MatMul(x, one)").run(size=20)
    (both,) = pipeline.load(tmp_path / "out").predict(INPUTS[:1])
    assert {name: array.shape for name, array in both.items()} == {"y": (4,), "z": (1,)}


def test_the_command_shows_text_as_text(small, tmp_path, cli):
    names = {index: f"[red]\x1b[2J{index}" for index in range(CLASSES)}
    (small.model / "config.json").write_text(json.dumps({"id2label": names}))
    small.run({"labels": "index"})
    code, out, _ = cli("predict", tmp_path / "out", small.path(0), small.path(1))
    assert code == 0 and out.count("[red]") == 10 and "\x1b" not in out
    code, out, err = cli("predict", tmp_path / "out", "nothing.png", "--json")
    assert (code, out) == (2, "") and "nothing.png" in err


@pytest.mark.parametrize("name", ["resnet50", "inception_v3", "swin_t", "efficientnet_b3"])
def test_torchvisions_preprocessing_survives_being_saved(name):
    from torchvision.models import get_model_weights

    from pipeline.models.images import timm_processor, torchvision_config

    preset = get_model_weights(name).DEFAULT.transforms()
    saved = json.loads(json.dumps(torchvision_config(preset, 0)))
    image = picture(0).resize((333, 401))
    np.testing.assert_array_equal(timm_processor(saved)(image), preset(image))
