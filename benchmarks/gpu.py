"""``python -m benchmarks.gpu --data PATH``: the image recipes on a GPU, as the docs' table."""

from pathlib import Path
from typing import Annotated

import typer

import pipeline
from pipeline.report.markdown import table
from pipeline.report.model import Report
from pipeline.report.tables import Table, figure, interval

_HEADER = ["Recipe", "Provider", "Batch", "fp32, ms", "ms", "× fp32", "KL", "Left to the CPU"]


def main(
    data: Annotated[Path, typer.Option(exists=True, help="ImageNet, in class folders.")],
    recipe: Annotated[list[str] | None, typer.Option(help="Only these.")] = None,
    provider: Annotated[list[str] | None, typer.Option(help="Default: cuda.")] = None,
    samples: int = 1000,
) -> None:
    """Accuracy is measured on the provider, against fp32 on the CPU. Fails if a verdict does."""
    reports = {
        (name, where): pipeline.run(
            name,
            data=data,
            samples=samples,
            provider=where,
            output=Path("outputs", f"{Path(name).stem}-{where}"),
            overrides={"latency.batch_sizes": [1, 32]},
        )
        for name in recipe or ("vit-base", "vit-base-fast", "resnet-50")
        for where in provider or ("cuda",)
    }
    rows = [[name, *row] for (name, _), report in reports.items() for row in _rows(report)]
    print(table(Table([*_HEADER, "Verdict"], rows)), end="\n\n")
    machine = next(iter(reports.values())).environment
    print(f"{machine.gpu or machine.cpu}, ONNX Runtime {machine.versions['onnxruntime']}")
    raise typer.Exit(any(report.verdict == "fail" for report in reports.values()))


def _rows(report: Report) -> list[list[str]]:
    first, last = report.stages[0], report.stages[-1]
    return [
        [
            *(own.provider, str(own.batch_size), figure(fp32.p50_ms), figure(own.p50_ms)),
            *(interval(own.speedup, 1, ".2f"), interval(last.metrics.get("kl"), 1, ".2g")),
            *(", ".join(own.products_elsewhere) or "nothing heavy", report.verdict),
        ]
        for fp32, own in zip(first.latency, last.latency, strict=True)
    ]


if __name__ == "__main__":
    typer.run(main)
