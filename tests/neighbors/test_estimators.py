"""The neighbour estimators as users meet them."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_predict

from fastml import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
    kneighbors_graph,
    radius_neighbors_graph,
)
from tests.neighbors import oracle
from tests.support.layouts import LAYOUTS
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping


@estimator_checks(
    [
        NearestNeighbors(),
        NearestNeighbors(metric="precomputed"),
        KNeighborsClassifier(),
        KNeighborsRegressor(),
        KNeighborsRegressor(metric="cosine", weights="distance"),
    ]
)
def test_protocol(estimator, check):
    check(estimator)


def bell(distances):
    return np.exp(-(distances**2))


@pytest.mark.parametrize("weights", ["uniform", "distance", None, bell])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_predictions_match_scikit_learn(weights, outputs, rng):
    X, y = rng.standard_normal((200, 4)), rng.integers(4, size=(200, *outputs))
    Q = np.vstack([rng.standard_normal((50, 4)), X[:5]])
    labels = np.array(list("dacb"))[y]
    ours = KNeighborsClassifier(4, weights=weights).fit(X, labels)
    theirs = sklearn.neighbors.KNeighborsClassifier(4, weights=weights).fit(X, labels)
    our_means = KNeighborsRegressor(weights=weights).fit(X, y)
    their_means = sklearn.neighbors.KNeighborsRegressor(weights=weights).fit(X, y)
    for queries in (Q, None):
        assert_array_equal(ours.predict(queries), theirs.predict(queries))
        assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries))
        assert_allclose(our_means.predict(queries), their_means.predict(queries))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("density", [0.1, 1])
def test_the_answer_stays_the_same_once_an_index_is_built(layout, density, rng):
    X = rng.integers(1, 3, (3000, 12)) * (rng.random((3000, 12)) < density) * 1.0
    expected = oracle.nearest(oracle.minkowski(X[:3], X), 5)
    index = NearestNeighbors().fit(LAYOUTS[layout](X))
    for queries in (X[:3], X[:500], sp.csr_array(X[:3])):
        distances, rows = index.kneighbors(queries)
        assert_array_equal((distances[:3], rows[:3]), expected)


@pytest.mark.parametrize("algorithm", ["auto", "brute", "kd_tree", "ball_tree"])
def test_ties_go_to_the_lower_row_and_the_first_class(algorithm):
    model = KNeighborsClassifier(2, algorithm=algorithm).fit([[1], [-1], [1], [-1]], list("cbaa"))
    assert model.kneighbors([[0]])[1].tolist() == [[0, 1]]
    assert model.predict([[0]]).tolist() == ["b"]


def test_no_row_is_its_own_neighbor():
    index = NearestNeighbors(n_neighbors=2, radius=0).fit([[0], [0], [0], [0], [9]])
    assert index.kneighbors()[1].tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]
    rows = index.radius_neighbors(return_distance=False)
    assert [part.tolist() for part in rows] == [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2], []]


def test_a_radius_includes_its_boundary_and_may_differ_by_query():
    index = NearestNeighbors().fit([[3, 4], [0, 1], [9, 9]])
    distances, rows = index.radius_neighbors([[0, 0]] * 3, [5, 0.5, np.inf], sort_results=True)
    assert [part.tolist() for part in rows] == [[1, 0], [], [1, 0, 2]]
    assert distances[0].tolist() == [1, 5]
    assert index.radius_neighbors([[0, 0]] * 2, 5)[1].shape == (2,)


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("include_self", [False, True, "auto"])
def test_graphs_match_scikit_learn(mode, include_self, rng):
    X = pd.DataFrame(rng.standard_normal((60, 3)), columns=list("abc"))
    for function, size in ((kneighbors_graph, 4), (radius_neighbors_graph, 1.2)):
        reference = getattr(sklearn.neighbors, function.__name__)
        ours = function(X, size, mode=mode, include_self=include_self)
        theirs = reference(X.to_numpy(), size, mode=mode, include_self=include_self)
        assert type(ours) is type(theirs)
        assert ours.nnz == theirs.nnz
        assert_allclose(ours.toarray(), theirs.toarray())


def test_a_graph_of_a_fitted_estimator(rng):
    X = rng.standard_normal((20, 3))
    index = NearestNeighbors(p=1).fit(X)
    with sklearn.config_context(sparse_interface="sparray"):
        graph = kneighbors_graph(index, 2, p=1)
    assert isinstance(graph, sp.csr_array)
    assert_array_equal(graph.indices, index.kneighbors(n_neighbors=2)[1].ravel())
    with pytest.raises(ValueError, match="p=2"):
        kneighbors_graph(index, 2)


def test_precomputed_distances_and_graphs(rng):
    X, y = rng.integers(5, size=(90, 3)), rng.integers(3, size=90)
    model = KNeighborsClassifier(metric="precomputed")
    assert_array_equal(
        cross_val_predict(model, oracle.minkowski(X, X), y),
        cross_val_predict(KNeighborsClassifier(), X, y),
    )
    graph = kneighbors_graph(X, 8, mode="distance", include_self=True)  # stores its zeros
    model.fit(graph, y)
    assert_array_equal(model.kneighbors(graph), NearestNeighbors().fit(X).kneighbors(X))
    with pytest.raises(ValueError, match="9 neighbors per sample are required"):
        model.kneighbors(graph, 9)
    with pytest.raises(ValueError, match="Negative values"):
        model.predict(-graph)


def test_distance_weights_do_not_depend_on_units(rng):
    X, y = rng.standard_normal((50, 2)), rng.standard_normal(50)
    expected = KNeighborsRegressor(weights="distance").fit(X, y).predict(X + 0.1)
    for scale in (1e-300, 1e300):
        model = KNeighborsRegressor(weights="distance").fit(X * scale, y * 1e150)
        assert_allclose(model.predict((X + 0.1) * scale), expected * 1e150)


def test_predictions_in_blocks(monkeypatch, rng):
    X, y = rng.standard_normal((100, 2)), rng.integers(3, size=(100, 2))
    model = KNeighborsClassifier(weights="distance").fit(X, y)
    expected = model.predict_proba(None), model.predict_proba(X + 1)
    monkeypatch.setattr("fastml.neighbors._supervised.NEIGHBORS_AT_ONCE", 35)
    assert_array_equal((model.predict_proba(None), model.predict_proba(X + 1)), expected)


@pytest.mark.parametrize(
    ("metric", "n_features"), [("euclidean", 3), ("euclidean", 40), ("cosine", 40), ("l1", 40)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_memory_is_about_one_copy_of_x(metric, n_features, dtype, rng):
    X = rng.standard_normal((2_000_000 // n_features, n_features), dtype)
    tracemalloc.start()
    NearestNeighbors(metric=metric).fit(X).kneighbors(X[:300])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * X.nbytes + 13 * len(X)


def test_threads_share_a_model_and_pickles_leave_out_its_index(rng):
    X = rng.standard_normal((5000, 20))
    model = KNeighborsRegressor().fit(X, X[:, 0])
    with ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(model.predict, np.split(X[:800], 16)))
    saved = pickle.dumps(model)
    assert len(saved) < 1.1 * X.nbytes
    assert_array_equal(np.concatenate(parts), pickle.loads(saved).predict(X[:800]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "canberra", "correlation"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_values_raise_and_leave_the_model(metric, bad, rng):
    X = rng.standard_normal((3000, 3))
    model = KNeighborsRegressor(metric=metric).fit(X, X[:, 0])
    expected, spoilt = model.predict(X[:5]), X[:400].copy()
    spoilt[-1, 1] = bad
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        model.predict(spoilt)
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        model.fit(spoilt, np.zeros(400))
    assert_array_equal(model.predict(X[:5]), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.kneighbors([[0]], 4), "n_neighbors <= n_samples_fit"),
        (lambda index: index.kneighbors(n_neighbors=3), "n_neighbors < n_samples_fit"),
        (lambda index: index.kneighbors([[0]], 0), "n_neighbors"),
        (lambda index: index.kneighbors([[0]], 1.5), "n_neighbors"),
        (lambda index: index.kneighbors([[0, 0]], 1), "features"),
        (lambda index: index.kneighbors_graph([[0]], 1, "edges"), "mode"),
        (lambda index: index.radius_neighbors([[0]], np.nan), "radius"),
        (lambda index: index.radius_neighbors([[0]], [1, 2]), "radius"),
        (lambda index: index.radius_neighbors([[0]], 1, False, True), "return_distance"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(NearestNeighbors().fit([[0], [1], [2]]))


@pytest.mark.parametrize(
    ("weights", "message"),
    [(np.zeros_like, "zero weights"), (np.ravel, "shape"), (lambda d: d * np.nan, "NaN")],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(2, weights=weights).fit([[0], [1]], [0, 1]).predict([[3]])


def test_edited_classes_raise():
    model = KNeighborsClassifier(2).fit([[0], [1]], [0, 1])
    model.classes_ = model.classes_[:1]
    with pytest.raises(ValueError, match="do not match"):
        model.predict([[3]])


def test_a_distributed_fit_is_refused():
    with shipping(), pytest.raises(TypeError, match="all rows in memory"):
        NearestNeighbors().fit(np.eye(9))
