"""Most of a vocabulary, or of a hashed one, occurs in one row or in none.

Without an L1 penalty the best weights lie in the span of X's rows. So empty columns can go, and
the columns that a row has to itself act as one.
"""

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.lone_columns import count_uses, merge_columns
from fastml._typing import Matrix

FEWEST_PARAMETERS = 10_000  # with fewer, a sparse product costs more than it saves
STORED_PER_PARAMETER = 8  # with more, the passes cost more than the work on the parameters
MOST_KEPT = 0.7  # of the columns


def merge_lone_columns(rows: Rows, n_scores: int) -> tuple[Rows, Matrix | None]:
    """The rows in a smaller orthonormal basis, and that basis; or as they are, and None."""
    if not (rows.is_sparse and rows.in_memory):
        return rows, None
    return rows.reduce(_merged, n_scores) or (rows, None)


def _merged(block: Block, n_scores: int) -> tuple[Rows, Matrix] | None:
    X = block.X
    if X.shape[1] * n_scores < max(X.nnz / STORED_PER_PARAMETER, FEWEST_PARAMETERS):
        return None
    if "merged" not in block.scratch:  # a path fits the same block many times
        block.scratch["merged"] = _merge(block)
    return block.scratch["merged"]


def _merge(block: Block) -> tuple[Rows, Matrix] | None:
    X, (n, d) = block.X, block.X.shape
    uses = count_uses(X)
    n_shared = np.count_nonzero(uses > 1)
    if not n_shared or n_shared + min(n, np.count_nonzero(uses == 1)) > MOST_KEPT * d:
        return None
    parts, width, places, shares = merge_columns(X, uses)
    basis = sp.csr_array((shares, places, np.arange(d + 1, dtype=np.int32)), shape=(d, width))
    return MemoryRows(Block(sp.csr_array(parts, shape=(n, width)), block.y, block.weight)), basis
