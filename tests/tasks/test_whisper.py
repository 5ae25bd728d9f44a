"""Whisper against transformers' own generation, and the pooling of its silence."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import pipeline
from pipeline import PipelineError
from pipeline.core.artifact import Artifact
from pipeline.core.generation import GenerationOptions
from pipeline.modalities.audio import Audio
from pipeline.models.describing.audio import audio_spec
from pipeline.models.generation import generation_of
from pipeline.sessions import Settings
from pipeline.tasks import TASKS
from pipeline.tasks.transcripts import normalized
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.speech import compression_ratio
from pipeline_runtime.preprocessing.features import AudioFeatures
from pipeline_runtime.preprocessing.sound import Recording
from pipeline_runtime.signature import Signature, TensorSpec
from tests.speech import sentence, spoken
from tests.whisper import ID, LETTERS, RATE, SECONDS, TOKENS, Whisper, generation_config

WAVES = [spoken(sentence(number), RATE).astype(np.float32) for number in (0, 1, 2)]
POOL = 4


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Whisper(tmp_path_factory.mktemp("whisper"))


def prompt(folder, language, is_multilingual=True):
    generation_config(is_multilingual).save_pretrained(folder)
    (folder / "config.json").write_text('{"is_encoder_decoder": true, "model_type": "whisper"}')
    model = SimpleNamespace(name="m", companion_files=[*folder.iterdir()])
    start = generation_of(model, GenerationOptions(language=language)).start
    return [token and [*ID][token].strip("<|>") for token in start[1:]]


@pytest.mark.parametrize("language", ["de", "german", "German", "<|de|>", " DE"])
def test_a_language_by_its_code_or_name(tmp_path, language):
    assert prompt(tmp_path, language) == ["de", "transcribe", "notimestamps"]


def test_languages_that_are_open_or_unknown(tmp_path):
    assert prompt(tmp_path, None) == [None, "transcribe", "notimestamps"]
    with pytest.raises(PipelineError, match="does not know 'french'"):
        prompt(tmp_path, "french")
    for language in (None, "en", "English"):
        assert prompt(tmp_path, language, is_multilingual=False) == ["notimestamps"]
    with pytest.raises(PipelineError, match="does not know 'de'"):
        prompt(tmp_path, "de", is_multilingual=False)


GERMAN, TRANSLATE, PLAIN = (ID[f"<|{name}|>"] for name in ("de", "translate", "notimestamps"))
SAVED = [
    {"language": "german", "task": "translate"},
    {"language": "<|zh|>"},
    {"task": "translate"},
    {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, PLAIN]]},
    {"forced_decoder_ids": [[1, None], [2, TRANSLATE]]},
    {"forced_decoder_ids": [[1, GERMAN]]},
    {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE]], "language": "en"},
]


def rules_with(whisper, folder, settings):
    """Return our rules for a model that was saved with these settings, and transformers' own."""
    config = generation_config(True).to_diff_dict() | settings
    (folder / "generation_config.json").write_text(json.dumps(config))
    files = [whisper.folder / "model/config.json", folder / "generation_config.json"]
    rules = generation_of(SimpleNamespace(name="m", companion_files=files), GenerationOptions())
    return rules, transformers.GenerationConfig.from_pretrained(folder)


@pytest.mark.parametrize("settings", SAVED)
def test_the_saved_language_and_task_make_the_prompt(whisper, tmp_path, settings):
    rules, config = rules_with(whisper, tmp_path, settings | {"max_new_tokens": 1})
    features = torch.tensor(whisper.features(WAVES[0]))
    result = whisper.module.generate(features, config, return_dict_in_generate=True)
    *expected, _ = result.sequences[0].tolist()
    assert [expected[1] if token is None else token for token in rules.start] == expected
    assert (None in rules.start) == (settings in (SAVED[2], SAVED[4]))


@pytest.mark.slow
def test_saved_settings_give_transformers_text(tmp_path):
    whisper = Whisper(tmp_path, timestamps=51)
    whisper.run()
    graphs, results = Artifact("", tmp_path / "out").graphs, []
    no_times = {"suppress_tokens": [*range(ID["<|startoftranscript|>"], len(ID) + 51)]}
    times = {"return_timestamps": True, "suppress_tokens": no_times["suppress_tokens"][:-51]}
    silence = {"no_speech_threshold": 1e-9, "logprob_threshold": -0.01}
    for settings in (
        *(no_times | saved for saved in SAVED),
        no_times | {"max_new_tokens": None, "max_length": 6, "min_length": 9},
        no_times | silence,
        no_times | silence | {"no_speech_threshold": 0.99},
        times | {"sequence_bias": [[[token], 2.0] for token in range(26)]},
        times | {"max_initial_timestamp_index": 5},
    ):
        usual = {"max_new_tokens": 10} | (
            {} if "forced" in str(settings) else {"task": "translate"}
        )
        rules, config = rules_with(whisper, tmp_path, usual | settings)
        generator = Generator(graphs, rules, Settings.suiting().with_backend)
        # transformers keeps the scores that this threshold needs only if it is an argument.
        options = {"temperature": 0.0, "logprob_threshold": settings.get("logprob_threshold")}
        for features in map(whisper.features, WAVES):
            expected = whisper.module.generate(torch.tensor(features), config, **options)
            found = generator.generate({"input_features": features})
            texts = [
                [x for x in tokens if x < len(LETTERS)] for tokens in (*expected.tolist(), found)
            ]
            assert texts[0] == texts[1], settings
            results.append(len(found))
    # One recording was taken for silence, and one was heard again from a timestamp.
    assert min(results) == 0 and max(results) > 10


@pytest.mark.slow
def test_a_loop_is_decoded_again_in_the_run_and_in_predict(tmp_path):
    whisper = Whisper(tmp_path, positions=64)
    whisper.module.generation_config.sequence_bias = [[[0], 5.0]]
    whisper.module.generation_config.save_pretrained(tmp_path / "model")
    report = whisper.run(max_new_tokens=60, language="en")
    greedy = whisper.greedy(WAVES[0], max_new_tokens=60, language="en")
    (said,) = predicted(whisper, WAVES[:1])
    assert compression_ratio(said) <= 2.4 < compression_ratio(greedy)
    clips = sorted((tmp_path / "data/validation").glob("*.wav"))
    texts = pipeline.load(tmp_path / "out").predict(clips)
    task = TASKS[report.task]
    assert sorted(report.samples.final.predictions) == sorted(
        task.concealed(normalized(x)) for x in texts
    )


@pytest.mark.parametrize("length", [1600, 16001, 31000, 31700, SECONDS * RATE])
def test_features_are_the_extractors_own(whisper, length):
    wave = np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32)
    model = Signature(inputs=(TensorSpec(name="x", dtype="float32", shape=("batch", 80, 200)),))
    recording = Recording.of({"array": wave, "sampling_rate": RATE})
    (sample,) = Audio().pieces(recording, AudioFeatures(audio_spec(whisper.extractor)), model)
    np.testing.assert_allclose(sample["x"], whisper.features(wave), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"), [({"keep": 0.5}, "keep is for images"), ({"pool": 1}, "pool")]
)
def test_mistakes_in_reduce_tokens_are_named(whisper, options, message):
    with pytest.raises(PipelineError, match=message):
        whisper.run(["optimize", {"reduce_tokens": options}])


def predicted(whisper, waves):
    clips = [whisper.clip(number, wave) for number, wave in enumerate(waves)]
    return pipeline.load(whisper.folder / "out").predict(clips)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"language": "german"}, {"language": "zh"}])
def test_it_writes_what_transformers_does(whisper, options):
    report = whisper.run(**options)
    assert report.task == "speech-to-text" and report.stages[-1].metrics["kl"].value < 1e-8
    said = predicted(whisper, WAVES)
    assert said == [whisper.greedy(wave, **options) for wave in WAVES] and len(set(said)) > 1


@pytest.mark.slow
def test_a_model_of_english_alone(tmp_path):
    whisper = Whisper(tmp_path, is_multilingual=False)
    whisper.run(language="en")
    assert predicted(whisper, WAVES) == [*map(whisper.greedy, WAVES)]


@pytest.mark.slow
def test_a_recording_longer_than_the_window_is_transcribed_whole(whisper):
    whisper.run()
    wave = np.concatenate([part for x in WAVES * 2 for part in (x, np.zeros(RATE // 2, "f"))])
    pieces = [*Recording.of(whisper.clip("long", wave)).pieces(RATE, SECONDS * RATE)]
    assert len(pieces) > 3 and np.array_equal(np.concatenate(pieces), wave)
    assert predicted(whisper, [wave]) == [" ".join(map(whisper.greedy, pieces))]


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [(0.3,), (1,), (0.3, 1), (SECONDS,)])
def test_pooled_silence_counts_as_copies_of_its_means(whisper, seconds):
    report = whisper.run(["optimize", {"reduce_tokens": {"pool": POOL}}])
    graphs, rules = Artifact("", whisper.folder / "out").graphs, report.signature.generation
    waves = (np.random.default_rng(0).normal(0, 0.1, int(x * RATE)) for x in seconds)
    features, tokens = whisper.features(*waves), np.array([[28, 29, 33, 35, 3, 9]] * len(seconds))
    decoding = Generator(graphs, rules, Settings.suiting().with_backend).begin(
        {"input_features": features}, 8
    )
    length = decoding.inputs(tokens)["encoder_hidden_states"].shape[1]
    whole = TOKENS - (TOKENS - length) // (POOL - 1) * POOL
    assert 0 <= whole - max(seconds) * TOKENS / SECONDS < 2 * POOL

    def with_means(_, inputs):
        head, tail = inputs[0].split([whole, TOKENS - whole], 1)
        means = tail.unflatten(1, (-1, POOL)).mean(2).repeat_interleave(POOL, 1)
        return torch.cat([head, means], 1), *inputs[1:]

    with whisper.module.model.encoder.layers[0].register_forward_pre_hook(with_means):
        expected = whisper.module(torch.tensor(features), decoder_input_ids=torch.tensor(tokens))
    actual = np.concatenate([decoding.step(x) for x in np.split(tokens, [4, 5], 1)], 1)
    np.testing.assert_allclose(actual, expected.logits.detach(), atol=1e-3)


@pytest.mark.slow
def test_pooling_declines_without_fused_attention(whisper):
    warnings = whisper.run(["reduce_tokens"]).warnings
    assert any("reduce_tokens left the model as it was: no blocks" in text for text in warnings)


@pytest.mark.slow
def test_int8_with_pooled_silence(whisper):
    final = whisper.run(["optimize", {"reduce_tokens": {"pool": 2}}, "quantize"]).stages[-1]
    assert final.precision == "int8" and 0 < final.metrics["kl"].value < 0.1
    assert all(predicted(whisper, WAVES))
