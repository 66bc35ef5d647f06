"""Search under a Minkowski or cosine distance, by whichever route costs least.

All routes give the same answer, to the last bit, so the estimates here affect only the time.
"""

import math
import threading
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


class Price(NamedTuple):
    """Of building an index. The unit is one column of one pair of rows in a scan."""

    fixed: float
    per_row: float
    per_value: float


SCREEN_PRICE = Price(5e6, 100, 30)
TREE_PRICE = Price(1e6, 1500, 120)
ROW_OVERHEAD = 2  # of each pair in a scan, in the same unit
LOADING = 8  # a scan's reading of X costs as much as this many queries

# What a pair costs, relative to one in a scan.
SCREEN_COST = 1 / 6
RECHECK_COST = 12  # after it has passed the screen
LEAF_COST = 2.5  # about 7, but a sample's tree overestimates the number of pairs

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
    """Starts with a scan, and builds an index once the queries so far would have paid for it."""

    def __init__(self, X: Matrix, norm: Norm) -> None:
        self._X, self._norm = X, norm
        n_rows, n_cols = X.shape
        sparse, plain = sp.issparse(X), norm.weights is None
        self._inverted = sparse and plain and X.nnz < MIN_DENSITY * n_rows * n_cols
        self.route: Route = Scan(X, norm)
        self._cost = 1.0  # of the route, as a share of a scan's
        self._n_asked = 0
        self._building = threading.Lock()
        worthwhile = n_rows >= MIN_INDEXED_ROWS and not self._inverted
        self._screen_untried = worthwhile and plain and norm.p == 2
        self._tree_possible = worthwhile and not sparse and norm.squares is None
        self._tree_cost: float | None = None

    def answer(self, question: Question, Q: Matrix) -> Answer:
        self._n_asked += Q.shape[0] + LOADING
        if self._inverted:
            require_finite(Q)
            Q = Q if sp.issparse(Q) else sp.csr_array(Q)
            if isinstance(self.route, Scan):
                self.route = Postings(self._X, self._norm)
        elif (self._screen_untried or self._tree_possible) and self._building.acquire(False):
            try:  # meanwhile, other threads carry on along the old route
                self._improve_route(min(question.k + 1, self._X.shape[0]))  # a probe finds itself
            finally:
                self._building.release()
        if self._norm.squares is None:
            return question.put_to(self.route, Q)
        return question.put_to(self.route, *with_squares(Q))

    def _improve_route(self, k: int) -> None:
        X, norm = self._X, self._norm
        rival = SCREEN_COST if self._screen_untried else self._cost
        if self._tree_possible and self._has_paid(TREE_PRICE, rival):
            if self._tree_cost is None:
                self._tree_cost = _tree_cost(X, norm, k)
            if self._tree_cost < rival:
                self.route, self._screen_untried = Tree(X, norm), False
            self._tree_possible = self._screen_untried
        if self._screen_untried and self._has_paid(SCREEN_PRICE, self._cost):
            screen = Screen(X, norm, *center_and_spread(X, norm.squares))
            cost = _screen_cost(screen, X, norm, k)
            if cost < self._cost:
                self.route, self._cost = screen, cost
            del screen  # before a tree takes its memory
            self._screen_untried = False
            self._improve_route(k)

    def _has_paid(self, price: Price, cost: float) -> bool:
        n_rows, n_cols = self._X.shape
        spent = cost * self._n_asked * n_rows * (n_cols + ROW_OVERHEAD)
        return spent > price.fixed + n_rows * (price.per_row + price.per_value * n_cols)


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


def _screen_cost(screen: Screen, X: Matrix, norm: Norm, k: int) -> float:
    probes = _spaced(X.shape[0], N_PROBES // 2)
    squares = None if norm.squares is None else norm.squares[probes]
    return SCREEN_COST + RECHECK_COST * screen.share_measured(X[probes], squares, k)


def _tree_cost(X: Array, norm: Norm, k: int) -> float:
    """Extrapolated from the share of pairs that a tree on a sample has to measure."""
    n_rows, n_cols = X.shape
    if n_cols <= TREE_COLUMNS:
        return 0.0
    n_sampled = min(n_rows // 2, max(512, min(n_rows // 16, 2**20 // n_cols)))
    tree = Tree(X[_spaced(n_rows, n_sampled)], norm)
    probes = X[:: n_rows // N_PROBES]
    share = tree.share_measured(probes, None, min(k, n_sampled))
    # The rows measured grow as a power of the rows held; both start at about one leaf.
    leaf = min(max(40, k), n_sampled / 2)
    return LEAF_COST * share ** (math.log(n_rows / leaf) / math.log(n_sampled / leaf))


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
