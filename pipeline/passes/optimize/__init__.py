"""Exact graph rewrites, one in each module. Each is kept only if the outputs stay the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel

from pipeline.core.artifact import PassResult
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.passes.export import checked_inputs
from pipeline.targets.base import Target
from pipeline_runtime.generation.rules import USUAL_POSITIONS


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
    is_fusion: bool = False
    """Whether it is in ``fusions``, and so waits until the other passes have read the layers."""
    changes_cache: bool = False
    """Whether it lays a decoder's cache out anew, in a form that CUDA takes only in float16."""

    @property
    def module(self) -> Any:
        return import_module(f"{__name__}{'.fusions' * self.is_fusion}.{self.name}")

    @property
    def apply(self) -> Callable[..., Any]:
        return getattr(self.module, self.name)


_fusion = partial(Rewrite, is_default=False, is_fusion=True)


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
    Rewrite("more_logits", opset=15),
    Rewrite("remove_padding", opset=18, changes_padding=True),
    _fusion("leading_tokens"),
    _fusion("rms_norm", opset=23),
    _fusion("embed_norm"),
    _fusion("mask_lengths"),
    _fusion("project_attention"),
    _fusion("skip_norm"),
    _fusion("bias_gelu"),
    _fusion("fixed_reshapes"),
    _fusion("device_cache", changes_cache=True),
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

    @property
    def is_exact(self) -> bool:
        return True

    def steps(self) -> Iterator[tuple[str, str]]:
        if not (found := [item for item in self.rewrites if item.applied or item.declined]):
            yield "rewrites", "nothing to do"
        for item in found:
            said = [f"left {count} alone: {why}" for why, count in item.declined.items()]
            if item.applied:
                error = f"largest relative error {item.max_error:.2g}"
                said.insert(0, f"applied {item.applied}, {error}")
            yield item.name, "; ".join(said)


@Registry.register_pass("optimize")
class Optimize(Pass):
    result_type = OptimizeResult

    skip: tuple[RewriteName, ...] = ()
    """Rewrites to leave out."""
    add: tuple[RewriteName, ...] = ()
    """Rewrites to apply although they are off by default. skip overrules this."""

    @property
    def wanted(self) -> list[Rewrite]:
        wanted = (rewrite for rewrite in REWRITES if rewrite.is_default or rewrite.name in self.add)
        return [rewrite for rewrite in wanted if rewrite.name not in self.skip]

    @property
    def rewrites(self) -> list[Rewrite]:
        return [rewrite for rewrite in self.wanted if not rewrite.is_fusion]

    def key(self, context: Context) -> Any:
        return [self.skip, self.add, context.sample_shapes]

    def for_target(self, target: Target) -> tuple[Pass, list[str]]:
        too_new = (r.name for r in REWRITES if r.opset > (target.max_opset or r.opset))
        skip = dict.fromkeys((*self.skip, *too_new, *target.skipped_rewrites))
        add = dict.fromkeys((*self.add, *target.added_rewrites))
        return Optimize(skip=tuple(skip), add=tuple(add)), []

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.optimize.apply import optimize

        context, known = run.context, checked_inputs(run.earlier[0])
        positions = _positions(context)
        return optimize(run.source, self, context.sample_shapes, run.output, known, positions)


class Fuse(Optimize):
    """The fusions that ``optimize`` was asked for. A recipe does not list it."""

    name: ClassVar[str] = "fuse"

    @property
    def rewrites(self) -> list[Rewrite]:
        return [rewrite for rewrite in self.wanted if rewrite.is_fusion]

    @classmethod
    def of(cls, options: Optimize, ends_in_float16: bool) -> "Fuse":
        unfit = (x.name for x in REWRITES if x.changes_cache and not ends_in_float16)
        return cls(skip=(*options.skip, *unfit), add=options.add)

    def key(self, context: Context) -> Any:
        return [self.name, super().key(context), _positions(context)]


def _positions(context: Context) -> int:
    rules = context.signature.generation
    return (rules and rules.positions) or USUAL_POSITIONS
