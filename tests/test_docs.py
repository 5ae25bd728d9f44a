"""The examples in the README and the docs, on the tiny ViT. It also stands in for hub models."""

import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
import typer
import yaml

import pipeline
from pipeline import model_zoo
from pipeline.cli import app
from pipeline.hooks.catalog import CATALOGS
from pipeline.recipe.load import load_recipe, shipped_recipes
from pipeline.report.folder import read_report
from tests.detectors import detector, write_coco
from tests.graphs import normal
from tests.tasks.test_search import Collection
from tests.tasks.test_segmentation import by_colour, saved

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SMALL = {
    "data.calibration.size": 8,
    "data.evaluation.size": 8,
    "latency.runs": 1,
    "report.diagnose": "never",
}
# Their commands need a cluster, Olive's recipes, Criteo's data or a full-size model.
ONLY_PARSED = {
    "benchmarks",
    "olive",
    "models#torchvision",
    "models#the-zoo",
    "operations#several-machines",
    "tasks#click-prediction",
    "tasks#speech-recognition",
    "tasks#image-to-text",
}
TUTORIAL = "tutorial"


class Block(NamedTuple):
    page: str
    section: str
    """The page and its second-level heading, as ``page#anchor``."""
    language: str
    text: str


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def blocks_of(page):
    section, pattern = page, r"^## ([^\n]*)|^```(\w*)\n(.*?)^```"
    for heading, *code in re.findall(pattern, PAGES[page].read_text(), re.MULTILINE | re.DOTALL):
        if heading:
            section = f"{page}#{anchor_of(heading)}"
        else:
            yield Block(page, section, *code)


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def blocks(*languages):
    found = [b for b in BLOCKS if b.language in languages and b.page != TUTORIAL]
    return pytest.mark.parametrize("block", found, ids=[block.section for block in found])


def commands(page):
    for block in BLOCKS:
        for line in block.text.replace("\\\n", "").splitlines() if block.page == page else ():
            # A synopsis is checked apart.
            if (match := re.search(r"(^|/|run: )pipeline (.*)", line)) and "[--" not in line:
                yield block, shlex.split(match[2].partition("&&")[0], comments=True)


def command_named(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, *words = command.commands[words[0]], *words[1:]
    return command, words


@pytest.fixture
def project(tmp_path, monkeypatch, tiny_vit, image_folder, shared_cache):
    """A folder that holds what the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipeline.models.find.download", lambda *arguments: tiny_vit)
    for name in ("images", "labelled", "production-images"):
        Path(name).symlink_to(image_folder)
    Path("my-vit").symlink_to(tiny_vit)
    Path("cat.jpg").symlink_to(next(image_folder.rglob("*.png")))
    Path("model.yaml").write_text("{model: my-vit, data: {source: images}}")
    np.savez("rows.npz", input=normal(40, 32), labels=np.arange(40) % 4)
    return {**SMALL, "cache": str(shared_cache)}


@blocks("yaml", "json")
def test_a_recipe_runs(block, project):
    fields = yaml.safe_load(block.text)
    if "jobs" in fields:
        assert any(words[0] == "run" for _, words in commands(block.page))
        return
    data = {"source": "images", **fields.get("data", {})}
    recipe = {"model": "my-vit", **fields, "data": data}
    if block.page == "generation" or "generation" in fields:
        # tests/tasks runs such recipes, on models that take seconds to export.
        assert load_recipe(recipe, {}).model_fields_set == recipe.keys() | {"output", "cache"}
        return
    if "user_script" in recipe:
        scripts = (b.text for b in BLOCKS if (b.section, b.language) == (block.section, "python"))
        Path(recipe["user_script"]).write_text("\n".join(scripts))
    if "://" in str(recipe.get("weights")):
        assert load_recipe(recipe, {}).weights.sha256
        project |= {"weights.source": "my-vit/model.safetensors", "weights.sha256": None}
    if block.section == "tasks#retrieval-and-reranking":
        beir = Collection(Path.cwd())
        project |= {"model": str(beir.model), "data.source": str(beir.images)}
    if block.section == "tasks#object-detection":
        coco = write_coco(Path.cwd() / "coco")
        project |= {"model": str(detector(Path.cwd() / "yolo")), "data.source": str(coco)}
    if block.section == "tasks#semantic-segmentation":
        streets = saved(
            Path.cwd() / "streets", np.random.default_rng(0).integers(0, 4, (8, 8, 8), "u1")
        )
        project |= {"model": str(by_colour(Path.cwd() / "segformer")), "data.source": str(streets)}
    if recipe.get("tune"):
        project |= {"tune.minutes": 0.001, "tune.samples": 8}
    if "cuda" in recipe.get("providers", ()):
        project |= {"providers": ["cpu"], "build_for": ["cuda", *recipe.get("build_for", ())]}
    report = pipeline.run(recipe, overrides=project)
    made = {stage.name for stage in report.stages}
    # A search chooses its own passes, by their speed on this machine.
    found = report.search and next(c for c in report.search.candidates if c.outcome == "chosen")
    passes = found.passes if found else report.recipe["passes"]
    assert bool(found) == ("tune" in fields)
    assert made == {p if isinstance(p, str) else next(iter(p)) for p in passes} - {"tune_runtime"}
    snr = report.stages[-1].metrics["snr_db"].value
    if reduced := next((s.details for s in report.stages if s.name == "reduce_tokens"), None):
        # Two blocks have too few tokens to spare for the example's share.
        assert reduced["keep"][0] < reduced["tokens"]
    elif pruned := next((s for s in report.stages if s.name == "prune"), None):
        # Nor have they many neurons.
        assert pruned.details["time_kept"] < 0.6
        assert report.stages[-1].metrics["agreement"].value > 0.5
    else:
        assert snr > 27


@blocks("python")
def test_python_runs(block, project, monkeypatch):
    run = pipeline.run
    monkeypatch.setattr(
        pipeline, "run", lambda *recipe, **flags: run(*recipe, **flags, overrides=project)
    )
    if "outputs/vit-base" in block.text:
        pipeline.run("vit-base", data="images")
    Path("example.py").write_text(block.text)
    # What an example registers must not outlive it.
    for catalog in CATALOGS.values():
        monkeypatch.setattr(catalog, "added", {})
    with patch.dict(model_zoo):
        before, scope = dict(model_zoo), runpy.run_path("example.py")
        added = {name for name, entry in model_zoo.items() if entry is not before.get(name)}
        added |= {name for catalog in CATALOGS.values() for name in catalog.added}
        for entry in (model_zoo[name] for name in added & model_zoo.keys()):
            with torch.device("meta"):
                assert (
                    entry.output_transform_fn(entry.model_fn()(**entry.data_gen_fn()))[
                        "logits"
                    ].ndim
                    == 2
                )
    if "report" in scope:
        assert scope["report"].stages[-1].metrics["top1"].value > 0.9
    elif "results" in scope:
        assert scope["results"][0][0]["score"] > 0.5
    elif "logits" in scope:
        assert (scope["logits"].shape, scope["logits"].std() > 0.1) == ((1, 10), True)
    else:
        (name,) = added
        assert name in block.text


@pytest.mark.parametrize("page", [p for p in PAGES if p != TUTORIAL and any(commands(p))])
def test_commands_run(page, project, cli):
    for block, words in commands(page):
        command, rest = command_named(words)
        command.make_context("pipeline", list(rest))
        if {page, block.section} & ONLY_PARSED:
            continue
        settings = [f"--set={key}={value}" for key, value in project.items()]
        code, _, err = cli(*words, *(settings if words[0] == "run" else ()))
        assert code in (0, 3), (words, err)
        if words == ["run", "model.yaml"]:
            Path("baseline.json").write_bytes(Path("outputs/model/report.json").read_bytes())


@pytest.mark.slow
def test_the_tutorial_ends_in_a_gate_that_tells_worse_from_unchanged(project, cli, monkeypatch):
    run, settings = pipeline.run, {**project, "data.evaluation.size": 60}
    monkeypatch.setattr(
        pipeline, "run", lambda *recipe, **flags: run(*recipe, **flags, overrides=settings)
    )
    scope, gates = {}, []
    for block in (block for block in BLOCKS if block.page == TUTORIAL):
        if block.language == "python":
            exec(block.text, scope)
            continue
        for program, *words in map(shlex.split, block.text.splitlines()):
            if program == "cp":
                shutil.copy(*words)
                continue
            flags = [f"--set={key}={value}" for key, value in settings.items()]
            code, _, err = cli(*words, *(flags if words[0] == "run" else ()))
            assert code == 0 or "--gate" in words, err
            gates += [code] if "--gate" in words else []
    assert scope["report"].stages[-1].metrics["top1"].value > 0.85
    assert gates == [0, 1]
    comparison = read_report(Path("outputs/release")).baseline
    assert comparison.cause == "weights" and "classifier" in Path("comment.md").read_text()


def test_the_synopsis_has_every_option():
    (synopsis,) = (b.text for b in BLOCKS if b.page == "recipes" and "[--" in b.text)
    for usage in re.split(r"^pipeline ", synopsis, flags=re.MULTILINE)[1:]:
        command, _ = command_named(usage.split())
        options = {name for p in command.params for name in p.opts if name.startswith("--")}
        assert set(re.findall(r"--[\w-]+", usage)) == options - {"--verbose"}


def test_every_shipped_recipe_and_page_is_listed():
    assert [n for n in shipped_recipes() if f"`{n}`" not in PAGES["recipes"].read_text()] == []
    assert [n for n in PAGES if f"docs/{n}.md" not in PAGES["README"].read_text()] == ["README"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in map(anchor_of, headings)
