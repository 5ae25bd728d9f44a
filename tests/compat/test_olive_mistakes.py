"""Every field of an Olive recipe, spoilt in turn. Only the translation runs."""

import ast
import json
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from pipeline import PipelineError
from pipeline.compat.recipes import convert_file, is_olive, load_olive
from pipeline.compat.translate import translate
from pipeline.recipe.load import Document, load_recipe

RECIPE = json.loads((Path(__file__).parent / "olive_recipe.json").read_bytes())
# The user chooses the keys under these, and any value will do under the last two.
OWN_KEYS = {"systems", "evaluators", "passes", "dynamic_axes", "input_ids"}
FREE = {"custom_metadata", "metric_func_kwargs"}
WHAT_OTHERS_NEED = {"input_names"}
NASTY = "é '\"); exit() #\\\n{0}"


@pytest.fixture(autouse=True)
def beside_its_script(tmp_path, monkeypatch):
    (tmp_path / "hooks.py").touch()
    monkeypatch.chdir(tmp_path)


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*path, key), value[key]
        if key not in FREE:
            yield from places(value[key], (*path, key))


def changed(path, *value, key=None):
    """Without a value, the field is removed."""
    recipe = deepcopy(RECIPE)
    section = reduce(getitem, path[:-1], recipe)
    if key or not value:
        del section[path[-1]]
    if value:
        section[key or path[-1]] = value[0]
    return recipe


def refusal(recipe):
    document = Document(recipe)
    assert is_olive(document)
    try:
        load_recipe(translate(document, None).plain_recipe(None), {})
    except PipelineError as error:
        return str(error)
    return ""


def field(path):
    return next(key for key in reversed(path) if isinstance(key, str))


def test_a_missing_field_takes_its_default_or_is_asked_for():
    assert not refusal(RECIPE)
    for path, _ in places(RECIPE):
        if isinstance(path[-1], str) and path[:-1] != ("passes",):
            message = refusal(changed(path))
            assert message == refusal(changed(path, None)), "null means the same"
            assert not message or path[-1] in message or path[-1] in WHAT_OTHERS_NEED, path


def test_a_value_of_another_type_is_named():
    others = {str: [3, {3: 4}], bool: ["maybe", 2], int: [True, "3"], float: [True, "3"]}
    for path, value in places(RECIPE):
        for other in others.get(type(value), [3]):
            assert field(path) in refusal(changed(path, other)), (path, other)


def test_a_misspelt_key_is_named():
    for path, value in places(RECIPE):
        *parents, key = "", *path
        if isinstance(key, str) and parents[-1] not in OWN_KEYS:
            for slip in (key.swapcase(), key[0] + key[2:]):
                assert slip in refusal(changed(path, value, key=slip)), path


def test_choices_ignore_case():
    expected = translate(Document(RECIPE), None).recipe
    choices = {"type", "task", "precision", "surgeon", "device", "execution_providers", "average"}
    for path, value in places(RECIPE):
        if field(path) in choices and isinstance(value, str):
            assert translate(Document(changed(path, value.swapcase())), None).recipe == expected


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("input_model.model_path", "", "model_path: this field is required"),
        ("output_dir", "~no such user/out", "output_dir: .* is no path"),
        ("input_model.config", {"task": "ner"}, "task: it has another value under 'config'"),
        (
            "data_configs",
            [{"name": "a"}, {"name": "a", "type": "DataContainer"}],
            r"\[1\]\.name: an earlier",
        ),
        ("data_configs.0.dataloader_config.batch_size", -1, "batch_size: expected a whole"),
        ("data_configs.0.user_script", "lost.py", "user_script: .* the working directory"),
        ("data_configs.0.load_dataset_config.name", "en", "cannot be called 'name'"),
        ("evaluators.all.metrics.0.sub_types.0.goal.value", -0.01, "value: it cannot be negative"),
        ("evaluators.all.metrics.2.metric_func_kwargs.scale", float("inf"), "scale: expected"),
        ("passes.int8.op_types_to_quantize", ["Softmax"], "op_types_to_quantize: it leaves none"),
        ("passes.int8.op_types_to_exclude", ["matmul"], "Did you mean 'MatMul'"),
        ("systems.box.accelerators", [{"device": "gpo"}], r"device: gpo is not supported"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(path, value, message):
    keys = [int(key) if key.isdigit() else key for key in path.split(".")]
    with pytest.raises(PipelineError, match=message):
        translate(Document(changed(keys, value)), None)


def test_loose_values_mean_what_they_say():
    def recipe(path, *value):
        return translate(Document(changed(path, *value)), None).recipe

    trust = ["input_model", "load_kwargs", "trust_remote_code"]
    assert recipe(trust, "False") == recipe(trust, False) != recipe(trust, 1) == recipe(trust, True)
    size = ["data_configs", 0, "dataloader_config", "batch_size"]
    assert recipe(size, 0) == recipe(size)


def test_what_is_likely_a_mistake_is_mentioned():
    def notes(*change):
        return " ".join(translate(Document(changed(*change)), None).all_notes())

    assert "passes.int8: it is null" in notes(["passes", "int8"], None)
    assert "evaluators: none is used" in notes(["evaluator"])
    assert "2 means 200%" in notes(
        ["evaluators", "all", "metrics", 0, "sub_types", 0, "goal", "value"], 2
    )


def test_remote_code_is_trusted_only_where_the_model_asks(tmp_path):
    def trusts(recipe):
        return load_olive(Document(recipe), {}, None, None, None)[0].trust_remote_code

    path = ["input_model", "load_kwargs", "trust_remote_code"]
    only_data = changed(path)
    only_data["data_configs"][0]["load_dataset_config"]["trust_remote_code"] = True
    assert [trusts(r) for r in (RECIPE, changed(path, False), only_data)] == [True, False, False]


@pytest.mark.parametrize("text", [NASTY, "1e3", "TRUE", "null", "~", "a\x85b\x07"])
def test_text_stays_text_in_both_converted_files(tmp_path, monkeypatch, text):
    home = tmp_path / 'l\'été "à" moi'
    home.mkdir()
    (home / "my hooks.py").touch()
    monkeypatch.setenv("HOME", str(home))
    recipe = changed(["input_model", "load_kwargs", "revision"], text)
    recipe["passes"]["name"]["graph_name"] = text
    recipe["passes"][text] = {"type": "OnnxConversion", "target_opset": 13}  # gives a comment
    recipe["evaluators"]["all"]["metrics"][2] |= {"name": text, "user_script": "~/my hooks.py"}
    (home / "olive.JSON").write_text(json.dumps(recipe).replace(",", ",\r\n"), "utf-8-sig")
    (converted, script), _ = convert_file(Path("~/olive.JSON"), None, None)
    direct, _ = load_olive(Document(recipe), {}, None, None, None)

    monkeypatch.chdir(home)
    unplaced = {"user_script": None}
    assert load_recipe(converted, {}).model_copy(update=unplaced) == direct.model_copy(
        update=unplaced
    )
    for file, written in ((script, "my hooks.py"), (direct.user_script, str(home / "my hooks.py"))):
        nodes = list(ast.walk(ast.parse(Path(file).read_bytes())))
        assert {n.id for n in nodes if type(n) is ast.Name} == {
            "bridge",
            "Path",
            "HERE",
            "__file__",
        }
        constants = [node.value for node in nodes if type(node) is ast.Constant]
        assert (constants.count(text), written in constants) == (2, True)
