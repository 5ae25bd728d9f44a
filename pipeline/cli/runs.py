"""The ``run`` and ``compare`` commands."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.exits import BAD_INPUT, GOAL_FAILED, INCONCLUSIVE, Verbose, reporting, tell
from pipeline_runtime.errors import PipelineError

Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Overrides a recipe field; repeatable."),
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Exit with 3 on every inconclusive verdict.")
]
Gate = Annotated[
    bool,
    typer.Option(
        "--gate",
        help="Exit with 1 when the model measures worse than the baseline, even on few samples.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and all else to standard error.")]
MarkdownFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a pull-request comment.")
]
JunitFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")]


def run(
    recipes: Annotated[
        list[Path],
        typer.Argument(
            metavar="RECIPE...",
            help="JSON or YAML files, ours or Olive's, or shipped recipes such as vit-base.",
        ),
    ],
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
        str | None, typer.Option(metavar="NAME", help="What to build the model for, such as cuda.")
    ] = None,
    settings: Settings = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="An earlier output folder, or its report.json."),
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Ray cluster to share the work with, or 'local'."),
    ] = None,
    strict: Strict = False,
    gate: Gate = False,
    as_json: AsJson = False,
    markdown: MarkdownFile = None,
    junit: JunitFile = None,
    verbose: Verbose = False,
) -> None:
    """Export, optimize, quantize and evaluate a model."""
    from pipeline.cluster import use_cluster
    from pipeline.recipe.text import read_setting
    from pipeline.report.publish import Publisher
    from pipeline.runner import run_checked
    from pipeline.runner.request import RunRequest
    from pipeline.runner.several import run_each

    if gate and not baseline:
        raise PipelineError("--gate compares with an earlier run. Name it with --baseline.")
    overrides = dict(map(read_setting, settings or ()))
    request = RunRequest(data, samples, output, cache, provider, overrides, baseline)
    with (
        reporting(verbose),
        Publisher(as_json, markdown, junit, gate, strict) as publisher,
        use_cluster(cluster),
    ):
        if len(recipes) == 1:
            publisher.add(recipes[0].stem, run_checked(request.check(recipes[0])))
        else:
            for name, result in run_each(recipes, request):
                publisher.add(name, result)
    _exit(publisher.answers.values())


def compare(
    old: Annotated[Path, typer.Argument(help="An output folder, or its report.json.")],
    new: Annotated[Path, typer.Argument(help="The run to judge. Its goals apply.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="For the comparison's pages.")] = Path(
        "outputs/comparison"
    ),
    settings: Settings = None,
    strict: Strict = False,
    gate: Gate = False,
    as_json: AsJson = False,
    markdown: MarkdownFile = None,
    junit: JunitFile = None,
    verbose: Verbose = False,
) -> None:
    """Say whether a run is worse than an earlier one, where, and why."""
    from pipeline.recipe.text import read_setting
    from pipeline.report.publish import Publisher
    from pipeline.verdict import baseline as regression

    overrides = dict(map(read_setting, settings or ()))
    with reporting(verbose), Publisher(as_json, markdown, junit, gate, strict) as publisher:
        comparison = regression.compare(old, new, output=output, overrides=overrides)
        tell(f"Report: {output / 'report.html'}")
        publisher.add("comparison", comparison)
    _exit(publisher.answers.values())


def _exit(answers: Collection[str]) -> None:
    codes = {"error": BAD_INPUT, "fail": GOAL_FAILED, "red": GOAL_FAILED, "unknown": INCONCLUSIVE}
    raise typer.Exit(next((code for answer, code in codes.items() if answer in answers), 0))
