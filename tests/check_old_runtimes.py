"""Each report's oldest ONNX Runtime, tried on that release: ``make check-old-runtimes``.

A decoder takes several steps there, on the cache that it returned.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import stepping
from tests.graphs import snr_db
from tests.kinds import KINDS, build, feed_for, graphs_of


def run_on(minor, path, feed, folder):
    """Return the first output of each step, or else the error."""
    root = Path(os.environ["OLD_RUNTIMES"])
    (release,) = root.glob(f"1.{minor}.*")
    np.savez(folder / "feed.npz", **feed)
    env = {**os.environ, "PYTHONPATH": f"{release}{os.pathsep}{root / 'numpy'}"}
    command = [sys.executable, "-S", "-P", stepping.__file__, path, "feed.npz", "found.npz"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.stderr[-400:] if done.returncode else [*np.load(folder / "found.npz").values()]


def worst_db(expected, found):
    return min(snr_db(a, b + 1e-9) for a, b in zip(expected, found, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_runs_on_the_release_that_it_names_and_not_on_the_one_before(kind, run, tmp_path):
    report, earlier = build(kind, tmp_path, run, ["portable", "web"]), {}
    assert report.other_providers["portable"].requirements.oldest_onnxruntime == "1.18"
    for item, path in graphs_of(report, tmp_path):
        minor, feed = int(item.requirements.oldest_onnxruntime[2:]), feed_for(path)
        expected = stepping.first_outputs(path, feed)
        found = run_on(minor, path, feed, tmp_path)
        assert not isinstance(found, str), (item.provider, minor, found)
        assert worst_db(expected, found) > 25, (item.provider, minor)
        if minor > 18:
            found = run_on(minor - 1, path, feed, tmp_path)
            fails = isinstance(found, str) or worst_db(expected, found) < 25
            earlier[item.provider, minor] = earlier.get((item.provider, minor)) or fails
    assert all(earlier.values()), earlier
