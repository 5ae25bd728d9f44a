"""The user script of a stored run. The path in a report is anyone's to write, and is never run."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PureWindowsPath

from pipeline.compat.hooks import find_any_hook
from pipeline.compat.shim import any_script
from pipeline.core.errors import PipelineError, listing
from pipeline.hooks.hook import Hook
from pipeline.recipe.load import shipped_scripts
from pipeline.serve.stored import StoredRun
from pipeline.targets import TARGETS
from pipeline.tasks import TASKS

_KINDS = ("pre_process", "dataloader", "post_process")


class Script:
    def __init__(self, run: StoredRun, path: Path | None) -> None:
        self._run, report = run, run.report
        self._choices = {kind: getattr(run.recipe.data, kind) for kind in _KINDS}
        needed = [choice.name for choice in self._choices.values() if choice]
        needed += [report.task] if report.task not in TASKS else []
        needed += [report.provider] if report.provider not in TARGETS else []
        # The report may have been written on either system.
        recorded = PureWindowsPath(run.recipe.user_script or "")
        shipped = recorded.parent.name == "user_scripts" and shipped_scripts().get(recorded.name)
        self._path = path or (shipped if needed and shipped else None)
        if needed and run.recipe.user_script and not self._path:
            raise PipelineError(
                f"{run.folder} was judged with {listing(needed)} of {run.recipe.user_script}. A "
                "folder never runs code by itself: name that script with user_script= or "
                "--user-script."
            )
        self.doubts: list[str] = []

    def running(self) -> AbstractContextManager[None]:
        return any_script(self._path)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """A hook may import a module from beside its script as it runs."""
        folders = [str(self._path.parent)] if self._path else []
        sys.path.extend(folders)
        try:
            yield
        finally:
            for folder in folders:
                sys.path.remove(folder)

    def hook(self, kind: str) -> Hook | None:
        """While the script is ``running``."""
        if not (choice := self._choices[kind]):
            return None
        hook = find_any_hook(kind, choice.name, choice.arguments, f"data.{kind}")
        provenance = self._run.report.provenance
        judged = provenance.hooks.get(f"{kind} {hook.name}", "") if provenance else ""
        if not hook.identity.startswith(judged):
            self.doubts.append(f"{hook} may not be as it was when the model was judged.")
        return hook
