"""No secret, home path or terminal escape in any output file, or on the terminal."""

import json
import re
from pathlib import Path

import onnx
import pytest

import pipeline
from pipeline.core.redaction import clean_recipe, note_secrets, with_home, without_quoted_texts
from pipeline.hooks.hook import Hook
from pipeline.passes.custom import HookPass
from pipeline.recipe.load import stored_recipe
from pipeline.report.folder import _copy_of, read_report
from pipeline.verdict.advice import _as_json
from pipeline_runtime.redaction import LEFT_OUT, clean
from tests.graphs import graph
from tests.small import CLASSES, Small

SCRIPT = """
@Registry.register_pass
def stamp(model, notes, fail=False, **options):
    assert open(notes).read() == "notes"
    if fail:
        raise ValueError(f"refused {options} \\x1b[2J")
"""
OPTIONS = {
    "url": "https://me:hunter2@example.com/a.bin?sig=s1gned#fr4gment",
    "deep": [{"apiKey": "pl4in-value", "note": "hf_" + "aB3" * 11}],
}
UNFIT = re.compile("hunter2|s1gned|fr4gment|pl4in|aB3aB3|alice|[\x1b\x9b\u202e]|\\\\u001b")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("get https://u:p@h/a?x=1#y: 403", "get https://*@h/a?*: 403"),
        ("'s3://u:p/q@h/a#y', and", "'s3://*@h/a#*', and"),
        ("http://h:80/a@b or hf://datasets/a/b@main?", None),
        ("Bearer abc123def456 for the bearer instrument", "Bearer * for the bearer instrument"),
        ("ghp_" + "a1" * 18 + " AKIA" + "A1" * 8, "* *"),
        ("sk-learn-churn-model-2024-06/pypi-downloads-by-month-2024 score_key=logits", None),
        ("sk-proj-a_" + "aB3" * 8 + "-x pypi-" + "aB3" * 8, "* *"),
        ("Server=x;Password=abc;max_tokens=5", "Server=x;Password=*;max_tokens=5"),
        ("/home/alice, file:///home/alice/a.", "~, file://~/a."),
        ("/home/alice2/a /home/alice.old /mnt/home/alice", None),
        ("a\x1b[0m\r\x9b\u202eb\n", "a\\x1b[0m\\r\\x9b\\u202eb\n"),
    ],
)
def test_texts(monkeypatch, text, shown):
    monkeypatch.setenv("HOME", "/home/alice")
    assert clean(text) == clean(clean(text)) == (shown or text).replace("*", LEFT_OUT)


def test_options_by_their_names():
    secret = "token hf_token key api_key X-Api-Key accessToken db_password auth credentials secret"
    innocent = "tokens max_tokens key_map tokenizer mask_token author keys label_key password_file"
    options = dict.fromkeys(f"{secret} {innocent}".split(), "v4lue-Xy")
    shown = clean_recipe({"metrics": [options]})["metrics"][0]
    assert [name for name in shown if shown[name] == LEFT_OUT] == secret.split()
    names = {
        "data": {"label_map": {"token": "secret"}, "made_up": {"key": [1024], "token": [1024]}},
        "weights": {"key_map": {"key": "k_proj"}},
        "passes": [{"quantize": {"activations": {"self.key": "float"}}}, {"auth": {"a": "b"}}],
        "metrics": [{"use_auth": True, "token": None}],
    }
    assert clean_recipe(names) == names


def test_the_value_decides_where_the_name_is_doubtful():
    plain = {"score_key": "logits", "blank_token": "<pad>", "key": "text_2", "a_token": 50256}
    secret = {"token": "logits", "my_api_key": "logits", "db_password": "a", "a_key": "x7Gq92LmPz"}
    shown = clean_recipe({"data": {"pre_process": plain | secret}})["data"]["pre_process"]
    assert shown == plain | dict.fromkeys(secret, LEFT_OUT)


def test_a_plain_word_is_not_looked_for_elsewhere():
    note_secrets({"metrics": [{"pooling_token": "export", "password": "quantize"}]}, "recipe")
    assert clean("export, quantize") == "export, quantize"


def test_only_a_path_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    assert with_home({"sep": "~/", "file": "~/a"}) == {"sep": "~/", "file": "/home/alice/a"}


def test_only_the_paths_in_a_config_are_shortened(tmp_path):
    file, labels = tmp_path / "config.json", {"id2label": {"0": "/home/kitchen/pans"}}
    file.write_text(json.dumps(labels))
    assert _copy_of(file) == file
    file.write_text(json.dumps(labels | {"a": {"vocab_file": "/home/bob/v"}}))
    assert _copy_of(file) == json.dumps(labels | {"a": {"vocab_file": "~/v"}})


@pytest.fixture
def small(tmp_path, monkeypatch):
    home = tmp_path / "alice"
    (home / "project").mkdir(parents=True)
    (home / "notes").write_text("notes")
    monkeypatch.setenv("HOME", str(home))
    small = Small(home / "project")
    text = f"""g (float[n, 3, 4, 4] pixel_values) => (float[n, {CLASSES}] y) {{
        flat = Flatten(pixel_values)  a = MatMul(flat, v)  y = MatMul(a, w)
    }}"""
    model = graph(text, v=(48, 32), w=(32, CLASSES))
    model.graph.node[1].name = "layer\x9b\u202e"
    onnx.save(model, small.model / "model.onnx")
    names = {index: f"class\x1b[31m\u202e{index}" for index in range(CLASSES)}
    config = {"_name_or_path": str(small.model), "id2label": names}
    (small.model / "config.json").write_text(json.dumps(config))
    return small


def recipe_of(small, *passes, fail=False, **sections):
    stamp = {"notes": str(small.folder.parent / "notes"), "fail": fail, **OPTIONS}
    return small.recipe(script=SCRIPT, passes=["export", {"stamp": stamp}, *passes], **sections)


def saved(small, recipe):
    (small.folder / "recipe.json").write_text(json.dumps(recipe))
    return small.folder / "recipe.json"


def unfit(*folders):
    files = (f for folder in folders for f in folder.rglob("*") if f.suffix not in ("", ".onnx"))
    return {f.name: UNFIT.findall(f.read_text()) for f in files if UNFIT.search(f.read_text())}


def test_every_file_and_the_terminal(small, cli):
    tune, report = {"samples": 4, "minutes": 0.001}, {"diagnose": "always"}
    recipe = recipe_of(small, "quantize", tune=tune, report=report, build_for=["cuda"])
    out, posted = small.folder / "out", small.folder / "posted"
    flags = "--json", "--markdown", posted / "a.md", "--junit", posted / "a.xml"
    _, printed, said = cli("run", saved(small, recipe), *flags)
    assert json.loads(printed) == read_report(out).model_dump(mode="json")
    assert "class\\x1b[31m\\u202e0" in read_report(out).samples.class_names.values()
    compared = cli("compare", out, out, "--output", posted / "comparison")
    assert not UNFIT.findall(f"{printed} {said} {compared[1]} {compared[2]}")
    # The model's class names are its own, and JSON keeps them from the terminal.
    assert unfit(out, posted) == {"config.json": ["\\u001b"] * CLASSES}
    assert json.loads((out / "config.json").read_text())["_name_or_path"] == "~/project/model"
    copied = "preprocessor_config.json"
    assert (out / copied).read_bytes() == (small.model / copied).read_bytes()

    gaps = r"passes.1.stamp.url', 'passes.1.stamp.deep.0.apiKey', 'passes.1.stamp.deep.0.note'"
    with pytest.raises(pipeline.PipelineError, match=f"a secret was left out of '{gaps}"):
        pipeline.run(out / "tuned.json")
    filled = {f"passes.stamp.{name}": value for name, value in OPTIONS.items()}
    again = pipeline.run(out / "tuned.json", overrides=filled, cache=small.folder / "new")
    assert again.provenance.model == read_report(out).provenance.model


def test_errors_and_tracebacks(small, cli):
    recipe = recipe_of(small, fail=True)
    code, printed, said = cli("run", saved(small, recipe), "--verbose")
    assert code == 2
    assert "Traceback" in said
    assert "~/project/script.py:" in said
    assert not UNFIT.findall(printed + said)
    with pytest.raises(pipeline.PipelineError) as caught:
        pipeline.run(recipe)
    assert not UNFIT.findall(str(caught.value))


def test_a_short_password_that_a_library_repeats():
    note_secrets({"weights": "https://me:pw12@example.com/a"}, "recipe")
    assert clean("nonnumeric port: 'pw12@host'") == f"nonnumeric port: '{LEFT_OUT}@host'"


def test_the_advice_to_paste():
    advice = _as_json([HookPass(hook=Hook("stamp", print, OPTIONS))])
    assert not UNFIT.findall(advice)
    assert json.loads(f"{{{advice}}}")["passes"][0]["stamp"]["deep"][0]["apiKey"] == LEFT_OUT


def test_the_returned_paths_can_be_opened(small, tmp_path, monkeypatch):
    for folder in (tmp_path, small.folder):
        monkeypatch.chdir(folder)
        report = pipeline.run(recipe_of(small))
        assert (Path(report.recipe["output"]) / "model.onnx").is_file()
        assert Path(report.model).is_file()
        assert unfit(small.folder / "out").keys() == {"config.json"}
    written = read_report(small.folder / "out")
    assert (written.model[:2], written.data.source[:2]) == ("./", "~/")
    assert report.stages == written.stages
    assert report.recipe["passes"][1]["stamp"]["deep"][0]["apiKey"] == LEFT_OUT
    monkeypatch.chdir(tmp_path)
    paths = report.model, report.recipe["output"], report.recipe["data"]["source"]
    assert all(Path(path).exists() for path in (*paths, report.data.source))
    stored_recipe(report.recipe, {})


def test_an_old_baseline_that_holds_it_all(small, tmp_path):
    recipe = recipe_of(small)
    old = pipeline.run(recipe).model_dump(mode="json")
    old["recipe"]["passes"][1] = recipe["passes"][1]
    old["samples"]["class_names"]["0"] = "class\x1b[31m\u202e0"
    home = str(small.folder.parent)
    for old_home in (home, "/Users/alice"):
        (tmp_path / "old.json").write_text(json.dumps(old).replace(home, old_home))
        comparison = pipeline.run(recipe, baseline=tmp_path / "old.json").baseline
        assert (comparison.verdict, comparison.changes) == ("pass", [])
    report = small.run()
    comparison = pipeline.compare(tmp_path / "old.json", report, output=tmp_path / "pages")
    assert any("example.com/a.bin" in change.text for change in comparison.changes)
    assert not unfit(tmp_path / "pages")


def test_an_error_loses_its_samples_and_keeps_its_names():
    message = "hook 'f' got ['Anna', 'is', 'ill'] in 'x' (sample 3, 'Anna', from 'She is ill"
    assert without_quoted_texts(message) == "hook 'f' got […] in 'x' (sample 3, '…', from '…'"
