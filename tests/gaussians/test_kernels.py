"""The density kernel and both steps of EM, against SciPy and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import multivariate_normal
from threadpoolctl import threadpool_limits

from fastml._ext.gaussians import evaluate
from fastml._ext.maximisation import log_offsets, weights_and_covariances, whiten_each
from fastml._ext.mixtures import expect
from fastml._solvers.gaussians import weighted_gaussians
from tests.support.layouts import LAYOUTS

pytestmark = pytest.mark.kernel

FORMS = ["full", "tied", "diag", "spherical"]
# Each side of the tile, strip, block and batch edges, and of the switch between layouts.
SIZES = [
    (1, 1, 1), (7, 2, 2), (33, 3, 3), (257, 4, 4), (100, 6, 5), (130, 7, 7), (65, 10, 2),
    (31, 11, 6), (600, 16, 3), (90, 21, 9), (45, 2, 19), (300, 33, 2), (70, 57, 4),
    (1100, 131, 2), (203, 16, 3), (150, 50, 5), (140, 9, 40), (99, 27, 3), (80, 40, 70),
]  # fmt: skip


def problem(form, n, d, k, spread=1):
    """Rows, Gaussians, and the table of log densities."""
    rng = np.random.default_rng(n)
    means, weights = rng.normal(0, spread, (k, d)), rng.dirichlet(np.ones(k))
    X = (means[rng.integers(k, size=n)] + rng.normal(size=(n, d))).astype(np.float32).astype(float)
    scales = rng.uniform(0.5, 2, (k, 1 if form == "spherical" else d))
    dense = scales[:, :, None] * np.eye(d)
    if form in ("full", "tied"):
        dense += np.tril(rng.normal(size=(k, d, d)), -1) / d
    if form == "tied":
        dense[:] = dense[0]
    whiteners = {"full": dense, "tied": dense[0], "diag": scales, "spherical": scales[:, 0]}[form]
    densities = [
        multivariate_normal(mean, np.linalg.inv(W.T @ W)).logpdf(X) for mean, W in zip(means, dense)
    ]
    table = np.reshape(densities, (k, n)).T + np.log(weights)
    return X, weighted_gaussians(form, weights, means, whiteners), table


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_link(form, size):
    X, gaussians, table = problem(form, *size)
    assert_allclose(evaluate(X, gaussians), table, rtol=1e-11)
    assert_array_equal(evaluate(X, gaussians, "argmax"), table.argmax(axis=1))
    assert_allclose(evaluate(X, gaussians, "softmax"), softmax(table, 1), atol=1e-11)
    assert_allclose(evaluate(X, gaussians, "log_softmax"), log_softmax(table, 1), atol=1e-10)
    assert_allclose(evaluate(X, gaussians, "log_sum_exp"), logsumexp(table, 1), rtol=1e-11)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("form", ["full", "diag"])
@pytest.mark.parametrize("spread", [0.2, 8])  # rows are shared by all components, or by few
def test_expectation(form, size, spread, rng):
    X, gaussians, table = problem(form, *size, spread)
    weights, centres = rng.integers(0, 4, len(X)) / 2, gaussians.means + 0.25
    shares, gaps = softmax(table, 1) * weights[:, None], X[:, None] - centres
    log_likelihood, counts, sums, products = expect(X, weights, gaussians, centres, form == "full")
    assert_allclose(log_likelihood, weights @ logsumexp(table, 1), rtol=1e-11)
    assert_allclose(counts, shares.sum(axis=0), atol=1e-9)
    assert_allclose(sums, np.einsum("nk,nki->ki", shares, gaps), atol=1e-9)
    pattern = "nki,nkj->kij" if form == "full" else "nki,nki->ki"
    error = products - np.einsum(pattern, shares[..., None] * gaps, gaps)
    assert_allclose(np.tril(error) if form == "full" else error, 0, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("d", [3, 13])
def test_storage_changes_no_bit(d, layout, dtype):
    X, gaussians, _ = problem("full", 150, d, 3)
    stored = LAYOUTS[layout](X.astype(dtype))
    assert_array_equal(evaluate(stored, gaussians), evaluate(X, gaussians))
    got, want = (expect(A, None, gaussians, gaussians.means, True) for A in (stored, X))
    for a, b in zip(got, want):
        assert_array_equal(a, b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["diag", "spherical"])
def test_long_rows_in_any_storage(form, layout, dtype):
    X, gaussians, table = problem(form, 150, 37, 3)
    stored = LAYOUTS[layout](X.astype(dtype))
    assert_allclose(evaluate(stored, gaussians), table, rtol=1e-11)
    got, want = (expect(A, None, gaussians, gaussians.means, False) for A in (stored, X))
    for a, b in zip(got, want):
        assert_allclose(a, b, atol=1e-11)


@pytest.mark.parametrize(("form", "d"), [("full", 3), ("full", 12), ("diag", 20)])
def test_threads_change_no_bit(form, d):
    X, gaussians, _ = problem(form, 20_000, d, 4)
    results = []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            results.append(expect(X, None, gaussians, gaussians.means, form == "full"))
    for a, b in zip(*results):
        assert_array_equal(a, b)


@pytest.mark.parametrize("form", FORMS)
def test_a_common_offset_costs_no_digits(form):
    X, gaussians, _ = problem(form, 50, 5, 3)
    X, means = np.round(X * 64) / 64, np.round(gaussians.means * 64) / 64
    near = evaluate(X, gaussians._replace(means=means))
    assert_array_equal(evaluate(X + 2.0**40, gaussians._replace(means=means + 2.0**40)), near)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("d", [3, 5, 19])
def test_bad_rows_are_refused(form, d):
    X, gaussians, _ = problem(form, 40, d, 3)
    X[37, 2] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        evaluate(X, gaussians)
    with pytest.raises(ValueError, match="NaN"):
        expect(X, None, gaussians, gaussians.means, False)
    X[37, 2] = 1e200
    with pytest.raises(ValueError, match="overflows"):
        evaluate(X, gaussians, "softmax")


@pytest.mark.parametrize("part", ["means", "whiteners", "offsets"])
@pytest.mark.parametrize("form", FORMS)
def test_wrong_shapes_are_refused(form, part):
    X, gaussians, _ = problem(form, 10, 5, 3)
    with pytest.raises(ValueError, match="shape"):
        evaluate(X, gaussians._replace(**{part: getattr(gaussians, part)[..., :-1]}))


@pytest.mark.parametrize("d", [1, 2, 7, 8, 9, 33, 70])
def test_whiteners_invert_cholesky_factors_in_any_units(d, rng):
    roots = np.tril(rng.normal(size=(3, d, d)), -1) / d + np.eye(d)
    units = 10.0 ** rng.integers(-100, 100, d)
    covariances = roots @ roots.mT * units * units[:, None]
    assert_allclose(whiten_each(covariances) * units, np.linalg.inv(roots), atol=1e-12)
    covariances[2, -1, -1] = 0
    assert whiten_each(covariances) is None


@pytest.mark.parametrize("shape", [(3, 4, 4), (3, 1, 4), (1, 4, 4)], ids=str)
def test_weights_and_covariances(shape, rng):
    counts, scatters, floor = np.array([2.0, 0, 6]), rng.random(shape), rng.random(4)
    weights, covariances = weights_and_covariances(counts, scatters, floor)
    divisors = np.reshape([2, 1, 6] if shape[0] == 3 else 8, (-1, 1, 1))
    assert_allclose(weights, [0.25, 1e-15, 0.75])
    assert_allclose(covariances, scatters / divisors + (np.diag(floor) if shape[1] > 1 else floor))


def test_offsets_of_scales_whose_product_overflows(rng):
    weights, scales = np.array([0.3, 0.7]), 10.0 ** rng.uniform(-100, 300, (2, 50))
    want = np.log(weights) + np.log(scales / np.sqrt(2 * np.pi)).sum(axis=1)
    assert_allclose(log_offsets(weights, scales, 50), want)
