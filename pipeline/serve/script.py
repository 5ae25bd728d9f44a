"""The user script of a stored run. The path in a report is anyone's to write, and is never run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.compat.hooks import find_any_hook
from pipeline.compat.shim import any_script
from pipeline.core.options import HookOptions
from pipeline.hooks.hook import Hook
from pipeline.recipe.load import shipped
from pipeline.report.manifest import HOOK_KINDS
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline_runtime.errors import PipelineError, failing_as, listing
from pipeline_runtime.manifest import Bundle


def script_for(
    folder: Path, needs: list[str], recorded: str | None, given: Path | None
) -> Path | None:
    """Return the given script if anything is needed of one, and refuse to go on without it."""
    if not needs:
        return None
    if recorded and not given:
        raise PipelineError(
            f"{folder} was judged with {listing(needs)} of {recorded}. A folder never runs code "
            "by itself: name that script with user_script= or --user-script."
        )
    return given


@dataclass(frozen=True)
class UsersCode:
    """The task and the hooks that a bundle names, from a script that has been run."""

    script: Path | None
    task: Task
    hooks: dict[str, Hook]
    doubts: list[str]

    @classmethod
    def of(cls, bundle: Bundle, given: Path | None) -> Self:
        code, name = bundle.manifest.code, bundle.manifest.signature.task
        if not code:
            return cls(None, TASKS.find(name, "task"), {}, [])
        with failing_as(f"the hooks in the manifest of {bundle.folder} are damaged"):
            chosen = {k: HookOptions(**code.hooks[k]) for k in HOOK_KINDS if k in code.hooks}
        own = shipped(code.script) if code.is_shipped else None
        needs = [choice.name for choice in chosen.values()] or [name]
        with any_script(script := script_for(bundle.folder, needs, code.script, given or own)):
            task = TASKS.find(name, "task")
            hooks = {
                k: find_any_hook(k, x.name, x.arguments, f"data.{k}") for k, x in chosen.items()
            }
        doubts = [
            f"{hook} may not be as it was when the model was judged."
            for kind, hook in hooks.items()
            if not hook.identity.startswith(code.digests.get(f"{kind} {hook.name}", ""))
        ]
        return cls(script, task, hooks, doubts)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Let a hook import a module from beside its script as it runs."""
        folders = [str(self.script.parent)] if self.script else []
        sys.path.extend(folders)
        try:
            yield
        finally:
            for folder in folders:
                sys.path.remove(folder)
