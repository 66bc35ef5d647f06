"""Refusing, before any work, a result that this machine cannot hold."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class TooLargeError(ValueError, MemoryError):
    """The input or the parameters ask for more memory than there is."""


@cache
def total_memory() -> int:
    """Bytes of RAM, or a container's share of it; the address space where neither is known."""
    limits = [sys.maxsize]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Allocation is lazy, so without this the process would be killed halfway through."""
    if n_bytes > total_memory():
        raise TooLargeError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB, but this machine has "
            f"{total_memory() / 1e9:,.1f} GB of memory. {advice}"
        )
