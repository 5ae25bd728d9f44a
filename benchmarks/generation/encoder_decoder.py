"""``python -m benchmarks.generation.encoder_decoder OUT... --data PATH``, beside CTranslate2."""

import json
from pathlib import Path
from typing import Annotated, Any

import ctranslate2
import numpy as np
import sacrebleu
import soundfile
import transformers
import typer

from benchmarks.generation.turns import THREADS, Write, compared, listed_files, writer
from pipeline.report.folder import read_report
from pipeline.report.model import Report
from pipeline.tasks.transcripts import edit_counts, error_rate, normalized

_IN_INT8: dict[str, Any] = {"compute_type": "int8", "intra_threads": THREADS}


def _recognizer(report: Report, converted: Path) -> Write:
    model = ctranslate2.models.Whisper(str(converted), **_IN_INT8)
    processor = transformers.AutoProcessor.from_pretrained(report.model)
    assert report.signature and report.signature.generation, "the report has no prompt"
    prompt = [*report.signature.generation.start]

    def write(path: str) -> str:
        wave, rate = soundfile.read(path, dtype="float32")
        features = processor(wave, sampling_rate=rate, return_tensors="np").input_features
        stored = ctranslate2.StorageView.from_array(np.ascontiguousarray(features))
        (result,) = model.generate(stored, [prompt], beam_size=1)
        return str(processor.decode(result.sequences_ids[0], skip_special_tokens=True))

    return write


def _translator(report: Report, converted: Path) -> Write:
    model = ctranslate2.Translator(str(converted), **_IN_INT8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(report.model)
    prompt = report.recipe["data"]["prompts"].get("input", "")

    def write(text: str) -> str:
        tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode(prompt + text))
        (result,) = model.translate_batch([tokens], beam_size=1)
        ids = tokenizer.convert_tokens_to_ids(result.hypotheses[0])
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    return write


def _recordings(report: Report, split: Path) -> list[tuple[str, str]]:
    return listed_files(split)


def _texts(report: Report, split: Path) -> list[tuple[str, str]]:
    data, lines = report.recipe["data"], split.with_suffix(".jsonl").read_bytes().splitlines()
    return [(x[data["text_columns"][0]], x[data["label_column"]]) for x in map(json.loads, lines)]


def _wer(said: list[str], meant: list[str]) -> float:
    rate = error_rate(edit_counts(*([normalized(x).split() for x in y] for y in (said, meant))))
    return 100 * float(rate.function(rate.table))


def _chrf(said: list[str], meant: list[str]) -> float:
    return sacrebleu.corpus_chrf(said, [meant]).score


_CASES = {
    "speech-to-text": (_recognizer, _recordings, _wer, "WER, %"),
    "translation": (_translator, _texts, _chrf, "chrF"),
}


def main(
    folders: Annotated[list[Path], typer.Argument(help="Output folders of one hub model.")],
    data: Annotated[Path, typer.Option(exists=True, help="The data of their runs.")],
    split: str = "validation",
    samples: Annotated[int | None, typer.Option(help="Only the first so many.")] = None,
    converted: Annotated[Path | None, typer.Option(help="Where the peer's model is kept.")] = None,
) -> None:
    """Time each from a file or a text to its text, one sample after another and in turn."""
    report = read_report(folders[0])
    peer, read, score, metric = _CASES[report.task]
    if not (converted := converted or Path("outputs/ctranslate2", report.model)).exists():
        converter = ctranslate2.converters.TransformersConverter(report.model)
        converter.convert(str(converted), quantization="int8")
    writers = {f"CTranslate2 {ctranslate2.__version__}, int8": peer(report, converted)}
    writers |= {folder.name: writer(folder) for folder in folders}
    print(compared(writers, read(report, data / split)[:samples], score, ["× the peer", metric]))


if __name__ == "__main__":
    typer.run(main)
