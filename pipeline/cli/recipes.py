"""The ``init``, ``convert`` and ``schema`` commands."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.exits import Verbose, reporting, tell


def init(
    model: Annotated[
        str, typer.Argument(help="A zoo name, a hub id, a model folder or an .onnx file.")
    ],
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="A folder, a table, an npz file or a hub id.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where the model does not show it.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: <model>.yaml.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Write a recipe that runs, to start from."""
    from pipeline.cli.starter import write_starter

    with reporting(verbose):
        file = write_starter(model, data, task, output)
    tell(f"Wrote {file}. Run it with: pipeline run {shlex.quote(str(file))}")


def convert(
    recipe: Annotated[Path, typer.Argument(help="An Olive recipe.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: <recipe>.pipeline.yaml."),
    ] = None,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Replaces the recipe's target.")
    ] = None,
) -> None:
    """Write the native recipe that an Olive recipe is run as."""
    from pipeline.compat.recipes import convert_file
    from pipeline.core.progress import say

    files, notes = convert_file(recipe, output, provider)
    for note in notes:
        say(f"Warning: {note}", "yellow")
    for file in files:
        tell(f"Wrote {file}")


def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from pipeline.recipe.schema import Recipe

    print(json.dumps(Recipe.model_json_schema(), indent=2))
