"""A model that is not fit to ship neither looks fit, nor takes the place of one that is."""

import json

import numpy as np
import pytest

import pipeline
from pipeline import PipelineError
from tests.judging import INPUTS, WEIGHTS, Judged
from tests.small import Small

LABELS = (INPUTS @ WEIGHTS["four"]).argmax(1)
SOUND = "logits = MatMul(x, four)"
SLIGHTLY_WORSE = "a = MatMul(x, four)  logits = Add(a, nudge)"
RUINED = "a = MatMul(x, four)  logits = Neg(a)"


@pytest.fixture
def model(tmp_path):
    return Judged(tmp_path, "float[n, 4] logits", SOUND, nudge=np.float32([0.5, 0, 0, 0]))


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def saved(recipe, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(recipe))
    return "r.json"


def test_a_missed_goal_exits_3_warns_and_is_not_packaged(model, cli, tmp_path):
    code, out, _ = cli("run", saved(model.recipe(SLIGHTLY_WORSE, LABELS, size=50), tmp_path))
    assert (code, "INCONCLUSIVE" in out, "Do not ship" in out) == (3, True, True)
    with pytest.warns(UserWarning, match="misses a goal"):
        pipeline.load(tmp_path / "out")
    code, _, err = cli("package", "out", "--output", "hub")
    assert (code, "--allow-failed" in err, (tmp_path / "hub").exists()) == (2, True, False)
    assert cli("package", "out", "--output", "hub", "--allow-failed")[0] == 0


def test_a_met_goal_on_few_samples_exits_0(model, cli, tmp_path):
    code, out, _ = cli("run", saved(model.recipe(None, LABELS, size=50), tmp_path))
    assert (code, "INCONCLUSIVE" in out) == (0, True)
    assert cli("package", "out", "--output", "hub")[0] == 0


def test_a_gate_gives_one_answer_and_last(model, cli, tmp_path):
    def gated(old, new, *flags):
        model.run(old, LABELS, size=50, output=str(tmp_path / "old"))
        recipe = saved(model.recipe(new, LABELS, size=50), tmp_path)
        code, out, _ = cli("run", recipe, "--baseline", "old", "--gate", *flags)
        assert not {"PASS", "INCONCLUSIVE", "FAIL"} & set(out.split())
        return code, out.splitlines()[-1].split()[:2]

    assert gated(None, None) == (0, ["GATE", "GREEN"])
    assert gated(None, None, "--strict") == (3, ["GATE", "UNKNOWN"])
    # Whoever committed that baseline has accepted its loss.
    assert gated(SLIGHTLY_WORSE, SLIGHTLY_WORSE) == (0, ["GATE", "GREEN"])
    assert gated(None, SLIGHTLY_WORSE) == (1, ["GATE", "RED"])
    assert cli("compare", "old", "old", "--gate")[1].splitlines()[-1].startswith("GATE GREEN")


def test_a_gate_is_not_green_for_a_goal_that_only_the_new_run_misses(model, cli, tmp_path):
    model.run(SLIGHTLY_WORSE, LABELS, size=50, output=str(tmp_path / "old"), goals={"max_drop": 50})
    recipe = saved(model.recipe(SLIGHTLY_WORSE, LABELS, size=50), tmp_path)
    code, out, _ = cli("run", recipe, "--baseline", "old", "--gate")
    assert (code, "'max_drop', and the baseline did not" in out.splitlines()[-1]) == (3, True)
    assert cli("compare", "old", "out", "--gate")[0] == 3
    model.run(SLIGHTLY_WORSE, LABELS, size=50, goals={"max_size_mb": 1e-9})
    assert [cli("compare", "old", "out", *flag)[0] for flag in ([], ["--gate"])] == [0, 1]


def test_a_passed_model_outlives_worse_runs(model, tmp_path, capsys):
    out = tmp_path / "out"
    assert model.run(None, LABELS, build_for=["portable"]).verdict == "pass"
    good = files_in(out)
    assert model.run(None, LABELS, size=50).verdict == "inconclusive"
    assert f"kept in {out / 'previous'}" in capsys.readouterr().err
    for swapped in (RUINED, SLIGHTLY_WORSE, RUINED):
        assert model.run(swapped, LABELS).verdict != "pass"
        assert files_in(out / "previous") == good
    assert not (out / "portable").exists()
    assert pipeline.load(out / "previous").predict([INPUTS[0]])[0][0]["label"] == str(LABELS[0])

    model.run(None, LABELS)
    newer = {name: x for name, x in files_in(out).items() if not name.startswith("previous")}
    model.run(RUINED, LABELS)
    assert files_in(out / "previous") == newer


def test_a_model_that_is_no_better_is_replaced(model, tmp_path):
    for swapped in (RUINED, RUINED, None, None):
        model.run(swapped, LABELS)
    assert not (tmp_path / "out/previous").exists()


def test_the_users_own_files_in_previous_are_never_replaced(model, tmp_path):
    model.run(None, LABELS)
    (tmp_path / "out/previous").mkdir()
    (tmp_path / "out/previous/model.onnx").write_text("mine")
    before = files_in(tmp_path / "out")
    with pytest.raises(PipelineError, match="which no earlier run wrote"):
        model.run(RUINED, LABELS)
    assert files_in(tmp_path / "out") == before


@pytest.mark.parametrize("source", ["./imgaes", "imgaes", "images/vla", "imagez/val", "my\\images"])
def test_a_mistyped_path_never_falls_back(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PipelineError, match=r"data\.source"):
        Small(tmp_path).run({"source": source, "fallback": "sample"})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "data",
    [{"source": "some/dataset", "fallback": "sample"}, {"source": None, "made_up": {}}],
    ids=["fallback", "synthetic"],
)
def test_a_stand_in_model_exits_0_but_is_not_for_shipping(data, cli, tmp_path):
    small = Small(tmp_path)
    small.run()
    real = (tmp_path / "out/model.onnx").read_bytes()
    passes = [{"quantize": {"mode": "static"}}]
    recipe = small.recipe(data, passes=passes, goals={"min_agreement": 100, "min_cosine": 100})
    assert cli("run", saved(recipe, tmp_path), "--samples", 20)[0] == 0
    assert (tmp_path / "out/previous/model.onnx").read_bytes() == real
    with pytest.warns(UserWarning, match="stand-in"):
        pipeline.load(tmp_path / "out")
    code, _, err = cli("package", "out", "--output", "hub")
    assert (code, "--data" in err) == (2, True)


def test_a_posted_error_quotes_no_sample(cli, tmp_path):
    small = Small(tmp_path)
    (tmp_path / "rows.csv").write_text("text,label\n" + "a secret diagnosis,0\n" * 4)
    script = """
        @Registry.register_pre_process
        def broken(rows):
            for row in rows:
                yield 1 / 0
    """
    data = {"source": "rows.csv", "pre_process": "broken"}
    for name in "ab":
        recipe = small.recipe(data, script, model=str(small.text_model()), output=name)
        (tmp_path / f"{name}.json").write_text(json.dumps(recipe))
    _, out, err = cli("run", "a.json", "b.json", "--json", "--markdown", "m.md", "--junit", "j.xml")
    assert "secret diagnosis" in err
    for posted in (out, (tmp_path / "m.md").read_text(), (tmp_path / "j.xml").read_text()):
        assert "'broken'" in posted and "secret" not in posted.replace(str(tmp_path), "")
