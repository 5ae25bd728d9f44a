"""Translators with tokenizers of their own, their languages, and their packages."""

import json

import onnx
import pytest
import transformers
from tokenizers import Tokenizer

import pipeline
from pipeline import PipelineError
from pipeline.core.generation import GenerationOptions
from pipeline.models.find import find_model
from pipeline.models.generation import generation_of
from pipeline.models.tokenizer_files import with_portable_tokenizer
from pipeline.serve.web import complete_the_processor
from tests import generating
from tests.translators import LANGUAGES, TEXTS, Translator, tokenizer_of


@pytest.mark.slow
@pytest.mark.parametrize("kind", LANGUAGES)
def test_it_translates_as_transformers_does(kind, tmp_path, cli):
    (model := Translator(tmp_path, kind)).run(["optimize"])
    source, texts = model.languages[0], TEXTS[:6]
    expected = [model.greedy(text, source) for text in texts]
    assert all(expected) and (not source or expected != [*map(model.greedy, texts)])
    assert cli("package", "out", "--output", "hub")[0] == 0
    original = transformers.AutoTokenizer.from_pretrained("model", src_lang=source)
    for folder in ("out", "hub"):
        assert pipeline.load(folder).predict(texts) == expected
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert saved(texts).input_ids == original(texts).input_ids
    core = Tokenizer.from_file("hub/tokenizer.json")
    assert [core.encode(text).ids for text in TEXTS] == original(TEXTS).input_ids
    inputs = onnx.load("hub/onnx/decoder_model_merged.onnx").graph.input
    caches = [x for x in inputs if x.name.startswith("past_key_values")]
    assert {x.type.tensor_type.shape.dim[0].dim_param for x in caches} == {"batch_size"}


def test_languages_become_tokens(tmp_path):
    Translator(tmp_path, "m2m_100")
    model = find_model(str(tmp_path / "model"))
    rules = generation_of(model, GenerationOptions(language="fr", source_language="de"))
    assert rules.forced_bos_token_id == model.tokenizer.get_lang_id("fr")
    assert model.tokenizer("aaa1").input_ids[0] == model.tokenizer.get_lang_id("de")
    with pytest.raises(PipelineError, match=r"source_language: .* 'deu'. Did you mean 'de'"):
        generation_of(model, GenerationOptions(source_language="deu"))


@pytest.mark.parametrize("kind", ["marian", "m2m_100"])
def test_a_package_gains_a_tokenizer_json(kind, tmp_path):
    Translator(tmp_path, kind)
    original = tokenizer_of(kind, tmp_path)
    assert complete_the_processor(tmp_path / "model")
    core = Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    texts = [*TEXTS, "  aaa1   \uff41b7 "]
    assert [core.encode(text).ids for text in texts] == original(texts).input_ids
    assert [core.decode(ids) for ids in original(TEXTS).input_ids] == TEXTS


def test_a_tokenizers_config_suits_other_libraries(tmp_path):
    tokenizer = generating.tokenizer(False)
    tokenizer.add_special_tokens({"extra_special_tokens": ["yes"]})
    tokenizer.chat_template = "{{ messages[0].content }} yes"
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    file = tmp_path / "tokenizer_config.json"
    config = json.loads(with_portable_tokenizer({file.name: file})[file.name])
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["yes"] and "extra_special_tokens" not in config
    assert complete_the_processor(tmp_path)
    assert json.loads(file.read_text()) == config | {"chat_template": tokenizer.chat_template}
    again = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert again("aaa1 yes") == tokenizer("aaa1 yes")
    assert again.all_special_tokens == tokenizer.all_special_tokens
