"""``make benchmark-gpu`` on tiny models, with the CPU provider in the GPU's place."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

from benchmarks.gpu.results import Results
from tests.tasks.test_text_tasks import TOKENIZER, sentences

ROOT = Path(__file__).parents[1]
LIKE_CUDA = """
from pipeline.targets.base import Target
from pipeline.targets.cuda import Cuda

@Registry.register_target("like_cuda")
class LikeCuda(Cuda):
    execution_providers, device, in_genai = Target.execution_providers, "cpu", ""
"""
pytestmark = pytest.mark.slow


def test_each_case_is_timed_beside_its_peer_though_one_fails(tmp_path, tiny_vit, image_folder):
    models, data, script = tmp_path / "models", tmp_path / "data", tmp_path / "script.py"
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=600, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    transformers.BertForSequenceClassification(config).save_pretrained(models / "bert")
    TOKENIZER.save_pretrained(models / "bert")
    (models / "vit").symlink_to(tiny_vit)
    (data / "wikitext2").mkdir(parents=True)
    (data / "imagenet").symlink_to(image_folder)
    for seed, split in enumerate(("train", "validation")):
        (data / f"wikitext2/{split}.txt").write_text(" . ".join(map(" ".join, sentences(99, seed))))
    script.write_text((ROOT / "user_scripts/imagenet.py").read_text() + LIKE_CUDA)
    changes = {"providers": ["like_cuda"], "user_script": str(script), "latency.runs": 2}
    changes |= {"data.pre_process": None, "data.post_process": None, "data.calibration.size": 16}
    command = [sys.executable, "-m", "benchmarks.gpu", "vit-base", "bert-base", "bert-base-packed"]
    command += ["--data", data, "--models", models, "--output", tmp_path / "out"]
    command += ["--samples=16", "--turns=3"]
    command += [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    results = Results(tmp_path / "out")
    assert (done.returncode, done.stdout) == (1, results.text)
    figures = {(row[0], row[1]): row[2] for kind, row in results.rows if kind == "figures"}
    errors = {case: text for (case, title), text in figures.items() if title == "Error"}
    assert [*errors] == ["bert-base-packed"], done.stderr
    assert "only CUDAExecutionProvider can run" in errors["bert-base-packed"]
    timed = [row for kind, row in results.rows if kind == "ms"]
    assert [row[:2] for row in timed] == [
        [case, size] for case in ("vit-base", "bert-base") for size in ("1", "32")
    ]
    assert all(float(cell) > 0 for row in timed for cell in row[2:6])
    distances = [float(x) for (_, title), x in figures.items() if "distance" in title]
    assert len(distances) == 4 and max(distances) < 5
    assert float(figures["vit-base", "predict, images a second"]) > 0


def test_a_peer_that_does_not_fuse_is_refused(tmp_path, tiny_vit, pixels, monkeypatch):
    from benchmarks.gpu import peers

    monkeypatch.setitem(peers.ATTENTIONS, "vit", "sdpa")
    with pytest.raises(RuntimeError, match="0 Attention nodes in 2 layers"):
        peers.build_peer("vit", tiny_vit, {"pixel_values": pixels[:2]}, tmp_path / "peer.onnx")


def test_ratios_are_the_peers_time_over_ours_and_a_failed_verdict_fails(tmp_path):
    results, times = Results(tmp_path), [np.full(9, x / 1000) for x in (6, 1, 2, 4)]
    results.start("A card")
    results.add_speed("net", 1, "ms", times, 2.8)
    results.add("net", "Verdict", "inconclusive")
    assert "| 6 | 1 | 2 | 4 | 3.00 [3.00, 3.00] | 2.8, met | 0.50 [0.50, 0.50] | 1, missed" in (
        results.text
    )
    assert not results.has_failed
    results.add("other", "Verdict", "fail")
    assert results.has_failed
