"""Image embeddings, against scikit-learn's nearest neighbours."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors

import pipeline
from pipeline.models.find import find_model
from tests.conftest import NAMES
from tests.graphs import graph, normal
from tests.small import Small
from tests.tasks.test_search import SWAP

WEIGHTS = normal(48, 32)


def embedder(small, name, weights):
    text = """g (float[n, 3, 4, 4] pixel_values) => (float[n, 32] y) {
        flat = Flatten(pixel_values)  y = MatMul(flat, w)
    }"""
    small.image_model(name)
    return small._saved(name, graph(text, w=weights))


def neighbours(vectors, count):
    return NearestNeighbors(n_neighbors=count, metric="cosine").fit(vectors).kneighbors()[1]


@pytest.mark.parametrize("labels", ["auto", "none"])
def test_neighbours_and_accuracy_equal_scikit_learns(tmp_path, image_folder, labels):
    small, noisy = Small(tmp_path), WEIGHTS + normal(48, 32, seed=2) / 4
    data = {"source": str(image_folder), "evaluation": {"size": 150}, "labels": labels}
    sections = {"model": str(embedder(small, "sound", WEIGHTS)), "task": "image-embeddings"}
    swap = [{"swap": {"file": str(embedder(small, "noisy", noisy) / "model.onnx")}}]
    report = small.run(data, SWAP, passes=swap, goals={"min_neighbours": 97}, **sections)
    store = small.inputs(data, **sections).evaluation.data.store
    pixels = np.concatenate([batch.arrays["pixel_values"] for batch in store]).reshape(150, -1)
    before, after = (neighbours(pixels @ weights, 10) for weights in (WEIGHTS, noisy))
    kept = np.mean([len({*old} & {*new}) / 10 for old, new in zip(before, after, strict=True)])
    assert report.stages[-1].metrics["neighbours"].value == pytest.approx(kept, abs=1e-3)
    assert {goal.name: goal.verdict for goal in report.goals}["min_neighbours"] == "fail"
    if labels == "auto":
        names = np.array(store.labels)
        assert set(names) == set(NAMES)
        accuracy = np.mean(names[before[:, 0]] == names)
        assert report.stages[0].metrics["knn_top1"].value == pytest.approx(accuracy)
        assert report.differences.flips[0].label in NAMES
    with pytest.warns(UserWarning, match="failed its goals"):
        (vector,) = pipeline.load(tmp_path / "out").predict([Image.new("RGB", (4, 4), "white")])
    np.testing.assert_allclose(vector, noisy.sum(axis=0), atol=1e-4)


def test_the_only_image_of_a_class_is_not_counted(tmp_path):
    small = Small(tmp_path)
    small.path(0).unlink()
    report = small.run(model=str(embedder(small, "sound", WEIGHTS)), task="image-embeddings")
    assert report.stages[0].metrics["knn_top1"].n == 10
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize("kind", ["Dinov2", "ViT", "ResNet", "timm"])
def test_a_folder_without_a_head_gives_its_pooled_vector(tmp_path, processor, kind):
    import timm
    import torch
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    if kind == "timm":
        arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 18, "depth": 1}
        model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments)
        timm.models._hub.save_for_hf(model, tmp_path, model_args=arguments)
        assert json.loads((tmp_path / "config.json").read_text())["num_classes"] == 0
    else:
        sizes = {"hidden_sizes": [16], "depths": [1]} if kind == "ResNet" else sizes
        config = getattr(transformers, f"{kind}Config")(image_size=16, **sizes)
        # As the first DINO was saved.
        options = {"add_pooling_layer": False} if kind == "ViT" else {}
        model = getattr(transformers, f"{kind}Model")(config, **options)
        model.save_pretrained(tmp_path)
        processor.save_pretrained(tmp_path)
    spec = find_model(str(tmp_path))
    loaded = spec.load()
    with torch.no_grad():
        ours, own = loaded.call(loaded.example), model.eval()(loaded.example["pixel_values"])
    if kind != "timm":
        own = own.last_hidden_state[:, 0] if kind == "ViT" else own.pooler_output.flatten(1)
    assert (spec.uncached_signature().task, list(ours)) == ("image-embeddings", ["image_embedding"])
    np.testing.assert_allclose(ours["image_embedding"], own, atol=1e-5)
