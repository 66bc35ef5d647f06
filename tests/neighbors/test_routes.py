"""Every route must give the oracle's answer, ties included."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastml._ext.neighbor_scan import Precomputed, Scan
from fastml._ext.neighbor_screen import Screen
from fastml._ext.neighbor_sparse import Postings
from fastml._ext.neighbor_tree import Tree
from fastml._solvers.neighbors import Nearest
from fastml._solvers.neighbors.norms import Norm, NormSearch, center_and_spread, with_squares
from tests.neighbors import oracle
from tests.support.layouts import DENSE_LAYOUTS, LAYOUTS

pytestmark = pytest.mark.kernel


def screen(X, norm):
    return Screen(X, norm, *center_and_spread(X, norm.squares))


def cramped_screen(X, norm):
    """Its ball leaves out about half of the rows."""
    center, spread = center_and_spread(X, norm.squares)
    return Screen(X, norm, center, spread / 3)


def coarse_screen(X, norm):
    """Its grid is so coarse that rounding reorders the neighbours."""
    center, spread = center_and_spread(X, norm.squares)
    return Screen(X, norm, center, spread * 3000)


def uninverted(X, norm):
    return Postings(X, norm, invert=False)


SCREENS = [screen, cramped_screen, coarse_screen]
CASES = [
    *((route, p) for route in (Scan, Tree, Postings) for p in (0, 1, 2, np.inf)),
    *((route, 2) for route in SCREENS),
    *((uninverted, p) for p in (1, 2, "cosine")),
    *((route, "cosine") for route in (Scan, Postings, *SCREENS)),
]
every_route = pytest.mark.parametrize(("route", "p"), CASES)
euclidean_routes = pytest.mark.parametrize("route", [Scan, Tree, Postings, *SCREENS])


def prepare(route, p, X, Q, weights=None):
    """The index, and the first two arguments of its searches."""
    if route in (Postings, uninverted):
        X, Q = sp.csr_array(X), sp.csr_array(Q)
    if p != "cosine":
        return route(X, Norm(p, weights=weights)), (Q, None)
    X, squares = with_squares(X)
    return route(X, Norm(squares=squares)), with_squares(Q)


def check(route, p, X, Q, k):
    index, queries = prepare(route, p, X, Q)
    special = {"cosine": oracle.cosine, 0: oracle.hamming}
    distances = special[p](Q, X) if p in special else oracle.minkowski(Q, X, p)
    expected = oracle.nearest(distances, k)
    assert_array_equal(index.nearest(*queries, k), expected)
    radii = expected[0][:, -1].copy()  # so some row is right on each boundary
    for by_distance in (False, True):
        found = index.within(*queries, radii, by_distance)
        for ours, theirs in zip(found, oracle.within(distances, radii, by_distance)):
            assert_array_equal(ours, theirs)


@every_route
def test_sizes_around_the_edges(route, p, rng):
    shapes = [(1, 1, 1), (2, 3, 7), (17, 8, 6), (33, 9, 5), (63, 2, 13), (65, 17, 17), (700, 5, 49)]
    for n, d, n_queries in [*shapes, (129, 130, 4), (300, 3, 300)]:
        X, Q = rng.standard_normal((n, d)), rng.standard_normal((n_queries, d))
        for k in {1, min(n, 24), min(n, 25), n}:
            check(route, p, X, Q, k)


def _ties(rng):
    return rng.integers(-1, 2, (900, 4)).astype(float)


def _decimal_ties(rng):
    return rng.integers(0, 5, (900, 6)) / 10


def _duplicates(rng):
    X = rng.standard_normal((900, 5))
    return X[rng.choice(900, 900, p=np.r_[0.7, 0.2, np.full(898, 0.1 / 898)])]


def _constant(rng):
    return np.full((400, 3), 0.1)


def _timestamps(rng):
    return rng.standard_normal((600, 7)) + np.r_[1.7e9, np.zeros(6)]


def _outliers(rng):
    return rng.standard_cauchy((900, 6)) ** 3


def _sorted(rng):
    return np.sort(rng.standard_normal((900, 3)), axis=0)


def _one_hot(rng):
    return np.eye(150)[rng.integers(150, size=400)] * (rng.random((400, 1)) < 0.9)


def _geometric(rng):
    return rng.permutation(1.5 ** np.arange(-200.0, 200))[:, None]


@every_route
@pytest.mark.parametrize(
    "data",
    [
        _ties,
        _decimal_ties,
        _duplicates,
        _constant,
        _timestamps,
        _outliers,
        _sorted,
        _one_hot,
        _geometric,
    ],
)
def test_awkward_data(route, p, data, rng):
    X = data(rng)
    for k in (3, 40):
        check(route, p, X[20:], X[:20], k)


@every_route
def test_float32_is_measured_in_float64(route, p, rng):
    X = (rng.standard_normal((300, 9)) + 1000).astype(np.float32)
    check(route, p, X[20:], X[:20], 4)


@pytest.mark.parametrize("route", [Scan, Tree, screen])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_layouts(route, dtype, rng):
    X, Q = (rng.standard_normal((n, 11)).astype(dtype) for n in (200, 260))
    expected = oracle.nearest(oracle.minkowski(Q, X), 3)
    for store_rows in (DENSE_LAYOUTS if route is Tree else LAYOUTS).values():
        index = route(store_rows(X), Norm())
        for store_queries in LAYOUTS.values():
            assert_array_equal(index.nearest(store_queries(Q), None, 3), expected)


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, 40])
@pytest.mark.parametrize("weighted", [False, True])
def test_any_power_and_weights(p, weighted, rng):
    X, Q = rng.standard_normal((400, 10)), rng.standard_normal((9, 10))
    weights = np.arange(10.0) if weighted else None
    distances, rows = oracle.nearest(oracle.minkowski(Q, X, p, weights), 5)
    for route in (Scan, Tree) if weighted else (Scan, Tree, Postings):
        index, queries = prepare(route, p, X, Q, weights)
        found = index.nearest(*queries, 5)
        assert_allclose(found[0], distances, rtol=1e-13)
        assert_array_equal(found[1], rows)


@euclidean_routes
def test_squared_distances_of_integers_are_exact(route, rng):
    X = _ties(rng)
    squared = ((X[:9, None] - X) ** 2).sum(axis=2)
    X = sp.csr_array(X) if route is Postings else X
    found = route(X, Norm(rooted=False)).within(X[:9], None, np.full(9, 2.0), True)
    for ours, theirs in zip(found, oracle.within(squared, 2, True)):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("route", "p"), [*CASES, (Scan, 3), (Tree, 3), (Tree, 7.5)])
@pytest.mark.parametrize("scale", [1e-250, 1e-150, 1e150, 1e250])
def test_scale_changes_no_neighbour(route, p, scale, rng):
    X, Q = rng.standard_normal((200, 5)), rng.standard_normal((7, 5))
    index, queries = prepare(route, p, X, Q)
    distances, rows = index.nearest(*queries, 4)
    index, queries = prepare(route, p, X * scale, Q * scale)
    found = index.nearest(*queries, 4)
    assert_allclose(found[0], distances * (1 if p in ("cosine", 0) else scale), rtol=1e-11)
    assert_array_equal(found[1], rows)


@given(st.data())
def test_arbitrary_small_inputs(data):
    d = data.draw(st.integers(1, 5))
    values = st.integers(-3, 3).map(float) | st.floats(1e-9, 1e9) | st.floats(-1e3, -1e-3)
    X = data.draw(arrays(float, (data.draw(st.integers(1, 150)), d), elements=values))
    Q = data.draw(arrays(float, (3, d), elements=values))
    k = data.draw(st.integers(1, len(X)))
    for route, p in CASES:
        check(route, p, X, Q, k)


@euclidean_routes
@pytest.mark.parametrize(("n_queries", "k"), [(3, 5), (3, 30_000), (300, 30)])
def test_thread_count_changes_nothing(route, n_queries, k, rng):
    X = rng.integers(40, size=(40_000 if n_queries < 10 else 3000, 5)).astype(float)
    expected = oracle.nearest(oracle.minkowski(X[:n_queries], X), k)
    for n_threads in (1, 2):
        with threadpool_limits(n_threads):
            index, queries = prepare(route, 2, X, X[:n_queries])
            assert_array_equal(index.nearest(*queries, k), expected)


@pytest.mark.parametrize("p", [1, 2, "cosine"])
def test_an_index_over_mostly_unused_columns(p, rng):
    X = rng.integers(1, 3, (60, 8)) * (rng.random((60, 8)) < 0.4) * 1.0
    X[10:, [0, 3, 7]] = 0  # only the queries use these
    narrow = sp.csr_array(X)
    wide = sp.csr_array((narrow.data, narrow.indices * 10**8, narrow.indptr), shape=(60, 10**9))
    index, queries = prepare(Postings, p, wide[10:], wide[:10])
    reference, dense_queries = prepare(Scan, p, X[10:], X[:10])
    assert_array_equal(index.nearest(*queries, 6), reference.nearest(*dense_queries, 6))


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_precomputed(layout, dtype, rng):
    distances = rng.integers(30, size=(20, 203)).astype(dtype)
    for k in (1, 7, 50, 203):
        found = Precomputed(203).nearest(DENSE_LAYOUTS[layout](distances), None, k)
        assert_array_equal(found, oracle.nearest(distances, k))


@pytest.mark.parametrize("route", [Tree, screen])
def test_indexes_measure_few_pairs(route, rng):
    X = rng.standard_normal((20_000, 3))
    X[::2] = X[0]
    X[7] = 1e9
    assert route(X, Norm()).share_measured(X[:50], None, 5) < 0.05


def test_the_route_follows_the_data_and_the_queries(rng):
    def route(X, n_queries, p=2, k=5):
        return type(NormSearch(X, Norm(p)).route_for(Nearest(k), X[:n_queries] + 0.01, None))

    X = rng.standard_normal((20_000, 30))
    assert route(X, 1) is Scan
    assert route(X, 1500) is Screen
    assert route(X, 300, p=1) is Scan
    assert route(X[:, :3], 5000) is Tree
    assert route(X * np.r_[1e4, np.ones(29)], 1500) is Tree
    assert route(X, 300, k=2000) is Screen
    assert route(rng.standard_normal((1000, 1000)), 300, k=900) is Scan
    assert route(np.ones_like(X), 500) is Tree


def test_mismatched_arguments_raise(rng):
    X = rng.standard_normal((9, 3))
    with pytest.raises(ValueError, match="queries of 3 values"):
        Tree(X, Norm()).nearest(X[:, :2], None, 1)
    with pytest.raises(ValueError, match="Expected 9 values"):
        Scan(X, Norm(squares=np.ones(8)))
    with pytest.raises(ValueError, match="fewer rows"):
        Scan(X, Norm()).nearest(X, None, 10)
