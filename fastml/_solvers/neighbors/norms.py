"""Search under a Minkowski or cosine distance, by whichever route costs least.

All routes give the same answer, to the last bit, so the estimates here affect only the time.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fastml._ext.checks import require_finite
from fastml._ext.neighbor_metric import row_sizes
from fastml._ext.neighbor_route import Route
from fastml._ext.neighbor_scan import Scan
from fastml._ext.neighbor_screen import Screen
from fastml._ext.neighbor_sparse import Postings
from fastml._ext.neighbor_tree import Tree
from fastml._solvers.neighbors.questions import Answer, Question
from fastml._typing import Array, Matrix

# Costs, in units of one column of one pair of rows in a scan.
ROW_OVERHEAD = 2  # of a scan, for each pair
LOADING = 5  # a scan's reading of X, counted in queries
INDEX_SET_UP = 3e6
INDEX_PER_VALUE, INDEX_PER_ROW = 16, 200
TREE_SLOWDOWN = 4  # a pair measured in a leaf, over one in a scan
SCREEN_SPEED_UP = 8  # a pair scored on the grid, likewise
RECHECK_SLOWDOWN = 12  # a pair that passes the screen, likewise

TREE_COLUMNS = 4  # a tree always wins up to here
MIN_INDEXED_ROWS = 256
MIN_DENSITY = 0.15  # sparse rows fuller than this are faster treated as dense
N_PROBES = 12
GRID_SAMPLE = 128
SAFE_SQUARES = 1e-150, 1e150  # the product of two neither underflows nor overflows


class Norm(NamedTuple):
    """``sum(weights * abs(a - b) ** p) ** (1 / p)``, or the cosine distance."""

    p: float = 2.0
    rooted: bool = True  # may be false only for the plain Euclidean distance
    weights: Array | None = None  # only with a finite p
    squares: Array | None = None  # of the rows, from `with_squares`; they select the cosine


class NormSearch:
    """Scans until that has cost as much as an index would, then builds the best index."""

    def __init__(self, X: Matrix, norm: Norm) -> None:
        self._X, self._norm = X, norm
        n_rows, n_cols = X.shape
        self._inverted = (
            sp.issparse(X) and X.nnz < MIN_DENSITY * n_rows * n_cols and norm.weights is None
        )
        self._route: Route = Postings(X, norm) if self._inverted else Scan(X, norm)
        index_cost = INDEX_SET_UP + n_rows * (INDEX_PER_VALUE * n_cols + INDEX_PER_ROW)
        self._scans_left = index_cost / (n_rows * (n_cols + ROW_OVERHEAD))
        if self._inverted or n_rows < MIN_INDEXED_ROWS:
            self._scans_left = math.inf

    def answer(self, question: Question, Q: Matrix) -> Answer:
        self._scans_left -= Q.shape[0] + LOADING
        if self._scans_left < 0:
            self._route = best_route(self._X, self._norm, question.k)
            self._scans_left = math.inf
        if self._inverted:
            require_finite(Q)
            Q = Q if sp.issparse(Q) else sp.csr_array(Q)
        if self._norm.squares is None:
            return question.put_to(self._route, Q)
        return question.put_to(self._route, *with_squares(Q))


def best_route(X: Matrix, norm: Norm, k: int) -> Route:
    """A tree, a screen or a scan, judged by how many pairs each measures for a few rows."""
    n_rows, n_cols = X.shape
    k = min(k + 1, n_rows)  # each probe finds itself
    can_screen = norm.p == 2 and norm.weights is None
    tree_cost = math.inf
    if norm.squares is None and not sp.issparse(X):
        tree_cost = 0.0 if n_cols <= TREE_COLUMNS else TREE_SLOWDOWN * _tree_share(X, norm, k)
    if can_screen and tree_cost > 1 / SCREEN_SPEED_UP:
        screen = Screen(X, norm, *center_and_spread(X, norm.squares))
        probes = _spaced(n_rows, N_PROBES // 2)
        squares = None if norm.squares is None else norm.squares[probes]
        share = screen.share_measured(X[probes], squares, k)
        if 1 / SCREEN_SPEED_UP + RECHECK_SLOWDOWN * share < min(tree_cost, 1):
            return screen
        del screen  # before a tree takes its memory
    return Tree(X, norm) if tree_cost < 1 else Scan(X, norm)


def with_squares(X: Matrix) -> tuple[Matrix, Array]:
    """Rows in the same directions and of safe lengths, and their sums of squares.

    A zero row gets an infinite sum, which makes its cosine with every row 0.
    """
    squares = row_sizes(X, squared=True)
    unsafe = np.flatnonzero(~((squares >= SAFE_SQUARES[0]) & (squares <= SAFE_SQUARES[1])))
    if not len(unsafe):
        return X, squares
    require_finite(X)
    largest = abs(X[unsafe]).max(axis=1)
    exponents = np.zeros(len(squares), np.intc)
    exponents[unsafe] = -np.frexp(largest.toarray().ravel() if sp.issparse(X) else largest)[1]
    if exponents.any():
        X = X.astype(np.float64)
        if sp.issparse(X):
            np.ldexp(X.data, np.repeat(exponents, np.diff(X.indptr)), out=X.data)
        else:
            np.ldexp(X, exponents[:, None], out=X)
        squares = row_sizes(X, squared=True)
    squares[squares == 0] = np.inf
    return X, squares


def _spaced(n_rows: int, count: int) -> Array:
    """Rows spread over the whole range, in step with no period in the data."""
    return np.sort((np.arange(1, count + 1) * 0.6180339887 % 1 * n_rows).astype(np.intp))


def _tree_share(X: Array, norm: Norm, k: int) -> float:
    """The share of pairs that a tree would measure, extrapolated from a tree on a sample."""
    n_rows, n_cols = X.shape
    n_sampled = min(n_rows // 2, max(512, min(n_rows // 16, 2**20 // n_cols)))
    tree = Tree(X[_spaced(n_rows, n_sampled)], norm)
    probes = X[:: n_rows // N_PROBES]
    share = tree.share_measured(probes, None, min(k, n_sampled))
    # The rows measured grow as a power of the rows held; both start at about one leaf.
    leaf = min(max(40, k), n_sampled / 2)
    return share ** (math.log(n_rows / leaf) / math.log(n_sampled / leaf))


def center_and_spread(X: Matrix, squares: Array | None) -> tuple[Array, float]:
    """A ball around nearly all rows, which outliers do not inflate."""
    picks = _spaced(X.shape[0], GRID_SAMPLE)
    sample = (X[picks].toarray() if sp.issparse(X) else X[picks]).astype(np.float64)
    if squares is not None:
        sample /= np.sqrt(squares[picks])[:, None]
    center = np.sort(sample, axis=0)[GRID_SAMPLE // 2].copy()
    with np.errstate(all="ignore"):
        sample -= center
        unit = np.abs(sample).max()
        spread = 2 * unit * np.sqrt(np.sort(row_sizes(sample / unit, squared=True))[-3])
    return center, spread if 1e-300 <= spread <= 1e300 else 1.0
