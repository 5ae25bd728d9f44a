"""Goals on time and size, and what a CI job reads."""

import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from pipeline import Report
from pipeline.report import markdown, terminal

BROKEN = "passes=[{damage: {factor: -1}}]"


@pytest.mark.parametrize(
    ("goals", "verdict"),
    [
        (
            {"max_disagreement": 20, "min_speedup": 1e-6, "max_latency_ms": 1e9, "max_size_mb": 1},
            "pass",
        ),
        ({"min_speedup": 1e6, "max_latency_ms": 1e-6, "max_size_mb": 0.01}, "fail"),
        ({"max_disagreement": 1}, "inconclusive"),
    ],
)
def test_other_goals(run, goals, verdict):
    report = run(goals={"max_drop": 20, **goals}, latency={"runs": 6})
    expected = {"max_drop": "pass", **dict.fromkeys(goals, verdict)}
    assert {goal.name: goal.verdict for goal in report.goals} == expected
    assert report.verdict == verdict


def test_three_timed_runs_decide_nothing(run):
    goal = run(goals={"min_speedup": 1e6}).goals[-1]
    assert (goal.verdict, goal.samples_needed) == ("inconclusive", 12)


def test_json_is_alone_on_standard_output(cli, recipe_file, tmp_path):
    with (tmp_path / "damage.py").open("a") as script:
        script.write("print('chatter')")
    code, out, err = cli("run", recipe_file, "--json", "--set", BROKEN, "--junit", "ci/junit.xml")
    assert (code, Report.model_validate_json(out).verdict) == (1, "fail")
    assert "chatter" in err
    suites = ElementTree.parse(tmp_path / "ci/junit.xml").getroot()
    assert (suites.get("tests"), suites.get("failures")) == ("1", "1")
    assert "damage stage" in suites.find(".//failure").text
    code, out, _ = cli("compare", "outputs/tiny", "outputs/tiny", "--json")
    assert (code, json.loads(out)["verdict"]) == (0, "pass")


def test_several_recipes_end_with_one_summary(cli, recipe_file, tmp_path):
    base = yaml.safe_load(recipe_file.read_text())
    recipes = {
        "lost": {"model": "./nowhere"},
        "good": {"goals": {"max_drop": 20}},
        "bad": yaml.safe_load(BROKEN.replace("=", ": ")),
    }
    for name, changes in recipes.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(base | changes))
    files = ["--output", "all", "--markdown", "comment.md", "--junit", "junit.xml", "--json"]
    code, out, err = cli("run", *(f"{name}.json" for name in recipes), *files)
    verdicts = {name: result["verdict"] for name, result in json.loads(out).items()}
    assert (code, verdicts) == (2, {"lost": "error", "good": "pass", "bad": "fail"})
    assert re.search(r"Summary.*lost +error.*good +pass.*bad +fail", err, re.DOTALL)
    assert "| good | pass |" in (tmp_path / "comment.md").read_text()
    assert len(ElementTree.parse(tmp_path / "junit.xml").getroot()) == 3
    assert cli("run", "good.json", "bad.json", "--baseline", "all")[0] == 1
    code, _, err = cli("run", "good.json", "good.json")
    assert (code, "two recipes" in err) == (2, True)


def test_the_terminal_says_what_to_do_and_markdown_fits_a_comment(run, capsys):
    report = run(goals={"max_disagreement": 20})
    terminal.show("tiny", report)
    assert capsys.readouterr().out.splitlines()[-3:] == [
        f"INCONCLUSIVE {report.goals[0].summary}",
        report.goals[1].summary,
        f"If the data has that many, run again with --samples {report.goals[0].samples_needed}.",
    ]
    assert "the goal of 1 point" in report.summary
    assert " of 100 results changed" in markdown.render(report)
    long = report.model_copy(update={"warnings": ["very long " * 1000] * 100})
    assert len(markdown.render(report)) < 6000
    assert len(markdown.render(long)) < 65_536


def test_the_documented_workflow_runs(cli, recipe_file, tmp_path):
    page = (Path(__file__).parents[2] / "docs/ci.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(name:.*?)```", page, re.DOTALL)[1])
    steps = (step.get("run", "") for step in workflow["jobs"]["gate"]["steps"])
    command = next(step for step in steps if step.startswith("pipeline run"))
    (tmp_path / "model.yaml").write_text(recipe_file.read_text() + "    goals: {max_drop: 20}")
    assert cli("run", "model.yaml")[0] == 0
    (tmp_path / "outputs/model/report.json").rename(tmp_path / "baseline.json")
    (tmp_path / "outputs").rename(tmp_path / "earlier")
    assert cli(*shlex.split(command)[1:])[0] == 0
    assert "Against the baseline: pass" in (tmp_path / "comment.md").read_text()
