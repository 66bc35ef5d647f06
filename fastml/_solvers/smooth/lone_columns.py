"""Most of a vocabulary, or of a hashed one, occurs in one row or in none.

Without an L1 penalty the best weights lie in the span of X's rows. So empty columns can go, and
the columns that a row has to itself act as one.
"""

import numpy as np
import scipy.sparse as sp

from fastml._data.features import as_features
from fastml._data.rows import Block, MemoryRows, Rows
from fastml._typing import Matrix

FEWEST_PARAMETERS = 10_000  # with fewer, a sparse product costs more than it saves
MOST_KEPT = 0.7  # of the columns


def merge_lone_columns(rows: Rows, n_scores: int) -> tuple[Rows, Matrix | None]:
    """The rows in a smaller orthonormal basis, and that basis; or as they are, and None."""
    if not (rows.is_sparse and rows.in_memory):
        return rows, None
    return rows.reduce(_merged, n_scores) or (rows, None)


def _merged(block: Block, n_scores: int) -> tuple[Rows, Matrix] | None:
    X = block.X
    if X.shape[1] * n_scores < max(X.nnz / 2, FEWEST_PARAMETERS):
        return None
    if "merged" not in block.scratch:  # a path fits the same block many times
        block.scratch["merged"] = None
        if (basis := _find_basis(X)) is not None:
            X = as_features((sp.csr_array(X) @ basis).tocsc())  # converting back sorts each row
            block.scratch["merged"] = MemoryRows(Block(X, block.y, block.weight)), basis
    return block.scratch["merged"]


def _find_basis(X: Matrix) -> Matrix | None:
    counts = np.bincount(X.indices, minlength=X.shape[1])
    shared = np.flatnonzero(counts > 1)
    lone = np.flatnonzero((counts == 1)[X.indices] & (X.data != 0))
    owners = np.searchsorted(X.indptr, lone, side="right")
    _, firsts, groups = np.unique(owners, return_index=True, return_inverse=True)
    width = len(shared) + len(firsts)
    if not len(shared) or width > MOST_KEPT * X.shape[1]:
        return None
    values = X.data[lone].astype(np.float64)
    with np.errstate(invalid="ignore"):  # the first pass reports values that are not finite
        values /= np.hypot.reduceat(np.abs(values), firsts)[groups]
    places = np.r_[shared, X.indices[lone]], np.r_[np.arange(len(shared)), len(shared) + groups]
    return sp.csr_array((np.r_[np.ones(len(shared)), values], places), shape=(X.shape[1], width))
