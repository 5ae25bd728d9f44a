"""``package``."""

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
        bool, typer.Option("--allow-failed", help="Package a model that failed its goals.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Lay a finished model out for a model hub, with a card that gives its verdict."""
    from pipeline.core.disk import from_home
    from pipeline.serve.package import write_package

    with reporting(verbose):
        verdict = write_package(from_home(folder), from_home(output), provider, allow_failed)
    tell(f"Wrote {output}. Its card, README.md, gives the verdict: {verdict}.")
