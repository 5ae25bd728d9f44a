"""What a release wrote must open whole in every later one. Add files here; never edit them."""

import json
from pathlib import Path

from pipeline import Report
from pipeline.recipe.load import load_recipe

STORED = json.loads((Path(__file__).parent / "stored/report-v1.json").read_bytes())


def test_a_version_1_report_opens_whole():
    assert Report.model_validate(STORED).model_dump(mode="json") == STORED


def test_the_recipe_inside_it_still_loads():
    recipe = load_recipe(STORED["recipe"], {})
    assert (recipe.model, recipe.goals.max_drop) == ("criteo_deepfm", 0.2)
    assert [item.name for item in recipe.passes] == ["export", "optimize", "quantize"]
