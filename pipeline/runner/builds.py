"""The model that each target gets: its passes, and its place in the output folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.passes.base import Pass
from pipeline.passes.order import suited_to
from pipeline.recipe.schema import Recipe
from pipeline.sessions import Settings, is_always_here, require_target
from pipeline.targets import TARGETS
from pipeline.targets.base import DEFAULT_TARGET, Target
from pipeline_runtime.errors import PipelineError


@dataclass(frozen=True)
class Build:
    target: Target
    is_present: bool
    """Whether it is measured on its target. If not, the CPU checks its accuracy."""
    is_main: bool
    """Whether it has the output folder itself."""
    folder: Path
    passes: Sequence[Pass]
    warnings: Sequence[str] = ()

    @property
    def runs_on(self) -> Target:
        return self.target if self.is_present else TARGETS[DEFAULT_TARGET]

    def stand_in(self, own: Settings) -> Settings:
        """Return the settings to run with, which name the CPU if the target is absent.

        The CPU keeps the target's optimization level, so that QDQ is computed as written.
        """
        changes = {"provider": self.runs_on.name, "provider_options": {}, "cuda_graphs": 0}
        return own if self.is_present else own.model_copy(update=changes)


def plan_builds(recipe: Recipe, passes: Sequence[Pass]) -> list[Build]:
    """Return a build for each target, the main one first: the default target's, if it has one."""
    timed = [TARGETS.find(name, "providers") for name in recipe.providers]
    others = [TARGETS.find(name, "build_for") for name in recipe.build_for]
    for target in timed:
        require_target(target)
    root = Path(str(recipe.output))
    targets = sorted(dict.fromkeys((*timed, *others)), key=lambda target: not target.is_default)
    builds = [
        Build(
            target,
            is_always_here(target) or target in timed,
            index == 0,
            root / target.name if index else root,
            *suited_to(target, passes),
        )
        for index, target in enumerate(targets)
    ]
    for item in (item for item in passes if item.needs_provider):
        having = [build for build in builds if item in build.passes]
        if not (having and all(build.is_present for build in having)):
            raise PipelineError(
                f"passes.{item.name}: only {item.needs_provider} can run its result, and so judge "
                "it. Name that provider under providers, or leave the pass out."
            )
    return builds
