"""``python -m benchmarks.generation.language OUT... --text FILE``, beside onnxruntime-genai.

With ``--gguf`` and llama-cpp-python, llama.cpp is a peer too.
"""

import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Protocol

import numpy as np
import onnxruntime_genai as genai
import typer
from scipy.special import log_softmax

from benchmarks.generation.turns import THREADS, timed
from benchmarks.processes import run_command
from pipeline.evaluate.latency import median_ratio
from pipeline.report.folder import read_report
from pipeline.report.markdown import table
from pipeline.report.tables import Table
from pipeline.sessions import session_for
from pipeline_runtime.generation.decoder import Decoding

_PASSAGE, _PROMPT, _NEW = 256, 128, 32
_PEERS = {"int8": ("int8",), "int4, k_quant_mixed": ("int4", "algo_config=k_quant_mixed")}


class Model(Protocol):
    files: list[Path]

    def tokens(self, prompt: np.ndarray) -> Iterator[int]: ...

    def logits(self, passages: np.ndarray) -> np.ndarray: ...


class Ours:
    def __init__(self, folder: Path) -> None:
        self.files = [*folder.glob("model.onnx*")]
        self._session = session_for(folder / "model.onnx", threads=THREADS)

    def tokens(self, prompt: np.ndarray) -> Iterator[int]:
        decoding, new = Decoding(self._session, 1, _PASSAGE, {}), prompt[np.newaxis]
        while True:
            new = decoding.step(new).argmax(axis=-1)
            yield new.item()

    def logits(self, passages: np.ndarray) -> np.ndarray:
        decoding = Decoding(self._session, len(passages), _PASSAGE, {})
        return np.concatenate([decoding.step(x[:, np.newaxis]) for x in passages.T], axis=1)


class Peer:
    def __init__(
        self, folder: Path, model: str, precision: str, *options: str, provider: str = "cpu"
    ) -> None:
        if not (folder / "genai_config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", provider]
            builder += ["-m", model, "-p", precision, "-o", str(folder), "-c", f"{folder}.cache"]
            run_command([*builder, "--extra_options", "hf_token=false", *options], folder / "log")
        config, threads = genai.Config(str(folder)), {"intra_op_num_threads": THREADS}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
        self.files, self._model = [*folder.glob("model.onnx*")], genai.Model(config)

    def _after(self, prompt: np.ndarray, length: int = _PASSAGE) -> genai.Generator:
        options = genai.GeneratorParams(self._model)
        options.set_search_options(max_length=length + 1, min_length=length, do_sample=False)
        generator = genai.Generator(self._model, options)
        generator.append_tokens(prompt.astype(np.int32))
        return generator

    def tokens(self, prompt: np.ndarray, length: int = _PASSAGE) -> Iterator[int]:
        generator = self._after(prompt, length)
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    def logits(self, passages: np.ndarray) -> np.ndarray:
        return np.concatenate([self._after(x).get_output("logits") for x in passages])


def main(
    folders: Annotated[list[Path], typer.Argument(help="Output folders of one hub model.")],
    text: Annotated[Path, typer.Option(exists=True, help="Not the one they were calibrated on.")],
    passages: Annotated[int, typer.Option(help="For KL, evenly spaced over the text.")] = 16,
    turns: Annotated[int, typer.Option(help="How often each model is timed.")] = 24,
    built: Annotated[Path | None, typer.Option(help="Where the peer's models are kept.")] = None,
    gguf: Annotated[Path | None, typer.Option(exists=True, help="Unquantized.")] = None,
) -> None:
    """Time each on a prompt and what follows it, in turn, and compare each with PyTorch."""
    import transformers

    name = read_report(folders[0]).model
    built = (built or Path("outputs/onnxruntime-genai", name)).resolve()
    models: dict[str, Model] = {
        f"onnxruntime-genai {genai.__version__}, {title}": Peer(built / how[0], name, *how)
        for title, how in _PEERS.items()
    }
    if gguf:
        from benchmarks.generation.llama import FORMATS, Llama

        for form in FORMATS:
            models[f"llama.cpp, {form}"] = Llama(built / "gguf", gguf, form, THREADS, _PASSAGE)
    models |= {folder.name: Ours(folder) for folder in folders}
    ids = transformers.AutoTokenizer.from_pretrained(name)(text.read_text("utf-8")).input_ids
    starts = np.linspace(0, len(ids) - _PASSAGE, max(passages, 1)).astype(int)
    rows = np.array([ids[start : start + _PASSAGE] for start in starts])

    sizes = (sum(x.stat().st_size for x in m.files) for m in models.values())
    columns = {"Model": list(models), "Size, MB": [f"{size / 1e6:.0f}" for size in sizes]}
    if turns:
        prompts = (rows[turn % len(rows), :_PROMPT] for turn in range(turns + 1))
        seconds = np.array([[_seconds(m, x) for m in models.values()] for x in prompts][1:]).T
        for title, count, times in zip(
            ("Prompt", "Decoding"), (_PROMPT, _NEW), seconds, strict=True
        ):
            columns[f"{title}, tokens/s"] = [f"{count / np.median(x):.0f}" for x in times]
            for (precision, *_), base in zip(_PEERS.values(), times, strict=False):
                ratios = [f"{median_ratio(base, x).value:.2f}" for x in times]
                columns[f"{title}, × {precision}"] = ratios
    if passages:
        columns["KL"] = [f"{kl:.4f}" for kl in _divergences(name, [*models.values()], rows)]
    print(table(Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])))


def _seconds(model: Model, prompt: np.ndarray) -> tuple[float, float]:
    """Time the first token, and then those that follow it."""
    tokens = model.tokens(prompt)
    return timed(next, tokens)[0], timed(list, islice(tokens, _NEW), pause=False)[0]


def _divergences(name: str, models: list[Model], rows: np.ndarray) -> np.ndarray:
    import torch
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sums = np.zeros(len(models))
    for part in np.array_split(rows, -(-len(rows) // 8)):
        with torch.no_grad():
            expected = reference(torch.tensor(part)).logits.log_softmax(-1).numpy()
        for index, model in enumerate(models):
            for exact, logits in zip(expected, model.logits(part), strict=True):
                sums[index] += np.sum(np.exp(exact) * (exact - log_softmax(logits, axis=-1)))
    return sums / rows.size


if __name__ == "__main__":
    typer.run(main)
