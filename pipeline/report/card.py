"""A packaged model's card. It holds figures, and no sample, path or name of a dataset."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.core.artifact import MODEL_FILE
from pipeline.core.requirements import Requirements
from pipeline.models.sentence import MODULES_FILE
from pipeline.models.zoo.registry import Pretrained, model_zoo
from pipeline.report import tables
from pipeline.report.markdown import escape, table
from pipeline.report.model import Goal, Report
from pipeline.report.runners import LIBRARIES
from pipeline.report.usage import without_processors
from pipeline.targets import TARGETS
from pipeline.tasks import TASKS
from pipeline_runtime.generation.rules import ENCODER

# A report gives a path from the root, the home folder or ".".
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HOOKS = {
    "pre_process": "Its inputs were prepared",
    "dataloader": "Its batches were made",
    "post_process": "Its outputs were read",
}
# Optimum finds a merged decoder by itself. Given its name, it would look for a second decoder.
_OPTIMUM_FILES = {MODEL_FILE: "file_name", f"{ENCODER}.onnx": "encoder_file_name"}


@dataclass(frozen=True)
class Layout:
    subfolder: str
    graphs: Mapping[str, str]
    """Each file's name, under the one that it had in the output folder."""
    dtype: str
    """The precision, as transformers.js names it."""
    requirements: Requirements
    suits_web: bool = True
    """Whether transformers.js can read the processor's files."""


@dataclass(frozen=True)
class Preparation:
    """How the run prepared the model's inputs."""

    data: Mapping[str, Any]
    """The recipe's hooks, prompts and length."""
    fits_processor: bool
    was_fed_arrays: bool
    script: str | None
    """The name under which ``load`` needs the user's script."""
    has_script: bool
    is_slim: bool
    """Whether the runtime alone can run it."""


def model_card(report: Report, layout: Layout, inputs: Preparation) -> str:
    # A torchvision name looks like a hub id, and is none.
    is_on_hub = _HUB_ID.fullmatch(report.model) and not report.model.startswith("torchvision/")
    base = report.model if is_on_hub else getattr(_declared(report.model), "hub_id", None)
    task = _pipeline_tag(report)
    is_sentence = MODULES_FILE in report.files and inputs.fits_processor
    tags = ["onnx", *["sentence-transformers"] * is_sentence]
    facts = {"base_model": base, "pipeline_tag": task, "tags": tags}
    header = "\n".join(f"{key}: {json.dumps(value)}" for key, value in facts.items() if value)
    title = f"# {escape(base or f'A model for {report.task}')}, in {report.stages[-1].precision}"
    blocks = [f"---\n{header}\n---", title, *_results(report), "## Using it"]
    blocks += [escape(f"It needs: {layout.requirements}."), *_preparation(inputs)]
    if model := report.signature:
        blocks += map(escape, LIBRARIES[model.runner].instructions(model))
    blocks += _usage(report, layout, inputs)
    return "\n\n".join(blocks) + "\n"


def _declared(name: str) -> Pretrained | None:
    """Return the hub model that a zoo name stands for."""
    factory = model_zoo[name].model_fn if name in model_zoo else None
    return factory if isinstance(factory, Pretrained) else None


def _pipeline_tag(report: Report) -> str | None:
    if report.task not in TASKS:
        return None
    prompt = report.recipe.get("data", {}).get("prompts", {}).get("input", "")
    return TASKS[report.task].hub_tag(report.signature, f"{prompt} {report.data.columns}")


def _preparation(inputs: Preparation) -> Iterator[str]:
    """Say what the figures depend on, besides the graph and the processor."""
    for kind, words in _HOOKS.items():
        if hook := inputs.data.get(kind):
            yield escape(f"{words} by the hook {hook['name']!r}.")
    if not inputs.fits_processor:
        yield (
            "The base model's processor prepares inputs in another way, so its files lie in "
            "`preprocessing/`, where libraries do not find them."
        )
    if inputs.was_fed_arrays:
        yield "It was measured on arrays that were prepared elsewhere, and not by a processor."
    for name, prompt in inputs.data.get("prompts", {}).items():
        yield escape(f"Put {prompt!r} before each {name}.")
    if length := inputs.data.get("max_length"):
        yield f"Cut texts at {length} tokens."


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
    """Return a goal's summary, without any doubt, which may name the user's columns and classes."""
    return goal.summary if goal.measured and not goal.doubt else "These samples cannot prove it."


def _usage(report: Report, layout: Layout, inputs: Preparation) -> Iterator[str]:
    """Yield the report's usage examples, with the files in their new places."""
    path = json.dumps(f"{layout.subfolder}/{layout.graphs.get(MODEL_FILE)}")
    named = ((key, layout.graphs.get(old)) for old, key in _OPTIMUM_FILES.items())
    files = "".join(f'{key}="{new}", ' for key, new in named if new)
    changes = {
        **{f'"{old}"': f'"{layout.subfolder}/{new}"' for old, new in layout.graphs.items()},
        # Told of the subfolder, Optimum would look for generation_config.json there and miss it.
        '".", provider=': f'".", {files}provider=',
        "runtime = {": f'runtime = {{"file_name": {path}, ',
    }
    lines = report.usage if inputs.fits_processor else without_processors(report.usage)
    for library, code in lines.items():
        for old, new in changes.items():
            code = code.replace(old, new)
        if library != "pipeline":
            yield f"{tables.LIBRARIES[library]}, from inside this folder:\n\n```python\n{code}\n```"
    script = f", user_script={json.dumps(inputs.script)}" if inputs.script else ""
    package, module = (
        ("pipeline-onnx-runtime", "pipeline_runtime")
        if inputs.is_slim
        else ("pipeline", "pipeline")
    )
    absent = " The script with the hooks is not included." * bool(script and not inputs.has_script)
    yield (
        f"With {package}, which prepares inputs as they were measured.{absent}\n\n"
        f'```python\nimport {module}\n\nmodel = {module}.load("."{script})\n```'
    )
    # A model that generates has lines for pipeline, even where Optimum cannot run it.
    is_for_web = inputs.fits_processor and layout.suits_web and {"optimum", "pipeline"} & {*lines}
    is_run = not report.signature or LIBRARIES[report.signature.runner].suits_transformers_js
    if is_for_web and is_run and report.task in TASKS and (task := TASKS[report.task].hub_task):
        has_beams = (report.recipe.get("generation", {}).get("num_beams") or 1) > 1
        unlike = ", which decodes greedily, and not with the measured beams" * has_beams
        yield (
            f"With transformers.js{unlike}:\n\n```js\n"
            'import { pipeline } from "@huggingface/transformers";\n\n'
            f'const run = await pipeline("{task}", "OWNER/NAME", {{ dtype: "{layout.dtype}" }});'
            "\n```"
        )
