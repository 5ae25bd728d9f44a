"""A pass leaves no scratch files, also where a mapped file cannot be removed, as on Windows."""

import os
import tempfile
from pathlib import Path

import psutil
import pytest

from pipeline import PipelineError
from pipeline.graph.files import from_proto
from pipeline.graph.probe import open_session
from tests.graphs import graph, normal, outputs


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Return the folder for temporary files, in which mapped files cannot be removed."""
    unlink = os.unlink

    def refuse_if_mapped(path, **options):
        mapped = {Path(item.path) for item in psutil.Process().memory_maps()}
        if mapped & set(tmp_path.rglob(Path(path).name)):
            raise PermissionError(13, "The file is in use", path)
        unlink(path, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "unlink", refuse_if_mapped)
    return tmp_path


def test_a_sessions_copy_of_the_weights_goes_with_the_session(scratch):
    source = graph("g (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=(256, 256))
    session, x = open_session(from_proto(source), [], optimize=False), normal(2, 256)
    assert list(scratch.rglob("weights"))
    assert session.run({"x": x})["y"] == pytest.approx(outputs(source, x=x)[0], abs=1e-5)
    del session
    assert not list(scratch.iterdir())


def test_a_model_that_does_not_load_leaves_nothing(scratch):
    source = graph("g (float[n, 256] x) => (float[n, 256] y) { y = Unheard(x, w) }", w=(256, 256))
    with pytest.raises(PipelineError, match="cannot load"):
        open_session(from_proto(source), [], optimize=False)
    assert not list(scratch.iterdir())
