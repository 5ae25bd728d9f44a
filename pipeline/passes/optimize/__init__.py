"""Exact graph rewrites, one in each module. Each is kept only if the outputs stay the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from pipeline.core.artifact import PassResult
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.passes.export import checked_inputs
from pipeline.targets.base import Target


@dataclass(frozen=True)
class Rewrite:
    name: str
    """The name of its module, and of the function there."""
    opset: int = 13
    """The opset of the operators that it writes."""
    changes_padding: bool = False
    """Whether outputs may change at padded positions."""
    is_default: bool = True
    """If not, it runs only where a target or a recipe adds it."""

    @property
    def apply(self) -> Callable[..., Any]:
        return getattr(import_module(f"{__name__}.{self.name}"), self.name)


# Rows are narrowed before projections merge, so that the last layer's query stays narrow.
# Padding goes last: the other rewrites look for [batch, tokens, width].
REWRITES = (
    Rewrite("embedding_bags", opset=18),
    Rewrite("fold", opset=1),
    Rewrite("unflatten"),
    Rewrite("clean_attention"),
    Rewrite("broadcast_mask", opset=15),
    Rewrite("fuse_attention", opset=23),
    Rewrite("share_cache", opset=23),
    Rewrite("patch_product"),
    Rewrite("frame_product"),
    Rewrite("global_pooling"),
    Rewrite("layer_scale"),
    Rewrite("read_rows"),
    Rewrite("single_query"),
    Rewrite("merge_projections"),
    Rewrite("remove_padding", opset=18, changes_padding=True),
)

if TYPE_CHECKING:
    RewriteName = str
else:
    RewriteName = Literal[tuple(rewrite.name for rewrite in REWRITES)]


class Attempt(BaseModel, frozen=True):
    name: str
    applied: int
    declined: dict[str, int]
    """How many places were left alone, by reason."""
    max_error: float | None


class OptimizeResult(PassResult, frozen=True):
    rewrites: list[Attempt]

    def steps(self) -> Iterator[tuple[str, str]]:
        for item in self.rewrites:
            said = [f"left {count} alone: {why}" for why, count in item.declined.items()]
            if item.applied:
                error = f"largest relative error {item.max_error:.2g}"
                said.insert(0, f"applied {item.applied}, {error}")
            yield item.name, "; ".join(said) or "nothing to do"


@Registry.register_pass("optimize")
class Optimize(Pass):
    result_type = OptimizeResult

    skip: tuple[RewriteName, ...] = ()
    """Rewrites to leave out."""
    add: tuple[RewriteName, ...] = ()
    """Rewrites to apply although they are off by default. skip overrules this."""

    @property
    def rewrites(self) -> list[Rewrite]:
        wanted = (rewrite for rewrite in REWRITES if rewrite.is_default or rewrite.name in self.add)
        return [rewrite for rewrite in wanted if rewrite.name not in self.skip]

    def key(self, context: Context) -> Any:
        return [self.skip, self.add, context.sample_shapes]

    def for_target(self, target: Target) -> tuple[Pass, list[str]]:
        too_new = (r.name for r in REWRITES if r.opset > (target.max_opset or r.opset))
        skip = dict.fromkeys((*self.skip, *too_new, *target.skipped_rewrites))
        add = dict.fromkeys((*self.add, *target.added_rewrites))
        return Optimize(skip=tuple(skip), add=tuple(add)), []

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.optimize.apply import optimize

        known = checked_inputs(run.earlier[0])
        return optimize(run.source, self, run.context.sample_shapes, run.output, known)
