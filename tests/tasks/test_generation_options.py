"""Streams, sampling, guesses, batches and beams, against plain decoding and transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
import transformers
from scipy.stats import chisquare

import pipeline
from pipeline import PipelineError
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.lookup import Lookup
from pipeline_runtime.generation.options import CallOptions
from pipeline_runtime.generation.text import pieces
from pipeline_runtime.manifest import read_bundle
from tests.generating import CONFIGS, NUMBERS, Generating, counting, pair
from tests.graphs import outputs

RANDOM = np.random.default_rng(0)
COPY = " ".join([*NUMBERS[3:20], *NUMBERS[3:6]])
PROMPTS = [COPY, *(counting(RANDOM, length) for length in (1, 2, 5, 5, 9, 14))]
LANGUAGE = [kind for kind in CONFIGS if kind not in ("t5", "bart")]
SLOW = pytest.mark.slow


def built(factory, kind, **sections):
    case = Generating(factory.mktemp(kind), kind)
    case.report = case.run(passes=["optimize"], **sections)
    case.model = pipeline.load(case.folder / "out")
    return case


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return built(tmp_path_factory, "llama")


@pytest.fixture
def steps(monkeypatch):
    """The shape of the tokens of each call of a decoder."""
    shapes, step = [], Decoding._step

    def watched(self, tokens, *rest):
        shapes.append(tokens.shape)
        return step(self, tokens, *rest)

    monkeypatch.setattr(Decoding, "_step", watched)
    return shapes


def test_guesses_save_calls_and_change_no_token(llama, steps):
    (plain,) = llama.model.predict([COPY], speculate=False)
    assert len(steps) == 12
    assert llama.model.predict([COPY]) == [plain] == [llama.greedy(COPY)]
    assert len(steps) < 12 + 7


def test_guesses_stop_where_they_miss_and_start_again_where_they_would_hit():
    lookup = Lookup((), [1, 2, 3, 1, 2])
    assert lookup.guesses(9) == [3] and lookup.guesses(0) == []
    for token in range(10, 40):
        for each in (token, 1, 2):
            lookup.add(each)
    assert lookup.guesses(9) == []
    for token in [*range(50, 80)] * 2 + [50, 51, 52, 53]:
        lookup.add(token)
    assert lookup.guesses(4) == [54, 55, 56, 57]


def test_prompts_share_steps_and_get_the_texts_that_they_get_alone(llama, steps):
    # Texts end at different steps, so the batch shrinks.
    options = {"stop_strings": [NUMBERS[9], NUMBERS[33], NUMBERS[50]]}
    together = llama.model.predict(PROMPTS[2:], **options)
    sizes = [size for size, _ in steps]
    assert sizes[0] > 2 and len(set(sizes)) > 1
    assert together == llama.model.predict(PROMPTS[2:], batch_size=1, **options)


def test_a_prompt_whose_guesses_pay_leaves_the_batch_and_no_text_changes(llama, steps):
    prompts = [" ".join(NUMBERS[30:48]), COPY, " ".join(NUMBERS[25:46])]
    together = llama.model.predict(prompts)
    alone = next(at for at, (size, tokens) in enumerate(steps) if size == 1 and tokens > 1)
    assert steps[alone - 1][0] == 3 and (2, 1) in steps[alone:]
    assert together == [*map(llama.greedy, prompts)]


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=SLOW) for kind in LANGUAGE])
def test_every_kind_of_decoder_writes_transformers_texts_in_a_batch(tmp_path_factory, kind):
    case = built(tmp_path_factory, kind)
    assert read_bundle(case.folder / "out", None).manifest.batching == "padded"
    assert case.model.predict(PROMPTS) == [*map(case.greedy, PROMPTS)]
    for prompt in (COPY, " ".join(NUMBERS[3:6] * 2)):
        # BLOOM has no limit on its positions.
        room = 99 if kind == "bloom" else 48 - len(prompt.split())
        expected = case.greedy(prompt, max_new_tokens=room)
        assert case.model.predict([prompt], max_new_tokens=99) == [expected]


@SLOW
def test_a_model_that_mixes_its_rows_gets_one_prompt_at_a_time(llama):
    (llama.folder / "mix.py").write_text("""
import onnx
from pipeline import Registry

@Registry.register_pass()
def mix(model):
    next(x for x in model.graph.node if x.output[0] == "logits").output[0] = "own"
    mean = onnx.helper.make_node("ReduceMean", ["own"], ["mean"])
    model.graph.node.extend([mean, onnx.helper.make_node("Sub", ["own", "mean"], ["logits"])])
    return model
""")
    llama.run(output="mixed", passes=["optimize", "mix"], user_script=str(llama.folder / "mix.py"))
    assert read_bundle(llama.folder / "mixed", None).manifest.batching == "alone"


@pytest.mark.parametrize("options", [{}, {"max_new_tokens": 3}, {"temperature": 2, "seed": 1}])
def test_a_streams_pieces_join_to_what_predict_gives(llama, options):
    parts = [*llama.model.stream(COPY, **options)]
    assert "".join(parts) == llama.model.predict([COPY], **options)[0]
    assert len(parts) == options.get("max_new_tokens", 12)


def test_a_stream_generates_only_as_far_as_it_is_read_and_streams_stay_apart(llama, steps):
    streams = [llama.model.stream(prompt, speculate=False) for prompt in PROMPTS[:2]]
    starts = [*map(next, streams)]
    assert len(steps) == 2
    with ThreadPoolExecutor(2) as pool:
        texts = [a + b for a, b in zip(starts, pool.map("".join, streams), strict=True)]
    assert texts == [*map(llama.greedy, PROMPTS[:2])]


def test_a_piece_waits_until_no_later_token_can_change_it():
    assert [*pieces(["a", "a\ufffd", "aé", "aé\ufffd"], 0)] == ["a", "é", "\ufffd"]
    assert "".join(pieces(["I do", "I do n", "I do n '", "I don't"], 5)) == "I don't"


def test_a_seed_gives_each_prompt_its_own_text_in_any_batch(llama):
    def sample(prompts, **options):
        return llama.model.predict(prompts, temperature=1.5, **options)

    texts = sample(PROMPTS, seed=0)
    assert texts == sample(PROMPTS[::-1], seed=0, batch_size=1, speculate=False)[::-1]
    assert texts != sample(PROMPTS, seed=1) and sample(PROMPTS) != sample(PROMPTS)
    assert len({*sample([COPY] * 4, seed=0)}) > 2
    assert sample(PROMPTS, top_k=1) == sample(PROMPTS, top_p=1e-6) == llama.model.predict(PROMPTS)


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (6, 1), (None, 0.8), (8, 0.7)])
def test_tokens_are_drawn_as_often_as_in_transformers(top_k, top_p):
    random, options = np.random.default_rng(0), CallOptions(top_k=top_k, top_p=top_p)
    logits = random.normal(size=16).astype(np.float32)
    scores = transformers.TopKLogitsWarper(top_k or 16)(None, torch.tensor(logits[None]) / 0.8)
    chances = transformers.TopPLogitsWarper(top_p)(None, scores).double().softmax(1)[0].numpy()
    counts = np.bincount([options.draw(logits, 0.8, random) for _ in range(4000)], minlength=16)
    assert ((counts > 0) == (chances > 0)).all()
    assert chisquare(counts[counts > 0], 4000 * chances[counts > 0]).pvalue > 0.001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 0}, "max_new_tokens: .*greater than 0"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 1, "top_p": 90}, "top_p: .* 1, not 90"),
        ({"num_beams": 2}, "translate, summarize or read"),
    ],
)
def test_a_bad_option_is_named_before_any_work(llama, options, message):
    for call, given in ((llama.model.predict, [COPY]), (llama.model.stream, COPY)):
        with pytest.raises(PipelineError, match=message):
            call(given, **options)


def test_a_nucleus_without_a_temperature_is_greedy_and_says_so(llama):
    with pytest.warns(UserWarning, match="only with a temperature"):
        assert llama.model.predict([COPY], top_p=0.9) == llama.model.predict([COPY])


def test_a_model_that_does_not_generate_refuses_options_and_streams(run, pixels, tmp_path):
    run(passes=["export"])
    model = pipeline.load(tmp_path / "out")
    with pytest.raises(PipelineError, match="'temperature': only a model that generates"):
        model.predict([pixels[0]], temperature=1)
    with pytest.raises(PipelineError, match="stream is for a model that generates"):
        model.stream(pixels[0])


def test_the_command_prints_one_text_as_it_prints_several(llama, cli):
    options = "--max-new-tokens", "5", "--temperature", "2", "--seed", "3"
    one, two = (cli("predict", llama.folder / "out", *PROMPTS[:n], *options)[1] for n in (1, 2))
    (text,) = llama.model.predict([COPY], max_new_tokens=5, temperature=2, seed=3)
    assert one == f"{COPY}\n  {text}\n" and two.startswith(one)


def test_logits_of_all_tokens_are_pytorchs_and_predict_stays_the_same(llama):
    report = llama.run(output="all", passes=["all_logits", "optimize"])
    assert not any("last position" in note for note in report.usage_notes)
    ids = llama.tokenizer(COPY, return_tensors="pt").input_ids
    feeds = {"input_ids": ids.numpy(), "attention_mask": np.ones_like(ids)}
    feeds["position_ids"] = np.arange(ids.numel())[np.newaxis]
    for layer, part in ((layer, part) for layer in range(2) for part in ("key", "value")):
        feeds[f"past_key_values.{layer}.{part}"] = np.zeros((1, 2, 0, 16), np.float32)
    expected = llama.module(ids).logits.detach().numpy()
    for folder, rows in (("all", expected), ("out", expected[:, -1:])):
        found = outputs(onnx.load(llama.folder / folder / "model.onnx"), **feeds)[0]
        np.testing.assert_allclose(found, rows, atol=1e-3)
    assert pipeline.load(llama.folder / "all").predict(PROMPTS) == llama.model.predict(PROMPTS)


@SLOW
def test_without_the_optional_input_all_logits_declines(llama):
    report = llama.run(output="plain", passes=["all_logits"])
    assert any("all_logits left the model as it was" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("kind", "saved"),
    [
        ("t5", {}),
        pytest.param("bart", {"length_penalty": 2.0, "early_stopping": True}, marks=SLOW),
        pytest.param("bart", {"early_stopping": "never", "no_repeat_ngram_size": 2}, marks=SLOW),
    ],
)
def test_beams_find_the_texts_of_transformers(tmp_path, kind, saved):
    case = Generating(tmp_path, kind, steps=25)
    case.module.generation_config.update(num_beams=2, **saved)
    case.module.generation_config.save_pretrained(tmp_path / "model")
    report = case.run(passes=["optimize"], generation={"max_new_tokens": 12, "num_beams": 4})
    assert "num_beams=4" in report.usage["optimum"]
    model, random = pipeline.load(tmp_path / "out"), np.random.default_rng(5)
    texts = [pair(random)[0] for _ in range(12)]
    found = {beams: model.predict(texts, num_beams=beams) for beams in (1, 2, None)}
    assert found[1] != found[None]
    for beams, written in found.items():
        assert written == [case.greedy(text, num_beams=beams or 4) for text in texts]
    assert "".join(model.stream(texts[0])) == found[None][0]


def test_a_language_models_recipe_cannot_ask_for_beams(llama):
    with pytest.raises(PipelineError, match="num_beams: beams are for models that translate"):
        llama.run(output="beams", generation={"num_beams": 2})
