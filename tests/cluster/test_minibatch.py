import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from fastml import KMeans, MiniBatchKMeans
from tests.cluster.oracles import assert_nearest, blobs
from tests.support.shipping import shipping


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_comes_close_to_lloyd(rng, init, store):
    X = blobs(rng, 5000, 6, 8)
    model = MiniBatchKMeans(8, init=init, batch_size=256, random_state=0).fit(store(X))
    assert model.inertia_ < 1.1 * KMeans(8, init=model.cluster_centers_).fit(X).inertia_
    assert_nearest(X, model.cluster_centers_, model.labels_)
    assert len(model.loss_curve_) == model.n_steps_
    assert model.n_iter_ == np.ceil(model.n_steps_ * 256 / 5000)


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_stream_keeps_each_cluster_at_its_weighted_mean(rng, offset):
    groups, weight = np.arange(600) % 3, rng.uniform(0, 2, 600)
    X = 30 * np.eye(3)[groups] + rng.normal(size=(600, 3))
    model = MiniBatchKMeans(3, init=X[:3] + offset)
    for batch in np.array_split(np.arange(600), 7):
        model.partial_fit(X[batch] + offset, sample_weight=weight[batch])
    means = [np.average(X[groups == j], axis=0, weights=weight[groups == j]) for j in range(3)]
    assert_allclose(model.cluster_centers_ - offset, means, atol=1e-5)
    assert model.n_steps_ == 7
    assert_array_equal(model.labels_, groups[batch])


def test_rows_without_weight_are_never_drawn(rng):
    X = np.r_[blobs(rng, 500, 2, 3), np.full((4000, 2), 1e6)]
    model = MiniBatchKMeans(3, batch_size=64, random_state=0)
    model.fit(X, sample_weight=np.arange(4500) < 500)
    assert np.abs(model.cluster_centers_).max() < 10


@pytest.mark.parametrize(("ratio", "moves"), [(0, False), (0.01, True), (5, True)])
def test_starved_centres_are_moved(rng, ratio, moves):
    model = MiniBatchKMeans(2, init=[[0.0], [1e3]], reassignment_ratio=ratio, random_state=0)
    model.partial_fit(rng.normal(size=(50, 1)))
    assert (model.cluster_centers_.max() < 10) == moves


def test_stopping_rules(rng):
    X = blobs(rng, 1000, 2, 3)
    settings = {"batch_size": 100, "max_iter": 20, "random_state": 0, "max_no_improvement": None}
    assert MiniBatchKMeans(3, **settings).fit(X).n_steps_ == 200
    assert MiniBatchKMeans(3, **settings, tol=1e-3).fit(X).n_steps_ < 100
    with pytest.warns(ConvergenceWarning):
        MiniBatchKMeans(3, **settings, tol=1e-30).fit(X)


def test_without_labels(rng):
    X = blobs(rng, 3000, 2, 3)
    model = MiniBatchKMeans(3, random_state=0).fit(X).set_params(compute_labels=False)
    assert_array_equal(model.fit_predict(X), model.predict(X))
    assert not hasattr(model, "labels_")
    assert_allclose(model.inertia_, -model.score(X), rtol=0.1)
    X[-1, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.set_params(batch_size=2, max_no_improvement=0).fit(X)


def test_failed_step_leaves_the_stream_as_it_was(rng):
    X = blobs(rng, 100, 2, 3)
    steady, disturbed = (MiniBatchKMeans(3, random_state=0).partial_fit(X[:50]) for _ in range(2))
    with pytest.raises(ValueError, match="NaN"):
        disturbed.partial_fit(np.r_[X, [[np.nan, 0]]])
    assert_array_equal(
        steady.partial_fit(X[50:]).cluster_centers_, disturbed.partial_fit(X[50:]).cluster_centers_
    )


def test_small_init_size_is_raised(rng):
    with pytest.warns(RuntimeWarning, match="init_size=2"):
        model = MiniBatchKMeans(5, init_size=2, random_state=0).fit(blobs(rng, 200, 2, 5))
    assert len(set(model.labels_)) == 5


@pytest.mark.parametrize("weighted", [False, True])
def test_shipped_passes_give_the_same_fit(rng, weighted):
    X, weight = blobs(rng, 900, 3, 4), rng.integers(3, size=900) if weighted else None
    model = MiniBatchKMeans(4, batch_size=50, random_state=0)
    centers, labels = model.fit(X, sample_weight=weight).cluster_centers_, model.labels_
    with shipping():
        model.fit(X, sample_weight=weight)
    assert_array_equal(model.cluster_centers_, centers)
    assert_array_equal(model.labels_, labels)
