"""Turning a fault in a user's code into one message with its file and line."""

import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.core.fingerprint import OUR_FOLDERS
from pipeline_runtime.errors import PipelineError, summary

_DEF = re.compile(r"\s*(async\s+)?def\s")

Origin = Callable[..., Any] | Path
"""A user's function, or their script."""


class UserCodeError(PipelineError):
    """An error whose message already says whose code is at fault."""


@contextmanager
def user_code(what: str, origin: Origin) -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except (Exception, SystemExit) as error:
        is_exit = isinstance(error, SystemExit)
        cause = f"it called exit({error.args[0] if error.args else ''})" if is_exit else None
        raise fault(what, place(origin, error), cause or summary(error)) from error


def fault(what: str, where: str | None, problem: str) -> UserCodeError:
    return UserCodeError(f"{what} failed at {where}: {problem}" if where else f"{what}: {problem}")


def place(origin: Origin, error: BaseException | None = None) -> str | None:
    """Return the user's line that raised, or else the ``def`` line, or ``None`` for our code."""
    file, line = (str(origin), None) if isinstance(origin, Path) else _definition(origin)
    if not file or any(map(Path(file).is_relative_to, OUR_FOLDERS)):
        return None
    if isinstance(error, SyntaxError) and error.filename == file:
        return f"{file}:{error.lineno}"
    frames = traceback.extract_tb(error.__traceback__) if error else []
    # A hook may return a generator from a module beside it, and leave no frame of its own.
    beside = [frame for frame in frames if Path(frame.filename).parent == Path(file).parent]
    if own := [frame for frame in beside if frame.filename == file] or beside:
        return f"{own[-1].filename}:{own[-1].lineno}"
    return f"{file}:{line}" if line else file


def _definition(function: Any) -> tuple[str | None, int | None]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _definition(function.func)
    if not inspect.isroutine(function):
        function = function.__init__ if inspect.isclass(function) else type(function).__call__
    if not (code := getattr(function, "__code__", None)):
        return None, None
    file, first = code.co_filename, code.co_firstlineno
    linecache.checkcache(file)
    # The code's first line is that of its decorator.
    lines = linecache.getlines(file)[first - 1 :] if code.co_name != "<lambda>" else []
    return file, next((n for n, text in enumerate(lines, first) if _DEF.match(text)), first)
