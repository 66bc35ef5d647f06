import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from fastml._solvers.low_rank import LowRankGaussian
from tests.support.layouts import LAYOUTS

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (9, 4, 0), (33, 5, 5), (70, 19, 7)])
def test_matches_the_full_gaussian(rng, layout, n, d, k):
    X, mean, loadings = rng.normal(size=(n, d)), rng.normal(size=d), rng.normal(size=(k, d))
    noise = rng.uniform(0.1, 2, d)
    gaussian = LowRankGaussian.from_loadings(mean, loadings, noise)
    covariance = loadings.T @ loadings + np.diag(noise)
    assert_allclose(gaussian.covariance(), covariance, atol=1e-12)
    assert_allclose(gaussian.precision(), np.linalg.inv(covariance), atol=1e-12)
    expected = multivariate_normal(mean, covariance).logpdf(X)
    assert_allclose(gaussian.log_density(LAYOUTS[layout](X)), expected)


def test_a_dominant_axis_does_not_swamp_the_rest():
    gaussian = LowRankGaussian(np.zeros(2), np.ones(2), np.eye(1, 2), np.array([1e24]), 1.0)
    on_axis, off_axis = gaussian.log_density(np.array([[1e12, 0], [1e12, 2]]))
    assert on_axis - off_axis == pytest.approx(2)
