"""sentence-transformers folders: what is exported equals the library's own result."""

import json
import shutil

import numpy as np
import onnx
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.sentence_transformer import modules as parts

from pipeline import PipelineError
from pipeline.modalities.text import Texts
from pipeline.models.find import find_model
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.text import tokenize
from tests.graphs import outputs
from tests.tasks.test_text_tasks import VOCABULARY, jsonl, sentences, trained

WIDTH = 32
TEXTS = ["good", "A Good River rests", "the sky walks by a river and then rests here " * 4]
PAIRS = [(text, "bad sky") for text in TEXTS]
PROMPTS = {"query": "far off ", "document": "the sky and then "}
CASED = transformers.BertTokenizer({w: i for i, w in enumerate(VOCABULARY)}, do_lower_case=False)


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = trained(tmp_path_factory.mktemp("encoder"), "BertModel", None)
    CASED.save_pretrained(folder)
    return folder


def saved(folder, encoder, *later, first=None, **options):
    first = first or parts.Transformer(encoder)
    model = st.SentenceTransformer(modules=[first, *later], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def our_inputs(spec, samples):
    """As a run prepares them."""
    options = type("Options", (), {"max_length": None, "prompts": {}})
    setting = Setting(spec._read_signature(), options, Texts())
    rows = [tokenize(spec.tokenizer, setting, *np.atleast_1d(x).tolist()) for x in samples]
    return {
        name: torch.nn.utils.rnn.pad_sequence([torch.tensor(r[name]) for r in rows], True)
        for name in setting.model.names
    }


def ours(folder, samples=TEXTS, **options):
    spec = find_model(str(folder), **options)
    with torch.no_grad():
        return spec.load().call(our_inputs(spec, samples))


def assert_encodes_alike(folder, **options):
    expected = st.SentenceTransformer(str(folder), local_files_only=True).encode(TEXTS)
    np.testing.assert_allclose(ours(folder, **options)["sentence_embedding"], expected, atol=1e-5)


def every_module(folder, encoder):
    hidden = {"config_kwargs": {"output_hidden_states": True}}
    saved(
        folder,
        encoder,
        parts.WeightedLayerPooling(WIDTH, 2, 1, torch.nn.Parameter(torch.tensor([2.0, 1.0]))),
        parts.Pooling(WIDTH, parts.Pooling.POOLING_MODES, include_prompt=False),
        parts.Dense(6 * WIDTH, 24),
        parts.Dropout(0.5),
        parts.LayerNorm(24),
        st.base.modules.Router.for_query_document([parts.Dense(24, 16)], [parts.Dense(24, 16)]),
        parts.Normalize(),
        first=parts.Transformer(encoder, max_seq_length=20, **hidden),
        prompts=PROMPTS,
        default_prompt_name="query",
        truncate_dim=12,
    )
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    return folder


@pytest.mark.parametrize("mode", parts.Pooling.POOLING_MODES)
def test_each_pooling_mode(tmp_path, encoder, mode):
    prompted = {"prompts": PROMPTS, "default_prompt_name": "document"}
    assert_encodes_alike(saved(tmp_path, encoder, parts.Pooling(WIDTH, mode), **prompted))


def test_the_oldest_layout(tmp_path, encoder):
    shutil.copytree(encoder, tmp_path / "0_Transformer")
    edit(tmp_path / "0_Transformer/sentence_bert_config.json", max_seq_length=9, do_lower_case=True)
    (tmp_path / "1_Pooling").mkdir()
    modes = {"pooling_mode_max_tokens": True, "pooling_mode_mean_sqrt_len_tokens": True}
    edit(tmp_path / "1_Pooling/config.json", word_embedding_dimension=WIDTH, **modes)
    listed = [
        {"idx": i, "name": str(i), "path": f"{i}_{x}", "type": f"sentence_transformers.models.{x}"}
        for i, x in enumerate(["Transformer", "Pooling", "Normalize"])
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    assert_encodes_alike(tmp_path)
    files = find_model(str(tmp_path)).output_files(None)
    assert {"config.json", "tokenizer.json", "1_Pooling/config.json"} <= set(files)
    assert json.loads(files["modules.json"])[0]["path"] == ""


def test_a_t5_encoder(tmp_path):
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(VOCABULARY), **sizes)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "t5")
    CASED.save_pretrained(tmp_path / "t5")
    assert_encodes_alike(saved(tmp_path / "m", str(tmp_path / "t5"), parts.Pooling(WIDTH)))


def with_adapter(folder, encoder):
    from peft import LoraConfig

    first = parts.Transformer(encoder)
    first.model.add_adapter(LoraConfig(target_modules=["query"], init_lora_weights=False))
    return saved(folder, encoder, parts.Pooling(WIDTH, "cls"), first=first)


def test_an_adapter_inside(tmp_path, encoder):
    folder = with_adapter(tmp_path, encoder)
    assert not (folder / "config.json").exists()
    assert_encodes_alike(folder)


def static_folder(folder):
    first = parts.StaticEmbedding(CASED, embedding_dim=WIDTH)
    return saved(folder, None, parts.Normalize(), first=first)


def test_static_embeddings(tmp_path):
    assert_encodes_alike(static_folder(tmp_path))


@pytest.mark.slow
def test_static_embeddings_are_exported(run, tmp_path):
    folder = static_folder(tmp_path / "m")
    source = jsonl(tmp_path, [{"text": " ".join(words)} for words in sentences(60)])
    run({"source": source}, model=str(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    batch = tokenizer(TEXTS, padding=True, return_tensors="np")
    (actual,) = outputs(onnx.load(tmp_path / "out/model.onnx"), **batch)
    np.testing.assert_allclose(actual, st.SentenceTransformer(str(folder)).encode(TEXTS), atol=0.01)


def test_cross_encoders(tmp_path, encoder):
    plain = trained(tmp_path, "BertForSequenceClassification", None, num_labels=1)
    head = parts.Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    stacked = [parts.Transformer(encoder), parts.Pooling(WIDTH), head]
    models = {
        "sigmoid": st.CrossEncoder(plain, prompts=PROMPTS, default_prompt_name="query"),
        "identity": st.CrossEncoder(plain, activation_fn=torch.nn.Identity()),
        "stacked": st.CrossEncoder(modules=stacked, activation_fn=torch.nn.Tanh()),
    }
    for name, model in models.items():
        model.save(str(tmp_path / name), create_model_card=False)
        found = ours(tmp_path / name, PAIRS)
        logits = model.predict(PAIRS, activation_fn=torch.nn.Identity())
        assert next(iter(found)) == "logits"
        assert ("scores" in found) == (name != "identity")
        np.testing.assert_allclose(found["logits"][:, 0], logits, atol=1e-5)
        scores = found.get("scores", found["logits"])
        np.testing.assert_allclose(scores[:, 0], model.predict(PAIRS), atol=1e-5)
        assert find_model(str(tmp_path / name))._read_signature().first_output == "number"
    assert list(ours(plain, PAIRS)) == ["logits"]


def test_a_folder_runs_no_code_unless_it_is_trusted(tmp_path, encoder):
    folder = saved(tmp_path / "m", encoder, parts.Pooling(WIDTH), parts.Dense(WIDTH, 8))
    expected, listed = ours(folder)["sentence_embedding"], (folder / "modules.json").read_text()
    (folder / "own.py").write_text(
        "import pathlib\nfrom sentence_transformers.base.modules import Dense as Mine\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()"
    )
    entries = json.loads(listed)
    (folder / "modules.json").write_text(
        json.dumps([*entries[:2], entries[2] | {"type": "own.Mine"}])
    )
    with pytest.raises(PipelineError, match="set trust_remote_code"):
        ours(folder)
    assert not (tmp_path / "ran").exists()
    assert torch.equal(ours(folder, trusts_code=True)["sentence_embedding"], expected)
    (folder / "modules.json").write_text(listed)
    edit(folder / "2_Dense/config.json", activation_function="own.Mine")
    with pytest.raises(PipelineError, match="set trust_remote_code"):
        ours(folder)
    (folder / "modules.json").write_text(listed.replace('"2_Dense"', '"../m/2_Dense"'))
    with pytest.raises(PipelineError, match="outside its folder"):
        ours(folder)


def test_what_cannot_be_reproduced_is_refused(tmp_path, encoder):
    routes = [[parts.Transformer(encoder), parts.Pooling(WIDTH)]] * 2
    router = st.base.modules.Router.for_query_document(*routes)
    with pytest.raises(PipelineError, match="first module is a Router"):
        ours(saved(tmp_path / "routed", encoder, first=router))
    folder = saved(tmp_path / "m", encoder, parts.Pooling(WIDTH))
    edit(folder / "sentence_bert_config.json", modality_config={"message": {}})
    with pytest.raises(PipelineError, match="chat template"):
        ours(folder)
    edit(folder / "config_sentence_transformers.json", model_type="SparseEncoder")
    with pytest.raises(PipelineError, match="is a SparseEncoder"):
        ours(folder)


def test_the_key_covers_every_module(tmp_path, encoder):
    folder = saved(tmp_path, encoder, parts.Pooling(WIDTH), parts.Dense(WIDTH, 8))
    keys = [find_model(str(folder)).fingerprint]
    for change in (
        lambda: parts.Dense(WIDTH, 8).save(str(folder / "2_Dense")),
        lambda: edit(folder / "1_Pooling/config.json", pooling_mode="max"),
        lambda: edit(folder / "config_sentence_transformers.json", prompts=PROMPTS),
    ):
        change()
        keys.append(find_model(str(folder)).fingerprint)
    assert len(set(keys)) == 4


def test_the_export_and_its_folder_equal_the_original(run, tmp_path, encoder):
    folder, out = every_module(tmp_path / "m", encoder), tmp_path / "out"
    stale = {"direction": "Right", "max_length": 6, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=stale)
    source = jsonl(tmp_path, [{"text": " ".join(words)} for words in sentences(40)])
    data = {"source": source, "calibration": {"size": 8}, "evaluation": {"size": 8}}

    def again(model=folder):
        return run(data, model=str(model), task="embeddings", passes=["export", "optimize"])

    assert "sentence-transformers" in again().usage
    original, graph = st.SentenceTransformer(str(folder)), onnx.load(out / "model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    for prompt in ("", *PROMPTS.values()):
        texts = [prompt + text for text in TEXTS]
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        expected = original.encode(TEXTS, prompt=prompt)
        np.testing.assert_allclose(outputs(graph, **batch)[1], expected, atol=1e-4)
    assert json.loads((out / "tokenizer.json").read_text())["truncation"]["max_length"] == 20
    # Given the encoder's weights, the library can open it here too.
    whole = shutil.copytree(out, tmp_path / "whole")
    shutil.copy(folder / "model.safetensors", whole)
    reopened = st.SentenceTransformer(str(whole)).encode_query(TEXTS)
    np.testing.assert_allclose(reopened, original.encode_query(TEXTS), atol=1e-6)

    # A link in a module's place leads to the user's files, and so may a stored report's list.
    (out / "3_Dense").rename(tmp_path / "mine")
    (out / "3_Dense").symlink_to(tmp_path / "mine")
    with pytest.raises(PipelineError, match="holds '3_Dense', which no earlier run wrote"):
        again()
    (out / "2_Pooling/notes.json").write_text("{}")
    onnx.save(graph, tmp_path / "bare.onnx")
    CASED.save_pretrained(tmp_path)
    again(tmp_path / "bare.onnx")
    left = {path.relative_to(out).as_posix() for path in out.glob("[0-9]_*/**/*")}
    assert left - {"3_Dense/config.json", "3_Dense/model.safetensors"} == {"2_Pooling/notes.json"}
    assert (tmp_path / "mine/model.safetensors").exists()
    assert not (out / "modules.json").exists()
    assert not (out / "6_Router").exists()
    (out / "3_Dense").unlink()
    (out / "2_Pooling/config.json").write_text("mine")
    with pytest.raises(PipelineError, match=r"holds '2_Pooling/config\.json'"):
        again()
    assert (out / "2_Pooling/config.json").read_text() == "mine"
