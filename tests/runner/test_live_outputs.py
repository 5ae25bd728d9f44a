"""Every tensor that a live module returns is exported and judged."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers

import pipeline
from pipeline import PipelineError
from pipeline.models.structured import named_tensors
from tests.graphs import normal

NEGATING = """
import onnx
from pipeline import Registry

@Registry.register_pass
def negate(model, output):
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["sound" if name == output else name for name in names]
    model.graph.node.append(onnx.helper.make_node("Neg", ["sound"], [output]))
"""


@dataclass
class Pose:
    angles: torch.Tensor


class Nested(torch.nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.trunk, self.head, self.wrap = torch.nn.Linear(8, 8), torch.nn.Linear(8, 4), wrap

    def forward(self, x):
        return self.wrap(self.head(hidden := self.trunk(x)), hidden)


def run(module, data, tmp_path, **overrides):
    settings = {"passes": ["export"], "latency.runs": 1, "report.diagnose": "never"} | overrides
    places = {"output": tmp_path / "out", "cache": tmp_path / "cache"}
    return pipeline.run(module, data=data, overrides=settings, **places)


def test_nested_outputs_are_exported_and_judged(tmp_path):
    def wrap(y, h):
        return {"heads": {"pose": Pose(h.tanh())}, "maps": [h, (2 * h,)], "x": -h, "logits": y}

    torch.manual_seed(0)
    module, rows = Nested(wrap), torch.from_numpy(normal(200, 8))
    report = run(module, list(rows), tmp_path)
    names = ["logits", "x_out", "heads.pose.angles", "maps.0", "maps.1.0"]
    assert ([output.name for output in report.outputs], report.verdict) == (names, "pass")
    (found,) = ort.InferenceSession(tmp_path / "out/model.onnx").run(names[4:], {"x": rows.numpy()})
    np.testing.assert_allclose(found, 2 * module.trunk(rows).detach(), atol=1e-5)

    (script := tmp_path / "negating.py").write_text(NEGATING)
    passes = [{"negate": {"output": "maps.1.0"}}]
    report = run(module, list(rows), tmp_path, user_script=str(script), passes=passes)
    assert [x.name for x in report.outputs if x.goal.verdict == "fail"] == ["maps.1.0"]
    assert report.verdict == "fail"


def test_a_list_with_an_item_for_each_sample_is_refused(tmp_path):
    with pytest.raises(PipelineError, match="Stack a list with an item for each sample"):
        run(Nested(lambda y, h: (y, list(h))), list(torch.ones(8, 8)), tmp_path)


class Towers(torch.nn.Module):
    def forward(self, images, texts):
        return {"logits_per_image": images @ texts.T}


def test_similarities_within_a_batch_need_batches_to_pass(tmp_path):
    rows = [{"images": a, "texts": b} for a, b in torch.from_numpy(normal(800, 2, 8))]
    report = run(Towers(), rows, tmp_path)
    assert (report.task, report.verdict) == ("tensors", "inconclusive")
    assert "Set data.batch_size" in report.summary
    assert run(Towers(), rows, tmp_path, **{"data.batch_size": 4}).verdict == "pass"


@pytest.mark.slow
def test_clip_is_no_text_embedder_and_its_folder_gets_advice_that_works(tmp_path, image_folder):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "projection_dim": 16}
    parts = {"text_config": small | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 49}}
    parts["vision_config"] = small | {"image_size": 16, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(projection_dim=16, **parts))
    rows = [
        {"input_ids": torch.tensor([*torch.randint(49, [5]), 49]), "pixel_values": pixels}
        for pixels in torch.randn(80, 3, 16, 16)
    ]
    report = run(model, rows, tmp_path)
    assert (report.task, report.verdict) == ("zero-shot-image-classification", "inconclusive")
    assert "no better than guessing" in report.summary
    report = run(model, rows, tmp_path, task="tensors")
    assert (report.verdict, report.outputs[0].name) == ("inconclusive", "logits_per_image")

    model.save_pretrained(folder := tmp_path / "clip")
    recipe = {"model": str(folder), "task": "image-embeddings"}
    with pytest.raises(PipelineError, match="CLIPVisionModelWithProjection"):
        run(recipe, image_folder, tmp_path)
    tower = transformers.CLIPVisionModelWithProjection.from_pretrained(folder)
    for part in (tower, transformers.CLIPImageProcessor(size=16, crop_size=16)):
        part.save_pretrained(tmp_path / "tower")
    assert run({"model": str(tmp_path / "tower")}, image_folder, tmp_path).task == recipe["task"]


def test_the_answer_comes_before_nested_tensors_of_any_container():
    y, h, holder = torch.ones(2), torch.zeros(2), type("Holder", (), {})()
    holder.map, holder.weight = h, torch.nn.Parameter(y)
    normal_law = torch.distributions.Normal(h, y)
    output = {"aux": deque([h]), "held": holder, "law": normal_law, "head": {"logits": h}, "out": y}
    names = ["out", "head.logits", "aux.0", "held.map", "law.loc", "law.scale"]
    assert [*named_tensors(output, {})] == names
