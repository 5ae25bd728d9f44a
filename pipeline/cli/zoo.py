"""The ``zoo list`` and ``zoo check`` commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.exits import GOAL_FAILED, Verbose, reporting, tell

app = typer.Typer(help="The models that recipes can name.", no_args_is_help=True)

Script = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A user script that registers more models.")
]


@app.command("list")
def list_zoo(script: Script = None) -> None:
    """List the models, with the install line for any whose package is missing."""
    from pipeline.models.zoo.registry import Untrained, model_zoo

    with _running(script):
        for name, (factory, *_) in model_zoo.items():
            about = getattr(factory, "hub_id", "from the script")
            if isinstance(factory, Untrained):
                about = factory.missing or "random weights"
            tell(f"{name:{max(map(len, model_zoo))}}  {about}")


@app.command("check")
def check_zoo(
    pattern: Annotated[
        str | None,
        typer.Argument(help="Part of a name, or a glob. Default: all that need no download."),
    ] = None,
    script: Script = None,
    verbose: Verbose = False,
) -> None:
    """Take models through export, optimization and int8, and compare each with PyTorch."""
    from pipeline.cli.zoo_check import check_rows

    with reporting(verbose), _running(script):
        failures = 0
        for row, is_right in check_rows(pattern):
            tell(row)
            failures += not is_right
    if failures:
        raise typer.Exit(GOAL_FAILED)


@contextmanager
def _running(script: Path | None) -> Iterator[None]:
    from pipeline.core.verbosity import quiet_libraries
    from pipeline.hooks.scripts import user_script
    from pipeline_runtime.paths import from_home

    with quiet_libraries(), user_script(script and from_home(script).absolute()):
        yield
