"""A block's loss and its derivatives, summed row by row or column by column.

With many scores and many sparse columns, the sums outgrow the cache, and adding each row to them
is slow. The rows' slopes are then kept, and gathered for each column from a transposed copy of X.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastml._data.features import MAX_SPARSE_SIZE
from fastml._data.rows import Block, Rows
from fastml._ext.margins import Order, loss_pass
from fastml._ext.products import project
from fastml._solvers.objective import Loss
from fastml._typing import Array, Matrix

CACHED_SUMS = 1 << 16  # 512 KB
ROWS_PER_COLUMN = 8  # beyond it, the slopes are so many more than the sums that nothing is gained


def loss_sums(
    block: Block,
    loss: Loss,
    theta: Array,
    order: Order,
    shift: Array | None = None,
    constant: bool = True,
    leverage: Array | None = None,
    least_share: float = 0.0,
) -> tuple[Any, ...]:
    """What `loss_pass` returns for this block."""
    X, (width, k) = block.X, theta.shape
    data = X, block.y, block.weight, loss, theta
    if k == 1 or order not in (Order.GRADIENT, Order.DIAGONAL) or not _by_columns(X, width, k):
        return loss_pass(*data, order, shift, constant, leverage, least_share)
    terms = np.empty((block.n_rows, k if order is Order.GRADIENT else 2 * k))
    value = loss_pass(*data, Order.VALUE, None, constant, row_terms=terms)[0]
    sums = project(_columns(block), terms.T)
    sums[-1] *= constant
    if order is Order.GRADIENT:
        return value, sums, None
    squares = project(_squared_columns(block), terms[:, k:].T)
    squares[-1] *= constant
    return value, sums[:, :k], np.hstack([sums[:, k:], squares])


def count_stored(rows: Rows) -> int:
    """The number of values in X."""
    return rows.reduce(_count_stored)


def _count_stored(block: Block) -> int:
    return int(block.X.size)


def _by_columns(X: Matrix, width: int, k: int) -> bool:
    if isinstance(X, np.ndarray) or X.nnz + X.shape[0] > MAX_SPARSE_SIZE:
        return False
    return width * k >= CACHED_SUMS and X.shape[0] <= ROWS_PER_COLUMN * width


def _columns(block: Block) -> Matrix:
    """The columns of X, then a column of ones, as CSR rows."""
    if "columns" not in block.scratch:
        ones = sp.csr_array(np.ones((1, block.n_rows), block.X.dtype))
        block.scratch["columns"] = sp.vstack([block.X.T.tocsr(), ones], format="csr")
    return block.scratch["columns"]


def _squared_columns(block: Block) -> Matrix:
    if "squared columns" not in block.scratch:
        columns = _columns(block)
        with np.errstate(over="ignore"):  # a row without weight may hold anything finite
            squares = np.square(columns.data, dtype=np.float64).clip(max=np.finfo(np.float64).max)
        parts = squares, columns.indices, columns.indptr
        block.scratch["squared columns"] = sp.csr_array(parts, shape=columns.shape)
    return block.scratch["squared columns"]
