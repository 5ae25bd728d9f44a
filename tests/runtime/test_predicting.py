"""``predict`` batches and uses threads, and no result shows it."""

import io
import json
import shutil
import threading
import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image, ImageSequence

import pipeline
from pipeline import PipelineError
from pipeline.tasks import TASKS
from pipeline_runtime import load
from pipeline_runtime.batching import first
from pipeline_runtime.predictors import predictor_of
from pipeline_runtime.sessions.session import Session
from tests.graphs import normal
from tests.judging import INPUTS, Judged
from tests.serve.test_predict import TEXTS, table_model, text_run
from tests.small import WORDS, Small, picture


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


@pytest.fixture
def calls(monkeypatch):
    """The shape of the first input in each call of a session."""
    seen, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, x: seen.append(first(x).shape) or run(self, x))
    return seen


def scores(results):
    return np.array(
        [[x["score"] for x in sorted(one, key=lambda x: x["label"])] for one in results]
    )


def embedder(small):
    """Its vector is a sum that ignores the mask, so padding would change it."""
    body = """a = Gather(table, input_ids)  one = Constant<value_ints=[1]>()
        y = ReduceSum<keepdims=0>(a, one)"""
    folder = table_model(small, normal(10, 8), body, "float[n, 8] y")
    return load(text_run(small, folder, [{"text": x} for x in TEXTS], task="embeddings")[1])


def sentences(number):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS[5:], random.integers(1, 6))) for _ in range(number)]


def test_texts_of_one_length_share_a_call_and_keep_their_order(small, calls):
    model, texts = embedder(small), sentences(100)
    alone = [model.predict([text])[0] for text in texts]
    calls.clear()
    np.testing.assert_allclose(model.predict(iter(texts)), alone, atol=1e-6)
    assert sorted(length for _, length in calls) == [3, 4, 5, 6, 7]
    calls.clear()
    np.testing.assert_allclose(model.predict(texts, batch_size=4), alone, atol=1e-6)
    assert max(size for size, _ in calls) == 4
    with pytest.raises(PipelineError, match="batch_size"):
        model.predict(texts, batch_size=0)


@pytest.mark.parametrize("task", ["embeddings", "token-classification"])
def test_lengths_are_padded_where_that_changes_nothing(small, calls, task):
    folder = table_model(small, normal(10, 8), "y = Gather(table, input_ids)", "float[n, s, 8] y")
    model = load(text_run(small, folder, [{"text": x} for x in TEXTS], task=task)[1])
    ids = [np.arange(count) % 10 for count in (24, 202, 22, 23, 192)]
    texts = [{"input_ids": x, "attention_mask": np.ones_like(x)} for x in ids]
    alone = [model.predict([text])[0] for text in texts]
    calls.clear()
    for found, expected in zip(model.predict(texts), alone, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert calls == [(3, 24), (2, 202)]


@pytest.mark.parametrize(
    ("body", "can_batch"),
    [
        ("y = MatMul(x, four)", True),
        (
            "q,s,z = DynamicQuantizeLinear(x)  d = DequantizeLinear(q,s,z)  y = MatMul(d, four)",
            False,
        ),
        ("m = ReduceMax(x)  d = Sub(x, m)  y = MatMul(d, four)", False),
    ],
)
def test_a_model_that_mixes_its_samples_gets_one_at_a_time(tmp_path, calls, body, can_batch):
    Judged(tmp_path, "float[n, 4] y", body).run(size=20, task="regression")
    model = load(tmp_path / "out")
    alone = [model.predict([x])[0] for x in INPUTS[:10]]
    calls.clear()
    np.testing.assert_allclose(model.predict(INPUTS[:10], batch_size=10), alone, atol=1e-5)
    assert len(calls) == (1 if can_batch else 10)


def test_a_fixed_batch_is_filled(tmp_path, calls):
    Judged(tmp_path, "float[4, 4] y", "y = MatMul(x, four)", "float[4, 16] x").run(
        size=20, task="regression"
    )
    model = load(tmp_path / "out")
    alone = [model.predict([x])[0] for x in INPUTS[:10]]
    calls.clear()
    np.testing.assert_allclose(model.predict(INPUTS[:10]), alone, atol=1e-5)
    assert calls == [(4, 16)] * 3


def test_the_input_that_breaks_a_batch_is_named(small):
    model = embedder(small)
    rows = [{"input_ids": np.array([n]), "attention_mask": np.array([1])} for n in (1, 2, 99, 3)]
    with pytest.raises(PipelineError, match=r"the model failed.*\(input 3\)"):
        model.predict(rows)


def test_bytes_and_open_files_are_read_as_their_paths_are(small):
    small.run()
    model, paths = load(small.folder / "out"), [small.path(index) for index in range(12)]

    def opened():
        for path in paths:
            with path.open("rb") as file:
                yield file

    expected = scores(model.predict([path])[0] for path in paths)
    for inputs in (paths, opened(), (path.read_bytes() for path in paths)):
        np.testing.assert_allclose(scores(model.predict(inputs)), expected, atol=1e-6)
    for inputs, message in ((b"one image", "takes a list"), ([paths[0], b"?"], r"image.*input 2")):
        with pytest.raises(PipelineError, match=message):
            model.predict(inputs)


def test_a_text_may_come_in_a_file(small):
    model, file = embedder(small), small.folder / "text.txt"
    file.write_bytes("\ufeffgood day\r\n".encode())
    typed, *others = model.predict(["good day", file, file.read_bytes(), io.StringIO("good day\n")])
    np.testing.assert_array_equal(others, [typed] * 3)
    with pytest.raises(PipelineError, match="UTF-8"):
        model.predict(["good".encode("utf-16")])


def test_an_input_that_its_owner_reuses_is_read_in_time(small):
    small.run()
    model, frames, film = load(small.folder / "out"), [*map(picture, range(9))], io.BytesIO()
    frames[0].save(film, "TIFF", save_all=True, append_images=frames[1:])

    def from_one_buffer(buffer):
        for frame in frames:
            buffer[...] = frame
            yield buffer

    expected = scores(model.predict(frames))
    for inputs in (
        from_one_buffer(np.empty((4, 4, 3), np.uint8)),
        ImageSequence.Iterator(Image.open(film)),
    ):
        np.testing.assert_array_equal(scores(model.predict(inputs)), expected)


def test_an_endless_stream_takes_bounded_memory(small):
    small.run()
    model, large, taken = (
        load(small.folder / "out", threads=2),
        np.zeros((300, 300, 3), np.uint8),
        count(),
    )
    threads = threading.active_count()
    results = model.predict_each(large + next(taken) % 256 for _ in count())
    tracemalloc.start()
    deque(islice(results, 300), maxlen=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * large.nbytes and next(taken) < 600
    results.close()
    assert threading.active_count() == threads


def test_a_rare_length_does_not_hold_back_the_stream(small):
    taken = count()
    texts = ("good" if next(taken) else "good day" for _ in count())
    assert next(embedder(small).predict_each(texts)).shape == (8,) and next(taken) <= 2049


@pytest.mark.parametrize("data", [{}, {"pre_process": "own"}])
def test_threads_share_a_model(small, data):
    script = """
        @Registry.register_pre_process
        def own(rows, processor):
            return ((processor(row["text"], truncation=True), None) for row in rows)
    """
    _, out = text_run(
        small, small.text_model(), [{"text": x} for x in TEXTS], data=data, script=script
    )
    model, texts = load(out, user_script=small.folder / "script.py"), sentences(64)
    expected = model.predict(texts)
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(model.predict, [texts] * 8)] == [expected] * 8


@pytest.mark.parametrize(
    "rows", ['rows["image"]', '(r["image"] for r in rows.select(range(len(rows))))']
)
def test_a_hook_may_use_its_rows_as_a_dataset(small, rows):
    script = f"""
        @Registry.register_pre_process
        def own(rows, processor):
            return ((processor(image), None) for image in {rows})
    """
    small.run({"labels": "none"}, output=str(small.folder / "plain"))
    small.run({"pre_process": "own"}, script)
    model = load(small.folder / "out", user_script=small.folder / "script.py")
    plain = load(small.folder / "plain")
    np.testing.assert_array_equal(model.predict([picture(0)]), plain.predict([picture(0)]))


def test_the_command_takes_a_folder(small, cli):
    small.run()
    folder = shutil.copytree(small.images / "val", small.folder / "photos")
    (folder / "0/._0.png").write_bytes(b"a resource fork")
    (folder / "notes.txt").write_text("no picture")
    (folder / "1/1.png").rename(folder / "1/1.PNG")
    code, out, err = cli("predict", small.folder / "out", folder, "--json")
    found = json.loads(out)
    assert code == 0 and len(found) == 12 and "12 inputs" in err
    expected = load(small.folder / "out").predict([item["input"] for item in found])
    assert [item["result"] for item in found] == expected
    code, out, err = cli("predict", small.folder / "out", small.model)
    assert (code, out) == (2, "") and "holds no file" in err


def test_a_text_is_not_taken_for_the_folder_of_its_name(small, cli, monkeypatch):
    _, out = text_run(small, small.text_model(), [{"text": x} for x in TEXTS])
    (small.folder / "good").mkdir()
    (small.folder / "good/a.txt").write_text("bad night\n")
    monkeypatch.chdir(small.folder)
    word, file = (json.loads(cli("predict", out, x, "--json")[1])[0] for x in ("good", "good/"))
    assert [word, file["result"]] == pipeline.load(out).predict(["good", "bad night"])


@pytest.mark.parametrize("name", TASKS.built_in)
def test_a_task_is_judged_with_the_code_that_predicts_for_it(name):
    task, predictor = type(TASKS[name]), type(predictor_of(name))
    for method in ("keep", "result", "pre_process_input", "scored_outputs"):
        assert getattr(task, method) is getattr(predictor, method)
