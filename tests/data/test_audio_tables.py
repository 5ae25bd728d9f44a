"""Recordings and their tables, as the usual corpora and tools lay them out."""

import json

import numpy as np
import pytest
import soundfile

from pipeline import PipelineError
from pipeline_runtime.preprocessing.sound import as_floats
from tests.speech import RATE, listener, record, run, sentence, spoken


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return listener(tmp_path_factory.mktemp("listener"))


def errors(tmp_path, model):
    """The word error rate, and the number of clips that it was measured on."""
    rate = run(tmp_path, model, tmp_path / "a").stages[0].metrics["wer"]
    return rate.value, rate.n


def segments(folder, suffix="wav"):
    """Write three recordings of four sentences, and yield each sentence's place."""
    folder.mkdir()
    for file in range(3):
        texts = [sentence(4 * file + place) for place in range(4)]
        parts = [np.pad(spoken(text), 800) for text in texts]
        soundfile.write(folder / f"{file}.{suffix}", np.concatenate(parts), RATE)
        ends = np.cumsum([0, *map(len, parts)]) / RATE
        for text, start, end in zip(texts, ends, ends[1:], strict=False):
            yield f"{file}.{suffix}", start, end, text


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_a_manifests_offsets_and_durations_are_used(suffix, model, tmp_path):
    rows = [
        {"audio_filepath": name, "duration": end - start, "text": text}
        | ({"offset": start} if start else {})
        for name, start, end, text in segments(tmp_path / "a", suffix)
    ]
    (tmp_path / "a/manifest.json").write_text("\n".join(map(json.dumps, rows)))
    assert errors(tmp_path, model) == (0, 6)


@pytest.mark.parametrize(
    ("header", "scale", "message"),
    [
        ("path,start,end,text", 1, None),
        ("path,Start Time,End Time,text", 1, None),
        ("path,start,end,text", 1000, "times are in seconds"),
        ("path,from,to,text", 1, "offset and duration"),
    ],
)
def test_a_tables_starts_and_ends_are_used_or_asked_for(header, scale, message, model, tmp_path):
    lines = [f"{x},{a * scale},{b * scale},{text}" for x, a, b, text in segments(tmp_path / "a")]
    (tmp_path / "a/metadata.csv").write_text("\n".join([header, *lines]))
    if not message:
        assert errors(tmp_path, model) == (0, 6)
        return
    with pytest.raises(PipelineError, match=message):
        errors(tmp_path, model)


LINES = {
    "numbered clips": ("{n}", "{n}|{text}"),
    "with commas": ("{n}", "{n},{text}"),
    "the text first": ("{n}", "{text}|{n}.wav"),
    "a speaker before": ("c{n}", "c{n}|speaker{n}|{text}"),
    "a speaker after": ("c{n}", "c{n}.wav|{text}|{n}"),
    "an open quote": ("LJ-{n}", "LJ-{n}|{quote}{text}|{quote}{text}"),
    "quotes that close later": ("LJ-{n}", "LJ-{n}|{quote}{text}{closing}|{quote}{text}{closing}"),
    "a quote that closes in the next cell": ("LJ-{n}", "LJ-{n}|{quote}{text}|{text}{quote}"),
    "clips that are cut already": ("c{n}", "c{n}.wav,100,101,{text}"),
}


@pytest.mark.parametrize("layout", LINES)
def test_metadata_without_a_header_is_read_rightly(layout, model, tmp_path):
    (stem, line), lines = LINES[layout], ["file_name,start,end,text"] * ("cut" in layout)
    (tmp_path / "a").mkdir()
    for n in range(12):
        soundfile.write(tmp_path / f"a/{stem.format(n=n)}.wav", spoken(sentence(n)), RATE)
        marks = {"quote": '"' * (n == 3), "closing": '"' * (n == 5)}
        lines.append(line.format(n=n, text=sentence(n), **marks))
    (tmp_path / "a/metadata.csv").write_text("\n".join(lines))
    assert errors(tmp_path, model) == (0, 6)


@pytest.mark.parametrize(
    "samples",
    [
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: (x * 2**15).astype(np.int16).astype(np.float32),
        lambda x: np.array((x * 2**15).astype(int).tolist()),
        lambda x: (x * 2**7 + 2**7).astype(np.uint8),
        lambda x: (x * 2**23).astype(np.int32),
        lambda x: (x * 2**23).astype(np.int32) << 8,
        lambda x: (x * 2**31).astype(np.int32),
        lambda x: x,
    ],
)
def test_every_pcm_format_gives_the_same_wave(samples):
    wave = spoken("BAD")
    assert as_floats(60 * wave).max() > 20
    np.testing.assert_allclose(as_floats(samples(wave)), wave, atol=2**-7)


def test_one_segment_of_each_file_is_used_too(model, tmp_path):
    lines = [f"{x},{a},{b},{text}" for x, a, b, text in segments(tmp_path / "a")][1::4]
    (tmp_path / "a/metadata.csv").write_text("\n".join(["path,start,end,text", *lines]))
    assert errors(tmp_path, model) == (0, 2)


@pytest.mark.parametrize(
    "line", ["{n}.wav|0.5|1.5|{text}", "{n}.wav|{text}|said by number {n} slowly"]
)
def test_a_table_that_could_mean_two_things_needs_a_header(line, model, tmp_path):
    record(tmp_path / "a", range(8), header=None)
    lines = (line.format(n=n, text=sentence(n)) for n in range(8))
    (tmp_path / "a/metadata.csv").write_text("\n".join(lines))
    with pytest.raises(PipelineError, match="needs a header"):
        errors(tmp_path, model)
