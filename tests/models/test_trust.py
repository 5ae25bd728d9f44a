"""A model from a stranger reads no other file, and runs no code unless the recipe asks."""

import json
import shutil

import numpy as np
import onnx
import pytest

from pipeline import PipelineError
from pipeline.models.find import find_model
from tests.graphs import graph, normal

PLACES = {
    "weight": "y = MatMul(x, w)",
    "constant": "w = Constant<value = float[1] {0}>()  y = MatMul(x, w)",
    "branch": """yes = Constant<value = bool {1}>()
        y = If(yes) <then_branch = a () => (float[n, 4] p) { p = MatMul(x, w) },
                     else_branch = b () => (float[n, 4] q) { q = Identity(x) }>""",
}


def with_external_weight(folder, place, location):
    model = graph(f"g (float[n, 4] x) => (float[n, 4] y) {{ {PLACES[place]} }}")
    nodes = model.graph.node
    if place == "constant":
        tensor = nodes[0].attribute[0].t
    else:
        tensor = (nodes[1].attribute[0].g if place == "branch" else model.graph).initializer.add()
    tensor.CopyFrom(onnx.numpy_helper.from_array(normal(4, 4), "w"))
    onnx.external_data_helper.set_external_data(tensor, str(location))
    tensor.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return str(folder / "m.onnx")


@pytest.mark.parametrize("place", PLACES)
def test_external_weights_stay_in_the_models_folder(tmp_path, place):
    secret, folder = tmp_path / "secret", tmp_path / "model"
    folder.mkdir()
    for file in (secret, folder / "own"):
        file.write_bytes(normal(4, 4).tobytes())
    (folder / "link").symlink_to(secret)
    (folder / "twin").hardlink_to(secret)
    (folder / "short").write_bytes(b"1234")
    faults = {"../secret": "outside", secret: "outside", "link": "outside", "twin": "hard link"}
    for location, fault in {**faults, "gone": "missing", "short": "4 of 64 bytes"}.items():
        with pytest.raises(PipelineError, match=fault):
            find_model(with_external_weight(folder, place, location))

    model = with_external_weight(folder, place, "own")
    before = find_model(model).fingerprint
    (folder / "own").write_bytes(np.ones((4, 4), "f").tobytes())
    assert find_model(model).fingerprint != before


OWN_CODE = """
import pathlib, torch, transformers

pathlib.Path({mark!r}).touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class OwnForImageClassification(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.head = torch.nn.Linear(3, 10)
        self.post_init()

    def forward(self, pixel_values):
        return {{"logits": self.head(pixel_values.mean((2, 3)))}}
"""


def test_a_models_own_code_runs_only_when_the_recipe_asks(run, tmp_path, tiny_vit):
    from safetensors.numpy import save_file

    folder, mark = shutil.copytree(tiny_vit, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    weights = {"head.weight": normal(10, 3), "head.bias": normal(10)}
    save_file(weights, folder / "model.safetensors")
    classes = {
        "AutoConfig": "own.OwnConfig",
        "AutoModelForImageClassification": "own.OwnForImageClassification",
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(PipelineError, match="set trust_remote_code: true"):
        run(model=str(folder))
    assert not mark.exists()

    report = run(model=str(folder), trust_remote_code=True, passes=["export"])
    assert mark.exists()
    assert report.stages[0].details["max_error"] < 1e-5
    before = find_model(str(folder), trusts_code=True).fingerprint
    (folder / "own.py").write_text("# changed")
    assert find_model(str(folder), trusts_code=True).fingerprint != before


def test_a_hooks_name_is_never_a_path(run, tmp_path, shared_cache):
    script = "Registry.register_pass('../../escape')(lambda model: model)"
    assert run(script=script, passes=["../../escape"]).stages[-1].name == "../../escape"
    assert not list(shared_cache.parent.parent.rglob("escape*"))


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_damaged_file_in_a_models_folder_gives_one_message(run, tmp_path, tiny_vit, name):
    folder = shutil.copytree(tiny_vit, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(PipelineError, match=f"model: cannot load .*{folder}"):
        run(model=str(folder))
