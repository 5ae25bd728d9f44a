"""``python -m benchmarks CASE --data PATH``"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.cases import CASES
from benchmarks.peers import PEERS
from benchmarks.processes import ROOT, run_command


def main(
    case_name: Annotated[str, typer.Argument(metavar="|".join(CASES))],
    data: Annotated[Path, typer.Option(exists=True, resolve_path=True, help="Labelled data.")],
    samples: Annotated[int | None, typer.Option(help="Evaluation samples.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help="Only these; the best first.")] = None,
    changes: Annotated[list[str] | None, typer.Option("--set", help="FIELD=JSON")] = None,
    peers_python: Annotated[Path, typer.Option(exists=True)] = ROOT / ".venv-peers/bin/python",
) -> None:
    """Run a recipe from an empty cache and again, build the peers, and compare them all."""
    case = CASES[case_name]
    recipe = case.recipe.format(data=data)
    if unknown := set(peer or ()) - set(PEERS):
        raise typer.BadParameter(f"no peer is named {unknown.pop()!r}; choose from {list(PEERS)}")
    with TemporaryDirectory() as folder:
        work = Path(folder)
        settings = {
            "data.calibration.size": case.calibration,
            "data.evaluation.size": samples or case.evaluation,
            "threads": 2,
            "providers": [case.provider],
            "latency.batch_sizes": [case.batch_sizes[0]],
            "cache": str(work / "cache"),
            "output": str(work / "ours"),
        }
        pairs = (change.split("=", 1) for change in changes or ())
        settings |= {field: json.loads(value) for field, value in pairs}
        command = [sys.executable, "-m", "pipeline", "run", recipe, "--data", data]
        command += [f"--set={key}={value}" for key, value in settings.items()]
        costs = {}
        for title in ("pipeline, empty cache", "pipeline, again"):
            print(f"Running {title}", file=sys.stderr)
            costs[title] = run_command(command, work / "log")

        from benchmarks.comparison import Bench
        from benchmarks.towers import TowerBench
        from pipeline.evaluate.machine import environment
        from pipeline.report.markdown import table
        from pipeline.report.tables import Table

        bench = (TowerBench if case.has_towers else Bench)(ROOT / recipe, settings, str(data), work)
        graphs, models = bench.hand_over(), {}
        for name in peer or case.peers:
            title = PEERS[name][0]
            print(f"Building {title}", file=sys.stderr)
            for graph in graphs:
                cost = run_command(
                    [peers_python, "-m", "benchmarks.peers", name, graph], work / "log"
                )
            if name == "olive":
                costs[title] = cost
            models[title] = bench.built_by(name)
        print(table(bench.table(models, case.batch_sizes)), end="\n\n")
        rows = [[title, *cost.cells()] for title, cost in costs.items()]
        print(table(Table(["Whole run", "Seconds", "Peak memory, GB"], rows)), end="\n\n")
        machine = environment(2, runtime=(runtime := bench.target.runtime))
        print(f"{machine.cpu}, 2 threads, {runtime} {machine.versions[runtime]}")


typer.run(main)
