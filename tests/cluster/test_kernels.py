"""Distances, sums and seeds against their definitions."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fastml._ext.centers import all_distances, inertia, own_distances
from fastml._ext.cluster_sums import ClusterSums, absorb, recenter
from fastml._ext.directions import unit_rows
from fastml._ext.seeding import plus_plus
from tests.cluster.oracles import DISTORTIONS, blobs, squared_distances
from tests.support.layouts import LAYOUTS

pytestmark = pytest.mark.kernel
SHAPES = [(1, 1, 1), (3, 9, 2), (49, 8, 7), (130, 33, 9), (65, 100, 33), (75, 3, 2), (9, 20_000, 7)]


def random_labels(rng, n, k):
    return rng.integers(k, size=n).astype(np.int32)


def exact_sums(X, labels, k):
    return [[math.fsum(column[labels == j]) for column in X.T] for j in range(k)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_distances(rng, layout, dtype, n, d, k):
    X = (rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.6)).astype(dtype)
    centers, labels, weight = rng.normal(size=(k, d)), random_labels(rng, n, k), rng.random(n)
    stored, expected = LAYOUTS[layout](X), squared_distances(X, centers)
    own, found = expected[np.arange(n), labels], all_distances(stored, centers)
    assert found.dtype == dtype
    assert_allclose(found, np.sqrt(expected), rtol=1e-7 if dtype == np.float32 else 1e-12)
    assert_allclose(own_distances(stored, centers, labels), own, rtol=1e-12)
    assert_allclose(inertia(stored, centers, labels, weight), weight @ own, rtol=1e-12)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_distances_survive_cancellation(rng, store, distortion):
    X = DISTORTIONS[distortion](blobs(rng, 60, 5, 3))
    assert_allclose(all_distances(store(X), X[:6]) ** 2, squared_distances(X, X[:6]), rtol=1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "d", "k"), [*SHAPES, (20_000, 3, 4)])
def test_updated_sums_are_correctly_rounded(rng, layout, n, d, k):
    X = rng.normal(5, 1, (n, d)) * (rng.random((n, d)) < 0.6)
    weight, labels = rng.integers(3, size=n) * 0.3, random_labels(rng, n, k)
    tally = ClusterSums(LAYOUTS[layout](X), weight, k)
    for share in 0.5, 0.01, 0:
        centers = rng.normal(size=(k, d))
        sums, weights, loss = tally.update(centers, labels, n)
        assert_array_equal(sums, exact_sums(X * weight[:, None], labels, k))
        assert_array_equal(weights[:, None], exact_sums(weight[:, None], labels, k))
        assert_allclose(loss, weight @ ((X - centers[labels]) ** 2).sum(axis=1), rtol=1e-9)
        labels = np.where(rng.random(n) < share, random_labels(rng, n, k), labels)


def test_outliers_leave_no_trace_in_a_cluster(rng):
    X = rng.normal(size=(50, 2))
    X[:3] *= 1e100
    tally, labels = ClusterSums(X, None, 2), np.zeros(50, np.int32)
    tally.update(np.zeros((2, 2)), labels, 50)
    labels[:3] = 1, 1, 1
    sums = tally.update(np.array([[0, 0], X[:3].mean(axis=0)]), labels, 3)[0]
    assert_allclose(sums[0], X[3:].sum(axis=0))


def test_recenter():
    old, weights = np.array([[1.0, 0], [0, 1], [0, -1]]), np.array([2.0, 0, 2])
    sums = np.array([[6.0, 8], [0, 0], [0, 0]])
    means, directions = sums.copy(), sums.copy()
    assert recenter(means, weights, old, False) == 21
    assert_allclose(means, [[3, 4], [0, 1], [0, 0]])
    assert_allclose(recenter(directions, weights, old, True), 0.8)
    assert_allclose(directions, [[0.6, 0.8], [0, 1], [0, -1]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_absorb_keeps_running_means(rng, layout, n, d, k):
    X, weight = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.6), rng.random(n)
    centers, counts, labels = rng.normal(size=(k, d)), rng.random(k), random_labels(rng, n, k)
    members = weight * (labels == np.arange(k)[:, None])
    moved, totals, loss = absorb(LAYOUTS[layout](X), weight, labels, centers, counts)
    assert_allclose(loss, weight @ ((X - centers[labels]) ** 2).sum(axis=1))
    assert_allclose(totals, counts + members.sum(axis=1))
    assert_allclose(moved * totals[:, None], centers * counts[:, None] + members @ X)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("d", [1, 8, 19])
def test_unit_rows(rng, layout, d):
    X = rng.normal(size=(70, d))
    X[5] = 0
    unit, is_zero = unit_rows(LAYOUTS[layout](X * np.geomspace(1e-300, 1e300, 70)[:, None]))
    assert np.flatnonzero(is_zero).tolist() == [5]
    lengths = np.linalg.norm(X, axis=1, keepdims=True)
    assert_allclose(sp.csr_array(unit).toarray(), X / np.maximum(lengths, 1e-9), rtol=1e-14)


def split_mix(state):
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield ((z ^ z >> 31) >> 11) / 2**53


def greedy_seeds(X, weight, k, n_trials, seed):
    uniforms, distances = split_mix(seed), squared_distances(X, X)

    def draw(odds):
        return np.searchsorted(np.cumsum(odds), next(uniforms) * odds.sum(), side="right")

    chosen = [draw(weight)]
    while len(chosen) < k:
        closest = distances[chosen].min(axis=0)
        trials = [draw(weight * closest) for _ in range(n_trials)]
        chosen.append(min(trials, key=lambda row: weight @ np.minimum(closest, distances[row])))
    return chosen


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize(("n", "d", "n_trials"), [(63, 2, 1), (130, 67, 7), (200, 5, 12)])
def test_seeds(rng, layout, offset, n, d, n_trials):
    X, weight = blobs(rng, n, d, 6, spread=3), rng.integers(4, size=n).astype(float)
    X[:, 1:] *= rng.random((n, d - 1)) < 0.7
    X[:, 0] += offset
    for max_bytes in 0, X.nbytes // 3, 2**30:
        found = plus_plus(LAYOUTS[layout](X), weight, 6, n_trials, 3, max_bytes)
        assert found.tolist() == greedy_seeds(X, weight, 6, n_trials, 3)


@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_seeds_among_values_too_awkward_for_float32(rng, distortion):
    X = DISTORTIONS[distortion](blobs(rng, 150, 3, 6, spread=3))
    found = plus_plus(X, None, 9, 1, 5, 2**30)
    assert found.tolist() == greedy_seeds(X, np.ones(150), 9, 1, 5)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("leftover", [np.nan, -1e30])
def test_seeds_do_not_depend_on_what_memory_held(rng, store, leftover):
    X = blobs(rng, 60, 4, 3)
    expected = greedy_seeds(X, np.ones(60), 3, 7, 0)
    for _ in range(20):
        freed = [np.full(size, leftover) for size in rng.integers(1, 5000, 40)]
        del freed
        assert plus_plus(store(X), None, 3, 7, 0).tolist() == expected


def test_labels_out_of_range_are_refused(rng):
    X, labels = rng.normal(size=(4, 2)), np.array([0, 1, 2, -1], np.int32)
    with pytest.raises(ValueError, match="labels between"):
        inertia(X, X[:3], labels)
    with pytest.raises(ValueError, match="labels between"):
        ClusterSums(X, None, 3).update(X[:3], labels, 4)
