"""Search under a Minkowski, Hamming or cosine distance, by whichever route costs least.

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
from fastml._solvers.neighbors.questions import Answer, Nearest, Question, Search
from fastml._typing import Array, Matrix


class Price(NamedTuple):
    """Of building an index. The unit is one column of one pair of rows in a scan."""

    fixed: float
    per_row: float
    per_value: float


SCREEN_PRICE = Price(5e6, 100, 18)
TREE_PRICE = Price(1e6, 1500, 120)
ROW_OVERHEAD = 2  # of each pair in a scan, in the same unit
SELECTING = 2000  # what each neighbour costs a scan, which has no cheap way to find the k-th
LOADING = 8  # a scan's reading of X costs as much as this many queries

# What a pair costs, relative to one in a scan.
SCREEN_COST = 1 / 6
RECHECK_COST = 5  # after it has passed the screen
GATHERED_RECHECK_COST = 15  # the same, unless each row's values are adjacent
LEAF_COST = 2.5  # about 7, but a sample's tree overestimates the number of pairs

TREE_COLUMNS = 4  # a tree always wins up to here
WIDE_COLUMNS, WIDE_PATIENCE = 100, 8  # beyond, it seldom does, so its trial waits so much longer
MIN_SCREENED_ROWS, MIN_SPLIT_ROWS = 96, 256
MAX_COPIED_ROWS = 8192  # with more, gathering the few that pass takes little of a screen's time
MIN_DENSITY = 0.15  # sparse rows fuller than this are faster treated as dense
INVERTING = 16  # sparse queries that cost as much as an inverted index
N_PROBES = 6  # one tile of queries
MIN_PROBED_QUERIES = 100  # fewer trust the last probe
TYPICAL_K, TYPICAL_LEAF = 6, 40
GRID_SAMPLE, CENTER_SAMPLE = 128, 16
SAFE_SQUARES = 1e-150, 1e150  # the product of two neither underflows nor overflows


class Norm(NamedTuple):
    """``sum(weights * abs(a - b) ** p) ** (1 / p)``, or one of its near relatives."""

    p: float = 2.0  # 0 selects Hamming's share of unequal columns
    rooted: bool = True  # may be false only for the plain Euclidean distance
    weights: Array | None = None  # only with a finite p
    squares: Array | None = None  # of the rows, from `with_squares`; they select the cosine


class NormSearch:
    """Starts with a scan, and builds an index once the queries so far would have paid for it."""

    def __init__(self, X: Matrix, norm: Norm) -> None:
        self._X, self._norm = X, norm
        self._route: Route = Scan(X, norm)
        self._screen: Screen | None = None
        self._n_asked = 0
        self._planning = threading.Lock()
        self._can_screen = X.shape[0] >= MIN_SCREENED_ROWS and norm.p == 2 and norm.weights is None
        self._can_split = (
            X.shape[0] >= MIN_SPLIT_ROWS and norm.squares is None and not sp.issparse(X)
        )
        self._cost = SCREEN_COST if self._can_screen else 1.0  # of the best route but a tree
        self._tree_cost: float | None = None

    def answer(self, question: Question, Q: Matrix) -> Answer:
        Q, squares = _prepared(Q, self._norm)
        return question.put_to(self.route_for(question, Q, squares), Q, squares)

    def route_for(self, question: Question, Q: Matrix, squares: Array | None) -> Route:
        """While one thread builds an index, the others carry on along the old route."""
        self._n_asked += Q.shape[0] + LOADING
        if isinstance(self._route, Tree) or not self._planning.acquire(blocking=False):
            return self._route
        try:
            if self._can_screen and not self._tree_pays():
                self._consider_screen(question, Q, squares)
            if self._tree_pays():
                self._route, self._screen = Scan(self._X, self._norm), None  # frees its memory
                self._route = Tree(self._X, self._norm)
            return self._route
        finally:
            self._planning.release()

    def _consider_screen(self, question: Question, Q: Matrix, squares: Array | None) -> None:
        """Judge it on a few of the queries: it loses to a scan where too many rows pass."""
        X, norm = self._X, self._norm
        if self._screen is None:
            if not self._has_paid(SCREEN_PRICE, 1):
                return
            if not sp.issparse(X) and len(X) <= MAX_COPIED_ROWS:
                self._X = X = np.ascontiguousarray(X)
            self._screen = Screen(X, norm, *center_and_spread(X, norm.squares))
        elif Q.shape[0] < MIN_PROBED_QUERIES:
            return
        picks = _spaced(Q.shape[0], N_PROBES)
        squares = None if squares is None else squares[picks]
        share = question.about(picks).share_measured(self._screen, Q[picks], squares)
        is_adjacent = not sp.issparse(X) and X.strides[1] == X.itemsize
        cost = SCREEN_COST + (RECHECK_COST if is_adjacent else GATHERED_RECHECK_COST) * share
        selecting = SELECTING * question.k if isinstance(question, Nearest) else 0
        scan_cost = 1 + selecting / (X.shape[0] * (X.shape[1] + ROW_OVERHEAD))
        self._cost = min(cost, 1)
        self._route = self._screen if cost < scan_cost else Scan(X, norm)

    def _tree_pays(self) -> bool:
        patience = WIDE_PATIENCE if self._X.shape[1] > WIDE_COLUMNS else 1
        if not (self._can_split and self._has_paid(TREE_PRICE, self._cost / patience)):
            return False
        if self._tree_cost is None:
            self._tree_cost = _estimate_tree_cost(self._X, self._norm)
        return self._tree_cost < self._cost

    def _has_paid(self, price: Price, cost: float) -> bool:
        n_rows, n_cols = self._X.shape
        spent = cost * self._n_asked * n_rows * (n_cols + ROW_OVERHEAD)
        return spent > price.fixed + n_rows * (price.per_row + price.per_value * n_cols)


class SparseNormSearch:
    """Reads every row for the first few queries, and then builds an inverted index."""

    def __init__(self, X: Matrix, norm: Norm) -> None:
        self._X, self._norm = X, norm
        self._route: Postings | None = None
        self._n_asked = 0

    def answer(self, question: Question, Q: Matrix) -> Answer:
        require_finite(Q)
        Q, squares = _prepared(Q if sp.issparse(Q) else sp.csr_array(Q), self._norm)
        before, self._n_asked = self._n_asked, self._n_asked + Q.shape[0]
        if self._route is None or before < INVERTING <= self._n_asked:
            self._route = Postings(self._X, self._norm, invert=self._n_asked >= INVERTING)
        return question.put_to(self._route, Q, squares)


def norm_search(X: Matrix, norm: Norm) -> Search:
    if sp.issparse(X) and norm.weights is None and X.nnz < MIN_DENSITY * math.prod(X.shape):
        return SparseNormSearch(X, norm)
    return NormSearch(X, norm)


def cosine_search(X: Matrix) -> Search:
    X, squares = with_squares(X)
    return norm_search(X, Norm(squares=squares))


def _prepared(Q: Matrix, norm: Norm) -> tuple[Matrix, Array | None]:
    return (Q, None) if norm.squares is None else with_squares(Q)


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


def _estimate_tree_cost(X: Array, norm: Norm) -> float:
    """Extrapolated from the share of pairs that a tree on a sample has to measure."""
    n_rows, n_cols = X.shape
    if n_cols <= TREE_COLUMNS and norm.p:
        return 0.0
    n_sampled = min(n_rows // 2, max(512, min(n_rows // 16, 2**20 // n_cols)))
    tree = Tree(X[_spaced(n_rows, n_sampled)], norm)
    share = tree.share_measured(X[:: n_rows // (2 * N_PROBES)], None, TYPICAL_K)
    # The rows measured grow as a power of the rows held, and both start at one leaf.
    growth = math.log(n_rows / TYPICAL_LEAF) / math.log(n_sampled / TYPICAL_LEAF)
    return LEAF_COST * share**growth


def center_and_spread(X: Matrix, squares: Array | None) -> tuple[Array, float]:
    """A ball around nearly all rows, which outliers do not inflate."""
    picks = _spaced(X.shape[0], GRID_SAMPLE)
    sample = X[picks].toarray() if sp.issparse(X) else X[picks]
    if squares is not None:
        sample = sample / np.sqrt(squares[picks])[:, None]
    few = sample[:: GRID_SAMPLE // CENTER_SAMPLE]
    center = np.sort(few, axis=0)[CENTER_SAMPLE // 2].astype(np.float64)
    lengths = Scan(sample, Norm()).nearest(center[None], None, GRID_SAMPLE)[0][0].tolist()
    typical, long = lengths[GRID_SAMPLE // 2], lengths[-3]
    spread = min(2 * long, 1.2 * long + 3 * (long - typical))
    return center, spread if 1e-300 <= spread <= 1e300 else 1.0
