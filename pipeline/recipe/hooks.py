"""The hooks and passes that a recipe names, looked up once its user script has run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from pipeline.core.options import HookOptions
from pipeline.core.redaction import with_home
from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.hook import Hook
from pipeline.hooks.registry import find_hook
from pipeline.passes import DEFAULT_PASSES, PASSES
from pipeline.passes.base import Pass
from pipeline.passes.custom import HookPass
from pipeline.passes.order import in_order
from pipeline.recipe.goals import COSTS
from pipeline.recipe.messages import describe
from pipeline.recipe.schema import PassChoice, Recipe
from pipeline.tasks import TASKS
from pipeline.tasks.metrics import FIDELITY
from pipeline_runtime.errors import PipelineError, suggestion


@dataclass(frozen=True)
class Hooks:
    dataset: Hook | None
    pre_process: Hook | None
    dataloader: Hook | None
    post_process: Hook | None
    metrics: list[Hook]
    passes: list[Pass]
    calibration_dataset: Hook | None = None
    calibration_pre_process: Hook | None = None
    calibration_dataloader: Hook | None = None
    model_metrics: Sequence[Hook] = ()
    """Metric hooks that run the model themselves."""


def find_hooks(recipe: Recipe, find: Callable[..., Hook] = find_hook) -> Hooks:
    def data_hook(kind: str, section: Any = recipe.data, where: str = "data") -> Hook | None:
        choice: HookOptions | None = getattr(section, kind, None)
        return find(kind, choice.name, choice.arguments, f"{where}.{kind}") if choice else None

    other = recipe.data.calibration.data, "data.calibration.data"
    metrics = [find("metric", m.name, m.arguments, "metrics") for m in recipe.metrics]
    _check_limits(recipe, metrics)

    return Hooks(
        dataset=data_hook("dataset"),
        pre_process=data_hook("pre_process"),
        dataloader=data_hook("dataloader"),
        post_process=data_hook("post_process"),
        metrics=[metric for metric in metrics if not metric.runs_model],
        passes=_find_passes(recipe.passes),
        calibration_dataset=data_hook("dataset", *other),
        calibration_pre_process=data_hook("pre_process", *other),
        calibration_dataloader=data_hook("dataloader", *other),
        model_metrics=[metric for metric in metrics if metric.runs_model],
    )


def _check_limits(recipe: Recipe, hooks: Sequence[Hook]) -> None:
    """Refuse a limit on a metric that the run cannot have, whatever its task turns out to be."""
    if TASKS.added:
        return  # a user's task may report metrics that it does not declare
    built_in = [*FIDELITY, *(metric for task in TASKS.values() for metric in task.metrics)]
    names = {"main", *COSTS, *(x.name for x in built_in if x.name), *(x.name for x in hooks)}
    for name in (limit.metric for limit in recipe.goals.limits if limit.metric not in names):
        if name in CATALOGS["metric"]:
            raise PipelineError(f"goals.limits: to measure the hook {name!r}, list it in metrics")
        raise PipelineError(f"goals.limits: no metric is named {name!r}. {suggestion(name, names)}")


def _find_passes(choices: Sequence[PassChoice]) -> list[Pass]:
    passes = [_find_pass(choice, index) for index, choice in enumerate(choices)]
    try:
        return [passes[index] for index in in_order([(p.name, type(p)) for p in passes])]
    except ValueError as error:
        raise PipelineError(f"passes: {error}") from None


def _find_pass(choice: PassChoice, index: int) -> Pass:
    name, options = choice.name, choice.given
    if name not in PASSES:
        raise PipelineError(f"passes: no pass is named {name!r}. {suggestion(name, PASSES)}")
    found = (PASSES.built_in if name in DEFAULT_PASSES else PASSES)[name]
    if not (isinstance(found, type) and issubclass(found, Pass)):
        return HookPass(hook=find_hook("pass", name, options, f"passes.{name}"))
    try:
        return found.model_validate(with_home(options))
    except ValidationError as error:
        raise PipelineError(describe(error, ("passes", index, name), found)) from None
