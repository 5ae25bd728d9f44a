"""The ``predict`` command."""

import json
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.cli.exits import Verbose, reporting, tell

if TYPE_CHECKING:
    from pipeline_runtime.modalities.base import Reader

_SHOWN, _QUIET, _IN_MEMORY = 5, 16, 2**24


def predict(
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="An output folder, or a package.")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Texts, or image, audio or .npz files, or folders of them."
        ),
    ],
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Take the texts two at a time, as pairs.")
    ] = False,
    texts: Annotated[
        bool, typer.Option("--texts", help="For two towers: take every input as a text.")
    ] = False,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="For two towers: a class to choose among. Repeat it."),
    ] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text around each label, which is {}.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of the run's prompts the texts get.")
    ] = None,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the one it was measured on.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="The most samples in one call of the model.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens to generate.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Sample the tokens. Default: greedy.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample from this much of the probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeat.")] = None,
    user_script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The script with the run's hooks.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the processor's own Python files.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list, with a result for each input.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Run a finished model on inputs, prepared as they were when it was judged."""
    from pipeline_runtime.errors import PipelineError
    from pipeline_runtime.loading import load

    with reporting(verbose):
        model = load(
            folder, provider=provider, user_script=user_script, trust_remote_code=trust_remote_code
        )
        reader, has_towers = model.adapter.reader, bool(model.adapter.signature.towers)
        if texts and not has_towers:
            raise PipelineError("--texts: only a model of two towers takes both images and texts")
        takes_texts = reader.is_padded or (has_towers and not label)
        items: list[Any] = [
            item
            for given in inputs
            for item in ([{"text": given}] if texts else _expanded(given, reader, takes_texts))
        ]
        has_folder = any(isinstance(item, Path) for item in items)
        if pairs or model.adapter.predictor.takes_pairs:
            if len(items) % 2:
                raise PipelineError(f"predict: expected pairs of texts, but got {len(items)}")
            items = list(zip(items[::2], items[1::2], strict=True))
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature}
        options |= {"top_p": top_p, "seed": seed, "prompt": prompt}
        options |= {"labels": label or None, "template": template}
        if model.can_stream and len(items) == 1 and not as_json:
            _print_pieces(items[0], model.stream(items[0], **options))
            return
        results = model.predict_each(items, batch_size, **options)
        if has_folder or len(items) > _QUIET:
            from pipeline.core.progress import track

            results = track(results, f"Predicting for {len(items)} inputs", len(items))
        # Nothing is printed unless every input has its result.
        with SpooledTemporaryFile(_IN_MEMORY, "w+", encoding="utf-8") as pending:
            for number, (item, result) in enumerate(zip(items, results, strict=True)):
                if as_json:
                    named = {"input": _name(item), "result": result} if has_folder else result
                    pending.write(", " * bool(number) + _as_json(named))
                else:
                    for line in (
                        _name(item),
                        *(f"  {line}" for line in _lines(model.adapter.shown(result))),
                    ):
                        tell(line, pending)
            pending.seek(0)
            sys.stdout.writelines(chain(["["], pending, ["]\n"]) if as_json else pending)


def _print_pieces(item: Any, pieces: Iterator[str]) -> None:
    """Print a text word by word, so that ``clean`` sees a secret or an escape whole."""
    from pipeline_runtime.redaction import clean

    text, shown = f"{_name(item)}\n  ", 0
    for piece in pieces:
        text += piece
        words = clean(text[: max(text.rfind(" "), text.rfind("\n"))])
        print(words[shown:], end="", flush=True)
        shown = max(shown, len(words))
    print(clean(text)[shown:], flush=True)


def _expanded(given: str, reader: "Reader", takes_texts: bool) -> list[Any]:
    """Return a folder's files. A text may be any word, so it names a folder only with a slash."""
    from pipeline_runtime.errors import PipelineError, listing
    from pipeline_runtime.paths import from_home

    is_path = given.endswith(("/", os.sep)) or not takes_texts
    # Unlike Path's, this does not raise for a text that is too long to be a name.
    if not (given and is_path and os.path.isdir(folder := from_home(given))):  # noqa: PTH112
        return [given]
    suffixes = (*reader.suffixes, ".npz")
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in suffixes and file.is_file()
        if not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise PipelineError(f"predict: {given} holds no file that ends in {listing(suffixes, 30)}")
    return files


def _name(item: Any) -> str:
    item = item["text"] if isinstance(item, dict) else item
    return " | ".join(map(str, item)) if isinstance(item, tuple) else str(item)


def _as_json(value: Any) -> str:
    """Write NaN and infinity as null, since JSON has neither."""
    text = json.dumps(value, default=lambda array: array.tolist())
    if "NaN" not in text and "Infinity" not in text:
        return text
    return json.dumps(json.loads(text, parse_constant=lambda name: None))


def _lines(result: Any) -> list[str]:
    if not (isinstance(result, list) and all(isinstance(item, dict) for item in result)):
        return [_short(result)]
    is_ranking = all(item.keys() == {"label", "score"} for item in result)
    return [*map(_short, result[:_SHOWN] if is_ranking else result)] or ["nothing found"]


def _short(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return "  ".join(f"{key}: {_short(item)}" for key, item in value.items())
    if isinstance(value, list):
        more = f", … {len(value)} in all" if len(value) > _SHOWN else ""
        return f"[{', '.join(map(_short, value[:_SHOWN]))}{more}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
