"""X as a working set sees it: scans of all columns, and the problem on a chosen few."""

from typing import Any, NamedTuple

import numpy as np

from fastml._data.rows import Block, Rows, add_each
from fastml._ext.centring import settle
from fastml._ext.columns import take_columns
from fastml._ext.coordinate import Penalty
from fastml._ext.gram import row_gram
from fastml._ext.margins import Order, loss_pass
from fastml._ext.moments import Table
from fastml._ext.products import back_project, project
from fastml._solvers.lasso.quadratic import ColumnQuadratic, GramQuadratic, Quadratic
from fastml._solvers.lasso.shelf import Shelf
from fastml._solvers.moments import MAX_CANCELLATION, Moments, block_moments, fits_single, moments
from fastml._solvers.objective import Loss
from fastml._typing import Array

GRAM_ASPECT = 4  # rows per chosen column from which their Gram matrix pays for itself
MAX_GRAM_WIDTH = 10_000  # 800 MB
SHELVED_VALUES = 1 << 24  # a Gram matrix's columns are kept for the next set if they are so few
GATHER_VALUES = 1 << 20  # or else copied this many values at a time
GATHER_COST = 12  # picking a value out of a row costs as much as streaming this many
WIDEST_FUSED = 30_000  # columns; a pass can read a few such rows twice while they are in cache
FEWEST_SINGLE_ROWS = 600  # shorter columns stay in cache, and their rounding does not average out
SQUARED_ERROR = Loss("squared_error")


class Scan(NamedTuple):
    """For the residual r at some coefficients, per unit of weight."""

    correlations: Array  # X'r
    rss: float  # |r|²


class Columns:
    """What is known of each column before any solving; all per unit of weight."""

    def __init__(self, rows: Rows, fit_intercept: bool) -> None:
        self.rows, self.fit_intercept = rows, fit_intercept
        self.shelf: Shelf | None = None
        # The means are those of X's columns, then of y.
        if rows.in_memory and (found := _measure_and_scan(rows.local("", ""), fit_intercept)):
            self.mean, self.norms, self.at_zero = found
            return
        summary = moments(rows, "diagonal", targets=True)
        self.mean = summary.mean * fit_intercept
        self.norms = normalised_scatter(summary, fit_intercept)[:-1]
        self._prepare_scans()
        self.at_zero = self.scan(np.zeros(rows.n_features))

    def _prepare_scans(self) -> None:
        """Dense rows are scanned where they lie."""

    @property
    def suits_single(self) -> bool:
        """Whether float32 would save more on the chosen columns than it adds to the scans."""
        rows = self.rows
        if rows.is_sparse or not rows.in_memory:
            return False
        if rows.n_rows < FEWEST_SINGLE_ROWS or rows.n_features > WIDEST_FUSED:
            return False
        return fits_single(np.append(self.norms, self.at_zero.rss))

    def scan(self, coef: Array, restricted: Quadratic | None = None) -> Scan:
        """At `coef`, whose residual `restricted` may have at hand."""
        if isinstance(restricted, ColumnQuadratic) and restricted.columns.dtype == np.float64:
            block, scaled = self.rows.local("", ""), restricted.descent.residual
            weighted = (scaled * self.root_weights(block))[:, None]
            correlations = back_project(block.X, weighted, self.mean[:-1])[0]
            rss = float(np.square(scaled).sum())
        else:
            sums = self.rows.reduce(_scan_block, coef, self.mean, merge=add_each)
            correlations, rss = (part / self.rows.total_weight for part in sums)
        correlations[self.norms == 0] = 0
        return Scan(correlations, rss)

    def root_weights(self, block: Block) -> Array:
        weight = np.ones(block.n_rows) if block.weight is None else block.weight
        return np.sqrt(weight / self.rows.total_weight)

    def restrict(self, chosen: Array, penalty: Penalty, single: bool) -> tuple[Array, Quadratic]:
        """The problem on the chosen columns, after their order in it. It replaces the last one.

        `single` rounds the columns, or their products, to float32.
        """
        rows, size = self.rows, len(chosen)
        widest = rows.n_rows / GRAM_ASPECT if rows.in_memory else np.inf
        as_gram = size <= min(widest, MAX_GRAM_WIDTH)
        fits_shelf = size < rows.n_features and size * rows.n_rows <= SHELVED_VALUES
        if as_gram and not (rows.in_memory and fits_shelf):
            summary = rows.reduce(_chosen_moments, chosen, single)
            scatter = normalised_scatter(summary, self.fit_intercept)
            parts = scatter[:-1, :-1], scatter[-1, :-1], scatter[-1, -1]
            return chosen, GramQuadratic(*parts, penalty.select(chosen))
        task = f"A fit with over {MAX_GRAM_WIDTH // 2} nonzero coefficients"
        block = rows.local(task, "Raise alpha")
        root = self.root_weights(block)
        if self.shelf is None or self.shelf.single != single:
            self.shelf = Shelf(block.X, self.mean, root, single)
        chosen, columns = self.shelf.stock(chosen)
        penalty, (targets, energy) = penalty.select(chosen), self.at_zero
        if as_gram:
            gram = row_gram(columns, single=single)
            return chosen, GramQuadratic(gram, targets[chosen], energy, penalty)
        y = (block.y - self.mean[-1]) * root
        return chosen, ColumnQuadratic(columns, np.zeros(size), self.norms[chosen], y, penalty)


class SparseColumns(Columns):
    """Sparse rows in memory, held as one weighted column-major copy; see ColumnDescent."""

    def _prepare_scans(self) -> None:
        block = self.rows.local("", "")
        self.stored = stored = block.X.T.tocsr().astype(np.float64, copy=False)
        self.means = self.mean[:-1].copy()
        # Only a column with no zeros can have a mean that dwarfs its spread, and that one can be
        # centred outright.
        for j in np.flatnonzero(np.diff(stored.indptr) == block.n_rows):
            stored.data[stored.indptr[j] : stored.indptr[j + 1]] -= self.means[j]
            self.means[j] = 0
        root = self.root_weights(block)
        stored.data *= root[0] if block.weight is None else root[stored.indices]
        self.y = (block.y - self.mean[-1]) * root

    def scan(self, coef: Array, restricted: Quadratic | None = None) -> Scan:
        residual = self.y
        if isinstance(restricted, ColumnQuadratic):
            residual = restricted.descent.residual
        elif coef.any():
            residual = residual - back_project(self.stored, coef[:, None])[0]
        mean_fit = float(np.einsum("d,d", self.means, coef))
        correlations = project(self.stored, residual[None])[:, 0]
        correlations += mean_fit * self.means
        correlations[self.norms == 0] = 0
        return Scan(correlations, max(float(np.square(residual).sum()) - mean_fit**2, 0.0))

    def restrict(self, chosen: Array, penalty: Penalty, single: bool) -> tuple[Array, Quadratic]:
        columns, means, norms = self.stored[chosen], self.means[chosen], self.norms[chosen]
        return chosen, ColumnQuadratic(columns, means, norms, self.y, penalty.select(chosen))


def normalised_scatter(summary: Moments, centred: bool) -> Array:
    return (summary.scatter if centred else summary.about_origin()) / summary.weight


def _pieces(block: Block, chosen: Array) -> list[slice]:
    height = max(GATHER_VALUES // len(chosen), 4 * len(chosen))
    return [slice(start, start + height) for start in range(0, block.n_rows, height)]


def _gather(block: Block, piece: slice, chosen: Array) -> Block:
    part = block.select(piece)
    X = take_columns(part.X, chosen).T if isinstance(part.X, np.ndarray) else part.X[:, chosen]
    return Block(X, part.y, part.weight)


def _chosen_moments(block: Block, chosen: Array, single: bool) -> Moments:
    if len(chosen) == block.X.shape[1]:
        return block_moments(block, targets=True, single=single)
    pieces = (_gather(block, piece, chosen) for piece in _pieces(block, chosen))
    parts = (block_moments(piece, targets=True, single=single) for piece in pieces)
    return sum(parts, next(parts))


def _is_fusible(block: Block) -> bool:
    X = block.X
    return isinstance(X, np.ndarray) and X.strides[1] == X.itemsize and X.shape[1] <= WIDEST_FUSED


def _fused_pass(block: Block, coef: Array, shift: Array, order: Order) -> tuple[Any, ...]:
    """`loss_pass` for the squared error, with X and y less their `shift`."""
    theta, y = np.append(coef, 0.0)[:, None], block.y - shift[-1]
    return loss_pass(block.X, y, block.weight, SQUARED_ERROR, theta, order, shift[:-1])


def _measure_and_scan(block: Block, centred: bool) -> tuple[Array, Array, Scan] | None:
    """The mean, the norms and the scan at zero in one read, unless the data needs more care."""
    if not _is_fusible(block):
        return None
    d = block.X.shape[1]
    mean = Table(block.X, block.y, block.weight).typical_rows() if centred else np.zeros((1, d + 1))
    half_rss, slopes, curvature = _fused_pass(block, np.zeros(d), mean[0], Order.DIAGONAL)
    weight, sums, squares = curvature[-1, :1].copy(), curvature[:, :1].T, curvature[:, 1:].T
    # The constant column's place goes to y.
    sums[0, -1], squares[0, -1] = -slopes[-1, 0], 2 * half_rss
    if not (fits_single(squares) and fits_single(squares / weight)):
        return None
    products = -slopes[:-1, 0]
    if centred:
        products -= sums[0, :-1] * (sums[0, -1] / weight)
        if settle(weight, mean, sums, squares) > MAX_CANCELLATION:
            return None
    norms = squares[0] / weight
    return mean[0], norms[:-1], Scan(products * (norms[:-1] > 0) / weight, float(norms[-1]))


def _scan_block(block: Block, coef: Array, mean: Array) -> tuple[Array, float]:
    if _is_fusible(block) and coef.any():
        half_rss, slopes, _ = _fused_pass(block, coef, mean, Order.GRADIENT)
        return -slopes[:-1, 0], 2 * half_rss
    support, residual = coef.nonzero()[0], block.y - mean[-1]
    if len(support) * GATHER_COST > len(coef) * isinstance(block.X, np.ndarray):
        residual -= project(block.X, coef[None], None, mean[:-1])[:, 0]
    elif len(support):
        for piece in _pieces(block, support):
            part = _gather(block, piece, support).X
            residual[piece] -= project(part, coef[None, support], None, mean[support])[:, 0]
    weighted = residual if block.weight is None else residual * block.weight
    correlations = back_project(block.X, weighted[:, None], mean[:-1])[0]
    return correlations, float(np.einsum("i,i", weighted, residual))
