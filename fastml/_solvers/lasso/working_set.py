"""The lasso on many columns: solve on the few that matter, then check all in one pass."""

from dataclasses import dataclass, field

import numpy as np

from fastml._data.rows import Block, Rows, add_each
from fastml._ext.columns import take_columns
from fastml._ext.coordinate import Penalty
from fastml._ext.products import back_project, project
from fastml._solvers.lasso.quadratic import ColumnQuadratic, GramQuadratic, Quadratic
from fastml._solvers.lasso.shelf import Shelf
from fastml._solvers.moments import Moments, block_moments, moments
from fastml._typing import Array

FIRST_SIZE = 200
CHEAP_SIZE = 1000  # a set may start this large, if that costs less than the scan it may save
GROWTH = 3  # new columns for each nonzero one
MOST_CHOSEN = 0.6  # of the columns; to pick out more saves nothing over taking all
GRAM_ASPECT = 4  # rows per chosen column from which their Gram matrix pays for itself
MAX_GRAM_WIDTH = 10_000  # 800 MB
GATHER_VALUES = 1 << 20  # chosen columns are copied this many values at a time
GATHER_COST = 12  # picking a value out of a row costs as much as streaming this many
INNER_ROUNDS = 20
LOOSE = 0.1  # relative gap that will do while the set is still changing fast


@dataclass
class Columns:
    """What is known of each column before any solving; all per unit of weight."""

    rows: Rows
    fit_intercept: bool
    mean: Array  # of X's columns, then of y
    norms: Array
    correlations: Array = field(init=False)
    shelf: Shelf | None = None

    @classmethod
    def measure(cls, rows: Rows, fit_intercept: bool) -> "Columns":
        summary = moments(rows, "diagonal", targets=True)
        mean, squares = summary.mean * fit_intercept, normalised_scatter(summary, fit_intercept)
        return cls(rows, fit_intercept, mean, squares[:-1])

    def __post_init__(self) -> None:
        self.correlations = self.scan(np.zeros(self.rows.n_features))[0]

    def scan(self, coef: Array, restricted: Quadratic | None = None) -> tuple[Array, float]:
        """X'r and |r|² for the residual r at `coef`, which `restricted` may have at hand."""
        if isinstance(restricted, ColumnQuadratic):
            block, scaled = self.rows.local("", ""), restricted.descent.residual
            weighted = (scaled * self.root_weights(block))[:, None]
            correlations = back_project(block.X, weighted, self.mean[:-1])[0]
            rss = float(np.square(scaled).sum())
        else:
            sums = self.rows.reduce(_scan_block, coef, self.mean, merge=add_each)
            correlations, rss = (part / self.rows.total_weight for part in sums)
        correlations[self.norms == 0] = 0
        return correlations, rss

    def root_weights(self, block: Block) -> Array:
        weight = np.ones(block.n_rows) if block.weight is None else block.weight
        return np.sqrt(weight / self.rows.total_weight)

    def restrict(self, chosen: Array, penalty: Penalty) -> tuple[Array, Quadratic]:
        """The problem on the chosen columns, after their order in it. It replaces the last one."""
        rows = self.rows
        widest = rows.n_rows / GRAM_ASPECT if rows.in_memory else np.inf
        if len(chosen) <= min(widest, MAX_GRAM_WIDTH):
            scatter = normalised_scatter(rows.reduce(_chosen_moments, chosen), self.fit_intercept)
            parts = scatter[:-1, :-1], scatter[-1, :-1], scatter[-1, -1]
            return chosen, GramQuadratic(*parts, penalty.select(chosen))
        task = f"A fit with over {MAX_GRAM_WIDTH // 2} nonzero coefficients"
        block = rows.local(task, "Raise alpha")
        root = self.root_weights(block)
        self.shelf = self.shelf or Shelf(block.X, self.mean, root)
        chosen, columns = self.shelf.stock(chosen)
        y, means, norms = (
            (block.y - self.mean[-1]) * root,
            np.zeros(len(chosen)),
            self.norms[chosen],
        )
        return chosen, ColumnQuadratic(columns, means, norms, y, penalty.select(chosen))


class SparseColumns(Columns):
    """Sparse rows in memory, held as one weighted column-major copy; see ColumnDescent."""

    def __post_init__(self) -> None:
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
        super().__post_init__()

    def scan(self, coef: Array, restricted: Quadratic | None = None) -> tuple[Array, float]:
        residual = (
            restricted.descent.residual if isinstance(restricted, ColumnQuadratic) else self.y
        )
        mean_fit = float(np.einsum("d,d", self.means, coef))
        correlations = project(self.stored, residual[None])[:, 0]
        correlations += mean_fit * self.means
        correlations[self.norms == 0] = 0
        return correlations, max(float(np.square(residual).sum()) - mean_fit**2, 0.0)

    def restrict(self, chosen: Array, penalty: Penalty) -> tuple[Array, Quadratic]:
        columns, means, norms = self.stored[chosen], self.means[chosen], self.norms[chosen]
        return chosen, ColumnQuadratic(columns, means, norms, self.y, penalty.select(chosen))


class WorkingSet:
    """Offers a `Quadratic`'s rounds. The set carries over from one alpha to the next."""

    def __init__(self, columns: Columns, penalty: Penalty) -> None:
        self.columns, self.penalty = columns, penalty
        self.correlations = columns.correlations
        self.objective = self.gap = np.inf
        self._chosen = np.zeros(0, np.intp)
        self._restricted: Quadratic | None = None

    def improve(self, coef: Array, alpha: float, rtol: float) -> bool:
        """One round on `coef`, in place. Returns whether ``gap <= rtol * objective``."""
        unsettled = np.count_nonzero(self._left_out(alpha)) > 0.2 * len(self._chosen) + 20
        restricted, chosen = self._choose(coef, alpha), self._chosen
        part = coef[chosen]
        inner_rtol = max(rtol / 2, LOOSE if unsettled else 0)
        restricted.minimise(part, alpha, inner_rtol, max_rounds=INNER_ROUNDS)
        coef[chosen] = part
        self.correlations, rss = self.columns.scan(coef, restricted)
        self.objective, self.gap = self.penalty.certify(
            alpha, coef, self.correlations, self.columns.norms, rss
        )
        if restricted.gap <= rtol * restricted.objective and not self._left_out(alpha).any():
            # The restricted certificate then holds for all columns, and has less rounding.
            self.gap = min(self.gap, restricted.gap)
        return self.gap <= rtol * self.objective

    def _excess(self, alpha: float) -> Array:
        """By how much each column's pull exceeds its L1 penalty."""
        pull = self.correlations if self.penalty.positive else np.abs(self.correlations)
        return pull - alpha * self.penalty.l1

    def _left_out(self, alpha: float) -> Array:
        wanted = self._excess(alpha) > 0
        wanted[self._chosen] = False
        return wanted

    def _choose(self, coef: Array, alpha: float) -> Quadratic:
        """Keep the nonzero columns, and add those that would gain most by joining."""
        if self._restricted is None or self._left_out(alpha).any():
            norms = self.columns.norms
            gain = np.divide(
                self._excess(alpha),
                np.sqrt(norms),
                out=np.full(len(coef), -np.inf),
                where=norms > 0,
            )
            gain[coef != 0] = np.inf
            n_active = int(np.count_nonzero(coef))
            n_wanted = int(np.count_nonzero(gain > 0)) - n_active
            room = max(
                FIRST_SIZE, min(len(coef) // (2 * GATHER_COST), CHEAP_SIZE), GROWTH * n_active
            )
            n_added = min(room, 2 * n_wanted + n_active // 3 + 50)
            size = n_active + n_added
            if size > MOST_CHOSEN * len(coef):
                size = len(coef)
            if not self.columns.rows.in_memory:
                size = min(size, max(MAX_GRAM_WIDTH, 2 * n_active))
            chosen = np.sort(np.argpartition(gain, -size)[-size:])
            n_stalls = self._restricted.n_stalls if self._restricted else 0
            self._chosen, self._restricted = self.columns.restrict(chosen, self.penalty)
            self._restricted.n_stalls = n_stalls
        return self._restricted


def normalised_scatter(summary: Moments, centred: bool) -> Array:
    return (summary.scatter if centred else summary.about_origin()) / summary.weight


def _pieces(block: Block, chosen: Array) -> list[slice]:
    height = max(GATHER_VALUES // len(chosen), 4 * len(chosen))
    return [slice(start, start + height) for start in range(0, block.n_rows, height)]


def _gather(block: Block, piece: slice, chosen: Array) -> Block:
    part = block.select(piece)
    X = take_columns(part.X, chosen).T if isinstance(part.X, np.ndarray) else part.X[:, chosen]
    return Block(X, part.y, part.weight)


def _chosen_moments(block: Block, chosen: Array) -> Moments:
    if len(chosen) == block.X.shape[1]:
        return block_moments(block, targets=True)
    parts = (block_moments(_gather(block, p, chosen), targets=True) for p in _pieces(block, chosen))
    return sum(parts, next(parts))


def _scan_block(block: Block, coef: Array, mean: Array) -> tuple[Array, float]:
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
