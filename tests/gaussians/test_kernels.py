"""The density kernel and both steps of EM, against SciPy and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import multivariate_normal
from threadpoolctl import threadpool_limits

from fastml._ext.gaussians import evaluate
from fastml._ext.maximisation import Maximisation, Tally, covariance_floor, log_offsets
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


def weighted_sums(shares, gaps, full):
    """As `expect` lays them out, from shares (n, k) and gaps (n, k, d)."""
    terms = shares[..., None] * gaps
    products = np.einsum("nki,nkj->kij", terms, gaps)
    products = np.tril(products) if full else products.diagonal(0, 1, 2)[:, None]
    counts = shares.sum(axis=0)[:, None] * np.ones(gaps.shape[2])
    return np.hstack([counts[:, None], terms.sum(axis=0)[:, None], products])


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
    log_likelihood, sums = expect(X, weights, gaussians, centres, form == "full")
    assert_allclose(log_likelihood, weights @ logsumexp(table, 1), rtol=1e-11)
    assert_allclose(sums, weighted_sums(shares, gaps, form == "full"), atol=1e-9)
    unweighted = expect(X, None, gaussians, centres, form == "full")[0]
    assert_allclose(unweighted, logsumexp(table, 1).sum(), rtol=1e-11)


@pytest.mark.parametrize("size", [(7, 2, 1), (257, 4, 4), (150, 50, 5), (140, 9, 40)], ids=str)
@pytest.mark.parametrize("drift", [0, 0.2])
def test_soft_rows_are_set_aside(size, drift, rng):
    X, gaussians, table = problem("diag", *size, spread=8 / size[1] ** 0.5)
    weights, soft_weights = rng.integers(0, 4, len(X)) / 2, np.empty(len(X))
    moves = drift * (gaussians.offsets.max() - table + X.shape[1] / 2)
    is_own = table == table.max(axis=1, keepdims=True)
    lead = (table - moves)[is_own] - np.where(is_own, -np.inf, table + moves).max(axis=1)
    hard_weights = weights * (lead > np.log(1e20))
    got = expect(X, weights, gaussians, gaussians.means, False, soft_weights, drift)
    assert_array_equal(soft_weights, weights - hard_weights)
    for a, b in zip(got, expect(X, hard_weights, gaussians, gaussians.means, False)):
        assert_array_equal(a, b)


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


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("d", [1, 5])
def test_sums_settle_into_moments(full, d, rng):
    X, shares, centres = rng.normal(size=(30, d)), rng.random((30, 3)), rng.normal(size=(3, d))
    shares[:, 2] = 0
    tally, sums = Tally(centres, full), weighted_sums(shares, X[:, None] - centres, full)
    cancellation = tally.settle(sums)
    counts, means, remainders, scatters = tally.arrays
    assert_allclose(counts, shares.sum(axis=0))
    assert_allclose(means, [*(np.average(X, 0, share) for share in shares.T[:2]), centres[2]])
    assert_allclose(remainders, 0, atol=1e-15)
    about_means = weighted_sums(shares, X[:, None] - means, full)[:, 2:]
    assert_allclose(np.tril(scatters) if full else scatters, about_means)
    assert not full or (scatters == scatters.mT).all()
    before, after = (
        weighted_sums(shares, X[:, None] - at, False)[:2, 2] for at in (centres, means)
    )
    assert_allclose(cancellation, (before / after).max())


@pytest.mark.parametrize("d", [1, 2, 7, 8, 9, 33, 70])
def test_whiteners_invert_cholesky_factors_in_any_units(d, rng):
    roots = np.tril(rng.normal(size=(3, d, d)), -1) / d + np.eye(d)
    units = 10.0 ** rng.integers(-100, 100, d)
    scatters = roots @ roots.mT * units * units[:, None]
    kernel = Maximisation(np.ones(3), np.zeros((3, d)), scatters, np.zeros(d), 0, False, 0)
    assert kernel.step()
    assert_allclose(kernel.arrays[3] * units, np.linalg.inv(roots), atol=1e-12)
    scatters[2, -1, -1] = 0
    assert not kernel.step()


@pytest.mark.parametrize("form", FORMS)
def test_maximisation(form, rng):
    counts, centres, least = np.array([2.0, 0, 6]), rng.random((3, 4)), np.full(4, 0.5)
    roots = rng.normal(size=(1 if form == "tied" else 3, 4, 4))
    scatters = roots @ roots.mT
    floor = least + 0.1 * scatters.sum(axis=0).diagonal() / 8
    want = scatters / np.reshape(8 if form == "tied" else [2, 1, 6], (-1, 1, 1)) + np.diag(floor)
    if form in ("diag", "spherical"):
        scatters, want = (each.diagonal(0, 1, 2)[:, None].copy() for each in (scatters, want))
    if spherical := form == "spherical":
        want, floor = want.mean(axis=2, keepdims=True), floor.mean()
    kernel = Maximisation(counts, centres, scatters, least, 0.1, spherical, 1e-9)
    assert kernel.step()
    weights, means, covariances, whiteners, got_floor, offsets = kernel.arrays
    assert_allclose(weights, [0.25, 1e-15, 0.75])
    assert_array_equal(means, centres)
    assert_allclose(covariances, want)
    assert_allclose(got_floor, floor)
    assert_allclose(covariance_floor(scatters, 8, least, 0.1, spherical), floor)
    matrices = want if form in ("full", "tied") else want * np.eye(4)
    assert_allclose(offsets, np.log(weights) - np.linalg.slogdet(2 * np.pi * matrices)[1] / 2)
    assert_array_equal(offsets, log_offsets(weights, whiteners, 4))

    for moments in counts, centres, scatters:
        for change, moved in (1e-12, False), (1e-6, True):
            moments.flat[0] += change
            kernel.step()
            assert kernel.moved == moved


def test_offsets_of_scales_whose_product_overflows(rng):
    weights, scales = np.array([0.3, 0.7]), 10.0 ** rng.uniform(-100, 300, (2, 50))
    want = np.log(weights) + np.log(scales / np.sqrt(2 * np.pi)).sum(axis=1)
    assert_allclose(log_offsets(weights, scales[:, None], 50), want)
