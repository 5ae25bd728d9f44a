"""What a release wrote must open whole in every later one. Add files here; never edit them."""

import json
import subprocess
import sys
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from pipeline import PipelineError, Report, compare
from pipeline.recipe.load import load_recipe
from pipeline.report.reading import load_report

FOLDER = Path(__file__).parents[1] / "stored"
STORED = json.loads((FOLDER / "report-v1.json").read_bytes())
PAIRED = FOLDER / "report-v1-samples.json"


@pytest.mark.parametrize("file", sorted(FOLDER.glob("report-*.json")), ids=lambda file: file.name)
def test_a_stored_report_opens_whole_and_serves_as_a_baseline(file):
    content = json.loads(file.read_bytes())
    assert Report.model_validate(content).model_dump(mode="json", exclude_unset=True) == content
    assert load_report(file) == Report.model_validate(content)
    assert compare(file, file).verdict == "pass"


def test_a_report_without_samples_is_compared_unpaired():
    worse = deepcopy(STORED)
    worse["stages"][-1]["metrics"]["auc"] = {"value": 0.5, "low": 0.46, "high": 0.54, "n": 1000}
    comparison = compare(FOLDER / "report-v1.json", Report.model_validate(worse))
    assert (comparison.verdict, comparison.shared_samples) == ("fail", None)
    assert "not paired" in comparison.warnings[0]


def test_the_recipe_inside_it_still_loads():
    recipe = load_recipe(STORED["recipe"], {})
    assert (recipe.model, recipe.goals.max_drop) == ("criteo_deepfm", 0.2)
    assert [item.name for item in recipe.passes] == ["export", "optimize", "quantize"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_on_windows_is_the_same(tmp_path, encoding):
    (tmp_path / "é b.TXT").write_text(PAIRED.read_text("utf-8"), encoding, newline="\r\n")
    assert load_report(tmp_path / "é b.TXT") == load_report(PAIRED)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("schema_version", "1"),
        ("recipe", {"model": 1}),
        ("stages", []),
        ("stages.2.size_bytes", 0),
        ("stages.2.latency.0.speedup.low", 0),
        ("samples.labels.0", {}),
        ("samples.final.predictions.0", "1"),
        ("samples.final.evidence.0", [1, 0, 1]),
        ("samples.reference.evidence.0.0", float("nan")),
    ],
)
def test_an_edit_that_would_spoil_a_comparison_is_named(tmp_path, place, value):
    content = json.loads(PAIRED.read_bytes())
    *parents, key = (int(part) if part.isdigit() else part for part in place.split("."))
    reduce(getitem, parents, content)[key] = value
    (tmp_path / "edited.json").write_text(json.dumps(content))
    with pytest.raises(PipelineError, match=f"edited.json is not a run's report: {place}: "):
        load_report(tmp_path / "edited.json")


def test_what_is_mistaken_for_a_report_is_told_apart(tmp_path):
    compare(PAIRED, PAIRED, output=tmp_path / "comparison")
    (tmp_path / "vit").mkdir()
    (tmp_path / "vit/report.json").write_bytes(PAIRED.read_bytes()[:5000])
    causes = {
        "comparison": "is a comparison",
        "comparison/comparison.json": "is a comparison",
        "comparison/report.html": "is not a run's report.json",
        "vit": "is not a run's report.json",
        "": "Name a run in it: 'vit'",
    }
    for name, cause in causes.items():
        with pytest.raises(PipelineError, match=cause):
            load_report(tmp_path / name)


def test_a_signed_urls_secret_is_not_listed_as_a_change():
    report = load_report(PAIRED)
    weights = {"source": "https://example.com/w.pt?secret", "sha256": "0" * 64}
    signed = report.model_copy(update={"recipe": report.recipe | {"weights": weights}})
    texts = [change.text for change in compare(report, signed).changes]
    assert "weights.source: not set → w.pt" in texts


@pytest.mark.parametrize("has_doubt", [False, True])
def test_an_old_report_says_only_in_words_that_its_model_may_be_guessing(tmp_path, has_doubt):
    content = json.loads(PAIRED.read_bytes())
    content["provenance"]["model"] = "another"
    assert compare(PAIRED, Report.model_validate(content)).verdict == "pass"
    doubt = "that proves nothing: at 10.0%, fp32 itself may be no better than guessing."
    content["goals"][0] |= {"verdict": "inconclusive", "summary": f"Drop: 0 points, but {doubt}"}
    content["goals"][0] |= {"doubt": doubt} if has_doubt else {}
    (tmp_path / "report.json").write_text(json.dumps(content))
    assert load_report(tmp_path).goals[0].proves_nothing
    for new in (tmp_path, Report.model_validate(content)):
        comparison = compare(PAIRED, new)
        assert (comparison.verdict, comparison.regressed) == ("inconclusive", None)
        assert comparison.summary.endswith(doubt)


def test_a_report_that_a_program_opens_by_itself_has_a_page_for_a_notebook():
    opened = f"pipeline.Report.model_validate_json(open({str(PAIRED)!r}, 'rb').read())"
    program = f"import pipeline; assert '<iframe' in {opened}._repr_html_()"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
