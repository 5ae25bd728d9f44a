"""``init``, an installed package, and a quiet terminal."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import yaml

from tests.faulty_process import Command
from tests.graphs import hostile_network
from tests.tasks.test_segmentation import by_colour

ROOT = Path(__file__).parents[2]
SMALL = ["--samples", 8, "--set", "data.calibration.size=8", "--set", "latency.runs=1"]
SMALL += ["--set", "report.diagnose=never", "--set", "goals.min_agreement=0"]


def test_init_for_images_runs_before_and_after_they_arrive(
    cli, tmp_path, tiny_vit, image_folder, shared_cache
):
    code, out, _ = cli("init", tiny_vit)
    assert (code, out.split()[-1]) == (0, f"{tiny_vit.name}.yaml")
    assert [path.name for path in tmp_path.iterdir()] == [out.split()[-1]]
    command = ["run", out.split()[-1], "--cache", shared_cache, "--json", *SMALL]
    assert json.loads(cli(*command)[1])["data"]["fallback"]
    (tmp_path / "images").symlink_to(image_folder)
    assert (
        json.loads(cli(*command, "--data", "images")[1])["stages"][-1]["metrics"]["top1"]["n"] == 8
    )
    cli("init", tiny_vit, "-o", "later.yaml")
    assert yaml.safe_load((tmp_path / "later.yaml").read_text())["data"] == {"source": "./images"}


def test_init_gives_a_segmenter_no_images_without_their_masks(cli, tmp_path):
    (tmp_path / "images").mkdir()
    model = by_colour(tmp_path / "m")
    assert cli("init", model, "--task", "semantic-segmentation", "-o", "r.yaml")[0] == 0
    written = (tmp_path / "r.yaml").read_text()
    assert "./images" not in written and "images/ and masks/" in written


@pytest.mark.parametrize("file", ["r.json", "deep/er/r é.yml"])
def test_init_for_any_other_model_makes_inputs_up(cli, tmp_path, file):
    onnx.save(hostile_network()[0], tmp_path / "no #1.onnx")
    assert cli("init", "no #1.onnx", "-o", file)[0] == 0
    code, out, _ = cli("run", file, *SMALL, "--set", "goals.min_cosine=0")
    assert (code, "INCONCLUSIVE" in out) == (0, True)
    written = (tmp_path / file).read_bytes()
    code, _, err = cli("init", "no #1.onnx", "-o", file)
    assert (code, "exists already" in err, (tmp_path / file).read_bytes()) == (2, True, written)


def test_init_takes_the_data_and_names_a_mistake(cli, tmp_path, tiny_vit, image_folder):
    shutil.copytree(image_folder / "val", tmp_path / "photos")
    for flags, words in (
        (["vit-bass"], "'vit-base'"),
        ([tiny_vit, "--data", "./fotos"], "does not exist"),
        ([tiny_vit, "--task", "image-clasification"], "'image-classification'"),
        ([tiny_vit, "-o", "r.toml"], ".yaml"),
    ):
        code, _, err = cli("init", *flags)
        assert (code, words in err) == (2, True), err
    cli("init", tiny_vit, "--data", "photos", "-o", "r.yaml")
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "r.yaml"}
    assert yaml.safe_load((tmp_path / "r.yaml").read_text())["data"] == {"source": "./photos"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pipeline", "runtime", "recipes", "user_scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=pytest.mark.slow) for x in ("git", "wheel")]
)
def installed(request, repository, tmp_path_factory, tiny_vit):
    """The folder in which the installed command ran ``vit-base``, and its standard error."""
    folder = tmp_path_factory.mktemp("installed")

    def pip(*arguments):
        offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--quiet"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], check=True)

    package = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        pip("wheel", repository, "--wheel-dir", folder)
        (package,) = folder.glob("*.whl")
    pip("install", package, "--no-compile", "--target", folder / "site")
    # Without its .pth files, the environment lends the libraries but not the checkout.
    paths = os.pathsep.join([str(folder / "site"), *site.getsitepackages()])
    command = [sys.executable, "-S", folder / "site/bin/pipeline", "run", "vit-base", *SMALL]
    result = subprocess.run(
        [*map(str, command), "--set", f"model={tiny_vit}"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, "PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return folder, result.stderr


def test_the_installed_command_runs_the_shipped_recipe_quietly(installed):
    folder, printed = installed
    report = json.loads((folder / "outputs/vit-base/report.json").read_text())
    assert report["recipe"]["user_script"].startswith(str(folder / "site/pipeline"))
    assert (folder / "outputs/vit-base/report.html").exists()
    ours = re.compile(r".*: (\d+\.\d s|cached)|The dataset cannot be reached: .*")
    assert [line for line in printed.splitlines() if not ours.fullmatch(line)] == []


def test_the_same_recipe_gives_the_same_bytes_elsewhere(
    installed, cli, tmp_path, tiny_vit, shared_cache
):
    cli("run", "vit-base", *SMALL, "--set", f"model={tiny_vit}", "--cache", shared_cache)
    here, there = (folder / "outputs/vit-base/model.onnx" for folder in (tmp_path, installed[0]))
    assert here.read_bytes() == there.read_bytes()


NOISY = """
import logging, warnings, datasets, numpy
from pipeline import Registry

@Registry.register_pass()
def noisy(model):
    numpy.mean([])
    datasets.Dataset.from_dict({"a": [1]}).map(dict, num_proc=5)
    warnings.warn("my own warning")
    logging.getLogger("mine").warning("my own log")
    raise KeyError("the end")
"""


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_libraries_speak_only_when_asked(tmp_path, flags):
    (folder := tmp_path / "project").mkdir()
    onnx.save(hostile_network()[0], folder / "m.onnx")
    (folder / "noisy.py").write_text(NOISY)
    recipe = "{model: m.onnx, user_script: noisy.py, passes: [noisy], data: {made_up: {}}}"
    (folder / "r.yaml").write_text(recipe)
    printed = Command(folder, "run", "r.yaml", *flags).wait().printed
    assert all(words in printed for words in ("my own warning", "my own log", "the end"))
    for words in ("invalid value encountered", "num_proc must be", "Map", "Traceback"):
        assert (words in printed) == bool(flags), (words, printed)
