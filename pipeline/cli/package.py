"""The ``package`` command."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.exits import Verbose, reporting, tell


def package(
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="A run's output folder.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose model. Default: the folder's own.")
    ] = None,
    allow_failed: Annotated[
        bool, typer.Option("--allow-failed", help="Package a model that is not fit to ship.")
    ] = False,
    user_script: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The script with the run's hooks, to include."),
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Lay a finished model out for a model hub, with a card that gives its verdict."""
    from pipeline.serve.package import write_package
    from pipeline_runtime.paths import from_home

    with reporting(verbose):
        script = user_script and from_home(user_script).resolve()
        places = from_home(folder), from_home(output)
        verdict, notes = write_package(*places, provider, allow_failed, script)
    tell(" ".join([f"Wrote {output}. Its card, README.md, gives the verdict: {verdict}.", *notes]))
