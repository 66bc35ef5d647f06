import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fastml._ext.factors import Climb
from fastml._ext.subspace import Subspace
from fastml._solvers.factors.likelihood import leading_subspace

pytestmark = pytest.mark.kernel
FLOOR = 1e-12


def unit_columns(rng, m, d, triangular=False):
    root = rng.normal(size=(m, d)) * rng.uniform(0.3, 1, (m, 1))
    root = np.triu(root) if triangular else root
    return root / np.linalg.norm(root, axis=0)


def best_loadings(root, noise, k):
    """The discrepancy and the loadings, by a singular value decomposition."""
    _, lengths, axes = np.linalg.svd(root / np.sqrt(noise), full_matrices=False)
    strengths = np.maximum(lengths[:k] ** 2, 1)
    fit = np.log(strengths).sum() + np.minimum(lengths[:k] ** 2, 1).sum()
    discrepancy = np.log(noise).sum() + fit + np.square(lengths[k:]).sum()
    return discrepancy, np.sqrt(strengths - 1)[:, None] * axes[:k] * np.sqrt(noise)


@given(
    m=st.sampled_from([1, 2, 7, 8, 9, 31, 33, 129]),
    extra=st.sampled_from([0, 1, 24, 70]),
    k=st.sampled_from([1, 2, 7, 9, 33]),
    n_tiny=st.integers(0, 3),
    triangular=st.booleans(),
    seed=st.integers(0, 99),
)
def test_the_loadings_are_the_best_for_the_noise(m, extra, k, n_tiny, triangular, seed):
    rng, k = np.random.default_rng(seed), min(k, m)
    root, noise = unit_columns(rng, m, m + extra, triangular), rng.uniform(0.1, 3, m + extra)
    noise[rng.permutation(len(noise))[: min(n_tiny, k - 1)]] = 1e-9
    climb = Climb(leading_subspace(root, k), FLOOR, 1e-20)
    climb.start(noise)
    discrepancy, loadings, same_noise = climb.estimate()
    want_discrepancy, want = best_loadings(root, noise, k)
    assert_allclose(same_noise, noise)
    assert_allclose(discrepancy, want_discrepancy, atol=1e-7)
    assert_allclose(loadings.T @ loadings, want.T @ want, atol=1e-5)


@pytest.mark.parametrize(("m", "d", "k"), [(6, 6, 2), (12, 12, 5), (20, 70, 3), (50, 50, 33)])
def test_a_climb_ends_where_no_noise_nearby_is_better(m, d, k, rng):
    root = unit_columns(rng, m, d)
    climb = Climb(leading_subspace(root, k), FLOOR, 1e-2)
    climb.start(np.full(d, 0.5))
    path = [climb.estimate()[0]]
    while climb.remaining > 1e-10 and climb.step():
        path.append(climb.estimate()[0])
    noise = climb.estimate()[2]
    assert np.all(np.diff(path) < 0)
    assert_allclose(path[-1], best_loadings(root, noise, k)[0], atol=1e-6)
    for change in rng.uniform(0.99, 1.01, (20, d)):
        assert best_loadings(root, np.maximum(noise * change, FLOOR), k)[0] > path[-1] - 1e-6


def test_residuals_are_what_the_eigenvectors_leave(rng):
    root, noise = unit_columns(rng, 12, 19), rng.uniform(0.1, 1, 19)
    climb = Climb(leading_subspace(root, 3), FLOOR, 1e-20)
    climb.start(noise)
    vectors = np.linalg.svd(root / np.sqrt(noise))[0][:, 3:]
    assert_allclose(climb.residuals(), np.square(vectors.T @ root).sum(axis=0), atol=1e-6)


def test_a_chase_ends_early_only_if_it_cannot_win(rng):
    root, start, margins = unit_columns(rng, 12, 12), np.full(12, 0.5), np.full(12, 0.05)

    def chase(goal, noise):
        climb = Climb(leading_subspace(root, 2), FLOOR, 1e-4)
        climb.start(start)
        return *climb.chase(goal, noise, margins, 1e-9, 1000), climb.n_steps, climb.estimate()[2]

    best, _, n_steps, noise = chase(np.inf, start)
    assert_allclose(best, best_loadings(root, noise, 2)[0], atol=1e-7)
    _, met, n_to_meet, _ = chase(best - 1e-6, noise)
    assert met
    assert 0 < n_to_meet < n_steps
    assert chase(best - 1e3, noise)[1:3] == (False, 0)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="vectors of length 3"):
        Subspace(np.eye(3), np.eye(4))
    with pytest.raises(ValueError, match="3 noise variances"):
        Climb(Subspace(np.eye(3), np.eye(1, 3)), FLOOR, 1).start(np.ones(4))
