"""The hooks and passes that a recipe names, looked up once its user script has run."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import PipelineError, suggestion
from pipeline.options import HookOptions
from pipeline.passes.options import BUILT_IN
from pipeline.recipe.schema import PassChoice, Recipe
from pipeline.registry import Hook, find_hook, hook_names


@dataclass(frozen=True)
class Hooks:
    dataset: Hook | None
    pre_process: Hook | None
    dataloader: Hook | None
    post_process: Hook | None
    metrics: list[Hook]
    passes: list[Any]


def find_hooks(recipe: Recipe) -> Hooks:
    def data_hook(kind: str) -> Hook | None:
        choice: HookOptions | None = getattr(recipe.data, kind)
        return find_hook(kind, choice.name, choice.arguments, f"data.{kind}") if choice else None

    return Hooks(
        dataset=data_hook("dataset"),
        pre_process=data_hook("pre_process"),
        dataloader=data_hook("dataloader"),
        post_process=data_hook("post_process"),
        metrics=[find_hook("metric", m.name, m.arguments, "metrics") for m in recipe.metrics],
        passes=[_find_pass(choice) for choice in recipe.passes],
    )


def _find_pass(choice: PassChoice) -> Any:
    if choice.name in BUILT_IN:
        return choice.options
    if choice.name not in hook_names("pass"):
        advice = suggestion(choice.name, [*BUILT_IN, *hook_names("pass")])
        raise PipelineError(f"passes: no pass is named {choice.name!r}. {advice}")
    return find_hook("pass", choice.name, choice.options, f"passes.{choice.name}")
