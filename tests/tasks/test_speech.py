"""Speech recognition, from files to the report and ``predict``."""

import json
import re
import shutil

import jiwer
import numpy as np
import pytest
import soundfile

import pipeline
from pipeline.cli.starter import write_starter
from pipeline.tasks import TASKS
from pipeline.tasks.transcripts import Transcription, normalized
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.preprocessing.sound import Recording
from tests import speech
from tests.speech import RATE, listener, record, run, sentence, spoken

DEAFEN = """
from onnx import numpy_helper
from pipeline import Registry

@Registry.register_pass()
def deafen(model):
    head = next(w for w in model.graph.initializer if w.name == "head")
    values = numpy_helper.to_array(head).copy()
    values[3] = 0
    head.CopyFrom(numpy_helper.from_array(values, "head"))
    return model
"""
BACKWARDS = """
from pipeline import Registry

@Registry.register_pre_process
def backwards(rows, processor):
    for row in rows:
        wave = row["audio"].wave(rate := processor.sampling_rate)[::-1]
        yield processor(wave, sampling_rate=rate), row.get("text", "")[::-1]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return listener(tmp_path_factory.mktemp("listener"))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    record(root / "train", range(100, 104))
    record(root / "validation", range(40), lambda text: f"“{text.capitalize()}!”")
    return root


@pytest.fixture(scope="module")
def sound_run(tmp_path_factory, model, clips):
    folder = tmp_path_factory.mktemp("sound")
    return run(folder, model, clips, goals={"max_drop": 10}), folder / "out"


@pytest.fixture
def deafened(tmp_path):
    """The pass loses every C."""
    (tmp_path / "script.py").write_text(DEAFEN)
    return {"user_script": str(tmp_path / "script.py"), "passes": ["deafen"]}


def wer(report, stage=-1):
    return report.stages[stage].metrics["wer"]


def test_case_and_punctuation_are_no_errors(sound_run):
    report, _ = sound_run
    assert (report.task, report.verdict) == ("speech-recognition", "pass")
    assert (wer(report).value, wer(report).n) == (0, 40)
    assert normalized("Well-known: DON\u2019T, 'STRASSE' İyi…") == "well known don't strasse iyi"


def test_a_rise_in_wer_fails_and_the_gallery_marks_the_words(tmp_path, model, clips, deafened):
    report = run(tmp_path, model, clips, **deafened)
    meant = [sentence(number) for number in range(40)]
    said = [text.replace("C", "") for text in meant]
    assert wer(report).value == pytest.approx(jiwer.wer(meant, said))
    assert report.stages[-1].metrics["cer"].value == pytest.approx(jiwer.cer(meant, said))
    goal = report.goals[0]
    assert (goal.verdict, goal.measured.value) == ("fail", pytest.approx(wer(report).value))
    assert goal.summary.startswith("WER rise")
    assert (report.differences.lost, report.differences.gained) == (
        sum("C" in text for text in meant),
        0,
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert {"cab", "ab"} <= set(re.findall("<mark>(.*?)</mark>", page))
    assert "<mark>bad</mark>" not in page and re.search(r'"caption">\d+\.wav<', page)


def test_edits_of_every_kind_are_counted_as_jiwer_does():
    random = np.random.default_rng(0)
    said, meant = (
        [" ".join(random.choice([*"abc"], random.integers(least, 9))) for _ in range(50)]
        for least in (0, 1)
    )
    statistic = TASKS["speech-recognition"].score_texts(zip(said, meant, strict=True))
    assert statistic.statistics["wer"].of(np.arange(50)) == pytest.approx(jiwer.wer(meant, said))


def test_a_baseline_tells_worse_from_better(tmp_path, clips, sound_run):
    _, sound = sound_run
    run(tmp_path, listener(tmp_path / "deaf", deaf_to="C"), clips)
    worse = pipeline.compare(sound, tmp_path / "out")
    assert (worse.verdict, worse.differences.gained) == ("fail", 0)
    better = pipeline.compare(tmp_path / "out", sound)
    assert better.goals[0].measured.value == pytest.approx(-worse.goals[0].measured.value)
    assert (better.verdict, better.differences.lost) == ("pass", 0)


def test_transcripts_of_other_recordings_prove_nothing(tmp_path, model):
    source = record(tmp_path / "clips", range(40), lambda text: "some other words")
    report = run(tmp_path, model, source, goals={"max_drop": 50})
    assert report.verdict == "inconclusive" and "fp32's WER is" in report.summary


def test_without_transcripts_the_kept_words_are_judged(tmp_path, model, deafened):
    source = record(tmp_path / "clips" / "val", range(40), header=None)
    record(tmp_path / "clips" / "train", [100], header=None)
    assert run(tmp_path, model, source.parent).verdict == "pass"
    report = run(tmp_path, model, source.parent, **deafened)
    words = " ".join(map(sentence, range(40))).split()
    goal = report.goals[0]
    assert (goal.name, goal.verdict) == ("min_agreement", "fail")
    assert goal.measured.value == pytest.approx(np.mean(["C" not in word for word in words]))


def test_a_long_recording_is_one_case_in_several_pieces(tmp_path, model):
    source = record(tmp_path / "clips" / "val", range(2))
    record(tmp_path / "clips" / "train", [100])
    texts = [*map(sentence, range(45))]
    wave = np.concatenate([np.r_[spoken(f"{text} "), np.zeros(RATE // 2)] for text in texts])
    soundfile.write(source / "long.flac", wave, RATE)
    with (source / "metadata.csv").open("a") as file:
        file.write(f"long.flac,{' '.join(texts)}\n")
    report = run(tmp_path, model, source.parent)
    assert report.data.evaluation.n > 4 and (wer(report).value, wer(report).n) == (0, 3)
    assert pipeline.load(tmp_path / "out").predict([source / "long.flac"]) == [" ".join(texts)]


def test_a_model_of_a_fixed_length_gets_padded_clips(tmp_path, clips):
    report = run(tmp_path, listener(tmp_path / "fixed", length=3 * RATE), clips)
    assert (wer(report).value, wer(report).n) == (0, 40)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 44100, 2), ("a.FLAC", 22050, 6), ("a.mp3", 48000, 2), ("a.mp3", 16000, 1)],
)
def test_predict_hears_any_format_rate_and_channels(tmp_path, sound_run, name, rate, channels):
    wave = np.zeros((len(said := spoken("BAD BEE E'D", rate)), channels))
    wave[:, -1] = said
    soundfile.write(tmp_path / name, wave, rate)
    inputs = [str(tmp_path / name), {"array": wave.T, "sampling_rate": rate}]
    assert pipeline.load(sound_run[1]).predict(inputs) == ["BAD BEE E'D"] * 2


def test_an_mp3_read_in_blocks_equals_the_whole(tmp_path):
    soundfile.write(tmp_path / "a.mp3", spoken(sentence(4) * 12, 32000), 32000)
    whole, _ = soundfile.read(tmp_path / "a.mp3", dtype="float32")
    blocks = [*Recording.of(tmp_path / "a.mp3").blocks()]
    assert len(blocks) > 1
    np.testing.assert_allclose(np.concatenate(blocks), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_bytes(b"no sound" * 99), "Format not recognised"),
        (lambda file: file.write_bytes(b""), "Format not recognised"),
        (lambda file: file.unlink(), "No such file"),
        (lambda file: soundfile.write(file, np.zeros(0), RATE), "it is empty"),
        (lambda file: soundfile.write(file, np.zeros(80), RATE), "it lasts 0.01 s"),
        (lambda file: soundfile.write(file, [np.nan] * RATE, RATE, "FLOAT"), "it holds NaN"),
    ],
)
def test_a_bad_recording_is_named(tmp_path, model, sound_run, damage, cause):
    source = record(tmp_path / "clips" / "val", range(3)).parent
    record(source / "train", [100])
    damage(file := source / "val" / "1.wav")
    with pytest.raises(PipelineError, match=f"{file}: {cause}"):
        run(tmp_path, model, source)
    with pytest.raises(PipelineError, match=f"{file}: {cause}"):
        pipeline.load(sound_run[1]).predict([file])
    if cause == "it is empty":
        report = run(tmp_path, model, source, {"skip_unreadable": True})
        assert wer(report).n == 2 and any("1.wav" in text for text in report.warnings)


def _json_lines(root):
    record(root / "audio", range(8), header=None)
    rows = [{"audio_filepath": f"audio/{n}.wav", "sentence": sentence(n)} for n in range(8)]
    (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


def _a_table_for_each_split(root):
    record(root / "clips", range(8), header=None)
    for split, numbers in (("train", range(4)), ("dev", range(4, 8))):
        rows = [f"someone\t{n}\t{sentence(n)}\n" for n in numbers]
        (root / f"{split}.tsv").write_text("".join(["speaker\tid\tTranscript\n", *rows]))


def _one_table_above_the_splits(root):
    record(root / "train", range(4), header=None)
    record(root / "test", range(4, 8), header=None)
    rows = [f"{'train' if n < 4 else 'test'}\\{n}.WAV,{sentence(n)}\r\n" for n in range(8)]
    (root / "metadata.csv").write_text("".join(["\ufeffFile Name,Text\r\n,\r\n", *rows]), "utf-8")


def _parquet(root):
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = record(root.with_name("files"), range(8), header=None)
    audio = [{"bytes": (files / f"{n}.wav").read_bytes(), "path": f"{n}.wav"} for n in range(8)]
    features = datasets.Features(speech=datasets.Audio(), text=datasets.Value("string"))
    table = pa.table({"speech": audio, "text": [*map(sentence, range(8))]}, features.arrow_schema)
    root.mkdir()
    pq.write_table(table, root / "train.parquet")


@pytest.mark.parametrize(
    "write",
    [
        lambda root: record(root, range(8), header=("path", "Transcription"), delimiter=";"),
        lambda root: record(root, range(8), header=("audio", "text"), delimiter="|"),
        _json_lines,
        _a_table_for_each_split,
        _one_table_above_the_splits,
        _parquet,
    ],
)
def test_usual_layouts_need_no_options(tmp_path, model, write):
    write(tmp_path / "clips")
    report = run(tmp_path, model, tmp_path / "clips")
    assert (wer(report).value, wer(report).n) == (0, 4)


def test_what_a_table_leaves_open_is_said(tmp_path, model, clips):
    source = shutil.copytree(clips, tmp_path / "clips")
    table = source / "validation" / "metadata.csv"
    header, _, _, *rows = table.read_text("utf-8").splitlines()
    table.write_text("\n".join([header, "1.wav,", *rows]), "utf-8")
    report = run(tmp_path, model, source)
    assert wer(report).n == 38
    assert re.search("No table lists.*0.wav.*1 evaluation samples have no", str(report.warnings))
    table.write_text("\n".join(rows), "utf-8")
    assert wer(run(tmp_path, model, source)).n == 38
    table.write_text("0.wav,BAD\n1.wav,BEE", "utf-8")
    with pytest.raises(PipelineError, match=r"metadata\.csv needs a header"):
        run(tmp_path, model, source)


def test_a_hook_gets_the_wave_in_the_run_and_in_predict(tmp_path, model, clips):
    (script := tmp_path / "script.py").write_text(BACKWARDS)
    report = run(tmp_path, model, clips, {"pre_process": "backwards"}, user_script=str(script))
    assert (wer(report).value, wer(report).n) == (0, 40)
    said = pipeline.load(tmp_path / "out", user_script=script).predict([clips / "train/100.wav"])
    assert said == [sentence(100)[::-1]]


@pytest.mark.slow
def test_the_search_counts_a_rise_as_its_loss(tmp_path, model, clips, deafened):
    source = record(tmp_path / "clips", range(120))
    data, tune = {"calibration": {"size": 8}}, {"minutes": 0.01, "samples": 40}
    sections = deafened | {
        "passes": ["deafen", "quantize"],
        "tune": tune,
        "goals": {"max_drop": 0.1},
    }
    search = run(tmp_path, model, source, data, **sections).search
    assert not search.meets_goals and min(x.loss for x in search.candidates) > search.budget


def test_init_writes_a_recipe_that_runs(tmp_path, model):
    recipe = write_starter(model, None, None, tmp_path / "speech.yaml")
    assert "task: speech-recognition" in recipe.read_text() and "metadata.csv" in recipe.read_text()
    report = pipeline.run(recipe, output=tmp_path / "out", cache=tmp_path / "cache")
    assert report.stages[-1].precision == "int8"


def tiny_ctc(folder, kind, **options):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": len(speech.VOCABULARY)}
    if kind == "wav2vec2-bert":
        extractor = transformers.SeamlessM4TFeatureExtractor()
    else:
        sizes |= {"conv_dim": (64, 64), "conv_kernel": (10, 3), "conv_stride": (40, 8)}
        sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        has_mask = options.get("feat_extract_norm") == "layer"
        extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    module = transformers.AutoModelForCTC.from_config(config).eval()
    # Without biases, a normalization would blow the rounding of silence up to full size.
    for name, bias in module.named_parameters():
        bias.data += 0.1 * torch.randn_like(bias) * name.endswith("bias")
    # With a bias there, one symbol could win every frame.
    module.lm_head.bias.data.zero_()
    weights = {k: x for k, x in module.state_dict().items() if "masked_spec_embed" not in k}
    module.save_pretrained(folder, state_dict=weights)
    speech.save_processor(folder, extractor)
    return module, extractor, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("wav2vec2", {}),
        *(
            pytest.param(kind, options, marks=pytest.mark.slow)
            for kind, options in [
                ("wav2vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
                ("hubert", {}),
                ("wavlm", {"feat_extract_norm": "layer"}),
                ("wav2vec2-bert", {}),
                ("wav2vec2-conformer", {}),
                ("data2vec-audio", {"feat_extract_norm": "layer"}),
            ]
        ),
    ],
)
def test_a_folder_transcribes_as_pytorch_does_each_clip_alone(tmp_path, kind, options, monkeypatch):
    import torch

    monkeypatch.setattr(Transcription, "predicts_words", False)
    module, extractor, tokenizer = tiny_ctc(tmp_path / "model", kind, **options)
    source = record(tmp_path / "clips" / "val", range(5))
    record(tmp_path / "clips" / "train", range(100, 103))
    passes = ["optimize", {"quantize": {"min_snr_db": 0}}]
    report = run(tmp_path, tmp_path / "model", source.parent, {"batch_size": 4}, passes=passes)
    expected = []
    for file in source.glob("*.wav"):
        inputs = extractor(Recording.of(file).wave(16000), sampling_rate=16000, return_tensors="pt")
        with torch.no_grad():
            text = tokenizer.decode(module(**inputs).logits[0].argmax(-1))
        expected.append(normalized(re.sub("<.*?>", "", text)))
    assert sorted(report.samples.reference.predictions) == sorted(expected) != [""] * 5
    assert report.stages[-1].metrics["snr_db"].value > 20
    assert "applied" in dict(report.stages[1].steps)["frame_product"]


@pytest.mark.slow
def test_a_live_module_takes_a_folder_of_recordings(tmp_path, clips):
    from transformers import AutoModelForCTC

    tiny_ctc(tmp_path / "model", "wav2vec2", mask_time_prob=0)
    module = AutoModelForCTC.from_pretrained(tmp_path / "model")
    report = pipeline.run(module, data=clips, output=tmp_path / "out", cache=tmp_path / "cache")
    assert (report.task, wer(report).n) == ("speech-recognition", 40)
    assert pipeline.load(tmp_path / "out").predict([clips / "train" / "100.wav"])[0]


def test_a_baseline_that_took_the_file_for_plain_tensors_still_serves(tmp_path, model):
    waves = np.random.default_rng(0).normal(size=(40, 800)).astype(np.float32)
    np.savez(source := tmp_path / "waves.npz", input_values=waves)
    old = run(tmp_path, model, source, task="tensors")
    new = run(tmp_path, model, source)
    assert new.task == "speech-recognition" and pipeline.compare(old, new).verdict == "pass"
