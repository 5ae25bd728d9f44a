"""The pages, in a real browser."""

import json
import os
import shutil

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from pipeline import compare
from tests.conftest import DAMAGE

NASTY = "<img src=x onerror=alert(1)>[a](b) *c* `d` |e| @f {{7}} &amp;"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        # Chromium's sandbox cannot start as root.
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=os.getuid() != 0)


@pytest.fixture
def nasty_runs(run, tmp_path, tiny_vit, image_folder):
    """A sound run in ``old`` and a damaged one in ``out``, with markup in every name."""
    model, data = shutil.copytree(tiny_vit, tmp_path / NASTY), tmp_path / "data"
    config = json.loads((model / "config.json").read_text())
    config["id2label"] = {key: f"{name}{NASTY}" for key, name in config["id2label"].items()}
    (model / "config.json").write_text(json.dumps(config))
    for file in sorted(image_folder.glob("*/*/*0.png")):
        folder = data / file.parts[-3] / f"{file.parts[-2]}{NASTY}"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"{NASTY}{file.name}")
    common = {"data": {"source": str(data)}, "model": str(model), "report": {}}
    run(**common, output=str(tmp_path / "old"))
    passes = ["optimize", {"damage": {"factor": -1}}, "quantize"]
    run(**common, script=DAMAGE, passes=passes, baseline=tmp_path / "old")
    compare(tmp_path / "old", tmp_path / "out", output=tmp_path / "comparison")


def test_the_pages_open_offline_fit_and_keep_text_as_text(browser, nasty_runs, tmp_path):
    sections = {"out": ["baseline", "flips", "operators", "diagnosis"], "comparison": ["changes"]}
    for name, ids in sections.items():
        alone = shutil.copy(tmp_path / name / "report.html", tmp_path / f"{name}.html")
        page, events = browser.new_page(offline=True), []
        for event in ("request", "dialog", "console", "pageerror"):
            page.on(event, lambda item, events=events: events.append(getattr(item, "url", item)))
        page.goto(alone.as_uri())
        assert events == [alone.as_uri()]
        assert page.inner_text("body").startswith("FAIL")
        assert all(page.is_visible(f"#{id}") for id in ids)
        assert not page.locator("script, a, img:not([src^='data:'])").count()
        goal, drop = (
            page.locator(f".drop .{x}").first.bounding_box() for x in ("goal", "interval")
        )
        assert page.locator(".drop .zero").first.bounding_box()["x"] < goal["x"] < drop["x"]
        card = page.locator("#flips .flip").first
        assert card.inner_text().count(NASTY) == 4
        assert card.locator("img").evaluate("image => image.naturalWidth") == 16
        assert NASTY in page.inner_text("#flips table")
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        for width in (1400, 340):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator(".histogram").first.bounding_box()["width"] > 40

        rendered = MarkdownIt().enable("table").render((tmp_path / name / "report.md").read_text())
        page.set_content(rendered)
        assert not page.locator("img, a, em, td code").count()
        assert f"zero{NASTY}" in page.text_content("body").replace("\u2060", "")


def test_private_data_can_stay_out_of_the_folder(run, tmp_path):
    run()
    report = run(script=DAMAGE, passes=[{"damage": {"factor": -1}}], report={"gallery": 0})
    assert report.differences.lost > 50
    assert not (tmp_path / "out/previews.json").exists()
    assert not any(b".png" in file.read_bytes() for file in (tmp_path / "out").glob("report.*"))
