"""Output folders under Optimum, which needs an environment of its own: ``make check-optimum``.

Each report's Optimum lines run there unchanged. Their outputs must equal those of plain ONNX
Runtime here, on what this environment's processor makes of the same text or image. The lines for
sentence-transformers run there too, and must give what the original folder gives here.
"""

import os
import re
import subprocess

import numpy as np
import onnxruntime as ort
import pytest
import sentence_transformers as st
import torch
import transformers
from PIL import Image

import pipeline
from tests.models import test_sentence as sentence
from tests.tasks.test_text_tasks import jsonl, sentences, trained

TEXT = "a good river rests far off"
HEADS = {
    "text-classification": "BertForSequenceClassification",
    "token-classification": "BertForTokenClassification",
    "question-answering": "BertForQuestionAnswering",
    "fill-mask": "BertForMaskedLM",
    "embeddings": "BertModel",
}
CASES = [*HEADS, "image-classification", "fixed-shapes", "cuda-form", "plain-tokenizer"]
SENTENCE_CASES = ["every-module", "first-token", "adapter", "reranker"]
RUN_SNIPPETS = """
import os, pathlib, sys, traceback
import numpy as np

for folder in sys.argv[1:]:
    os.chdir(folder)
    try:
        exec(pathlib.Path("snippet.py").read_text(), scope := {})
        np.savez("optimum.npz", **{k: v.numpy() for k, v in scope["outputs"].items()})
    except Exception:
        pathlib.Path("error.txt").write_text(traceback.format_exc())
"""


def tiny_image_model(folder, processor):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_attention_heads=2, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    # A run on values that the processor never gives would have no lines for Optimum.
    pictures = np.random.default_rng(0).integers(0, 256, (32, 16, 16, 3), np.uint8)
    pixels = np.stack(processor([*pictures])["pixel_values"])
    np.savez(folder / "rows.npz", pixel_values=pixels)
    return str(folder / "model"), str(folder / "rows.npz")


@pytest.fixture(scope="module")
def folders(tmp_path_factory, processor, shared_cache):
    made = {}
    for case in CASES:
        folder = tmp_path_factory.mktemp(case)
        if case == "image-classification":
            model, source = tiny_image_model(folder, processor)
        else:
            model = trained(folder, HEADS.get(case, HEADS["text-classification"]), None)
            source = jsonl(folder, [{"text": " ".join(words)} for words in sentences(32)])
        if case == "plain-tokenizer":
            core = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
            names = ["input_ids", "token_type_ids", "attention_mask"]
            transformers.TokenizersBackend(
                tokenizer_object=core,
                pad_token="[PAD]",
                extra_special_tokens=["[MASK]"],
                model_input_names=names,
            ).save_pretrained(model)
        recipe = {
            "model": model,
            "data": {"source": source, "calibration": {"size": 16}, "evaluation": {"size": 8}},
            "latency": {"runs": 1},
            "report": {"diagnose": "never"},
        }
        if case == "fixed-shapes":
            fixed = {"fix_shapes": {"axes": {"batch": 2, "sequence": 12}}}
            recipe["passes"] = ["optimize", "quantize", fixed]
        elif case == "cuda-form":
            recipe["passes"] = ["optimize", {"quantize": {"target": "cuda"}}, "float16"]
        elif case == "text-classification":
            # The subfolder's model must not be taken for the main one.
            recipe["build_for"] = ["cuda"]
        made[case] = folder / "out"
        report = pipeline.run(recipe, output=made[case], cache=shared_cache)
        (made[case] / "snippet.py").write_text(report.usage["optimum"].replace("Your text.", TEXT))
    command = [os.environ["OPTIMUM_PYTHON"], "-c", RUN_SNIPPETS, *made.values()]
    subprocess.run(command, check=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    return made


@pytest.mark.parametrize("case", CASES)
def test_optimum_gives_what_onnx_runtime_does(folders, processor, case):
    folder = folders[case]
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
    if case == "image-classification":
        inputs = processor([Image.new("RGB", (256, 256))], return_tensors="np")
    else:
        fixed = {"padding": "max_length", "max_length": 12} if case == "fixed-shapes" else {}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer([TEXT] * (2 if fixed else 1), return_tensors="np", **fixed)
    session = ort.InferenceSession(folder / "model.onnx")
    with np.load(folder / "optimum.npz") as found:
        assert len(found) == (2 if case == "question-answering" else 1)
        for name, actual in found.items():
            np.testing.assert_allclose(actual, session.run([name], dict(inputs))[0], atol=1e-5)


@pytest.mark.parametrize("case", ["plain-tokenizer", "image-classification"])
def test_a_cards_lines_give_what_the_reports_do(folders, case, tmp_path, cli):
    hub = tmp_path / "hub"
    assert cli("package", folders[case], "--output", hub, "--allow-failed")[0] == 0
    lines = re.search(r"Optimum.*?```python(.*?)```", (hub / "README.md").read_text(), re.S)[1]
    (hub / "snippet.py").write_text(lines.replace("Your text.", TEXT))
    command = [os.environ["OPTIMUM_PYTHON"], "-c", RUN_SNIPPETS, hub]
    subprocess.run(command, check=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert not (hub / "error.txt").exists(), (hub / "error.txt").read_text()
    found, expected = (np.load(x / "optimum.npz")["logits"] for x in (hub, folders[case]))
    np.testing.assert_array_equal(found, expected)


RUN_SENTENCE_SNIPPETS = f"""
import os, pathlib, sys, traceback
import numpy as np

for folder in sys.argv[1:]:
    os.chdir(folder)
    try:
        exec(pathlib.Path("snippet.py").read_text(), scope := {{}})
        model, texts = scope["model"], {sentence.TEXTS}
        if hasattr(model, "predict"):
            np.save("found.npy", model.predict({sentence.PAIRS}))
        else:
            np.save("found.npy", [model.encode(texts), model.encode_document(texts)])
    except Exception:
        pathlib.Path("error.txt").write_text(traceback.format_exc())
"""


@pytest.fixture(scope="module")
def sentence_folders(tmp_path_factory, shared_cache):
    root, parts = tmp_path_factory.mktemp("sentence"), sentence.parts
    encoder = trained(root, "BertModel", None)
    sentence.CASED.save_pretrained(encoder)
    sentence.every_module(root / "every-module", encoder)
    sentence.saved(root / "first-token", encoder, parts.Pooling(32, "cls"), parts.Normalize())
    sentence.with_adapter(root / "adapter", encoder)
    head = trained(root / "head", "BertForSequenceClassification", None, num_labels=1)
    st.CrossEncoder(head, max_length=16).save(str(root / "reranker"), create_model_card=False)
    source = jsonl(root, [{"text": " ".join(words)} for words in sentences(64)])
    for case in SENTENCE_CASES:
        recipe = {"model": str(root / case), "data": {"source": source}, "latency": {"runs": 1}}
        recipe |= {"passes": ["export", "optimize"]} if case != "first-token" else {}
        report = pipeline.run(recipe, output=root / f"{case}-out", cache=shared_cache)
        (root / f"{case}-out/snippet.py").write_text(report.usage["sentence-transformers"])
    command = [os.environ["OPTIMUM_PYTHON"], "-c", RUN_SENTENCE_SNIPPETS, *root.glob("*-out")]
    subprocess.run(command, check=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    return root


@pytest.mark.parametrize("case", SENTENCE_CASES)
def test_sentence_transformers_gives_what_the_original_does(sentence_folders, case):
    original, folder = str(sentence_folders / case), sentence_folders / f"{case}-out"
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
    if case == "reranker":
        expected = st.CrossEncoder(original).predict(sentence.PAIRS)
    else:
        model = st.SentenceTransformer(original)
        expected = [model.encode(sentence.TEXTS), model.encode_document(sentence.TEXTS)]
    tolerance = 0.02 if case == "first-token" else 1e-4  # that one is int8
    np.testing.assert_allclose(np.load(folder / "found.npy"), expected, atol=tolerance)
