"""``predict`` gives the right result, or says why it cannot."""

import json

import numpy as np
import pytest
import torch

import pipeline
from pipeline import PipelineError
from tests import speech
from tests.judging import INPUTS, Judged
from tests.serve.test_predict import TEXTS, table_model, text_run
from tests.small import WORDS, Small, picture

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PER_TOKEN = "y = Gather(table, input_ids)"


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


def test_an_integer_image_is_a_picture(small):
    small.run()
    model, pixels = pipeline.load(small.folder / "out"), np.array(picture(0))
    planes = np.moveaxis(pixels, -1, 0)
    forms = [pixels, planes, planes[None], torch.tensor(planes), pixels.tolist()]
    forms += [pixels.astype(np.uint16) * 257, {"pixel_values": planes}, {"image": pixels}]
    assert model.predict(forms) == model.predict([picture(0)]) * len(forms)
    with pytest.raises(PipelineError, match="black and white"):
        model.predict([pixels.astype(int) - 300])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Read the total."}, "prompt: only a text can have one"),
        ({"labels": ["cat"]}, "'labels': only a model of two towers"),
        ({"lables": ["cat"]}, "no option 'lables'. Did you mean 'labels'"),
    ],
)
def test_an_option_that_the_model_would_ignore_is_refused(options, message, small):
    small.run()
    with pytest.raises(PipelineError, match=message):
        pipeline.load(small.folder / "out").predict([picture(0)], **options)


def test_a_model_without_a_processor_asks_for_arrays(small):
    (small.model / "preprocessor_config.json").unlink()
    pixels = np.stack([np.moveaxis(np.array(picture(seed)), -1, 0) for seed in range(20)])
    np.savez(small.folder / "rows.npz", pixel_values=pixels / 255)
    small.run({"source": str(small.folder / "rows.npz")}, task="image-classification")
    with pytest.raises(PipelineError, match="Pass an array that is prepared in the same way"):
        pipeline.load(small.folder / "out").predict([picture(0)])


def test_integers_stay_as_they_are_for_a_model_that_was_judged_on_such_values(small):
    pixels = np.stack([np.moveaxis(np.array(picture(seed)), -1, 0) for seed in range(20)])
    np.savez(small.folder / "rows.npz", pixel_values=pixels)
    report = small.run({"source": str(small.folder / "rows.npz")})
    assert any("Check the normalization" in warning for warning in report.warnings)
    model = pipeline.load(small.folder / "out")
    np.testing.assert_array_equal(*model.predict([pixels[0], pixels[0].astype(np.float32)]))


def test_an_integer_sound_is_scaled_and_a_bare_wave_is_normalized(tmp_path):
    speech.run(tmp_path, speech.listener(tmp_path / "m"), speech.record(tmp_path / "a", range(8)))
    wave = speech.spoken("BAD CAB")
    whole = (wave * 2**15).astype(np.int16)
    forms = [{"array": whole, "sampling_rate": speech.RATE}, whole, wave / 50]
    assert pipeline.load(tmp_path / "out").predict(forms) == ["BAD CAB"] * 3


@pytest.mark.parametrize("max_length", [None, 16])
def test_every_entity_of_a_long_text_is_found(small, max_length):
    table = np.tile([5, 0, 0], (len(WORDS), 1))
    table[[WORDS.index("good"), WORDS.index("day")]] = [[0, 5, 0], [0, 0, 5]]
    folder = table_model(small, table, PER_TOKEN, "float[n, s, 3] y")
    (folder / "config.json").write_text(json.dumps({"id2label": {0: "O", 1: "B-X", 2: "I-X"}}))
    rows, data = [{"text": text} for text in TEXTS], {"max_length": max_length}
    _, out = text_run(small, folder, rows, task="token-classification", data=data)
    text = "very bad good day day night bad " * 400
    (found,) = pipeline.load(out).predict([text])
    assert [(x["text"], x["start"]) for x in found] == [
        ("good day day", 9 + 32 * number) for number in range(400)
    ]


def test_every_mask_of_a_long_text_is_filled(small):
    folder = table_model(small, np.eye(len(WORDS)), PER_TOKEN, f"float[n, s, {len(WORDS)}] y")
    rows, data = [{"text": text} for text in TEXTS], {"max_length": 16}
    _, out = text_run(small, folder, rows, task="fill-mask", data=data)
    (guesses,) = pipeline.load(out).predict(["very good [MASK] day night " * 20])
    assert [ranked[0]["label"] for ranked in guesses] == ["[MASK]"] * 20


def test_a_text_that_is_cut_is_named(small):
    rows = [{"text": text} for text in TEXTS]
    model = pipeline.load(text_run(small, small.text_model(), rows, data={"max_length": 6})[1])
    assert model.predict(["very very bad day"])
    with pytest.warns(UserWarning, match="Input 2: Only 6 of its tokens were read"):
        model.predict(["good", "very very very bad day"])


def test_values_outside_what_was_judged_are_named(tmp_path):
    Judged(tmp_path, "float[n, 4] y", "y = MatMul(x, four)").run(
        rows=INPUTS[:600], passes=["quantize"]
    )
    model = pipeline.load(tmp_path / "out")
    assert len(model.predict(list(INPUTS[600:]))) == 100
    for factor in (3, 0.01):
        with pytest.warns(UserWarning, match="outside what the model was judged on"):
            model.predict([factor * INPUTS[600]])


def test_an_encoder_reads_as_many_tokens_as_it_has_positions_for(small):
    folder = small.text_model()
    (folder / "config.json").write_text(
        json.dumps({"id2label": {0: "no", 1: "yes"}, "max_position_embeddings": 1024})
    )
    model = pipeline.load(text_run(small, folder, [{"text": text} for text in TEXTS])[1])
    assert model.predict(["good " * 1022])
    with pytest.warns(UserWarning, match="Only 1024 of its tokens"):
        model.predict(["good " * 1100])


def test_a_text_that_a_hook_cuts_is_named(small):
    script = """
        @Registry.register_pre_process
        def short(rows, processor):
            return ((processor(row["text"], truncation=True, max_length=6), None) for row in rows)
    """
    rows, data = [{"text": text} for text in TEXTS], {"pre_process": "short"}
    _, out = text_run(small, small.text_model(), rows, data=data, script=script)
    model = pipeline.load(out, user_script=small.folder / "script.py")
    assert model.predict(["very very bad day"])
    with pytest.warns(UserWarning, match="Only 6 of its tokens"):
        model.predict(["very " * 9])


def test_a_hook_that_adds_a_prefix_is_seen_to_cut_and_takes_no_prompt(small):
    script = """
        @Registry.register_pre_process
        def short(rows, processor):
            texts = ("day " + row["text"] for row in rows)
            return ((processor(text, truncation=True, max_length=8), None) for text in texts)
    """
    rows, data = [{"text": text} for text in TEXTS], {"pre_process": "short"}
    _, out = text_run(small, small.text_model(), rows, data=data, script=script)
    model = pipeline.load(out, user_script=small.folder / "script.py")
    with pytest.warns(UserWarning, match="Input 2: Only 8 of its tokens"):
        model.predict(["very bad", "very " * 9])
    with pytest.raises(PipelineError, match="prompt: hook 'short'"):
        model.predict(["good"], prompt="query")


def test_a_pair_is_read_whole_and_in_order_whatever_the_recipe_named(small):
    rows = [{"text": text, "reply": "day"} for text in TEXTS]
    for columns in (["text"], ["reply", "text"]):
        data = {"text_columns": columns}
        model = pipeline.load(text_run(small, small.text_model(), rows, data=data)[1])
        with_day, with_night = model.predict([("good", "day"), ("good", "night")])
        assert not np.array_equal(with_day, with_night)
    with pytest.raises(PipelineError, match="no column 'reply'"):
        model.predict([{"repl": "a good day", "ask": "a bad night"}])


def test_a_lone_image_array_is_not_a_list_of_its_rows(small):
    small.run()
    model, pixels = pipeline.load(small.folder / "out"), np.array(picture(0))
    for lone in (pixels, pixels[..., 0], np.moveaxis(pixels, -1, 0)):
        with pytest.raises(PipelineError, match="takes a list"):
            model.predict(lone)
    assert model.predict(pixels[None]) == model.predict([pixels])


def test_an_output_of_text_stays_text(tmp_path):
    body = """y = MatMul(x, four)  best = ArgMax<axis=1, keepdims=0>(y)
        names = Constant<value_strings=["a", "b", "c", "d"]>()  name = Gather(names, best)"""
    Judged(tmp_path, "float[n, 4] y, string[n] name", body).run(size=20)
    for result in pipeline.load(tmp_path / "out").predict(INPUTS[:5]):
        assert result["name"] == "abcd"[result["y"].argmax()]
