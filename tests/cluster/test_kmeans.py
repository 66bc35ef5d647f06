import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from fastml import KMeans, MiniBatchKMeans, kmeans_plusplus
from tests.cluster.oracles import DISTORTIONS, assert_nearest, blobs, lloyd
from tests.support.layouts import LAYOUTS
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

pytestmark = pytest.mark.filterwarnings("ignore:.*did not converge")


@estimator_checks(
    [KMeans(n_init=2), KMeans(3, metric="cosine"), MiniBatchKMeans(3, batch_size=10, n_init=2)],
    random_order=lambda estimator: True,
)
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d", "k"), [(500, 1, 3), (3000, 5, 12), (900, 130, 50)])
def test_follows_lloyd(rng, dtype, n, d, k):
    X, weight = blobs(rng, n, d, k, spread=0.4).astype(dtype), rng.uniform(0.1, 2, n)
    model = KMeans(k, init=X[:k], max_iter=8, tol=0).fit(X, sample_weight=weight)
    centers, losses = lloyd(X, X[:k], model.n_iter_, weight)
    assert model.cluster_centers_.dtype == dtype
    assert_allclose(model.cluster_centers_, centers.astype(dtype), atol=1e-12)
    assert_allclose(model.loss_curve_, losses, rtol=1e-9)
    assert_nearest(X, model.cluster_centers_, model.labels_)
    assert_array_equal(model.predict(X), model.labels_)
    assert model.score(X, sample_weight=weight) == -model.inertia_
    assert_allclose(weight @ model.transform(X).min(axis=1) ** 2, model.inertia_, rtol=1e-6)


@pytest.mark.parametrize("tol", [0, 1e-4, 1e-2])
@pytest.mark.parametrize("far_starts", [0, 1])
def test_agrees_with_scikit_learn(rng, tol, far_starts):
    X = blobs(rng, 2000, 4, 7)
    start = X[:7] + 100 * (np.arange(7) < far_starts)[:, None]
    ours = KMeans(7, init=start, tol=tol).fit(X)
    theirs = sklearn.cluster.KMeans(7, init=start, tol=tol).fit(X)
    assert ours.n_iter_ == theirs.n_iter_
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
    assert_allclose(ours.inertia_, theirs.inertia_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_storage_changes_nothing(rng, metric, layout):
    X = blobs(rng, 400, 12, 5) * (rng.random((400, 12)) < 0.5)
    expected = KMeans(5, random_state=0, metric=metric).fit(X)
    model = KMeans(5, random_state=0, metric=metric).fit(LAYOUTS[layout](X))
    assert_array_equal(model.labels_, expected.labels_)
    assert_allclose(model.transform(LAYOUTS[layout](X)), expected.transform(X))


@pytest.mark.parametrize("distortion", ["timestamps", "huge", "tiny"])
def test_shifts_and_scales_change_nothing(rng, distortion):
    X = blobs(rng, 500, 3, 6, spread=2)
    expected = KMeans(6, random_state=0).fit(X)
    model = KMeans(6, random_state=0).fit(DISTORTIONS[distortion](X))
    assert_array_equal(model.labels_, expected.labels_)
    assert model.n_iter_ == expected.n_iter_


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_sentinels_do_not_spoil_the_other_clusters(rng, init):
    X = np.r_[blobs(rng, 300, 2, 3, spread=9), [[1e30, 0], [-3e37, 1], [1e30, 0]]]
    model = KMeans(5, init=init, tol=0, random_state=0).fit(X)
    assert_allclose(model.cluster_centers_, lloyd(X, model.cluster_centers_, 1)[0])


@pytest.mark.parametrize(("scale", "message"), [(1e160, "overflow"), (1e-170, "underflow")])
@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
def test_squares_out_of_range(rng, estimator, scale, message):
    with pytest.raises(ValueError, match=message):
        estimator(3, tol=0).fit(scale * rng.normal(size=(50, 2)))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("start", ["k-means++", "coinciding"])
def test_weights_equal_repeats(rng, metric, start):
    X, counts = blobs(rng, 200, 3, 5), rng.integers(4, size=200)
    init = np.ones((5, 3)) if start == "coinciding" else start
    weighted = KMeans(5, init=init, random_state=0, metric=metric).fit(X, sample_weight=counts)
    repeated = KMeans(5, init=init, random_state=0, metric=metric).fit(X.repeat(counts, axis=0))
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_)
    assert_allclose(weighted.loss_curve_, repeated.loss_curve_)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_empty_clusters_are_reseeded(store):
    X = np.repeat([[-2.0], [-1], [0], [1], [2]], 4, axis=0)  # pairs of rows are equally far
    model = KMeans(5, init=[[0], [50], [60], [70], [80]]).fit(store(X))
    assert sorted(model.cluster_centers_.ravel()) == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("n_distinct", [1, 3])
def test_more_clusters_than_distinct_rows(rng, init, n_distinct):
    X = rng.normal(size=(n_distinct, 2)).repeat(7, axis=0)
    with pytest.warns(ConvergenceWarning, match=rf"distinct clusters \({n_distinct}\)"):
        model = KMeans(5, init=init, tol=0, random_state=0).fit(X)
    assert model.inertia_ < 1e-28
    assert model.n_iter_ < 6


def test_more_starts_keep_the_best(rng):
    X = blobs(rng, 300, 4, 20, spread=4)
    starts = [X[rng.choice(300, 20, replace=False)] for _ in range(10)]
    alone = [KMeans(20, init=start).fit(X) for start in starts]
    best = min(alone, key=lambda model: model.inertia_)
    assert best not in (alone[0], alone[-1])
    model = KMeans(20, init=lambda X, k, random_state: starts.pop()).fit(X)
    assert not starts
    assert_array_equal(model.cluster_centers_, best.cluster_centers_)
    assert_array_equal(model.labels_, best.labels_)
    assert_array_equal(model.loss_curve_, best.loss_curve_)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_each_start_is_different(rng, init):
    X = rng.normal(size=(300, 4))
    once, often = (
        [KMeans(20, init=init, n_init=n, random_state=seed).fit(X).inertia_ for seed in range(8)]
        for n in (1, 5)
    )
    assert np.all(np.less_equal(often, once))
    assert np.any(np.less(often, once))


def test_callable_and_given_starts(rng):
    X = blobs(rng, 100, 2, 3)
    called = KMeans(3, init=lambda X, k, random_state: X[:k], n_init=2).fit(X)
    with pytest.warns(RuntimeWarning, match="only once"):
        given = KMeans(3, init=X[:3], n_init=2).fit(X)
    assert_array_equal(called.cluster_centers_, given.cluster_centers_)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_clusters": 11}, "n_samples=10"),
        ({"init": np.ones((3, 2))}, "number of clusters"),
        ({"init": np.ones((2, 3))}, "number of features"),
        ({"init": [[0, 1], [np.nan, 1]]}, "init contains NaN"),
        ({"init": np.zeros((2, 2)), "metric": "cosine"}, "all zeros"),
        ({"metric": "manhattan"}, "'metric' parameter"),
    ],
)
def test_bad_parameters(rng, params, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**{"n_clusters": 2} | params).fit(rng.normal(size=(10, 2)))


def test_warns_when_it_runs_out_of_iterations(rng):
    with pytest.warns(ConvergenceWarning, match="did not converge in 2"):
        KMeans(9, max_iter=2, random_state=0).fit(rng.normal(size=(500, 3)))


def test_cosine_sees_only_directions(rng):
    X = blobs(rng, 300, 8, 4)
    unit = X / np.linalg.norm(X, axis=1, keepdims=True)
    model = KMeans(4, metric="cosine", tol=0, random_state=0)
    model.fit(X * 10 ** rng.uniform(-150, 150, (300, 1)))
    distances = 1 - unit @ model.cluster_centers_.T
    sums = np.array([unit[model.labels_ == j].sum(axis=0) for j in range(4)])
    assert_allclose(model.cluster_centers_, sums / np.linalg.norm(sums, axis=1, keepdims=True))
    assert_array_equal(model.predict(X), distances.argmin(axis=1))
    assert_allclose(model.transform(X), distances)
    assert_allclose(
        [model.inertia_, model.loss_curve_[-1], -model.score(X)], distances.min(1).sum()
    )


def test_cosine_of_a_zero_row_is_zero(rng):
    X = blobs(rng, 50, 3, 2)
    without = KMeans(2, metric="cosine", random_state=0).fit(X)
    model = KMeans(2, metric="cosine", random_state=0).fit(np.r_[X, np.zeros((3, 3))])
    assert_allclose(model.cluster_centers_, without.cluster_centers_)
    assert_allclose(model.inertia_, without.inertia_ + 3)
    assert model.transform(np.zeros((1, 3))).tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="all zeros"):
        model.fit(np.zeros((5, 3)))


def test_cosine_works_in_slices_when_a_copy_would_not_fit(rng):
    X = blobs(rng, 300, 4, 3)
    expected = KMeans(3, init=X[:3], metric="cosine").fit(X)
    with mock.patch.multiple("fastml._data.slices", COPY_SHARE=0, SLICE_VALUES=200):
        model = KMeans(3, init=X[:3], metric="cosine").fit(X)
    assert_array_equal(model.labels_, expected.labels_)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize(("d", "k"), [(4, 9), (100, 64)])
def test_threads_change_no_bit(rng, d, k):
    X, results = blobs(rng, 400_000 // d, d, k), []
    for n_threads in 1, 3:
        with threadpool_limits(n_threads):
            model = KMeans(k, max_iter=6, random_state=0).fit(X)
        results.append(
            (model.cluster_centers_.tobytes(), model.loss_curve_.tobytes(), model.inertia_)
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("start", ["random", "coinciding"])
def test_shipped_passes_give_the_same_fit(rng, store, metric, start):
    X, weight = store(blobs(rng, 300, 4, 5)), rng.integers(3, size=300)
    init = np.ones((5, 4)) if start == "coinciding" else start
    model = KMeans(5, init=init, n_init=1, random_state=0, metric=metric)
    labels = model.fit_predict(X, sample_weight=weight)
    centers, n_iter = model.cluster_centers_, model.n_iter_
    with shipping():
        model.fit(X, sample_weight=weight)
    assert_array_equal(model.labels_, labels)
    assert_allclose(model.cluster_centers_, centers, rtol=1e-12)
    assert model.n_iter_ == n_iter


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("seed", range(3))
def test_scalable_start_finds_small_separate_groups(rng, store, seed):
    groups = np.repeat(np.arange(12), [400] + [8] * 11)
    X = 100 * rng.normal(size=(12, 5))[groups] + rng.normal(size=(len(groups), 5))
    with shipping():
        model = KMeans(12, random_state=seed).fit(store(X))
    assert adjusted_rand_score(groups, model.labels_) == 1


def peak_bytes(model, X):
    tracemalloc.start()
    with threadpool_limits(2):
        model.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - model.labels_.nbytes


@pytest.mark.parametrize(("d", "k", "dtype"), [(4, 8, "f8"), (8, 300, "f4"), (64, 500, "f4")])
def test_memory_stays_within_a_copy_of_the_rows(rng, d, k, dtype):
    X = rng.normal(size=(1_500_000 // d, d)).astype(dtype)
    model = KMeans(k, max_iter=2, random_state=0)
    assert peak_bytes(model, X) < X.nbytes + 10 * 8 * k * d + 2**18


@pytest.mark.parametrize(("d", "k"), [(32, 8), (64, 100)])
def test_mapped_rows_take_little_memory_and_give_the_same_fit(rng, tmp_path, d, k):
    X = blobs(rng, 2_000_000 // d, d, k)
    np.save(tmp_path / "X.npy", X)
    model = KMeans(k, max_iter=4, random_state=0)
    expected = model.fit(X).cluster_centers_
    assert peak_bytes(model, np.load(tmp_path / "X.npy", mmap_mode="r")) < X.nbytes / 2
    assert_array_equal(model.cluster_centers_, expected)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_kmeans_plusplus(rng, store):
    X = (50 * np.eye(6)[np.arange(120) % 6] + rng.normal(size=(120, 6))).astype(np.float32)
    weight = np.arange(120) % 6 > 0
    centers, indices = kmeans_plusplus(store(X), 5, sample_weight=weight, random_state=0)
    assert sorted(indices % 6) == [1, 2, 3, 4, 5]
    assert_array_equal(centers, X[indices], strict=True)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_clusters": 5}, "n_samples=4"),
        ({"n_local_trials": 0}, "n_local_trials"),
        ({"x_squared_norms": [1]}, "x_squared_norms"),
        ({"X": [[1], [np.nan]]}, "NaN"),
        ({"X": [[1], [np.inf]], "n_clusters": 1}, "infinity"),
    ],
)
def test_kmeans_plusplus_refuses(params, message):
    with pytest.raises(ValueError, match=message):
        kmeans_plusplus(**{"X": np.eye(4), "n_clusters": 2} | params)
