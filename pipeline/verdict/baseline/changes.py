"""What changed between two runs."""

import json
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

from pipeline.recipe.load import stored_recipe
from pipeline.report.model import Change, Report
from pipeline.verdict.baseline.pairing import Pairing, changed_keys
from pipeline_runtime.errors import listing

_PATHS = {"model", "user_script", "data.source", "data.calibration.data.source", "weights.source"}
_LONGEST_VALUE = 120


def list_changes(pairing: Pairing) -> list[Change]:
    old, new = pairing.old, pairing.new
    versions = old.environment.versions, new.environment.versions
    machines = (
        {k: str(v) for k, v in r.environment.model_dump(exclude={"versions"}).items()}
        for r in (old, new)
    )
    return [
        *(Change(kind="recipe", text=text) for text in _arrows(_settings(old), _settings(new))),
        *(Change(kind="weights", text=text) for text in weight_changes(pairing)),
        *(Change(kind="data", text=text) for text in _data_changes(pairing)),
        *(Change(kind="hooks", text=text) for text in _hook_changes(pairing)),
        *(Change(kind="libraries", text=text) for text in _arrows(*versions)),
        *(Change(kind="machine", text=text) for text in _arrows(*machines)),
    ]


def has_changed_build(pairing: Pairing) -> bool:
    """Tell whether the runs differ in their passes, their calibration inputs or their libraries."""
    old, new = pairing.old, pairing.new
    keys = [*changed_keys(_settings(old), _settings(new)), *pairing.changed_hooks]
    was, now = old.provenance, new.provenance
    return (
        any(key.startswith("passes") for key in keys)
        or bool(was and now and was.calibration != now.calibration)
        or old.environment.versions != new.environment.versions
    )


def _arrows(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for key in changed_keys(old, new):
        before, after = (_cut(side.get(key, "not set")) for side in (old, new))
        yield f"{key}: {before} → {after}"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def _settings(report: Report) -> dict[str, str]:
    """Return a report's recipe as text under dotted keys.

    The recipe is loaded again, so that an option which is newer than the report has its default.
    """
    recipe = stored_recipe(report.recipe, {}).model_dump(mode="json", exclude={"output", "cache"})
    passes = recipe["passes"]
    recipe["passes"] = [next(iter(item)) for item in passes]
    settings = dict(_flatten(recipe, ""))
    for item in passes:
        settings |= _flatten(item, "passes.")
    return settings


def _flatten(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and name not in ("label_map", "activations"):
            yield from _flatten(value, f"{key}.")
        elif key in _PATHS and value:
            # Checkouts live in different folders; the digests say whether the content changed.
            yield key, PureWindowsPath(value.partition("?")[0] if "://" in value else value).name
        elif value not in (None, [], {}):
            yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def weight_changes(pairing: Pairing) -> Iterator[str]:
    old, new = pairing.old.provenance, pairing.new.provenance
    if old and new and sorted(old.weights.values()) != sorted(new.weights.values()):
        # Exporters rename constants freely, so a tensor counts only if its content is new.
        known = set(old.weights.values())
        changed = [name for name, content in new.weights.items() if content not in known]
        changed = changed or changed_keys(old.weights, new.weights)
        yield f"{len(changed)} of {len(new.weights)} layers differ: {listing(changed, limit=5)}"


def _data_changes(pairing: Pairing) -> Iterator[str]:
    old, new = pairing.old, pairing.new
    if old.samples and new.samples:
        gone, added = (len(set(s.keys)) - len(pairing.indices) for s in (old.samples, new.samples))
        if gone or added:
            yield f"evaluation samples: {added} added, {gone} removed"
    if count := pairing.relabelled:
        yield f"{count} shared samples have another label"
    if count := pairing.preprocessed_differently:
        yield f"{count} shared samples were preprocessed into other inputs"
    texts = {
        "classes": "the model's class names or their order",
        "preprocessing": "the model's processor or tokenizer files",
        "calibration": "the calibration inputs",
    }
    if old.provenance and new.provenance:
        for field, text in texts.items():
            if getattr(old.provenance, field) != getattr(new.provenance, field):
                yield f"{text} differ"


def _hook_changes(pairing: Pairing) -> Iterator[str]:
    old, new = pairing.old.provenance, pairing.new.provenance
    for name in pairing.changed_hooks:
        assert old and new
        if name in old.hooks and name in new.hooks:
            yield f"{name}: its script or options changed"
        else:
            yield f"{name}: {'added' if name in new.hooks else 'removed'}"
