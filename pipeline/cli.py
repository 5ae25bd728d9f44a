"""Arguments and exit codes."""

import json
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from pipeline.errors import PipelineError

GOAL_FAILED, BAD_INPUT, INCONCLUSIVE = 1, 2, 3

app = typer.Typer(
    help="Turn a PyTorch model into a small, fast ONNX model and prove what accuracy that cost.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
zoo = typer.Typer(help="The models that recipes can name.", no_args_is_help=True)
app.add_typer(zoo, name="zoo")


@app.command()
def run(
    recipe: Annotated[Path, typer.Argument(help="A JSON or YAML recipe.")],
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Replaces the recipe's data source.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="How many samples to evaluate on.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: outputs/<recipe name>.")
    ] = None,
    cache: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: cache.")] = None,
    provider: Annotated[
        str | None, typer.Option(metavar="cpu|cuda|tensorrt", help="Where to measure latency.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Overrides a recipe field; repeatable."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 3 when the verdict is inconclusive.")
    ] = False,
) -> None:
    """Export, optimize, quantize and evaluate a model."""
    from pipeline import runner
    from pipeline.recipe.text import read_setting
    from pipeline.report.terminal import show

    report = runner.run(
        recipe,
        data=data,
        samples=samples,
        output=output,
        cache=cache,
        provider=provider,
        overrides=dict(map(read_setting, settings or ())),
    )
    show(report)
    if report.verdict == "fail":
        raise typer.Exit(GOAL_FAILED)
    if report.verdict == "inconclusive" and strict:
        raise typer.Exit(INCONCLUSIVE)


@app.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from pipeline.recipe.schema import Recipe

    print(json.dumps(Recipe.model_json_schema(), indent=2))


Script = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A user script that registers more models.")
]


@zoo.command("list")
def list_zoo(script: Script = None) -> None:
    """List the models, with the install line for any whose package is missing."""
    from pipeline.registry import user_script
    from pipeline.zoo.registry import Untrained, model_zoo

    with user_script(script and script.absolute()):
        for name, (factory, *_) in model_zoo.items():
            about = getattr(factory, "hub_id", "from the script")
            if isinstance(factory, Untrained):
                about = factory.missing or "random weights"
            print(f"{name:{max(map(len, model_zoo))}}  {about}")


@zoo.command("check")
def check_zoo(
    pattern: Annotated[
        str | None,
        typer.Argument(help="Part of a name, or a glob. Default: all that need no download."),
    ] = None,
    script: Script = None,
) -> None:
    """Take models through export, optimization and int8, and compare each with PyTorch."""
    from pipeline.registry import user_script
    from pipeline.runner.zoo_check import check_rows

    with user_script(script and script.absolute()):
        failures = 0
        for row, is_right in check_rows(pattern):
            print(row, flush=True)
            failures += not is_right
    if failures:
        raise typer.Exit(GOAL_FAILED)


def main() -> None:
    try:
        app()
    except (PipelineError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception:
        # Python's own exit code for a crash is 1, which would read as a failed goal.
        traceback.print_exc()
        sys.exit(BAD_INPUT)
