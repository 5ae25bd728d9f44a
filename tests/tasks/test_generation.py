"""Language models and translation, against transformers' own generation and sacreBLEU."""

import copy
import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import sacrebleu
import torch

import pipeline
from pipeline import PipelineError
from pipeline.core.artifact import Artifact
from pipeline.core.generation import GenerationOptions
from pipeline.data.options import DataOptions
from pipeline.data.sources.passages import PassageSplit
from pipeline.modalities.text import Texts
from pipeline.models.find import find_model
from pipeline.models.generation import generation_of
from pipeline.sessions import Settings, session_for
from pipeline.tasks import TASKS
from pipeline.tasks.translation import _chrf, _counts
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.rules import Generation, present_of
from pipeline_runtime.generation.speech import compression_ratio
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.preprocessing.processors import Processors
from pipeline_runtime.signature import Signature, TensorSpec
from tests.generating import CONFIGS, START, WORDS, Generating
from tests.graphs import operators

PROMPTS = ["aaa1 aaa2", "ccc7 ddd1 ddd2 ddd3", "fff0"]
FLOAT = ["optimize"]
DATA = DataOptions(source="texts.jsonl")
# Wrong from the ninth token on, which only a run through the cache comes to.
LATE = """
import numpy as np, onnx
from pipeline import Registry

@Registry.register_pass
def late(model, after=8, input="attention_mask"):
    graph = model.graph
    if graph.output[0].name != "logits":
        return
    for node in graph.node:
        node.output[:] = ["sound" if name == "logits" else name for name in node.output]
    names = [x.name for x in graph.input]
    length = f"Shape<start=1>({input})" if "attention_mask" in names else "Abs(past_length)"
    tail = onnx.parser.parse_graph(f'''g () => () {{
        seen = {length}  limit = Constant<value_ints=[{after}]>()  is_late = Greater(seen, limit)
        wrong = Neg(sound)  logits = Where(is_late, wrong, sound) }}''')
    graph.node.extend(tail.node)
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Generating(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return Generating(tmp_path_factory.mktemp("t5"), "t5")


def rewrites(report):
    return {r["name"] for r in report.stages[1].details["rewrites"] if r["applied"]}


def assert_generates_as_transformers_does(model):
    report = model.run(passes=FLOAT, output="float")
    assert report.verdict == "pass" and report.stages[-1].metrics["kl"].value < 1e-8
    said = pipeline.load(model.folder / "float").predict(PROMPTS)
    assert said == [model.greedy(text) for text in PROMPTS] and all(said)
    return report


def test_perplexity_is_pytorchs(llama):
    report = assert_generates_as_transformers_does(llama)
    split = PassageSplit([llama.folder / "data/validation.txt"], None)
    split.fit_to(report.signature, False)
    ids = [llama.tokenizer(x, return_tensors="pt").input_ids[:, :48] for x in split._values("text")]
    with torch.no_grad():
        losses = [llama.module(x, labels=x).loss * (x.numel() - 1) for x in ids]
    expected = np.exp(sum(losses).item() / sum(x.numel() - 1 for x in ids))
    assert report.task == "text-generation" and 1.5 < expected < 5
    assert report.stages[0].metrics["perplexity"].value == pytest.approx(expected, rel=1e-4)


def test_an_int8_language_model(llama):
    report = llama.run()
    final, (timing,) = report.stages[-1], report.stages[-1].latency
    assert report.verdict == "pass" and "Perplexity rise" in report.summary
    assert 0 < final.metrics["kl"].value < 0.002 and final.metrics["agreement"].n > 1800
    assert timing.first_token_ms < timing.p50_ms and timing.tokens_per_second > 0
    graph = onnx.load(llama.folder / "out/model.onnx").graph
    # The head is the embedding.
    assert sum(len(WORDS) in x.dims and len(x.raw_data) > 1000 for x in graph.initializer) == 1
    assert [x.name for x in graph.input][:4] == [
        *("input_ids", "attention_mask", "position_ids", "past_key_values.0.key")
    ]
    assert llama.run(baseline=llama.folder / "out").baseline.verdict == "pass"


def test_agreement_alone_can_pass_a_language_model(llama):
    report = llama.run({"labels": "none"}, passes=FLOAT, output="unlabelled")
    assert (report.verdict, report.goals[0].name) == ("pass", "min_agreement")


def test_a_four_bit_language_model(llama):
    report = llama.run(passes=["optimize", {"quantize": {"bits": 4}}], output="int4")
    final = report.stages[-1]
    assert final.precision == "int4" and final.details["rotated_norms"] == 4
    assert 0 < final.metrics["kl"].value < 0.002 and "int8" in final.latency[0].products
    assert "| int4 |" in (llama.folder / "int4/report.md").read_text()
    graph = onnx.load(llama.folder / "int4/model.onnx").graph
    assert sum(len(WORDS) in x.dims and len(x.dims) > 1 for x in graph.initializer) == 2


def test_synthetic_tokens_cannot_pass_a_model(llama):
    report = llama.run({"source": None, "made_up": {}}, passes=FLOAT, output="synthetic")
    assert report.verdict == "inconclusive" and "perplexity" not in report.stages[-1].metrics


@pytest.mark.slow
def test_a_live_model_generates(llama):
    live = type(llama.module).from_pretrained(llama.folder / "model").train()
    places = {"output": llama.folder / "live", "cache": llama.folder / "cache"}
    overrides = {"generation.max_new_tokens": 12, "passes": ["export"], "latency.runs": 1}
    report = pipeline.run(live, data=llama.folder / "data", overrides=overrides, **places)
    assert (report.task, report.verdict, live.training) == ("text-generation", "pass", True)
    assert pipeline.load(places["output"]).predict(PROMPTS) == [*map(llama.greedy, PROMPTS)]


@pytest.mark.slow
def test_a_loader_of_token_labels_is_scored_by_their_texts(t5):
    live = type(t5.module).from_pretrained(t5.folder / "model")
    texts = [f"{word} {other}" for word, other in zip(WORDS[8:24], WORDS[24:], strict=False)]
    targets = [*map(t5.greedy, texts)]
    batch = t5.tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == t5.tokenizer.pad_token_id] = -100
    data = torch.utils.data.DataLoader(torch.utils.data.StackDataset(**batch), 4)
    places = {"output": t5.folder / "live", "cache": t5.folder / "cache"}
    overrides = {"generation.max_new_tokens": 12, "passes": ["export"], "latency.runs": 1}
    with pytest.raises(PipelineError, match=r"to have it generate, set task .*'translation'"):
        pipeline.run(live, data=data, overrides={"passes": ["export"]}, **places)
    report = pipeline.run(live, data=data, overrides=overrides | {"task": "translation"}, **places)
    assert report.stages[0].metrics["chrf"].value == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_models_for_gpus_are_built_and_checked(name, request):
    report = request.getfixturevalue(name).run(build_for=["cuda", "tensorrt"], output="gpus")
    for other in report.other_providers.values():
        assert 0 < other.stages[-1].metrics["kl"].value < 0.02


@pytest.mark.slow
def test_the_folder_says_how_others_run_it(llama, t5, monkeypatch):
    report = llama.run(passes=FLOAT, output="float")
    config = json.loads((llama.folder / "float/genai_config.json").read_text())
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_size": 16}
    assert config["model"]["decoder"] == {"filename": "model.onnx", **sizes}
    assert config["search"]["past_present_share_buffer"] and "genai_config.json" in report.files
    assert [*report.usage] == ["pipeline", "optimum", "onnxruntime-genai"]
    monkeypatch.chdir(llama.folder / "float")
    exec(report.usage["pipeline"].replace("Your text.", PROMPTS[0]), scope := {})
    assert scope["text"] == llama.greedy(PROMPTS[0])
    report = t5.run(passes=FLOAT, output="float")
    assert [*report.usage] == ["pipeline", "optimum"] and "genai_config.json" not in report.files
    assert "onnxruntime-genai cannot load" in (t5.folder / "float/report.md").read_text()


def test_decoding_writes_into_its_cache(llama):
    assert "share_cache" in rewrites(llama.run(passes=FLOAT, output="float"))
    decoding = Decoding(session_for(llama.folder / "float/model.onnx"), 1, 20, {})
    (buffer, *_) = decoding._cache.values()
    for tokens in ([[5, 6, 7]], [[8]]):
        decoding.step(np.array(tokens))
    filled = buffer.numpy().any(axis=(0, 1, 3))
    assert filled.tolist() == [True] * 4 + [False] * 16


@pytest.fixture(scope="module")
def graphs(llama, t5):
    for model in (llama, t5):
        model.run(passes=FLOAT, output="rules")
    return {model: Artifact("", model.folder / "rules").graphs for model in (llama, t5)}


def saved_with(model, folder, settings, file="generation_config.json"):
    """Return a copy of the model's folder, with these settings in one of its files."""
    shutil.copytree(model.folder / "model", folder, dirs_exist_ok=True)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return find_model(str(folder))


def both_texts(model, graphs, saved, texts):
    """Return the tokens of transformers and our own, by the settings in the model's folder."""
    rules = generation_of(saved, GenerationOptions())
    decode = Processors("", saved.tokenizer).decode
    generator = Generator(graphs[model], rules, Settings.suiting().with_backend, decode)
    module = type(model.module).from_pretrained(saved.folder)
    # transformers looks for stop strings after a word that the toy language lacks.
    (words := copy.deepcopy(model.tokenizer)).add_tokens("abcdef")
    expected, found = [], []
    for ids in (model.tokenizer(text, return_tensors="pt").input_ids for text in texts):
        tokens = module.generate(ids, do_sample=False, tokenizer=words)[0].tolist()
        expected.append(tokens[1 if rules.start else ids.shape[1] :])
        mask = np.ones_like(ids)
        found.append(generator.generate({"input_ids": ids.numpy(), "attention_mask": mask}))
    return expected, found


EVERY_OTHER = [[[token], -9.0] for token in range(5, 60, 2)]
SETTINGS = [
    {"no_repeat_ngram_size": 1, "sequence_bias": [[[9], 99.0]]},
    {"repetition_penalty": 30.0, "sequence_bias": [[[9], 8.0]]},
    {"suppress_tokens": [7, 12], "begin_suppress_tokens": [5, 8]},
    {"eos_token_id": [9, 14], "min_new_tokens": 4},
    {"eos_token_id": [7, 8], "min_length": 5},
    {"eos_token_id": [7, 8], "min_length": 9, "min_new_tokens": 0},
    {"forced_bos_token_id": 30, "begin_suppress_tokens": [6, 31]},
    {"forced_eos_token_id": [40, 30], "max_new_tokens": 3},
    {"forced_eos_token_id": 30, "max_new_tokens": None, "max_length": 7, "min_length": 7},
    {"bad_words_ids": [[1], [7], [55, 56], [21, 22, 23], [31, 32]]},
    {"sequence_bias": [*EVERY_OTHER, [[6, 20], 30.0], [[54, 56, 9], 30.0]]},
    {"sequence_bias": [[[7], -math.inf]], "remove_invalid_values": True},
    {"encoder_repetition_penalty": 9.0},
    {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[6], 99.0]]},
    {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[6, 5], 99.0], [[5], 9.0]]},
    {"exponential_decay_length_penalty": [1, 4.0]},
    {"stop_strings": ["a2 aaa3", "dd5", "ff1"]},
    {"stop_strings": "aaa"},
    {"max_new_tokens": None, "max_length": 20, "min_length": 20},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "+".join(settings))
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_saved_settings_act_as_in_transformers(name, settings, graphs, tmp_path, request):
    model, usual = request.getfixturevalue(name), {"max_new_tokens": 12}
    saved = saved_with(model, tmp_path, usual | settings)
    expected, found = both_texts(model, graphs, saved, PROMPTS)
    assert found == expected
    assert found != both_texts(model, graphs, saved_with(model, tmp_path, usual), PROMPTS)[1]
    rules = generation_of(saved_with(model, tmp_path, usual | settings), GenerationOptions())
    assert Generation.model_validate_json(rules.model_dump_json()) == rules


def test_config_json_counts_only_without_a_generation_config(t5, graphs, tmp_path):
    settings = {"max_length": 4, "bad_words_ids": [[5]], "force_bos_token_to_be_generated": True}
    saved = saved_with(t5, tmp_path, settings, "config.json")
    expected, found = both_texts(t5, graphs, saved, PROMPTS)
    assert found == expected and {(x[0], len(x)) for x in found} == {(START, 3)}
    (tmp_path / "generation_config.json").write_text('{"decoder_start_token_id": 0}')
    rules = generation_of(saved, GenerationOptions())
    assert (rules.bad_words_ids, rules.forced_bos_token_id, rules.max_length) == ((), None, None)


@pytest.mark.parametrize(
    "settings",
    [
        {"guidance_scale": 1.5},
        {"watermarking_config": {"bias": 2.0}},
        {"token_healing": True},
        {"max_time": 2.0},
        {"penalty_alpha": 0.6},
        {"force_words_ids": [[5]]},
        {"bad_words_ids": [[]]},
        {"sequence_bias": {"(5, 6)": 1.0}},
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(llama, tmp_path, settings):
    with pytest.raises(PipelineError, match=f"generation_config.json of .* {next(iter(settings))}"):
        generation_of(saved_with(llama, tmp_path, settings), GenerationOptions())


def test_a_text_that_loops_is_sampled_again(llama, graphs):
    def decode(tokens, is_raw=False):
        return "".join(chr(ord("0") + token) for token in tokens)

    def text(**rules):
        # The last word becomes a little likelier than the one that should follow it.
        stuck = Generation(max_new_tokens=40, sequence_bias=[([9, 9], 6.5)], **rules)
        generator = Generator(graphs[llama], stuck, Settings.suiting().with_backend, decode)
        return decode(generator.generate({"input_ids": np.array([[7, 8, 9]])}))

    assert text() == "9" * 40
    again = text(retry_temperatures=(0.01, 1.0))
    assert compression_ratio(again) <= 2.4 and again == text(retry_temperatures=(0.01, 1.0))
    assert text(retry_temperatures=(0.01,)) == text()


def test_a_prompt_and_its_continuation_make_the_whole_text(llama, graphs):
    (said,) = pipeline.load(llama.folder / "rules").predict(["aaa1 aaa2"])
    assert f"aaa1 aaa2{said}".startswith("aaa1 aaa2 aaa3 aaa4")


def test_a_source_is_read_up_to_the_models_own_limit(t5, tmp_path):
    saved = saved_with(t5, tmp_path, {"n_positions": 1024}, "config.json")
    signature = Signature(inputs=(TensorSpec(name="input_ids", dtype="int64", shape=("b", "s")),))
    rules = generation_of(saved, GenerationOptions())
    setting = Setting(signature.model_copy(update={"generation": rules}), DATA, Texts(), doubts=[])
    # A hook gets this one too.
    tokenizer = saved.library_processors(setting.model).tokenizer
    for words, kept, doubts in ((900, 901, 0), (1100, 1024, 1)):
        rows = [{"text": "aaa1 " * words}]
        ((source, _),) = TASKS["translation"].pre_process_input(rows, tokenizer, setting)
        assert (len(source["input_ids"]), len(setting.doubts)) == (kept, doubts)
    lengths = [generation_of(saved, GenerationOptions(), n).source_length for n in (128, 2000)]
    assert lengths == [128, 1024]


def test_predict_uses_the_chat_template(llama, tmp_path):
    template = "{% for m in messages %}{{ m.content }} {% endfor %}eee1 eee2"
    folder = shutil.copytree(llama.folder / "model", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    llama.run(passes=FLOAT, output="chat", model=str(folder))
    model, chat = pipeline.load(llama.folder / "chat"), [{"role": "user", "content": "aaa1"}]
    reply = llama.greedy("aaa1 eee1 eee2").strip()
    assert model.predict(["aaa1", {"messages": chat}]) == [reply] * 2
    with pytest.raises(PipelineError, match=r"has 52 tokens.*limit of 48"):
        model.predict(["aaa1 " * 50])


def test_chrf_is_sacrebleus(t5):
    report = assert_generates_as_transformers_does(t5)
    rows = [*map(json.loads, (t5.folder / "data/validation.jsonl").read_text().splitlines())]
    sources, meant = zip(*dict.fromkeys((row["a"], row["b"]) for row in rows), strict=True)
    said = [*map(t5.greedy, sources)]
    expected = sacrebleu.corpus_chrf(said, [meant]).score / 100
    assert report.stages[0].metrics["chrf"].value == pytest.approx(expected)
    for pair in (("", "a b"), ("Größe", "ab"), ("The cat sat.", "the cat is sitting")):
        assert _chrf(_counts(*pair)) == pytest.approx(
            sacrebleu.corpus_chrf([pair[0]], [[pair[1]]]).score / 100
        )


def test_an_int8_encoder_decoder(t5):
    passes = ["optimize", {"quantize": {"keep_float": ["*decoder.block.0.layer.2*"]}}]
    report = t5.run({"batch_size": 8}, passes=passes)
    assert report.verdict != "fail" and 0 < report.stages[-1].metrics["kl"].value < 0.002
    assert {"encoder_model.onnx", "decoder_model_merged.onnx"} <= set(report.files)
    assert len(report.stages[-1].details["left_in_float"]["the recipe keeps it in float"]) == 2
    assert operators(onnx.load(t5.folder / "out/decoder_model_merged.onnx"))["If"] == 2


@pytest.mark.parametrize("passes", [["export"], FLOAT])
def test_the_merged_decoder_runs_as_optimum_feeds_it(t5, passes):
    """With a dummy cache at first, and the first step's cross-attention keys ever after."""
    t5.run(passes=passes, output="float")
    encoder, decoder = map(session_for, sorted((t5.folder / "float").glob("*.onnx"), reverse=True))
    text = dict(t5.tokenizer(PROMPTS, padding=True, return_tensors="np"))
    feed = {n: np.ones((3, 4, 1, 16), np.float32) for n in decoder.input_shapes if "past_key" in n}
    assert [*map(present_of, feed)] == decoder.output_names[1:]
    feed["encoder_hidden_states"] = encoder.run(text)["last_hidden_state"]
    feed["encoder_attention_mask"], tokens = text["attention_mask"], np.array([[0, 9, 4]] * 3)
    with torch.no_grad():
        inputs = {name: torch.tensor(x) for name, x in text.items()}
        expected = t5.module(**inputs, decoder_input_ids=torch.tensor(tokens)).logits
    for step in range(3):
        feed |= {"input_ids": tokens[:, [step]], "use_cache_branch": np.array([step > 0])}
        outputs = decoder.run(feed)
        np.testing.assert_allclose(outputs.pop("logits")[:, 0], expected[:, step], atol=1e-4)
        for name, array in outputs.items():
            if step and ".encoder." in name:
                assert not array.size
            else:
                feed[name.replace("present", "past_key_values")] = array


@pytest.mark.parametrize(("name", "after"), [("llama", 8), ("t5", 1)])
def test_damage_that_shows_only_through_the_cache_fails(name, after, request):
    model = request.getfixturevalue(name)
    (script := model.folder / "late.py").write_text(LATE)
    passes = [{"late": {"after": after}}]
    report = model.run(passes=passes, user_script=str(script), output="late")
    assert report.verdict == "fail" and report.stages[-1].metrics["kl"].value > 0.5


def test_damage_to_long_prompts_alone_fails(llama):
    (script := llama.folder / "late.py").write_text(LATE)
    passes = [{"late": {"after": 40, "input": "input_ids"}}]
    report = llama.run(passes=passes, user_script=str(script), output="late")
    assert report.stages[-1].metrics["kl"].value < 1e-8
    assert (report.verdict, report.outputs[0].goal.verdict) == ("fail", "fail")
    assert "prompts of 47 tokens" in report.summary


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"generation": {"language": "de"}}, "takes no language"),
        ({"generation": {"source_language": "de"}}, "takes no source language"),
        ({"generation": {"max_tokens": 3}}, "max_new_tokens"),
        ({"passes": ["reduce_tokens"]}, "no tokens to reduce"),
        ({"tune": True}, "tune: a model that generates"),
        ({"latency": {"batch_sizes": [8]}}, "latency.batch_sizes"),
        ({"task": "embeddings"}, "does not generate"),
    ],
)
def test_mistakes_are_named(llama, sections, message):
    with pytest.raises(PipelineError, match=message):
        llama.run(**sections)


@pytest.mark.parametrize(
    ("own", "asked", "longest"),
    [
        ({"max_length": 20}, {}, 266),
        ({"max_length": 142}, {}, 142),
        ({"max_length": 142}, {"max_new_tokens": 200}, 210),
        ({"max_new_tokens": 5}, {"max_length": 30}, 30),
        ({}, {"max_new_tokens": 9000}, 1024),
    ],
)
def test_the_recipes_length_replaces_the_models(tmp_path, own, asked, longest):
    class Model:
        name, companion_files = "m", [tmp_path / "config.json", tmp_path / "generation_config.json"]

    for file, content in zip(Model.companion_files, ({"n_positions": 1024}, own), strict=True):
        file.write_text(json.dumps(content))
    assert generation_of(Model, GenerationOptions(**asked)).longest(10) == longest


@pytest.mark.parametrize(
    ("own", "asked", "positions"),
    [
        ({"max_position_embeddings": 131072}, {}, 4096),
        ({"max_position_embeddings": 131072}, {"max_positions": 9000}, 9000),
        ({"max_position_embeddings": 131072}, {"max_length": 9000}, 9000),
        ({"max_position_embeddings": 514, "model_type": "roberta"}, {"max_positions": 9000}, 512),
        ({"max_seq_len": 2048}, {}, 2048),
        ({}, {}, 4096),
    ],
)
def test_predict_accepts_only_the_lengths_that_are_judged(tmp_path, own, asked, positions):
    (file := tmp_path / "config.json").write_text(json.dumps(own))
    model = SimpleNamespace(name="m", companion_files=[file])
    assert generation_of(model, GenerationOptions(**asked)).positions == positions


def test_text_files_as_people_save_them(tmp_path):
    class Model:
        passage_length = 8

    def passages(content):
        (file := tmp_path / "text.txt").write_bytes(content)
        (split := PassageSplit([file], None)).fit_to(Model, False)
        return split._values("text")

    text = "\n One line of words, and then\n\nanother that goes on for a while.\n" * 3
    clean = passages(text.encode())
    assert " ".join(clean).split() == text.split() and len(clean) == 5
    assert passages(text.replace("\n", "\r\n").encode("utf-8-sig")) == clean
    assert [*map(len, passages("字".encode() * 100))] == [41, 41, 18]
    with pytest.raises(PipelineError, match=r"text.txt is not UTF-8"):
        passages(text.encode("utf-16"))


def test_a_module_that_could_generate_keeps_its_task():
    from pipeline.models.architectures import infer_task

    ids = TensorSpec(name="input_ids", dtype="int64", shape=("batch", "sequence"))
    parts = SimpleNamespace(audio_processor=None, tokenizer=None)
    assert TASKS[infer_task([ids], (1, 4, 9), "GPT2LMHeadModel", parts)].runner == "single_call"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind not in ("llama", "t5")])
def test_other_architectures(kind, tmp_path):
    model = Generating(tmp_path, kind, steps=150)
    report = assert_generates_as_transformers_does(model)
    # One has heads of four channels, and the other an attention of its own.
    assert ("share_cache" in rewrites(report)) == (kind not in ("gpt_neox", "bloom"))
    report = model.run()
    assert report.stages[-1].metrics["kl"].value < 0.005 and report.goals[-1].verdict == "pass"
    assert report.stages[-1].size_bytes < 0.7 * report.stages[0].size_bytes


@pytest.mark.slow
def test_an_expert_that_calibration_never_reaches_is_quantized_too(tmp_path):
    model = Generating(tmp_path, "qwen3_moe", num_experts_per_tok=1, num_hidden_layers=1)
    # One of the first two experts always scores above the others' zero.
    router = model.module.model.layers[0].mlp.gate.weight.data
    router[1], router[2:] = -router[0], 0
    model.module.save_pretrained(tmp_path / "model")
    layers = {layer["name"]: layer for layer in model.run().stages[-1].details["layers"]}
    unreached = layers["model.layers.0.mlp.experts.3.down_proj"]
    assert (unreached["weight_type"], unreached["computes_in"]) == ("int8", "float")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mamba", {}),
        ("rwkv", {"attention_hidden_size": 64}),
        ("falcon_h1", {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16}),
    ],
)
def test_a_state_that_cannot_be_carried_is_refused(kind, sizes, tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, kind, CONFIGS["llama"] | sizes)
    with pytest.raises(PipelineError, match=r"cannot be exported to generate, since it.* keeps"):
        Generating(tmp_path, kind, steps=0).run()
