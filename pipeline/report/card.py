"""A packaged model's card. It holds figures, and no sample, path or name of a dataset."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pipeline.core.artifact import MODEL_FILE
from pipeline.core.generation import ENCODER, MERGED_DECODER
from pipeline.core.requirements import Requirements
from pipeline.models.sentence import MODULES_FILE
from pipeline.report import tables
from pipeline.report.markdown import escape, table
from pipeline.report.model import Goal, Report
from pipeline.targets import TARGETS
from pipeline.tasks import TASKS

# A report gives a path from the root, the home folder or ".".
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OPTIMUM_FILES = {
    MODEL_FILE: "file_name",
    f"{ENCODER}.onnx": "encoder_file_name",
    f"{MERGED_DECODER}.onnx": "decoder_file_name",
}


@dataclass(frozen=True)
class Layout:
    subfolder: str
    graphs: Mapping[str, str]
    """Each file's name, under the one that it had in the output folder."""
    dtype: str
    """The precision, in transformers.js's word."""
    requirements: Requirements


def model_card(report: Report, layout: Layout) -> str:
    base = report.model if _HUB_ID.fullmatch(report.model) else None
    task = TASKS[report.task].hub_task if report.task in TASKS else None
    tags = ["onnx", *["sentence-transformers"] * (MODULES_FILE in report.files)]
    facts = {"base_model": base, "pipeline_tag": task, "tags": tags}
    header = "\n".join(f"{key}: {json.dumps(value)}" for key, value in facts.items() if value)
    title = f"# {escape(base or f'A model for {report.task}')}, in {report.stages[-1].precision}"
    blocks = [f"---\n{header}\n---", title, *_results(report), "## Using it"]
    blocks += [escape(f"It needs: {layout.requirements}."), *_usage(report, layout, task)]
    return "\n\n".join(blocks) + "\n"


def _results(report: Report) -> Iterator[str]:
    machine, run = report.environment, report.execution
    yield f"Verdict: **{report.own_verdict}**. A goal passes only if its whole interval meets it."
    goals = [*report.goals, *(report.baseline.goals if report.baseline else ())]
    rows = [[goal.name, goal.verdict, _summary(goal)] for goal in goals]
    yield table(tables.Table(["Goal", "Verdict", "Result"], rows), align="---")
    yield table(tables.results(report))
    data = "built-in, unlabelled samples" if report.data.fallback else "of the publisher's samples"
    yield escape(
        f"Measured on {report.data.evaluation.n} {data}, on {machine.gpu or machine.cpu} with "
        f"{machine.threads} threads. Brackets hold 95% confidence intervals."
    )
    if run and run.measured_on != report.provider:
        yield escape(f"It was built for {report.provider}, but checked on the CPU, and not timed.")
    if report.provider in TARGETS and (caveat := TARGETS[report.provider].caveat):
        yield escape(caveat)
    if any(timing.is_disturbed for timing in report.stages[-1].latency):
        yield "Other work on that machine disturbed the timing."


def _summary(goal: Goal) -> str:
    """The reason why a goal is in doubt may name the user's columns and classes."""
    return goal.summary if goal.measured and not goal.doubt else "These samples cannot prove it."


def _usage(report: Report, layout: Layout, task: str | None) -> Iterator[str]:
    """The report's own lines, with the files in their new places."""
    path = json.dumps(f"{layout.subfolder}/{layout.graphs.get(MODEL_FILE)}")
    files = "".join(f'{_OPTIMUM_FILES[old]}="{new}", ' for old, new in layout.graphs.items())
    changes = {
        f'"{MODEL_FILE}"': path,
        '".", provider=': f'".", subfolder="{layout.subfolder}", {files}provider=',
        "runtime = {": f'runtime = {{"file_name": {path}, ',
    }
    for library, code in report.usage.items():
        for old, new in changes.items():
            code = code.replace(old, new)
        if library != "pipeline":
            yield f"{tables.LIBRARIES[library]}, from inside this folder:\n\n```python\n{code}\n```"
    if task and "optimum" in report.usage:
        yield (
            "With transformers.js:\n\n```js\n"
            'import { pipeline } from "@huggingface/transformers";\n\n'
            f'const run = await pipeline("{task}", "OWNER/NAME", {{ dtype: "{layout.dtype}" }});'
            "\n```"
        )
