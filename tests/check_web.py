"""Models in Chromium, on onnxruntime-web and transformers.js: ``make check-web``.

MiniLM is downloaded, which ``HUB`` allows. Everything that the page loads is served from here.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from pipeline.sessions import session_for
from tests import translators
from tests.generating import Generating
from tests.graphs import snr_db
from tests.kinds import KINDS, build, feed_for, graphs_of
from tests.reading import Reading
from tests.tasks.test_whisper import WAVES
from tests.translators import LANGUAGES, Translator
from tests.whisper import Whisper

ORIGIN = "http://localhost"
TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}
RUN_GRAPH = """async ([path, feed]) => {
    const ort = await import("/modules/onnxruntime-web/dist/ort.wasm.min.mjs");
    const session = await ort.InferenceSession.create(path), inputs = {};
    for (const [name, [type, data, dims]] of Object.entries(feed))
        inputs[name] = new ort.Tensor(type, type == "int64" ? data.map(BigInt) : data, dims);
    return Array.from((await session.run(inputs))[session.outputNames[0]].data);
}"""
RUN_PIPELINE = """async ([task, name, input, options]) => {
    const library = "/modules/@huggingface/transformers/dist/transformers.js";
    const { pipeline, env } = await import(library);
    Object.assign(env, { allowRemoteModels: false, useBrowserCache: false });
    Object.assign(env, { allowLocalModels: true, localModelPath: "/files/" });
    const wasm = "/modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify";
    env.backends.onnx.wasm.wasmPaths = { mjs: `${wasm}.mjs`, wasm: `${wasm}.wasm` };
    input = input.wave ? Float32Array.from(input.wave) : input;
    const result = await (await pipeline(task, name))(input, options);
    return result.tolist ? result.tolist() : result;
}"""
TEXTS = ["A man is playing a guitar.", "Rain is expected along the coast on Tuesday night.", "No."]
ENCODE = f"""
import json, re, sys
card = open("README.md").read()
exec(re.search(r"With sentence-transformers.*?```python(.*?)```", card, re.S)[1])
json.dump(model.encode({TEXTS}).tolist(), open(sys.argv[1], "w"))
"""


@pytest.fixture
def page(tmp_path):
    roots = {"modules": Path(os.environ["NODE_MODULES"]), "files": tmp_path}

    def serve(route):
        root, _, name = route.request.url.removeprefix(f"{ORIGIN}/").partition("/")
        if root in roots and (file := roots[root] / name).is_file():
            route.fulfill(path=file, content_type=TYPES.get(file.suffix))
        else:
            route.fulfill(status=404 if root else 200, body="", content_type="text/html")

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.route("**/*", serve)
        page.goto(f"{ORIGIN}/")
        yield page
        browser.close()


@pytest.mark.parametrize("kind", KINDS)
def test_onnxruntime_web_gives_what_the_cpu_provider_does(page, kind, run, tmp_path, cli):
    report = build(kind, tmp_path, run, ["web"])
    for _, path in graphs_of(report, tmp_path):
        feed = feed_for(path)
        expected = next(iter(session_for(path).run(feed).values()))
        sent = {name: (x.dtype.name, x.ravel().tolist(), x.shape) for name, x in feed.items()}
        found = page.evaluate(RUN_GRAPH, [f"/files/{path.relative_to(tmp_path)}", sent])
        assert snr_db(expected.ravel(), np.array(found) + 1e-9) > 25, path

    if kind == "bert":
        text = "a good river rests far off"
        # Without these, the tokenizer is made from vocab.txt.
        words = json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["vocab"]
        (tmp_path / "out/vocab.txt").write_text("\n".join(words))
        listed = (file := tmp_path / "out/report.json").read_text()
        file.write_text(listed.replace('"tokenizer.json"', '"vocab.txt"'))
        (tmp_path / "out/tokenizer.json").unlink()
        found, expected = in_both(page, cli, text, text, "--provider", "cpu")
        # A class without a name goes by its number here.
        assert found["label"] == f"LABEL_{expected[0]['label']}"
        assert found["score"] == pytest.approx(expected[0]["score"], abs=0.01)
    elif report.signature.generation and kind != "whisper":
        for provider in ("cpu", "web"):
            text = "ccc7 ccc8 ccc9"
            found, expected = in_both(page, cli, text, text, "--provider", provider)
            assert found["generated_text"].removeprefix(text * (expected[0] == " ")) == expected


def in_both(page, cli, sample, given, *flags):
    """Package the folder, and return the results of transformers.js and of ``predict``."""
    name = "".join(["hub", *flags[1:]])
    assert cli("package", "out", "--output", name, "--allow-failed", *flags)[0] == 0
    card = re.search(r'await pipeline\("(.*?)"', Path(name, "README.md").read_text())
    options = {"max_new_tokens": 12, "do_sample": False}
    found = page.evaluate(RUN_PIPELINE, [card[1], name, given, options])
    (expected,) = json.loads(cli("predict", name, sample, "--json")[1])
    return found[0] if isinstance(found, list) else found, expected


def test_a_package_with_a_template_file_chats(page, cli, tmp_path):
    model = Generating(tmp_path, "llama")
    template = "{% for m in messages %}{{ m.content }} {% endfor %}{{ bos_token }} eee1 eee2"
    (tmp_path / "model/chat_template.jinja").write_text(template)
    model.run()
    found, expected = in_both(page, cli, "aaa1", [{"role": "user", "content": "aaa1"}])
    assert found["generated_text"][-1]["content"].split() == expected.split()
    assert expected.startswith("eee3")


@pytest.mark.parametrize("kind", LANGUAGES)
def test_a_translators_package_translates(page, cli, tmp_path, kind):
    """Marian and M2M100 are saved without a tokenizer.json."""
    Translator(tmp_path, kind).run(passes=["optimize"])
    found, expected = in_both(page, cli, translators.TEXTS[0], translators.TEXTS[0])
    assert found["generated_text"] == expected != ""


def test_whispers_package_transcribes(page, cli, tmp_path):
    (model := Whisper(tmp_path)).run(language="de", max_new_tokens=12)
    clip, wave = model.clip("speech", WAVES[0]), {"wave": WAVES[0].tolist()}
    found, expected = in_both(page, cli, clip, wave)
    assert found["text"].strip() == expected != ""


def test_trocrs_package_reads(page, cli, tmp_path):
    Reading(tmp_path, steps=120).run(passes=["optimize", "quantize"])
    image = "data/validation/18.png"
    found, expected = in_both(page, cli, image, f"{ORIGIN}/files/{image}")
    assert found["generated_text"] == expected != ""


def test_minilms_package_gives_the_originals_embeddings(page, tmp_path):
    name, env = "sentence-transformers/all-MiniLM-L6-v2", {**os.environ}
    env["HF_ENDPOINT"] = os.environ["HUB"]

    def python(*words, program=sys.executable, cwd=tmp_path):
        subprocess.run([program, *words], cwd=cwd, env=env, check=True)

    # The manual's own headings and lines are the calibration text.
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    lines = re.findall(r"^(?:#+ )?([A-Z].*)", "".join(map(Path.read_text, pages)), re.MULTILINE)
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in lines[:300]))
    recipe = {"model": name, "data": {"source": "texts.jsonl"}, "latency": {"runs": 3}}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    python("-m", "pipeline", "run", "recipe.json", "--output", "out", "--cache", "cache")
    python("-m", "pipeline", "package", "out", "--output", "hub")
    load = f"import sentence_transformers as st; model = st.SentenceTransformer({name!r})"
    python("-c", f"{load}; import numpy; numpy.save('expected.npy', model.encode({TEXTS}))")
    other = os.environ["OPTIMUM_PYTHON"]
    python("-c", ENCODE, tmp_path / "found.json", program=other, cwd=tmp_path / "hub")
    options = {"pooling": "mean", "normalize": True}
    in_browser = page.evaluate(RUN_PIPELINE, ["feature-extraction", "hub", TEXTS, options])
    for found in (json.loads((tmp_path / "found.json").read_text()), in_browser):
        cosines = (np.load(tmp_path / "expected.npy") * found).sum(axis=1)
        print(cosines)
        assert cosines.min() > 0.99
