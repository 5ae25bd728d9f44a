"""Running the command in a process of its own, which a fault strikes at a chosen step.

A step is a call that opens, moves or removes a file. Unlike a time, it is the same on any machine.
"""

import os
import resource
import signal as signals
import sys
from multiprocessing import get_context

_STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.utime"}
_PROCESSES = get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        f"pipeline.{name}"
        for name in ("runner.steps", "passes.optimize.apply", "passes.quantize.apply", "cli")
    ]
)


class Command:
    """Runs in ``folder``. Only steps on paths that contain ``within`` count."""

    def __init__(self, folder, *arguments, signal=None, step=None, within="", largest_file=None):
        self._log = folder.parent / f"{folder.name}-{id(self)}.log"
        fault = signal, step, within, largest_file
        self._process = _PROCESSES.Process(
            target=_main, args=(folder, self._log, arguments, *fault)
        )
        self._process.start()

    def wait(self):
        self._process.join()
        self.code, self.printed = self._process.exitcode, self._log.read_text()
        self.steps = self.printed.count("\0")
        self.printed = self.printed.replace("\0", "")
        return self


def _main(folder, log, arguments, signal, step, within, largest_file):
    from pipeline.cli import main

    # A test run in the background inherits an ignored Ctrl-C.
    signals.signal(signals.SIGINT, signals.default_int_handler)
    os.chdir(folder)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(file, stream)
    count = 0

    def strike(event, details):
        nonlocal count
        if event in _STEPS and str(details[0]).startswith(f"{folder}/{within}"):
            count += 1
            if count == step:
                os.kill(os.getpid(), signal)
            elif largest_file:
                resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
            else:
                os.write(file, b"\0")

    sys.addaudithook(strike)
    sys.argv = ["pipeline", *map(str, arguments)]
    main()
