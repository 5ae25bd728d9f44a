"""Folders as peft, Trainer, timm and torchvision's users save them, here and on a hub."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from pipeline import PipelineError
from pipeline.core.cache import Cache
from pipeline.models.architectures import hub_task_of
from pipeline.models.checkpoints import find_checkpoint
from pipeline.models.checkpoints.options import WeightsOptions
from pipeline.models.find import find_model
from tests.hub import serving
from tests.models.test_sentence import edit
from tests.tasks.test_text_tasks import TOKENIZER, jsonl, sentences, trained


def assert_computes(spec, module):
    model = spec.load()
    with torch.no_grad():
        expected = module.eval()(*list(model.example.values())[:1], **_others(model.example))
        actual = model.call(model.example)["logits"]
    np.testing.assert_allclose(actual, getattr(expected, "logits", expected), atol=1e-5)


def _others(example):
    return dict(list(example.items())[1:])


def adapted(module, folder, **options):
    """With random values in place of training."""
    options = {"target_modules": ["query", "value"], "init_lora_weights": False} | options
    model = peft.get_peft_model(module, peft.LoraConfig(**options))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model


@pytest.fixture
def project(tmp_path):
    """A bare encoder in ``model``, and in ``runs/lora`` an adapter with a head of five classes."""
    base = trained(tmp_path / "project", "BertModel", None)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    model = adapted(module, tmp_path / "project/runs/lora", task_type="SEQ_CLS")
    return tmp_path / "project", model


@pytest.mark.parametrize(
    "name", [None, "model", "../../model", "./project/model", "/gone/model", r"C:\work\model"]
)
def test_an_adapter_finds_its_base(project, name):
    root, model = project
    if name:
        edit(root / "runs/lora/adapter_config.json", base_model_name_or_path=name)
    spec = find_model(str(root / "runs/lora"))
    signature = spec._read_signature()
    assert (signature.task, signature.class_count) == ("text-classification", 5)
    assert_computes(spec, model)


def test_an_adapter_beside_its_base_is_merged_once(project):
    root, model = project
    shutil.copytree(root / "runs/lora", root / "model", dirs_exist_ok=True)
    assert_computes(find_model(str(root / "model")), model)


def test_an_adapter_with_labels_and_new_tokens(tmp_path):
    base = trained(tmp_path, "BertForMaskedLM", None)
    names = {0: "O", 1: "B-X", 2: "I-X"}
    module = transformers.AutoModelForTokenClassification.from_pretrained(base, id2label=names)
    module.resize_token_embeddings(module.config.vocab_size + 3, mean_resizing=False)
    model = adapted(module, tmp_path / "lora", task_type="TOKEN_CLS", use_dora=True)
    assert_computes(find_model(str(tmp_path / "lora")), model)
    module.config.save_pretrained(tmp_path / "lora")
    signature = find_model(str(tmp_path / "lora"))._read_signature()
    assert (signature.task, signature.class_names) == ("token-classification", ("O", "B-X", "I-X"))


def test_an_image_adapter_with_a_head_of_its_own(tmp_path, tiny_vit):
    load = transformers.AutoModelForImageClassification.from_pretrained
    module = load(tiny_vit, num_labels=3, ignore_mismatched_sizes=True)
    model = adapted(module, tmp_path, target_modules="all-linear", modules_to_save=["classifier"])
    spec, cache = find_model(str(tmp_path)), Cache(tmp_path / "cache")
    assert_computes(spec, model)
    assert spec.signature(cache).class_names is None
    files = spec.output_files(cache)
    assert len(json.loads(files["config.json"].read_text())["id2label"]) == 3
    assert "preprocessor_config.json" in files


def test_the_key_covers_base_and_adapter(project):
    root, model = project
    keys = {find_model(str(root / "runs/lora")).fingerprint}
    trained(root, "BertForMaskedLM", None)
    keys.add(find_model(str(root / "runs/lora")).fingerprint)
    next(weight for weight in model.parameters() if weight.requires_grad).data += 1
    model.save_pretrained(root / "runs/lora")
    assert len({*keys, find_model(str(root / "runs/lora")).fingerprint}) == 3


def test_adapters_that_cannot_be_used(project):
    root, _ = project
    lora = root / "runs/lora"
    edit(lora / "adapter_config.json", target_modules=["query"])
    with pytest.raises(PipelineError, match=r"cannot load the adapter.*unexpected"):
        find_model(str(lora)).load()
    # The masked model has no pooler, and the one that training drew was not saved.
    trained(root, "BertForMaskedLM", None)
    with pytest.raises(PipelineError, match=r"no weights for 'bert\.pooler"):
        find_model(str(lora)).load()
    shutil.rmtree(root / "model")
    with pytest.raises(PipelineError, match=r"needs the base model .*base_model_name_or_path"):
        find_model(str(lora))


@pytest.mark.slow
def test_an_adapter_runs_twice_and_then_without_torch(project, tmp_path):
    import subprocess
    import sys

    source = jsonl(tmp_path, [{"text": " ".join(words)} for words in sentences(60)])
    recipe = {"model": str(project[0] / "runs/lora"), "data": {"source": source}, "output": "out"}
    code = f"import pipeline, sys; pipeline.run({recipe}, cache='c'); print('torch' in sys.modules)"
    for loads_torch in (b"True", b"False"):
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
        assert done.stdout.split()[-1:] == [loads_torch], done.stderr
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]
    assert len(config["id2label"]) == 5


def test_a_trainers_checkpoint(tmp_path):
    folder = Path(trained(tmp_path, "BertForSequenceClassification", None))
    checkpoint = folder / "checkpoint-500"
    checkpoint.mkdir()
    (checkpoint / "trainer_state.json").write_text("{}")
    for name in ("config.json", "model.safetensors"):
        (folder / name).rename(checkpoint / name)
    assert find_model(str(checkpoint)).tokenizer("good") == TOKENIZER("good")
    with pytest.raises(PipelineError, match="folders in it: 'checkpoint-500'"):
        find_model(str(folder))


@pytest.mark.parametrize("names", [["cat", "dog", "eel"], {0: "cat", 1: "dog", 2: "eel"}])
def test_timms_save_for_hf(tmp_path, names):
    import timm

    module = timm.create_model(
        "vit_tiny_patch16_224", num_classes=3, in_chans=1, img_size=32, depth=1
    )
    timm.models._hub.save_for_hf(module, tmp_path, model_config={"label_names": names})
    if isinstance(names, dict):  # as older releases saved it
        stored = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
        edit(tmp_path / "config.json", pretrained_cfg=stored | {"input_size": [3, 160, 160]})
    spec = find_model(str(tmp_path))
    signature = spec._read_signature()
    assert signature.class_names == ("cat", "dog", "eel")
    assert signature.inputs[0].shape == ("batch", 1, 32, 32)
    assert_computes(spec, module)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("squeezenet1_1", {}),
        ("shufflenet_v2_x0_5", {}),
        pytest.param("googlenet", {"aux_logits": False}, marks=pytest.mark.slow),
        pytest.param("inception_v3", {"init_weights": False}, marks=pytest.mark.slow),
    ],
)
def test_torchvision_takes_the_checkpoints_class_count(tmp_path, name, options):
    import torchvision

    module = torchvision.models.get_model(name, num_classes=5, **options)
    torch.save({"model": torch.nn.DataParallel(module).state_dict()}, tmp_path / "w.pt")
    weights = find_checkpoint(WeightsOptions(source=str(tmp_path / "w.pt")), Cache(tmp_path))
    spec = find_model(f"torchvision/{name}", checkpoint=weights)
    assert spec._read_signature().class_count == 5
    assert any("transform_input" in x for x in spec.warnings) == hasattr(module, "transform_input")
    assert_computes(spec, module)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from contextlib import contextmanager

    import huggingface_hub

    @contextmanager
    def hub(name, root, refusing=None):
        with serving(name, root, refusing) as address:
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
            yield

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return hub


@pytest.mark.parametrize("refusing", [None, {"": 404, "revision": 404, "tree": 404}])
def test_a_hub_with_or_without_its_listing(project, hub, refusing):
    root, model = project
    transformers.AutoModel.from_pretrained(root / "model").save_pretrained(
        root / "sharded", max_shard_size="30kB"
    )
    TOKENIZER.save_pretrained(root / "sharded")
    edit(root / "runs/lora/adapter_config.json", base_model_name_or_path="me/base")
    with hub("me/base", root / "sharded", refusing):
        assert_computes(find_model(str(root / "runs/lora")), model)
        with pytest.raises(PipelineError, match="the hub did not serve it"):
            find_model("me/other")
    # The first server is gone, and the cache stands in for it.
    assert_computes(find_model(str(root / "runs/lora")), model)
    edit(root / "runs/lora/adapter_config.json", base_model_name_or_path=str(root / "model"))
    with hub("me/lora", root / "runs/lora", refusing):
        assert_computes(find_model("me/lora"), model)


def test_a_class_names_its_task():
    tasks = {
        "BertModel": "feature-extraction",
        "T5EncoderModel": "feature-extraction",
        "MyOwnForTokenClassification": "token-classification",
        "XLNetForQuestionAnsweringSimple": "question-answering",
        "DeiTForImageClassificationWithTeacher": "image-classification",
        "GPT2LMHeadModel": "text-generation",
        "BartForConditionalGeneration": "text2text-generation",
        "WhisperForConditionalGeneration": "automatic-speech-recognition",
        "Net": None,
    }
    assert {name: hub_task_of(name) for name in tasks} == tasks
