"""Models from the zoo, from folders and from ONNX files, and their export."""

import shutil

import numpy as np
import onnx
import pytest

from pipeline import ModelAttribute, PipelineError, model_zoo
from pipeline.models.zoo.registry import ModelZooRegistry
from tests.conftest import NAMES
from tests.graphs import graph, normal, operators, outputs


def test_the_registry_has_the_seed_interface():
    zoo = ModelZooRegistry()
    attribute = ModelAttribute(has_control_flow=True)
    for name in ("vit_small", "vit_large", "bert"):
        zoo.register(
            name=name,
            model_fn=int,
            data_gen_fn=dict,
            output_transform_fn=str,
            model_attribute=attribute,
        )
    assert zoo["bert"] == (int, dict, str, None, attribute)
    assert list(zoo.get_sub_registry("vit", exclude=["large"])) == ["vit_small"]
    assert list(zoo.get_sub_registry(("small", "bert"))) == ["vit_small", "bert"]
    assert zoo.get_sub_registry("VIT", allow_empty=True) == {}
    with pytest.raises(AssertionError):
        zoo.get_sub_registry("VIT")


@pytest.mark.parametrize("name", model_zoo.get_sub_registry("transformers_vit"))
def test_zoo_entries_work_as_the_seeds_use_them(name):
    model_fn, data_gen_fn, transform, loss_fn, _ = model_zoo[name]
    assert loss_fn(transform(model_fn()(**data_gen_fn()))).isfinite()


@pytest.mark.slow
def test_a_checkpoint_of_another_implementation_keeps_its_accuracy(run, tiny_vit):
    script = """
    import timm, torch
    from functools import partial

    def build():
        norm = partial(torch.nn.LayerNorm, eps=1e-12)
        model = timm.models.VisionTransformer(
            16, 4, num_classes=10, embed_dim=64, depth=2, num_heads=2, mlp_ratio=2, norm_layer=norm
        )
        model.pretrained_cfg = dict(
            input_size=(3, 16, 16), crop_pct=1, mean=[0.3] * 3, std=[0.9] * 3,
            interpolation="bilinear"
        )
        return model

    model_zoo.register("fused", build, lambda: {"x": torch.randn(1, 3, 16, 16)}, lambda y: y)
    """
    try:
        data = {"label_map": {name: index for index, name in enumerate(NAMES)}}
        report = run(data, script, model="fused", weights=str(tiny_vit / "model.safetensors"))
    finally:
        del model_zoo["fused"]
    assert report.stages[-1].metrics["top1"].value > 0.85


def test_a_folder_takes_its_weights_from_the_recipe(run, tmp_path, tiny_vit):
    bare = shutil.copytree(tiny_vit, tmp_path / "bare")
    weights = (bare / "model.safetensors").rename(tmp_path / "weights.safetensors")
    report = run(model=str(bare), weights={"source": str(weights)}, passes=["export"])
    assert report.stages[0].metrics == run(passes=["export"]).stages[0].metrics


def test_torchvision_models_by_name(run, tmp_path):
    import torch
    import torchvision

    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "weights.pt")
    data = {"evaluation": {"size": 2}, "labels": "none"}
    model = {"model": "torchvision/squeezenet1_1", "weights": str(tmp_path / "weights.pt")}
    assert run(data, passes=["export"], **model).task == "image-classification"
    with pytest.raises(PipelineError, match="Did you mean 'resnet50'"):
        run(model="torchvision/resnet-50")


def test_random_weights_never_report_accuracy(run):
    sizes = {"calibration": {"size": 4}, "evaluation": {"size": 4}}
    report = run(sizes, model="transformers_vit_for_image_classification")
    assert "random weights" in report.summary
    assert "top1" not in report.stages[-1].metrics
    assert report.stages[-1].metrics["snr_db"].value > 20


@pytest.fixture
def registered(run, tmp_path):
    """Runs a module of the user's on an npz file of the given sample shape."""

    def registered(module, shape, **sections):
        np.savez(tmp_path / "x.npz", x=normal(24, *shape))
        script = f"""
import timm, torch, torchvision
class Net(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.body = torch.nn.Linear(8, 8), forward
    def forward(self, x):
        return self.body(self.layer(x))
def build():
    model = {module}
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model
model_zoo.register("mine", build, lambda: dict(x=torch.randn(1, *{shape})), lambda y: dict(y=y))
"""
        try:
            return run({"source": str(tmp_path / "x.npz")}, script, model="mine", **sections)
        finally:
            del model_zoo["mine"]

    return registered


@pytest.mark.parametrize(
    "module",
    [
        "timm.models.VisionTransformer(32, 8, num_classes=7, embed_dim=32, depth=2, num_heads=2)",
        "torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=7)",
    ],
)
@pytest.mark.slow
def test_the_rewrites_serve_other_implementations(registered, module):
    report = registered(module, (3, 32, 32))
    applied = {r["name"]: r["applied"] for r in report.stages[1].details["rewrites"]}
    assert (applied["fuse_attention"], applied["patch_product"], applied["read_rows"]) == (2, 1, 1)
    assert report.stages[-1].metrics["snr_db"].value > 30


def test_batch_and_length_stay_dynamic(registered, tmp_path):
    report = registered("Net(lambda h: h.softmax(1))", (6, 8))
    assert report.stages[0].details["checked_shapes"][:2] == [{"x": [1, 5, 8]}, {"x": [3, 3, 8]}]
    assert outputs(onnx.load(tmp_path / "out/model.onnx"), x=normal(5, 11, 8))[0].shape == (
        5,
        11,
        8,
    )


@pytest.mark.parametrize("body", ["torch.stack([row for row in h])", "h * 2 if len(h) == 2 else h"])
def test_an_export_tied_to_the_traced_batch_is_refused(registered, body):
    with pytest.raises(PipelineError, match=r"export.*batch"):
        registered(f"Net(lambda h: {body})", (8,))


def test_an_output_folder_is_a_model_too(run, tmp_path):
    first = run(passes=["export"], output=str(tmp_path / "fp32"))
    second = run(model=str(tmp_path / "fp32/model.onnx"))
    assert second.stages[0].metrics == first.stages[0].metrics
    assert second.stages[-1].metrics["agreement"].value > 0.95


@pytest.mark.parametrize("batch", ["n", 1, 4])
def test_an_old_onnx_file_keeps_its_interface(run, tmp_path, batch):
    text = f"""g (float[{batch}, 16] features) => (float[{batch}, 6] scores) {{
        h = Gemm(features, u, b)  a = Relu(h)  z = MatMul(a, w)  scores = Softmax(z) }}"""
    source = graph(text, opset=11, u=(16, 32), b=(32,), w=(32, 6))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.savez(tmp_path / "x.npz", features=normal(45, 16))
    report = run({"source": str(tmp_path / "x.npz")}, model=str(tmp_path / "m.onnx"))
    assert report.stages[-1].metrics["kl"].value < 1e-3
    assert report.stages[-1].metrics["kl"].n == 23
    model = onnx.load(tmp_path / "out/model.onnx")
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    assert operators(model)["MatMulIntegerToFloat"] == 2


@pytest.mark.slow
def test_large_models_keep_their_weights_beside_them(run, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.graph.files._SINGLE_FILE_BYTES", 1000)
    sizes = []
    for _ in range(2):
        report = run(cache=str(tmp_path / "cache"))
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "out").glob("model.onnx*")))
    assert sizes == [report.stages[-1].size_bytes] * 2
    assert "model.onnx.data" in report.files
    shutil.rmtree(tmp_path / "cache")
    assert outputs(onnx.load(tmp_path / "out/model.onnx"), pixel_values=normal(2, 3, 16, 16))
    monkeypatch.undo()
    run(passes=["export", {"optimize": {"skip": ["fold"]}}], cache=str(tmp_path / "cache"))
    assert not (tmp_path / "out/model.onnx.data").exists()


def test_models_that_cannot_be_used(run, tmp_path, tiny_vit):
    from safetensors.numpy import load_file, save_file

    (tmp_path / "text.onnx").write_text("not a model")
    headless = shutil.copytree(tiny_vit, tmp_path / "headless")
    weights = load_file(headless / "model.safetensors")
    save_file(
        {k: v for k, v in weights.items() if "classifier" not in k}, headless / "model.safetensors"
    )
    for model, message in {
        "vit-bsae": "Did you mean 'vit-base'",
        str(tmp_path / "gone.onnx"): "does not exist",
        str(tmp_path / "text.onnx"): "not an ONNX file",
        str(tmp_path): r"config\.json",
        str(headless): r"no weights for 'classifier\.bias'",
    }.items():
        with pytest.raises(PipelineError, match=message):
            run(model=model)
