"""Most of a vocabulary, or of a hashed one, occurs in one row or in none.

Without an L1 penalty the best weights lie in the span of X's rows. So empty columns can go, and
the columns that a row has to itself act as one.
"""

import numpy as np
import scipy.sparse as sp

from fastml._data.features import as_features
from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.columnwise import select_columns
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
        block.scratch["merged"] = _merge(block)
    return block.scratch["merged"]


def _merge(block: Block) -> tuple[Rows, Matrix] | None:
    X, (n, d) = block.X, block.X.shape
    counts = np.bincount(X.indices, minlength=d)
    shared = np.flatnonzero(counts > 1)
    if not 0 < len(shared) <= MOST_KEPT * d:
        return None
    lone = np.flatnonzero((counts == 1)[X.indices] & (X.data != 0))
    owners, firsts, groups = np.unique(
        np.searchsorted(X.indptr, lone, side="right") - 1, return_index=True, return_inverse=True
    )
    width = len(shared) + len(owners)
    if width > MOST_KEPT * d:
        return None
    values = X.data[lone].astype(np.float64)
    lengths = np.hypot.reduceat(np.abs(values), firsts)
    with np.errstate(invalid="ignore"):  # the first pass reports values that are not finite
        values /= lengths[groups]
    places = np.r_[shared, X.indices[lone]], np.r_[np.arange(len(shared)), len(shared) + groups]
    basis = sp.csr_array((np.r_[np.ones(len(shared)), values], places), shape=(d, width))
    merged = sp.csr_array((lengths, (owners, np.arange(len(owners)))), shape=(n, len(owners)))
    X = as_features(sp.hstack([select_columns(X, counts > 1), merged], format="csr"))
    return MemoryRows(Block(X, block.y, block.weight)), basis
