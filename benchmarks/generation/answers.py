"""``python -m benchmarks.generation.answers OUT --text FILE``: from a question to a whole answer.

Two models write different texts, so the peer is made to write as many tokens as ``predict`` did.
"""

import re
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import pipeline
from benchmarks.generation.language import Peer
from benchmarks.generation.turns import THREADS, timed
from pipeline.report.folder import read_report
from pipeline.report.markdown import table
from pipeline.report.tables import Table

_MOST_TOKENS, _TOGETHER = 128, 8


def _questions(text: str, count: int) -> dict[str, list[str]]:
    """Make questions of each kind from evenly spaced paragraphs."""
    text = re.sub(r" @(.)@ | (?=[,.;:)']|n't)|(?<=\() ", r"\1", text)
    paragraphs = [line.split() for line in text.splitlines() if 80 <= len(line.split()) <= 160]
    chosen = [paragraphs[at] for at in np.linspace(0, len(paragraphs) - 1, count).astype(int)]

    def misspelt(words: list[str]) -> str:
        swapped = (
            x[0] + x[2] + x[1] + x[3:] if len(x) > 4 and i % 9 == 0 else x
            for i, x in enumerate(words)
        )
        return " ".join(swapped)

    return {
        "Corrections": [
            f"Correct the spelling in this text:\n\n{misspelt(x[:60])}" for x in chosen
        ],
        "Summaries": [f"Summarize this text:\n\n{' '.join(x)}" for x in chosen],
        "Stories": [f"Write a story that begins: {' '.join(x[:6])}" for x in chosen],
    }


def main(
    folder: Annotated[Path, typer.Argument(help="The output folder of a hub model that chats.")],
    text: Annotated[Path, typer.Option(exists=True, help="A paragraph on each line.")],
    questions: Annotated[int, typer.Option(min=_TOGETHER, help="Of each kind.")] = 16,
    built: Annotated[Path | None, typer.Option(help="Where the peer's models are kept.")] = None,
) -> None:
    """Time ``predict`` with and without guesses beside onnxruntime-genai's int8, and in a batch."""
    name, model = read_report(folder).model, pipeline.load(folder, threads=THREADS)
    peer = Peer((built or Path("outputs/onnxruntime-genai", name)).resolve() / "int8", name, "int8")
    predict, tokenizer = (
        partial(model.predict, max_new_tokens=_MOST_TOKENS),
        model.adapter.processor,
    )

    def ids(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    def peers_seconds(question: str, answer: str) -> float:
        chat, count = (
            [{"role": "user", "content": question}],
            min(len(ids(answer)) + 1, _MOST_TOKENS),
        )
        prompt = ids(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
        tokens = islice(peer.tokens(np.array(prompt), len(prompt) + count), count)
        return timed(deque, tokens, 0)[0]

    rows = []
    for kind, asked in _questions(text.read_text("utf-8"), questions).items():
        peers_seconds(asked[0], *predict(asked[:1]))
        turns = []
        for question in asked:
            ours, (answer,) = timed(predict, [question])
            plain, (greedy,) = timed(partial(predict, speculate=False), [question])
            theirs = (peers_seconds(question, own) for own in (answer, greedy))
            turns.append([ours, plain, *theirs, answer == greedy])
        ours, plain, theirs, theirs_plain, same = np.mean(turns, axis=0)
        batch, _ = timed(predict, asked[:_TOGETHER])
        one, one_plain = np.mean(turns[:_TOGETHER], axis=0)[:2]
        ratios = theirs / ours, theirs_plain / plain, batch / one, batch / one_plain
        rows.append([kind, f"{1000 * ours:.0f}", *(f"{x:.2f}" for x in ratios), f"{same:.0%}"])
    titles = ["Questions", "ms", "× the peer", "Without guesses"]
    titles += ["Eight, in times of one", "Of one without guesses", "Same text without guesses"]
    print(table(Table(titles, rows)))


if __name__ == "__main__":
    typer.run(main)
