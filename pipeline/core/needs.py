"""The memory and disk that a long run needs, and whether this machine has them."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

import psutil

from pipeline.core.progress import say
from pipeline_runtime.errors import PipelineError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_at_hand() -> int:
    """Return the most bytes that this process can hold, with those that it holds already."""
    at_hand = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    limit = _CONTAINER_LIMIT.read_bytes().strip() if _CONTAINER_LIMIT.is_file() else b""
    return min(at_hand, int(limit)) if limit.isdigit() else at_hand


def in_gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


@dataclass(frozen=True)
class Needs:
    """Each is in bytes."""

    memory: float
    cache: float
    temporary: float
    less_memory: str
    """What a user can change so that the run takes less."""

    def require(self, name: str, cache: Path) -> None:
        """Say what the run needs, and refuse it if that is not there."""
        temporary = Path(gettempdir())
        say(
            f"{name} needs about {in_gb(self.memory)} of memory, {in_gb(self.cache)} in the cache "
            f"and {in_gb(self.temporary)} in {temporary}"
        )
        if self.memory > (at_hand := memory_at_hand()):
            raise PipelineError(
                f"model: {name} needs about {in_gb(self.memory)} of memory, and "
                f"{in_gb(at_hand)} is free. {self.less_memory}"
            )
        taken = Counter[int]()
        places = (cache, self.cache, "use another cache"), (temporary, self.temporary, "set TMPDIR")
        for folder, size, cure in places:
            taken[disk := folder.stat().st_dev] += round(size)
            if taken[disk] > (free := shutil.disk_usage(folder).free):
                raise PipelineError(
                    f"model: {name} needs about {in_gb(taken[disk])} on the disk of {folder}, and "
                    f"{in_gb(free)} is free. Free some space, or {cure}."
                )
