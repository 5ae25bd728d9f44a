import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import pipeline
from pipeline import PipelineError
from pipeline.recipe.load import load_recipe
from pipeline.recipe.text import read_recipe_file
from pipeline.recipe.writing import as_yaml

ROOT = Path(__file__).parents[2]
MINIMAL = {"model": "vit-base", "data": {"source": "owner/name"}}
LIMIT = {"metric": "main", "min": 0.5}


def aliases(form):
    lines = (f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "\n".join(["a0: &a0 {x: 1}", *lines])


def test_defaults_fill_a_minimal_recipe():
    recipe = load_recipe(MINIMAL, {})
    assert [item.name for item in recipe.passes] == ["export", "optimize", "quantize"]
    assert (recipe.data.calibration.size, recipe.data.evaluation.size) == (128, 1000)
    assert (recipe.providers, recipe.goals.max_drop, recipe.data.fallback) == (("cpu",), 1, None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.json", b'{"model": "m.onnx", "data": {"source": "no"}, "goals": {"max_drop": 1e-1}}'),
        (
            "r.JSON",
            b'\xef\xbb\xbf{"model": "m.onnx",\r\n"data": {"source": "no"},'
            b'"goals": {"max_drop": 0.1}}',
        ),
        ("r.yml", b"model: m.onnx\ndata: {source: no}\ngoals: {max_drop: 1e-1}\nlatency:\n"),
        (
            "r.YAML",
            "model: m.onnx\r\ndata:\r\n  source: no\r\ngoals: {max_drop: .1}".encode("utf-16"),
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    recipe = load_recipe(tmp_path / name, {})
    assert recipe.model == str(tmp_path / "m.onnx")
    assert (recipe.data.source, recipe.goals.max_drop) == ("no", 0.1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.json", '{"model": "a",\n"model": "b"}', "'model' appears twice"),
        ("r.yaml", "model: a\nmodel: b", "'model' appears twice"),
        ("r.yaml", "a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}", "'y' appears twice: line 2"),
        ("r.json", '{"model": "a"\n"data": 1}', "line 2"),
        ("r.yaml", "model: a\n\tdata: 1", "line 2"),
        ("r.yaml", "", "must be a mapping"),
        ("r.yaml", "model: caf\xe9", "not UTF-8"),
        ("r.json", '{"model": "caf\xe9"}', "not UTF-8"),
        ("r.yaml", "model: !!python/object/apply:os.getcwd []", "constructor"),
        ("r.yaml", "model: ~nobody-at-all/m", "model: cannot use the path"),
        ("r.json", '{"model": "a\\u0000b"}', "model: cannot use the path"),
        pytest.param("r.json", " " * 2**21 + "{}", "at most 2 MiB", id="large"),
        pytest.param("r.json", "[" * 66 + "]" * 66, "64 levels", id="deep"),
        pytest.param("r.json", "[" * 10**5, "64 levels", id="endless JSON"),
        pytest.param("r.yaml", "- " * 10**5, "64 levels", id="endless YAML"),
        ("r.yaml", "a: &a [*a]", "64 levels"),
        pytest.param("r.yaml", aliases("[{}]"), "500,000 values", id="aliases"),
        pytest.param("r.yaml", aliases("{{<<: [{}]}}"), "500,000 values", id="merges"),
        pytest.param("r.yaml", f"a: [{'1,' * 900_000}]", "25,000 lines and commas", id="wide"),
        pytest.param("r.yaml", "- 1\n" * 450_000, "25,000 lines and commas", id="long"),
        ("r.yaml", "%YAML 1.3\n---\na: 1", "version"),
        ("r.toml", "", r"\.json, \.yaml or \.yml"),
    ],
)
def test_unreadable_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, "latin-1")
    with pytest.raises(PipelineError, match=message):
        load_recipe(tmp_path / name, {})


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("modle", "x", ["modle", "unknown field", "'model'"]),
        ("data.calibration.sise", 3, ["data.calibration.sise", "'size'"]),
        ("max_drop", 1, ["'goals.max_drop'"]),
        ("data.evaluation.size", 0, ["data.evaluation.size", "greater than or equal to 1"]),
        ("data.evaluation.size", True, ["data.evaluation.size", "integer"]),
        ("providers", ["cdua"], ["providers[0]", "'cuda'"]),
        ("providers", "cpu", ["providers", "a list"]),
        ("passes.quantize.mode", "statik", ["quantize.mode", "'static'"]),
        ("passes.quantize.mod", "static", ["quantize.mod", "'mode'"]),
        ("passes.quantise.mode", "static", ["'quantize'"]),
        ("passes", ["export", "quantise"], ["passes", "'quantize'"]),
        ("passes", ["optimize", "export"], ["'export' must come first"]),
        ("data.source", None, ["data.source is required"]),
        ("data.pre_process", "nothing", ["data.pre_process", "'nothing'"]),
        ("user_script", "missing.py", ["user_script", "missing.py"]),
        ("goals.limits", [{"metric": "mIOU", "min": 0}], ["goals.limits", "mean 'miou'"]),
        ("metrics", [len], ["metrics[0]", "@Registry.register_metric", "give its name"]),
        ("data.pre_process", len, ["data.pre_process", "@Registry.register_pre_process"]),
    ],
)
def test_a_mistake_gives_one_line_with_field_cause_and_nearest_name(key, value, words):
    with pytest.raises(PipelineError) as raised:
        pipeline.run(MINIMAL, overrides={key: value})
    assert "\n" not in str(raised.value)
    assert [word for word in words if word not in str(raised.value)] == []


def test_a_limit_on_a_hook_that_is_not_listed_is_refused(run):
    script = "Registry.register_metric('exact')(lambda predictions, labels: 1)"
    with pytest.raises(PipelineError, match="to measure the hook 'exact', list it in metrics"):
        run(script=script, goals={"limits": [{"metric": "exact", "min": 0.5}]})


def test_a_mistake_is_reported_before_any_heavy_library_loads():
    code = """
import sys, pipeline
try:
    pipeline.run("recipes/vit-base.json", overrides={"data.post_process": "imagenet_post_proces"})
except pipeline.PipelineError as error:
    print(error, {"torch", "transformers", "datasets", "onnx"} & set(sys.modules))"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.endswith("Did you mean 'imagenet_post_process'? set()\n")


def test_yaml_reads_as_it_was_meant(tmp_path):
    (tmp_path / "r.yaml").write_text("""
        model: vit-base
        data:
          source: a/b
          calibration: &both {size: 0100, split: train}
          evaluation: {<<: *both, split: no}
          pre_process: {name: hook, ratio: 4:3, many: 1_000, nothing: ~}
    """)
    data = load_recipe(tmp_path / "r.yaml", {}).data
    assert (data.evaluation.size, data.evaluation.split) == (100, "no")
    assert data.pre_process.arguments == {"ratio": "4:3", "many": 1000, "nothing": None}


def test_written_yaml_reads_back_and_dates_stay_text(tmp_path):
    texts = ["1e3", "010", "no", "True", "~", "", "=", "<<", "a: b #c", " é\n\x1b", "a  b " * 40]
    recipe = {"z": texts, "a": {0: None, "1": 1e-7}}
    (tmp_path / "r.yaml").write_text(as_yaml(recipe, ["a\nb"]) + "day: 2024-05-01", "utf-8")
    read = read_recipe_file(tmp_path / "r.yaml")
    assert [*read.items()] == [*recipe.items(), ("day", "2024-05-01")]


def test_paths_as_people_name_them(tmp_path, monkeypatch):
    folder = tmp_path / "mes modèles"
    (folder / "données d'été").mkdir(parents=True)
    (folder / "r é.yaml").write_text("model: ~/m.onnx\ndata: {source: données d'été}", "utf-8")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(ROOT)
    recipe = load_recipe("~/mes modèles/r é.yaml", {"cache": "~/c"})
    assert (recipe.model, recipe.cache) == (str(tmp_path / "m.onnx"), str(tmp_path / "c"))
    assert recipe.data.source == str(folder / "données d'été")
    assert recipe.output == str(ROOT / "outputs/r é")


def test_a_shipped_recipe_goes_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vit-base").mkdir()
    (tmp_path / "mine.yaml").touch()
    assert load_recipe("vit-base", {}) == load_recipe(ROOT / "recipes/vit-base.json", {})
    for name, advice in (("vit_base", "'vit-base'"), ("mine", "'mine.yaml'"), (".", "init")):
        with pytest.raises(PipelineError, match=advice):
            load_recipe(name, {})


def test_no_wrong_value_anywhere_gives_a_traceback():
    def fields(value, path=()):
        yield path
        items = enumerate(value) if isinstance(value, list) else ()
        for key, inner in value.items() if isinstance(value, dict) else items:
            yield from fields(inner, (*path, str(key)))

    extras = {"tune": {}, "weights": "w.pt", "metrics": ["m"], "goals.limits": [LIMIT]}
    whole = load_recipe(MINIMAL, extras).model_dump(mode="json")
    refused = 0
    for path in filter(None, fields(whole)):
        for wrong in (None, True, -1, 1e999, "", "no", [], [[]], [None], {1: 2}, {"x": {}}):
            try:
                load_recipe(whole, {".".join(path): wrong})
            except PipelineError as error:
                refused += 1
                assert "\n" not in str(error)
    assert refused > 700


def test_settings_reach_passes_and_hooks():
    source = {**MINIMAL, "data": {"source": "a/b", "pre_process": "hook"}}
    recipe = load_recipe(source, {"passes.2.quantize.mode": "static", "data.pre_process.seed": 7})
    assert recipe.passes[2].options.mode == "static"
    assert (recipe.data.pre_process.name, recipe.data.pre_process.arguments) == (
        "hook",
        {"seed": 7},
    )
    assert source["data"]["pre_process"] == "hook"


def test_paths_in_a_file_follow_the_file_and_flags_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(ROOT / "recipes/vit-base.json", {"cache": "c"}, data="./images")
    assert recipe.user_script == str(ROOT / "user_scripts/imagenet.py")
    assert (recipe.data.source, recipe.cache) == (str(tmp_path / "images"), str(tmp_path / "c"))
    assert recipe.data.fallback is None


def test_the_shipped_schema_is_current_and_agrees_with_the_loader(cli):
    schema = json.loads(cli("schema")[1])
    assert schema == json.loads((ROOT / "recipes/recipe.schema.json").read_text())
    for path in set((ROOT / "recipes").glob("*.json")) - {ROOT / "recipes/recipe.schema.json"}:
        jsonschema.validate(json.loads(path.read_text()), schema)
    jsonschema.validate({**MINIMAL, "passes": ["export", {"quantize": {"mode": "static"}}]}, schema)
    for wrong in ({"modle": 1}, {"passes": [{"quantize": {"mode": "statik"}}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({**MINIMAL, **wrong}, schema)


def test_a_scripts_pass_keeps_its_own_options_under_a_built_in_name(run_hostile):
    passes = [{"fix_shapes": {"note": "mine"}}]
    script = "Registry.register_pass('fix_shapes')(lambda model, note: model)"
    report = run_hostile(8, script=script, passes=passes)
    assert report.recipe["passes"][1:] == passes
    assert pipeline.compare(report, report).changes == []
    with pytest.raises(PipelineError, match=r"passes\[1\]\.fix_shapes\.note: unknown field"):
        run_hostile(8, script="pass", passes=passes)


def test_codes_with_a_leading_zero_stay_text(tmp_path):
    (tmp_path / "r.yaml").write_text("[08, 0123458, 010, 80, 0]")
    assert read_recipe_file(tmp_path / "r.yaml") == ["08", "0123458", 10, 80, 0]


def test_a_comma_that_ends_a_line_is_not_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.recipe.text._MOST_YAML_ENTRIES", 4)
    (tmp_path / "r.yaml").write_text("{\n a: 1,\n b: 2, # two\n}")
    assert read_recipe_file(tmp_path / "r.yaml") == {"a": 1, "b": 2}
