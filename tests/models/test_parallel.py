"""A Hugging Face ViT, loaded into timm's and split over four processes, is the same model."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from transformers import ViTConfig, ViTForImageClassification

import pipeline
from pipeline.sessions import session_for
from tests import parallel_worker
from tests.conftest import QUICK

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
SCRIPT = """
from pathlib import Path
import torch
from pipeline import model_zoo
from tests.parallel_worker import loaded

model_zoo.register(
    name="from_shards",
    model_fn=lambda: loaded({source!r}, Path({cache!r})),
    data_gen_fn=lambda: {{"x": torch.randn(1, 3, 16, 16)}},
    output_transform_fn=lambda output: {{"logits": output}},
)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parallel")


@pytest.fixture(scope="module")
def single_process(folder):
    """transformers' own model is the reference, so the key mapping is under test too."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = ViTConfig(image_size=16, patch_size=4, num_hidden_layers=2, num_labels=10, **sizes)
    model = ViTForImageClassification(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder / "hub")
    pixels, labels = torch.randn(8, 3, 16, 16), torch.randint(10, (8,))
    torch.save([pixels, labels], folder / "batch.pt")
    output = model(pixels, labels=labels)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.classifier.named_parameters()}
    return {"logits": output.logits.detach(), **gradients}


@pytest.fixture(scope="module")
def saved(folder, single_process):
    """The folder, after the four processes have run both layouts."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [sys.executable, parallel_worker.__file__, folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        start_new_session=True,
    ) as launcher:
        try:
            assert launcher.wait(timeout=300) == 0
        finally:
            if launcher.returncode is None:
                os.killpg(launcher.pid, signal.SIGKILL)
    return folder


@pytest.mark.parametrize(("layout", "ranks"), [("tensor", [0, 1, 2, 3]), ("pipeline", [1, 3])])
def test_logits_and_head_gradients_match_one_process(saved, single_process, layout, ranks):
    for rank in ranks:
        results = torch.load(saved / f"{layout}-{rank}.pt")
        torch.testing.assert_close(results, single_process, **CLOSE)


@pytest.mark.parametrize(("layout", "pieces"), [("tensor", 4), ("pipeline", 2)])
def test_the_shards_hold_exactly_the_original_weights(saved, layout, pieces):
    entries = FileSystemReader(saved / layout).read_metadata().state_dict_metadata
    assert len(entries["model.blocks.1.attn.qkv.weight"].chunks) == pieces
    assert "optimizer.state.head.weight.momentum_buffer" in entries
    assert len(list((saved / layout).glob("*.distcp"))) == 4
    ours, original = (parallel_worker.loaded(saved / n, saved / "cache") for n in (layout, "hub"))
    torch.testing.assert_close(ours.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", parallel_worker.LAYOUTS)
@pytest.mark.slow
def test_the_shards_export_to_the_same_outputs(saved, single_process, tmp_path, layout):
    script = SCRIPT.format(source=str(saved / layout), cache=str(saved / "cache"))
    (tmp_path / "script.py").write_text(script)
    pixels = torch.load(saved / "batch.pt")[0].numpy()
    np.savez(tmp_path / "x.npz", x=pixels)
    recipe = {
        "model": "from_shards",
        "user_script": str(tmp_path / "script.py"),
        "data": {"source": str(tmp_path / "x.npz")},
        "passes": ["export"],
        "latency": QUICK,
        "output": str(tmp_path / "out"),
        "cache": str(tmp_path / "cache"),
    }
    pipeline.run(recipe)
    logits = session_for(tmp_path / "out/model.onnx").run({"x": pixels})["logits"]
    np.testing.assert_allclose(logits, single_process["logits"].numpy(), **CLOSE)
