"""Each report's oldest ONNX Runtime, tried on that release: ``make check-old-runtimes``."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline.runtime.session import Session
from tests.graphs import snr_db
from tests.kinds import KINDS, build, feed_for, graphs_of

RUN = """
import sys, numpy as np, onnxruntime as ort

session = ort.InferenceSession(sys.argv[1])
np.save("found.npy", session.run(None, dict(np.load("feed.npz")))[0])
"""


def run_on(minor, path, feed, folder):
    """The first output, or else the error."""
    root = Path(os.environ["OLD_RUNTIMES"])
    (release,) = root.glob(f"1.{minor}.*")
    np.savez(folder / "feed.npz", **feed)
    env = {**os.environ, "PYTHONPATH": f"{release}{os.pathsep}{root / 'numpy'}"}
    command = [sys.executable, "-S", "-c", RUN, path]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.stderr[-400:] if done.returncode else np.load(folder / "found.npy")


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_runs_on_the_release_that_it_names_and_not_on_the_one_before(kind, run, tmp_path):
    report, earlier = build(kind, tmp_path, run, ["portable", "web"]), {}
    assert report.other_providers["portable"].requirements.oldest_onnxruntime == "1.18"
    for item, path in graphs_of(report, tmp_path):
        minor, feed = int(item.requirements.oldest_onnxruntime[2:]), feed_for(path)
        expected = next(iter(Session(path).run(feed).values()))
        found = run_on(minor, path, feed, tmp_path)
        assert not isinstance(found, str), (item.provider, minor, found)
        assert snr_db(expected, found + 1e-9) > 25, (item.provider, minor)
        if minor > 18:
            found = run_on(minor - 1, path, feed, tmp_path)
            fails = isinstance(found, str) or snr_db(expected, found + 1e-9) < 25
            earlier[item.provider, minor] = earlier.get((item.provider, minor)) or fails
    assert all(earlier.values()), earlier
