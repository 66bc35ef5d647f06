"""Cheaper forms of sparse rows."""

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, Rows
from fastml._typing import Array, Matrix

SMALL_COPY = 1 << 22  # values, below which sparse rows may be made dense
TINY_COPY = 1 << 13  # values, which take less time than a call to SciPy
DENSE_ENOUGH = 0.25  # share of stored values from which dense arithmetic is faster


def densified(block: Block) -> Block:
    return Block(block.X.toarray(), block.y, block.weight, block.start)


def dense_if_faster(rows: Rows) -> Rows:
    """A dense copy of sparse rows in memory that are small, and narrow or well filled."""
    if rows.is_sparse and rows.in_memory and rows.reduce(_is_faster_dense):
        return rows.derive(densified)
    return rows


def narrowed(X: Matrix, columns: Array) -> Matrix:
    """X[:, columns], where the others are empty. It shares X's values, in their order."""
    places = np.empty(X.shape[1], np.int32)
    places[columns] = np.arange(len(columns))
    return sp.csr_array((X.data, places.take(X.indices), X.indptr), (X.shape[0], len(columns)))


def _is_faster_dense(block: Block) -> bool:
    n, d = block.X.shape
    return bool(n * d <= min(SMALL_COPY, TINY_COPY + (block.X.nnz + n) / DENSE_ENOUGH))
