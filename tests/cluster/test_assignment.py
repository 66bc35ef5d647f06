"""Every route gives the labels of direct float64 distances, however the centres move."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from fastml._ext.assignment import nearest_directly
from fastml._ext.hamerly import Hamerly
from fastml._ext.yinyang import Yinyang
from tests.cluster.oracles import DISTORTIONS, assert_nearest, blobs, squared_distances
from tests.support.layouts import LAYOUTS

pytestmark = pytest.mark.kernel


def shuffled(k):
    return np.random.default_rng(k).permutation(k).tolist()


ROUTES = {
    "unbounded": lambda X, k: Hamerly(X, k, bounded=False),
    "one bound": Hamerly,
    "kept panels": lambda X, k: Hamerly(X, k, max_bytes=2**30),
    "some kept panels": lambda X, k: Hamerly(X, k, max_bytes=len(X) * (8 + 2 * X.shape[1])),
    "sparse": lambda X, k: Hamerly(sp.csr_array(X), k),
    "small groups": lambda X, k: Yinyang(X, shuffled(k), k, 2**30),
    "large groups": lambda X, k: Yinyang(X, shuffled(k), 3, 0),
    "one group": lambda X, k: Yinyang(X, shuffled(k), 1, len(X) * (24 + X.shape[1])),
}


def follow(assignment, X, k, rng):
    """Move the centres by large steps and small, so that bounds both fail and hold."""
    centers = X[np.arange(k) % len(X)].astype(float)
    for step in 0.5, 0.01, 0.001, 0.05, 0, 0.002, 1:
        assignment.update(centers)
        assert_nearest(X, centers, assignment.labels)
        centers = centers + step * rng.random((k, 1)) * (X[rng.integers(len(X), size=k)] - centers)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("n", "d", "k"),
    [(1, 1, 1), (15, 2, 3), (17, 1, 5), (63, 7, 9), (129, 16, 17), (700, 34, 70), (3000, 3, 8)],
)
def test_sizes(rng, route, dtype, n, d, k):
    X = blobs(rng, n, d, k).astype(dtype)
    follow(ROUTES[route](X, k), X, k, rng)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_awkward_values(rng, route, distortion):
    X = DISTORTIONS[distortion](blobs(rng, 400, 6, 20))
    follow(ROUTES[route](X, 20), X, 20, rng)


@pytest.mark.parametrize("route", ROUTES)
def test_float32_rows_whose_squares_overflow(rng, route):
    X = blobs(rng, 200, 6, 20).astype(np.float32)
    X[100:110] *= 1e36
    follow(ROUTES[route](X, 20), X, 20, rng)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(rng, layout):
    X = (blobs(rng, 600, 10, 20, spread=3) * (rng.random((600, 10)) < 0.7)).astype(np.float32)
    stored = LAYOUTS[layout](X)
    follow(Hamerly(stored, 20), X, 20, rng)
    assert_nearest(X, X[:20], nearest_directly(stored, X[:20]))
    if layout != "CSR":
        follow(Yinyang(stored, shuffled(20), 4, 0), X, 20, rng)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("d", [2, 3, 4, 128, 129, 700])
@pytest.mark.parametrize("max_bytes", [0, 10**7])
def test_very_short_rows_and_rows_of_several_runs(rng, layout, d, max_bytes):
    X = blobs(rng, 150, d, 11, spread=0.3)
    follow(Hamerly(LAYOUTS[layout](X), 11, True, max_bytes), X, 11, rng)


@pytest.mark.parametrize(("n", "d", "density"), [(40, 3000, 0.01), (70, 900, 0.5)])
def test_long_sparse_rows(rng, n, d, density):
    X = blobs(rng, n, d, 21) * (rng.random((n, d)) < density)
    follow(Hamerly(sp.csr_array(X), 21), X, 21, rng)


@pytest.mark.parametrize("route", ROUTES)
@given(seed=st.integers(0, 2**32), d=st.integers(1, 5), k=st.integers(1, 40))
def test_ties_go_to_the_first_centre(route, seed, d, k):
    rng = np.random.default_rng(seed)
    X = rng.integers(-3, 4, (90, d)).astype(float)
    assignment, centers = ROUTES[route](X, k), rng.integers(-3, 4, (k, d)).astype(float)
    for _ in range(3):
        assignment.update(centers)
        assert (assignment.labels == squared_distances(X, centers).argmin(axis=1)).all()
        centers = centers + (rng.random((k, d)) < 0.1) / 2


@pytest.mark.parametrize("route", ROUTES)
def test_gaps_too_fine_for_float32(rng, route):
    centers = rng.normal(size=(2, 40))
    sides = rng.integers(2, size=300)
    X = centers.mean(axis=0) + 1e-11 * (2 * sides - 1)[:, None] * (centers[1] - centers[0])
    assignment = ROUTES[route](X, 2)
    assignment.update(centers)
    assert (assignment.labels == sides).all()


@pytest.mark.parametrize("route", ROUTES)
def test_centres_that_leap_to_another_scale(rng, route):
    X = blobs(rng, 200, 4, 5)
    assignment = ROUTES[route](X, 5)
    for centers in X[:5] * 1e9, X[:5], X[:5] + 1e6, X[:5] * 1e-9, np.zeros((5, 4)), X[:5]:
        assignment.update(centers)
        assert_nearest(X, centers, assignment.labels)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("bad", "message"), [(np.nan, "NaN"), (np.inf, "inf"), (1e200, "overflow")]
)
def test_values_without_a_distance(rng, route, bad, message):
    X = blobs(rng, 100, 4, 3)
    X[77, 2] = bad
    with pytest.raises(ValueError, match=message):
        ROUTES[route](X, 3).update(X[:3])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("d", [2, 31, 200])
def test_gaps_as_fine_as_the_rounding(rng, route, d):
    centers = rng.normal(size=(20, d))
    ends = centers[rng.integers(20, size=(2, 1500))]
    shares = 0.5 + rng.normal(size=(1500, 1)) * np.geomspace(1e-9, 1e-2, 1500)[:, None]
    X = ends[0] + shares * (ends[1] - ends[0])
    assignment = ROUTES[route](X, 20)
    for step in 1e-7, 1e-6, 1e-5, 1e-4, 1e-3:
        centers = centers + step * rng.normal(size=centers.shape)
        assignment.update(centers)
        assert_nearest(X, centers, assignment.labels)


def test_bad_arguments(rng):
    X = rng.normal(size=(20, 4))
    with pytest.raises(ValueError, match="shape"):
        Hamerly(X, 3).update(X[:3, :2])
    with pytest.raises(ValueError, match="cluster_centers_ contains NaN"):
        Hamerly(X, 3).update(np.full((3, 4), np.nan))
    with pytest.raises(ValueError, match="each label once"):
        Yinyang(X, [0, 0, 5], 2, 0)
