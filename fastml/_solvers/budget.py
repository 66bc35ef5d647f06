"""How much memory a fit may spend on being faster."""

import mmap

import numpy as np

from fastml._memory import total_memory
from fastml._typing import Matrix

MEMORY_SHARE = 0.1  # of the machine's
MAPPED_SHARE = 1 / 8  # of rows that are mapped from a file, presumably to spare memory
SMALL_BYTES = 2**20  # always allowed


def spare_bytes(X: Matrix) -> int:
    """At most one copy of dense rows. Sparse rows are always read where they lie."""
    if not isinstance(X, np.ndarray):
        return 0
    owner: object = X
    while isinstance(owner, np.ndarray):
        owner = owner.base
    share = MAPPED_SHARE if isinstance(owner, mmap.mmap) else 1
    return int(min(max(share * X.nbytes, SMALL_BYTES), MEMORY_SHARE * total_memory()))
