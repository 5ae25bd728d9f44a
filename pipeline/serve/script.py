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
from pipeline.serve.bundle import HOOK_KINDS, Bundle
from pipeline.targets import TARGETS
from pipeline.tasks import TASKS


def shipped(recorded: str | None) -> Path | None:
    """Return the script of ours that a recorded path names. It may be from another system."""
    path = PureWindowsPath(recorded or "")
    return shipped_scripts().get(path.name) if path.parent.name == "user_scripts" else None


class Script:
    def __init__(self, bundle: Bundle, path: Path | None) -> None:
        manifest = self._manifest = bundle.manifest
        self._choices = {kind: getattr(bundle.options, kind) for kind in HOOK_KINDS}
        needed = [choice.name for choice in self._choices.values() if choice]
        needed += [manifest.signature.task] if manifest.signature.task not in TASKS else []
        needed += [manifest.provider] if manifest.provider not in TARGETS else []
        self._path = path or (shipped(manifest.script) if needed else None)
        if needed and manifest.script and not self._path:
            raise PipelineError(
                f"{bundle.folder} was judged with {listing(needed)} of {manifest.script}. A "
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
        judged = self._manifest.hooks.get(f"{kind} {hook.name}", "")
        if not hook.identity.startswith(judged):
            self.doubts.append(f"{hook} may not be as it was when the model was judged.")
        return hook
