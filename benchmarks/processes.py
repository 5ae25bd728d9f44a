"""Timing a whole command, and its peak memory."""

import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_NO_TELEMETRY = {
    "CI": "1",
    "OLIVE_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
ROOT = Path(__file__).parents[1]

# Such a run has still written its model, which is all that a benchmark needs.
_INCONCLUSIVE = 3


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int

    def cells(self) -> list[str]:
        return [f"{self.seconds:.0f}", f"{self.peak_bytes / 1e9:.2f}"]


def run_command(
    command: Sequence[object], log: Path, allowed: Sequence[int] = (0, _INCONCLUSIVE)
) -> Cost:
    """Call this while the benchmark itself is small: a child's peak starts at its parent's size."""
    started = time.perf_counter()
    with log.open("wb") as file:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=file,
            stderr=file,
            cwd=ROOT,
            env={**os.environ, **_NO_TELEMETRY},
        )
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in allowed:
        tail = log.read_text("utf-8", "replace")[-3000:]
        raise SystemExit(f"{command[0]} exited with {process.returncode}:\n{tail}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024)
