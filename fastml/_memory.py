"""Refusing, before any work, a result that this machine cannot hold."""

from functools import cache
from pathlib import Path

import psutil

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")  # which psutil does not read


class TooLargeError(ValueError, MemoryError):
    """The input or the parameters ask for more memory than there is."""


@cache
def total_memory() -> int:
    """Bytes of RAM, or a container's share of it."""
    ram = int(psutil.virtual_memory().total)
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return ram if limit == "max" else min(ram, int(limit))


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Allocation is lazy, so without this the process would be killed halfway through."""
    if n_bytes > total_memory():
        raise TooLargeError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB, but this machine has "
            f"{total_memory() / 1e9:,.1f} GB of memory. {advice}"
        )
