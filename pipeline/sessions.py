"""Opening a session for a target, and whether this machine can run one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pipeline.core.artifact import Precision
from pipeline.core.cpu import cpu_flags
from pipeline.targets import TARGETS
from pipeline.targets.base import DEFAULT_TARGET, Target
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.sessions.availability import require_backend, unavailable
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.sessions.settings import (
    Backend,
    SessionChoices,
    SessionSettings,
    default_threads,
)


class Settings(SessionChoices, frozen=True):
    """A session's options for one of the registered targets."""

    @classmethod
    def suiting(
        cls,
        provider: str = DEFAULT_TARGET,
        threads: int | None = None,
        precision: Precision = "fp32",
    ) -> "Settings":
        target = TARGETS[provider]
        return cls(
            provider=provider,
            threads=threads or default_threads(),
            optimization=target.optimization or "all",
            provider_options=dict(target.provider_options(precision)),
            config=dict(target.session_config),
        )

    def with_options(self, options: Mapping[str, bool | str]) -> "Settings":
        return self.model_copy(update={"provider_options": {**self.provider_options, **options}})

    @property
    def target(self) -> Target:
        return TARGETS[self.provider]

    @property
    def with_backend(self) -> SessionSettings:
        backend = Backend.model_validate(self.target, from_attributes=True)
        return SessionSettings(**dict(self), backend=backend)


def session_for(
    model: Any,
    provider: str | Settings = DEFAULT_TARGET,
    threads: int | None = None,
    **options: Any,
) -> Session:
    """Open a model under these settings, or under the usual ones of the named target."""
    settings = Settings.suiting(provider, threads) if isinstance(provider, str) else provider
    return Session(model, settings.with_backend, **options)


_calibrating: ContextVar[Settings | str] = ContextVar("calibrating", default=DEFAULT_TARGET)


def calibrating() -> Settings | str:
    """Return where a pass runs a model over its calibration samples."""
    return _calibrating.get()


@contextmanager
def calibrating_on(settings: Settings | None) -> Iterator[None]:
    token = _calibrating.set(settings or DEFAULT_TARGET)
    try:
        yield
    finally:
        _calibrating.reset(token)


def is_always_here(target: Target) -> bool:
    """Tell whether this CPU runs the target, with nothing more to install."""
    flags = set(target.cpu_flags)
    return target.runs_anywhere and (not flags or not flags.isdisjoint(cpu_flags()))


def require_target(target: Target) -> None:
    """Refuse to time a target that this machine lacks."""
    try:
        if target.runs_anywhere and not is_always_here(target):
            cause = f"this CPU lacks {target.cpu_flags[0]}"
            raise unavailable(target.name, cause, "Run on one that has it.")
        require_backend(Settings.suiting(target.name).with_backend)
    except PipelineError as error:
        flags = f"--provider {DEFAULT_TARGET} --set 'build_for=[{target.name}]'"
        error.args = (f"{error}\nTo build its model here without timing it: {flags}",)
        raise
