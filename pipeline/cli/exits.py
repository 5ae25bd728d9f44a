"""How a command ends: one message, and an exit code."""

import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Annotated, Any

import typer

# Python's own exit code for a crash is 1, which would read as a failed goal.
GOAL_FAILED, BAD_INPUT, INCONCLUSIVE = 1, 2, 3
_STOPS = (signal.SIGINT, signal.SIGTERM)
_BY_SIGNAL = 128

Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show libraries' warnings and logs, and tracebacks.")
]


def tell(line: str, file: IO[str] | None = None) -> None:
    from pipeline_runtime.redaction import clean

    print(clean(line), file=file, flush=True)


@contextmanager
def reporting(verbose: bool) -> Iterator[None]:
    from pipeline_runtime.redaction import clean
    from pipeline_runtime.verbosity import verbosity

    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **named: clean(format_warning(*parts, **named))
    with verbosity(verbose):
        try:
            yield
        except Exception:
            if verbose:
                tell(traceback.format_exc().rstrip(), sys.stderr)
            raise
        finally:
            warnings.formatwarning = format_warning


@contextmanager
def exiting() -> Iterator[None]:
    received: list[int] = []

    def stop(number: int, frame: Any) -> None:
        received.append(number)
        # A second one ends the process at once, which the next run recovers from too.
        signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    # A shell starts a background job with Ctrl-C ignored.
    heard = [number for number in _STOPS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, stop) for number in heard}
    try:
        yield
    except BaseException as error:
        # A library may have turned the interrupt into an error of its own.
        if received:
            print("Stopped. The next run goes on from what is in the cache.", file=sys.stderr)
            sys.exit(_BY_SIGNAL + received[0])
        if not isinstance(error, Exception):
            raise
        tell(f"error: {_message(error)}", sys.stderr)
        sys.exit(BAD_INPUT)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _message(error: Exception) -> str:
    from pipeline_runtime.errors import PipelineError, summary

    if isinstance(error, PipelineError | OSError):
        return str(error)
    return f"{summary(error)}. This was not expected; --verbose shows where it happened."
