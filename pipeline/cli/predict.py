"""``predict``."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.cli.exits import Verbose, reporting, tell

_SHOWN = 5


def predict(
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="An output folder, or a package.")],
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Texts, or image, audio or .npz files."),
    ],
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Take the texts two at a time, as pairs.")
    ] = False,
    prompt: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of the run's prompts the texts get.")
    ] = None,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the one it was measured on.")
    ] = None,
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
    from pipeline.core.errors import PipelineError
    from pipeline.serve import load
    from pipeline.tasks import TASKS

    with reporting(verbose):
        model = load(
            folder, provider=provider, user_script=user_script, trust_remote_code=trust_remote_code
        )
        items: list[Any] = inputs
        if pairs or (model.task in TASKS and TASKS[model.task].takes_pairs):
            if len(inputs) % 2:
                raise PipelineError(f"predict: expected pairs of texts, but got {len(inputs)}")
            items = list(zip(inputs[::2], inputs[1::2], strict=True))
        results = _plain(model.predict(items, prompt=prompt))
    if as_json:
        print(json.dumps(results))
        return
    for item, result in zip(items, results, strict=True):
        tell(" | ".join(item) if isinstance(item, tuple) else item)
        for line in _lines(result):
            tell(f"  {line}")


def _plain(value: Any) -> Any:
    """As JSON has it, which knows no NaN."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda name: None)


def _lines(result: Any) -> list[str]:
    if not (isinstance(result, list) and all(isinstance(item, dict) for item in result)):
        return [_short(result)]
    is_ranking = all(item.keys() == {"label", "score"} for item in result)
    return [*map(_short, result[:_SHOWN] if is_ranking else result)] or ["nothing found"]


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{key}: {_short(item)}" for key, item in value.items())
    if isinstance(value, list):
        more = f", … {len(value)} in all" if len(value) > _SHOWN else ""
        return f"[{', '.join(map(_short, value[:_SHOWN]))}{more}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
