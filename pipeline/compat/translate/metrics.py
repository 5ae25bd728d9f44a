"""``evaluators``: metrics, and their goals."""

from ast import literal_eval
from functools import partial
from typing import Any

from pipeline.compat.translate.data import DataConfigs, Measured
from pipeline.compat.translate.draft import RecipeDraft
from pipeline.compat.translate.section import Number, Section, Whole
from pipeline.compat.translate.target import named
from pipeline.core.options import Count
from pipeline.recipe.goals import TIME_STATISTICS

_ACCURACY = {
    **dict.fromkeys(("accuracy_score", "accuracy"), "main"),
    **dict.fromkeys(("f1_score", "f1"), "f1_score"),
    **{name: name for name in ("precision", "recall", "auroc")},
}
# What a goal bounds, and whether its value counts towards better or towards worse.
_GOALS = {
    "threshold": ("value", 0),
    "max-degradation": ("change", -1),
    "min-improvement": ("change", 1),
    "percent-max-degradation": ("ratio", -1),
    "percent-min-improvement": ("ratio", 1),
}
_ANY_DROP = 100


def translate_metrics(top: Section, configs: DataConfigs) -> Measured:
    evaluator, quality, time = named(top, "evaluator", "evaluators"), None, None
    evaluator.only("type", "OliveEvaluator")
    timed = {kind: partial(_latency, kind) for kind in ("latency", "throughput")}
    kinds = {"accuracy": _accuracy, **timed, "size_on_disk": _size, "custom": _custom}
    for metric in evaluator.items("metrics", nested="user_config"):
        translate = metric.choice("type", kinds) or metric.require("type")
        config = configs.name_in(metric)
        if translate in timed.values():
            time = time or config
        elif config and translate is not _size:
            if quality not in (None, config):
                raise metric.refusal("data_config", f"accuracy is measured on {quality!r} already")
            quality = config
        translate(metric, metric.items("sub_types"))
        metric.take("name")
        metric.only("backend", "torch_metrics", "huggingface_metrics")
        metric.idle("io_bind")
        metric.finish()
    evaluator.finish()
    return Measured(quality, time)


def _accuracy(metric: Section, sub_types: list[Section]) -> None:
    for sub_type in sub_types:
        name = sub_type.choice("name", _ACCURACY) or sub_type.require("name")
        config = sub_type.inner("metric_config", nested="compute_params")
        is_binary = config.choice("task", {"binary": True, "multiclass": False})
        average = config.choice("average", {n: n for n in ("binary", "micro", "macro", "weighted")})
        config.take("num_classes")  # the model's output says so too
        top_k = config.take("top_k", Count, 1)
        if top_k != 1 and (name, top_k) != ("main", 5):
            raise config.refusal("top_k", "only top-1 and top-5 accuracy are measured")
        config.finish()
        if name == "main" and average in ("macro", "weighted"):
            name = "recall"  # the mean of each class's accuracy
        if name != "main":
            default = (
                "binary" if is_binary is not False else "macro" if name == "auroc" else "micro"
            )
            metric.draft.use_built_in_hooks()
            _report(metric.draft, {"name": name, "average": average or default})
        _goal(sub_type, "top5" if top_k == 5 else name, higher_is_better=True, is_share=True)


def _latency(kind: str, metric: Section, sub_types: list[Section]) -> None:
    for sub_type in sub_types:
        name = sub_type.choice("name", {n: n for n in TIME_STATISTICS}) or sub_type.require("name")
        config = sub_type.inner("metric_config")
        warmup, runs = config.take("warmup_num", Whole), config.take("repeat_test_num", Count)
        for key, count in (("warmup", warmup), ("runs", runs)):
            if count is not None:
                latency = metric.draft.section("latency")
                latency[key] = max(count, latency.get(key, 0))
        config.only("sleep_num", 0)
        config.finish()
        _goal(sub_type, f"{kind}_{name}", higher_is_better=kind == "throughput")


def _size(metric: Section, sub_types: list[Section]) -> None:
    for sub_type in sub_types:
        sub_type.only("name", "bytes")
        _goal(sub_type, "size_bytes", higher_is_better=False)


def _custom(metric: Section, sub_types: list[Section]) -> None:
    name, script = metric.require("name", str), metric.script() or metric.require("user_script")
    functions = {key: metric.take(key, str) for key in ("evaluate_func", "metric_func")}
    if sum(map(bool, functions.values())) != 1:
        raise metric.refusal("metric_func", "name either a metric_func or an evaluate_func")
    key = "evaluate_func_kwargs" if functions["evaluate_func"] else "metric_func_kwargs"
    kwargs = metric.inner(key)
    options = dict.fromkeys(kwargs.nulls) | kwargs.rest()
    for option, value in options.items():
        if not _can_be_written(value):
            raise kwargs.refusal(
                option, f"expected text, finite numbers or lists, got {value!r:.80}"
            )
    names = [sub_type.require("name", str) for sub_type in sub_types]
    metric.draft.call("custom_metric", name, names, script, **functions, kwargs=options)
    for sub_type, own_name in zip(sub_types, names, strict=True):
        _report(metric.draft, {"name": f"{name}-{own_name}"})
        _goal(sub_type, f"{name}-{own_name}", higher_is_better=False)


def _can_be_written(value: Any) -> bool:
    """Tell whether a value's ``repr``, which goes into the script, is that value and no code."""
    try:
        return literal_eval(repr(value)) == value
    except (ValueError, SyntaxError):
        return False


def _report(draft: RecipeDraft, hook: dict[str, Any]) -> None:
    if hook not in (hooks := draft.recipe.setdefault("metrics", [])):
        hooks.append(hook)


def _goal(sub_type: Section, metric: str, higher_is_better: bool, is_share: bool = False) -> None:
    is_higher = sub_type.take("higher_is_better", bool, higher_is_better)
    sub_type.take("priority")  # ranks a search's candidates; every goal is judged here
    given = sub_type.take("goal")
    sub_type.finish()
    if given is None:
        return
    goal = Section(given, sub_type.path("goal"), sub_type.draft)
    of, towards_better = goal.choice("type", _GOALS) or goal.require("type")
    value = float(goal.require("value", Number))
    goal.finish()
    if value < 0 and towards_better:
        raise goal.refusal("value", f"it cannot be negative, got {value:g}")
    if is_share and of != "ratio" and value > 1:
        goal.note("value", f"this metric runs from 0 to 1, so {value:g} means {value:.0%}.")
    step = value * towards_better * (1 if is_higher else -1)
    bound = round({"value": value, "change": step, "ratio": 1 + step / 100}[of], 12)
    goals = sub_type.draft.section("goals")
    if (metric, of, is_higher) == ("main", "change", True) and -1 <= bound <= 0:
        goals["max_drop"] = min(round(abs(bound) * 100, 10), goals.get("max_drop", _ANY_DROP))
        return
    if metric == "main":
        goals.setdefault("max_drop", _ANY_DROP)  # the recipe's own goal replaces our default
    limit = {"metric": metric, "of": of, "min" if is_higher else "max": bound}
    goals.setdefault("limits", []).append(limit)
