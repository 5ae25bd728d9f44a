"""A real local Ray cluster with two workers."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import onnx
import psutil
import pytest

import pipeline
from pipeline.cluster import current_workers, use_cluster

SCRIPT = """
import os
import marker
from pipeline import Registry

@Registry.register_pass
def stamp(model):
    model.doc_string = f"{marker.TEXT} {os.getpid()}"
"""


@pytest.fixture(scope="module")
def workers():
    with patch("pipeline.cluster.default_threads", lambda: 2), use_cluster("local"):
        yield current_workers()


def processes(name):
    children = psutil.Process().children(recursive=True)
    return [child for child in children if name in " ".join(child.cmdline())]


def test_the_cluster_reports_to_nobody(workers):
    (server,) = processes("dashboard/dashboard.py")
    environment = server.environ()
    assert workers.count == 2
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
    assert "--node-ip-address=127.0.0.1" in server.cmdline()
    assert os.environ["HOME"] != environment["HOME"]


def test_results_equal_one_process_even_when_a_worker_is_killed(workers, run_hostile, tmp_path):
    result, killed = workers.result, []

    def kill_then_wait(task):
        value = result(task)
        if not killed:
            killed.extend(processes("ray::_call") + processes("ray::IDLE"))
            for process in killed:
                process.kill()
        return value

    with patch.object(workers, "result", kill_then_wait):
        spread = run_hostile(samples=1000, cache=str(tmp_path / "spread"))
    with patch("pipeline.evaluate.outputs.current_workers", lambda: None):
        alone = run_hostile(samples=1000, cache=str(tmp_path / "alone"))
    assert killed
    assert spread.samples == alone.samples
    assert spread.stages[-1].metrics == alone.stages[-1].metrics


def test_candidates_are_built_on_the_workers(workers, run_hostile, tmp_path, capsys):
    report = run_hostile(tune={}, goals={"max_drop": 5}, cache=str(tmp_path / "cache"))
    assert report.stages[-1].details["left_in_float"]["the recipe keeps it in float"] == ["hostile"]
    # Only the recipe's own model is quantized here.
    assert capsys.readouterr().err.count("Quantizing") == 1


def test_recipes_and_their_scripts_reach_the_workers(workers, run_hostile, cli, tmp_path, capsys):
    recipe = run_hostile(samples=64).recipe | {"user_script": "script.py", "output": None}
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "marker.py").write_text("TEXT = 'from beside the script'")
    for name, passes in {"a": ["stamp"], "b": ["stamp", "quantize"]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(recipe | {"passes": passes}))
    capsys.readouterr()
    _, out, err = cli("run", "a.json", "b.json", "--cache", "fresh", "--cluster", "local")
    assert "Summary" in out
    assert "Quantizing" not in err
    text, _, process = onnx.load(tmp_path / "outputs/a/model.onnx").doc_string.rpartition(" ")
    assert text == "from beside the script"
    assert int(process) != os.getpid()


def test_without_ray_the_cure_is_named(run_hostile):
    recipe = run_hostile(samples=64).recipe
    with (
        patch("pipeline.cluster.find_spec", lambda name: None),
        pytest.raises(pipeline.PipelineError, match="'ray' extra"),
    ):
        pipeline.run(recipe, cluster="local")
