import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastml._data.ingest import plain_rows, regression_rows
from fastml._ext.householder import triangle
from fastml._solvers.qr import qr_factor
from tests.support.layouts import LAYOUTS
from tests.support.shipping import shipping

pytestmark = pytest.mark.kernel


def scatter(Z, weight):
    centred = Z - np.average(Z, axis=0, weights=weight)
    return (centred.T * weight) @ centred


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "d"), [(1, 1), (5, 9), (63, 3), (65, 47), (130, 97), (9000, 7)])
def test_factor_reproduces_the_weighted_scatter(rng, layout, n, d):
    X, Y = rng.normal(3, 1, (n, d)).astype(np.float32), rng.normal(size=(n, 2))
    weight = np.r_[1.0, rng.integers(0, 4, n - 1)]
    factor = qr_factor(regression_rows(None, LAYOUTS[layout](X), Y, weight, multi_output=True))
    Z = np.c_[X, Y]
    assert factor.weight == weight.sum()
    assert_allclose(factor.mean, np.average(Z, axis=0, weights=weight), atol=1e-13)
    assert_allclose(factor.R.T @ factor.R, scatter(Z, weight), atol=1e-13 * n)
    about_zero = factor.uncentred()
    assert_allclose(about_zero.T @ about_zero, (Z.T * weight) @ Z, atol=1e-12 * n)


@pytest.mark.parametrize("d", [3, 40])
def test_merging_loses_nothing_to_an_offset_or_weightless_blocks(rng, d):
    Z, weight = rng.integers(0, 50, (30, d)) / 8, np.r_[0, rng.random(29)]
    Z[:, 1] = 0.7
    with shipping():
        factor = qr_factor(plain_rows(None, Z + 2.0**40, weight))
    assert_allclose(factor.R.T @ factor.R, scatter(Z, weight), atol=1e-12)
    assert not factor.R[:, 1].any()


def test_small_singular_values_survive(rng):
    values = np.logspace(0, -12, 5)
    U, V = (np.linalg.qr(rng.normal(size=(n, 5)))[0] for n in (500, 5))
    assert_allclose(np.linalg.svdvals(triangle(U * values @ V)), values, rtol=1e-3)


def test_columns_of_any_magnitude(rng):
    X, units = rng.normal(size=(200, 4)), np.array([1e-200, 1e200, 1, 1e-150])
    assert_allclose(triangle(X * units) / units, triangle(X), atol=1e-12)


def test_thread_count_changes_no_bit(rng):
    X = rng.normal(size=(20_000, 20))
    with threadpool_limits(1):
        serial = triangle(X)
    assert_array_equal(triangle(X), serial)


@pytest.mark.parametrize("shape", [(3, 8), (100, 3)])
@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_values_are_named(shape, row, bad):
    X = np.ones(shape)
    X[row, -1] = bad
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        qr_factor(plain_rows(None, X))
