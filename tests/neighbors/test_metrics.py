"""Each metric, by name or as the user's function, against SciPy's distances."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

from fastml import KNeighborsClassifier, NearestNeighbors, jit_metric
from tests.neighbors import oracle

WEIGHTS = np.array([1, 0, 2.5, 4])
PRECISION = np.diag([1e6, 1, 2, 3]) + 0.5


def check(index, Q, distances):
    expected = oracle.nearest(distances, 5)
    found = index.kneighbors(Q)
    assert_allclose(found[0], expected[0], rtol=1e-9)
    assert_array_equal(found[1], expected[1])
    radius = expected[0][:, -2:].mean()
    graph = index.radius_neighbors_graph(Q, radius, "distance")
    lengths, rows, starts = oracle.within(distances, radius)
    assert_array_equal(graph.indptr, starts)
    assert_array_equal(graph.indices, rows)
    assert_allclose(graph.data, lengths, rtol=1e-9)


@pytest.mark.parametrize(
    ("metric", "params"),
    [
        *((name, {}) for name in ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine"]),
        *((name, {}) for name in ["correlation", "canberra", "braycurtis"]),
        *(("minkowski", {"p": p}) for p in [0.5, 1, 2, 3, np.inf]),
        *(("minkowski", {"p": p, "w": WEIGHTS}) for p in [1, 2, np.inf]),
        ("seuclidean", {"V": WEIGHTS + 1}),
        ("mahalanobis", {"VI": PRECISION}),
    ],
)
def test_named_metrics(metric, params, rng, monkeypatch):
    monkeypatch.setattr("fastml._solvers.neighbors.pairwise.BLOCK_VALUES", 1000)
    X, Q = rng.standard_normal((150, 4)), rng.standard_normal((20, 4))
    index = NearestNeighbors(metric=metric, p=None, metric_params=params).fit(X)
    check(index, Q, cdist(Q, X, metric, **params))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", ["hamming", "jaccard", "dice"])
def test_boolean_metrics(metric, rng):
    X, Q = rng.random((150, 12)) < 0.5, rng.random((20, 12)) < 0.5
    check(NearestNeighbors(metric=metric).fit(X), Q, cdist(Q, X, metric))


def test_mahalanobis_from_a_covariance_far_from_the_origin(rng):
    X, Q = (rng.standard_normal((n, 4)) + 1e9 for n in (150, 20))
    index = NearestNeighbors(metric="mahalanobis", metric_params={"V": np.linalg.inv(PRECISION)})
    check(index.fit(X), Q, cdist(Q, X, "mahalanobis", VI=PRECISION))


def test_haversine(rng):
    X, Q = (rng.uniform(-1, 1, (n, 2)) * [np.pi / 2, np.pi] for n in (150, 20))
    index = NearestNeighbors(metric="haversine").fit(X)
    check(index, Q, haversine_distances(Q, X))
    distances, rows = index.kneighbors(Q)
    on_the_boundary = index.radius_neighbors(Q, distances[:, -1], sort_results=True)[1]
    assert_array_equal(np.stack(on_the_boundary), rows)


def test_missing_values_under_nan_euclidean():
    index = NearestNeighbors(metric="nan_euclidean").fit([[np.nan, 5], [0, np.nan], [1, 1]])
    distances, rows = index.kneighbors([[0, np.nan]], 3)
    assert rows.tolist() == [[1, 2, 0]]
    assert_allclose(distances, [[0, 2**0.5, np.inf]])


@pytest.mark.parametrize("store", [np.array, sp.csr_array])
def test_a_zero_row_is_at_cosine_distance_one(store):
    X = store([[0.0, 1], [0, 0], [3, 0], [-1, 0]])
    distances, rows = NearestNeighbors(metric="cosine").fit(X).kneighbors([[2, 0], [0, 0]], 4)
    assert distances.tolist() == [[0, 1, 1, 2], [1, 1, 1, 1]]
    assert rows.tolist() == [[2, 0, 1, 3], [0, 1, 2, 3]]


def test_effective_metric():
    index = NearestNeighbors(p=1).fit([[0]])
    assert (index.effective_metric_, index.effective_metric_params_) == ("manhattan", {})
    with pytest.warns(SyntaxWarning):
        index.set_params(metric_params={"p": 3}).fit([[0]])
    assert index.effective_metric_params_ == {"p": 3, "w": None}


@pytest.mark.parametrize(
    ("metric", "params", "message"),
    [
        ("taxi", None, "metric"),
        ("minkowski", {"w": [1, 2]}, "3 numbers"),
        ("minkowski", {"w": [1, 2, -1]}, "negative"),
        ("minkowski", {"q": 1}, "does not take"),
        ("seuclidean", None, "3 numbers"),
        ("mahalanobis", None, "needs 'V' or 'VI'"),
        ("mahalanobis", {"V": np.ones((3, 3))}, "positive definite"),
        ("haversine", None, "2 columns"),
        ("precomputed", None, "square"),
    ],
)
def test_bad_metrics(metric, params, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(metric=metric, metric_params=params).fit(np.ones((4, 3)))


@jit_metric
def overshoot(a, b):
    """Not symmetric, so the order of its arguments shows."""
    total = 0.0
    for j in range(len(a)):
        total += max(a[j] - b[j], 0.0) + abs(a[j] - b[j])
    return total


def test_a_python_function_gets_rows_and_parameters(rng):
    X, Q = rng.integers(4, size=(40, 3)), rng.integers(4, size=(6, 3))
    index = NearestNeighbors(metric=lambda a, b, by: by * overshoot(a, b), metric_params={"by": 2})
    check(index.fit(X), Q, 2 * cdist(Q, X, overshoot.py_func))
    with pytest.raises(ValueError, match="returned NaN"):
        NearestNeighbors(metric=lambda a, b: np.nan).fit(X).kneighbors(Q)


@pytest.mark.parametrize("store", [np.float32, np.asfortranarray, sp.csr_array])
def test_a_compiled_metric(store, rng):
    X, Q = rng.integers(4, size=(300, 3)), rng.integers(4, size=(9, 3))
    model = pickle.loads(pickle.dumps(NearestNeighbors(metric=overshoot).fit(store(X))))
    check(model, store(Q), cdist(Q, X, overshoot.py_func))


def test_a_compiled_metric_that_fails():
    metric = jit_metric(lambda a, b: 1 / (a[0] - b[0]))
    model = KNeighborsClassifier(1, metric=metric).fit([[0], [1]], [0, 1])
    with pytest.raises(ValueError, match="for the arguments"):
        model.predict([[1]])
    with pytest.raises(ValueError, match="Input X contains NaN"):
        model.predict([[np.nan]])
