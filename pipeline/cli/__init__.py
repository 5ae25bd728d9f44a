"""The command line. Each command imports its work late, so that ``--help`` is quick."""

import io
import sys

import typer

from pipeline.cli import cache, package, predict, recipes, runs, zoo
from pipeline.cli.exits import exiting

app = typer.Typer(
    help="Turn a PyTorch model into a small, fast ONNX model and prove what accuracy that cost.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    recipes.init,
    runs.run,
    runs.compare,
    predict.predict,
    package.package,
    recipes.convert,
    recipes.schema,
):
    app.command()(command)
app.add_typer(zoo.app, name="zoo")
app.add_typer(cache.app, name="cache")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a legacy encoding, which lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    with exiting():
        app()
