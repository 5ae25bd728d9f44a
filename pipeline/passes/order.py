"""The passes that a run applies: in what order, and in what form for each target."""

from collections.abc import Sequence
from itertools import takewhile

from pipeline.passes.base import Pass, find_quantizer
from pipeline.passes.float16 import Float16
from pipeline.passes.lower_opset import LowerOpset
from pipeline.passes.optimize import Fuse, Optimize
from pipeline.targets.base import Target


def in_order(listed: Sequence[tuple[str, type[Pass]]]) -> list[int]:
    """Return the passes' indices in running order. Raise ``ValueError`` for an invalid list."""
    for index, (name, kind) in enumerate(listed):
        if name in dict(listed[:index]) and not kind.is_repeatable:
            raise ValueError(f"{name!r} is listed twice")
        if kind.needs_provider and any(other.changes_model for _, other in listed[index + 1 :]):
            raise ValueError(f"{name!r} must come last")
        if kind.comes_first and index:
            raise ValueError(f"{name!r} must come first")
        for earlier, other in listed[:index] if kind.needs_float32 else ():
            if not other.keeps_float32:
                raise ValueError(
                    f"{name!r} reads float32 weights, so it must come before {earlier!r}"
                )
    places = [(not kind.changes_model, kind.comes_last) for _, kind in listed]
    return sorted(range(len(listed)), key=places.__getitem__)


def suited_to(target: Target, passes: Sequence[Pass]) -> tuple[list[Pass], list[str]]:
    """Adapt the passes to the target, and return them with any warnings."""
    forms = [(item, []) if target.is_default else item.for_target(target) for item in passes]
    kept = [item for item, _ in forms if item]
    suited = [item for item in kept if not (item.needs_provider or item.comes_last)]
    # A recipe that asks for no lower precision gets none.
    if target.prefers_float16 and find_quantizer(suited) and all(p.keeps_float32 for p in suited):
        suited.insert(sum(item.changes_model for item in suited), Float16(keep_cache_type=False))
    suited = _with_fusions(suited)
    if target.opset and not any(isinstance(item, LowerOpset) for item in suited):
        suited.insert(sum(item.changes_model for item in suited), LowerOpset(opset=target.opset))
    own = [
        item for item in kept if item.comes_last or item.needs_provider == target.execution_provider
    ]
    place = sum(item.changes_model for item in suited)
    return [*suited[:place], *own, *suited[place:]], [
        warning for _, warnings in forms for warning in warnings
    ]


def _with_fusions(passes: list[Pass]) -> list[Pass]:
    """Add the fusions that ``optimize`` wants, after the last pass that reads float32 layers."""
    options = next((item for item in passes if isinstance(item, Optimize)), None)
    # A recipe that lowers the opset wants standard operators.
    if options is None or any(isinstance(item, LowerOpset) for item in passes):
        return passes
    fuse = Fuse.of(options, ends_in_float16=not all(item.keeps_float32 for item in passes))
    place = len([*takewhile(lambda item: item.changes_model and item.keeps_float32, passes)])
    return [*passes[:place], fuse, *passes[place:]] if fuse.rewrites else passes
