import json
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastml import LinearRegression, Ridge, RidgeCV
from fastml._ext.residuals import exact_gradient
from tests.least_squares.oracles import noisy_plane, rational_ridge, svd_ridge
from tests.support.layouts import LAYOUTS
from tests.support.shipping import shipping

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{i}" for i in range(1, 6)]
SHAPES = {"tiny": (30, 4), "tall": (3000, 25), "square": (120, 120), "wide": (60, 400)}


def model_for(alpha, **params):
    return Ridge(alpha, **params) if alpha else LinearRegression(**params)


def nist(name):
    data = json.loads((Path(__file__).parents[1] / "data" / "nist" / f"{name}.json").read_text())
    X = np.hstack([np.array(data["x"], float) ** p for p in range(1, data["model"]["degree"] + 1)])
    return X, np.array(data["y"], float), data


def test_prices_by_age():
    model = LinearRegression().fit([[1], [2], [3], [4], [5]], [10, 20, 28, 42, 50])
    assert_allclose([*model.coef_, model.intercept_], [10.2, -0.6], rtol=1e-13)


@pytest.mark.kernel
@pytest.mark.parametrize("name", NIST)
def test_nist_certified_values(name):
    X, y, data = nist(name)
    table = LinearRegression(fit_intercept=data["model"]["intercept"]).fit(X, y).summary()
    rtol = 1e-7 if name == "Filip" else 1e-11
    assert_allclose(table.coef, np.array(data["certified_coefficients"], float), rtol)
    assert_allclose(table.std_err, np.array(data["certified_standard_errors"], float), rtol, 1e-14)
    deviation = table.statistics["Residual standard deviation"]
    assert_allclose(deviation, float(data["certified_residual_sd"]), rtol, 1e-14)
    assert_allclose(table.statistics["R-squared"], float(data["certified_r_squared"]), 1e-9)


@pytest.mark.parametrize("name", ["Filip", "Longley", "Wampler5", "Pontius"])
def test_nist_with_repeated_rows_and_in_blocks(name):
    X, y, _ = nist(name)
    coef, intercept = rational_ridge(X, y)
    with shipping():
        model = LinearRegression().fit(np.tile(X, (2000, 1)), np.tile(y, 2000))
    assert_allclose([*model.coef_, model.intercept_], [*coef, intercept], rtol=1e-9)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n", [1, 31, 33])
def test_gradient_has_twice_the_precision(rng, layout, n):
    X, Y, weight, coef = rng.random((n, 3)), rng.random((n, 2)), rng.random(n), rng.random((2, 4))
    high, low = exact_gradient(LAYOUTS[layout](X), Y, weight, np.zeros(5), np.ones(5), coef)
    exact = np.vectorize(Fraction)
    A = exact(np.c_[X, np.ones(n)])
    r = exact(Y) - A @ exact(coef).T
    error = exact(high[:, :4]) + exact(low[:, :4]) - (r.T * exact(weight)) @ A
    assert np.abs(error.astype(float)).max() < 1e-28
    assert_allclose(high[:, 4], weight @ r.astype(float) ** 2)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("alpha", [0, 2.5])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("dependent", [False, True])
def test_every_route_matches_the_svd(rng, shape, alpha, fit_intercept, dependent):
    X, Y = noisy_plane(rng, *SHAPES[shape], n_targets=2)
    if dependent:
        X[:, 0], X[:, 1] = 3 * X[:, 2] - X[:, 3], 0.7
        X[1] = X[0]
    weight = rng.integers(0, 4, len(X)).astype(float)
    coef, intercept = svd_ridge(X, Y, alpha, weight, fit_intercept)
    model = model_for(alpha, fit_intercept=fit_intercept).fit(X, Y, weight)
    with shipping():
        shipped = model_for(alpha, fit_intercept=fit_intercept, tol=0).fit(X, Y, weight)
    for fitted in (model, shipped):
        assert_allclose(fitted.coef_, coef, atol=1e-9)
        assert_allclose(fitted.intercept_, intercept, atol=1e-8)


@pytest.mark.parametrize("alpha", [0, 2.5])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("units", [[1e12], [1e3, 1e8, 1e8, 1e14]])
def test_wide_data_with_a_few_columns_in_large_units(rng, alpha, fit_intercept, units):
    X, Y = noisy_plane(rng, 60, 400, n_targets=2)
    sizes, weight = np.r_[units, np.ones(400 - len(units))], rng.uniform(0.5, 2, 60)
    X *= sizes
    model, careful = (model_for(alpha, fit_intercept=fit_intercept) for _ in range(2))
    model.fit(X, Y, weight), careful.partial_fit(X, Y, weight)
    with shipping():
        shipped = model_for(alpha, fit_intercept=fit_intercept).fit(X, Y, weight)
    assert (model.solver_, careful.solver_, shipped.solver_) == ("cholesky", "qr", "sparse_cg")
    assert_allclose(model.coef_ * sizes, careful.coef_ * sizes, atol=1e-10)
    assert_allclose(shipped.coef_ * sizes, careful.coef_ * sizes, atol=1e-3)
    if not alpha:
        assert model.rank_ == careful.rank_
        assert_allclose(model.singular_, careful.singular_[:60], atol=1e-14 * model.singular_[0])


@pytest.mark.parametrize("positive", [False, True])
def test_wide_rows_are_never_gathered(rng, monkeypatch, positive):
    X, y = noisy_plane(rng, 60, 400)
    expected = Ridge(positive=positive).fit(X, y).coef_
    monkeypatch.delattr("fastml._solvers.least_squares.problem.qr_factor")
    with shipping():
        assert_allclose(Ridge(positive=positive).fit(X, y).coef_, expected, atol=1e-5)
        with pytest.raises(TypeError, match="Ridge at a few alphas"):
            RidgeCV().fit(X, y)


@pytest.mark.parametrize("shape", SHAPES)
def test_rank_and_singular_values(rng, shape):
    X, y = noisy_plane(rng, *SHAPES[shape])
    model, centred = LinearRegression().fit(X, y), X - X.mean(axis=0)
    assert model.rank_ == min(len(X) - 1, X.shape[1])
    assert_allclose(model.singular_, np.linalg.svdvals(centred), atol=1e-9)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_storage_does_not_matter(rng, layout, dtype, shape):
    X, y = noisy_plane(rng, *SHAPES[shape])
    X = X.astype(dtype)
    model = Ridge().fit(LAYOUTS[layout](X), y)
    assert model.coef_.dtype == dtype
    assert_allclose(model.coef_, svd_ridge(X, y, 1)[0], atol=1e4 * np.finfo(dtype).eps)


@given(
    st.lists(st.integers(-170, 170), min_size=4, max_size=4), st.integers(-100, 100), st.booleans()
)
def test_units_only_scale_the_coefficients(exponents, y_exponent, tall):
    X, y = noisy_plane(np.random.default_rng(0), 50_000 if tall else 20, 4)
    units, y_unit = 10.0 ** np.array(exponents), 10.0**y_exponent
    plain, model = LinearRegression().fit(X, y), LinearRegression().fit(X * units, y * y_unit)
    assert model.rank_ == 4
    assert_allclose(model.coef_ * units / y_unit, plain.coef_, rtol=1e-10)
    assert_allclose(model.summary().statistic, plain.summary().statistic, rtol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_offsets_change_no_slope(rng, shape, alpha, store):
    X, y = (np.round(part * 64) / 64 for part in noisy_plane(rng, *SHAPES[shape]))
    offsets = 2.0**36 * (np.arange(X.shape[1]) < 2)
    model = model_for(alpha).fit(store(X + offsets), y + 2.0**36)
    assert_allclose(model.coef_, svd_ridge(X, y, alpha)[0], atol=1e-8)


@pytest.mark.parametrize("n", [40, 40_000])
@pytest.mark.parametrize("unit", [1e-100, 1e-20, 1, 1e20, 1e100])
def test_dependent_columns_share_weight_whatever_the_others_units(rng, n, unit):
    a, b, c = rng.random((3, n))
    X = np.c_[a * unit, b, b + 7, c / unit, 2 * c / unit, np.full(n, 0.1)]
    model = LinearRegression().fit(X, a + 4 * b + 5 * c)
    assert model.rank_ == 3
    assert_allclose(model.coef_, [1 / unit, 2, 2, unit, 2 * unit, 0], rtol=1e-10)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 100), (np.float64, 1.7e9)])
@pytest.mark.parametrize("n", [50, 100_000])
def test_the_inputs_rounding_is_not_taken_for_signal(rng, dtype, offset, n):
    a, b = rng.random((2, n))
    model = LinearRegression().fit(np.c_[a, b, b + offset].astype(dtype), a + 4 * b + rng.random(n))
    assert model.rank_ == 2
    assert_allclose(model.coef_[1], model.coef_[2], rtol=1e-3)


def test_a_duplicate_does_not_spoil_an_ill_conditioned_fit():
    X, y, _ = nist("Filip")
    coef = LinearRegression().fit(np.c_[X, X[:, 4]], y).coef_
    assert_allclose(coef[4], coef[-1], rtol=1e-5)
    assert_allclose(coef[:-1] + coef[-1] * (np.arange(10) == 4), rational_ridge(X, y)[0], 1e-6)


@pytest.mark.parametrize("spread", [1e-2, 1e-4, 1e-5, 1e-9])
@pytest.mark.parametrize("alpha", [0, 1e-9])
def test_nearly_dependent_columns_keep_their_digits(rng, spread, alpha):
    X, y = noisy_plane(rng, 40, 3)
    X[:, 0] = X[:, 1] + spread * X[:, 0]
    weight = rng.random(40)
    model = model_for(alpha).fit(
        np.tile(X, (2048, 1)), np.tile(y, 2048), np.tile(weight / 2048, 2048)
    )
    assert_allclose(model.coef_, rational_ridge(X, y, alpha, weight)[0], rtol=1e-9)


@pytest.mark.parametrize("unit", [1e4, 1e9, 1e100])
def test_wide_ridge_with_one_column_in_large_units(rng, unit):
    X, y = noisy_plane(rng, 60, 400)
    model = Ridge().fit(X * np.r_[unit, np.ones(399)], y)
    design = np.vstack([X - X.mean(axis=0), np.diag(np.r_[1 / unit, np.ones(399)])])
    expected = np.linalg.lstsq(design, np.r_[y - y.mean(), np.zeros(400)])[0]
    assert_allclose(model.coef_ * np.r_[unit, np.ones(399)], expected, atol=1e-9)


@pytest.mark.parametrize("difference", [0, 1e-30])
def test_wide_rows_that_differ_only_in_a_tiny_column_are_distinct(rng, difference):
    X, y = noisy_plane(rng, 60, 400)
    X[:, 0], X[1] = 0, np.r_[difference, X[0, 1:]]
    model = LinearRegression().fit(X, y)
    assert model.rank_ == (59 if difference else 58)
    assert_allclose(model.predict(X[:2]), y[:2] if difference else y[:2].mean())


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_float32_products_are_refined_to_float64(rng, spread):
    X, y = noisy_plane(rng, 900, 410)
    X[:, 0] = X[:, 1] + spread * X[:, 0]
    residual = y - (model := Ridge(1e-3).fit(X, y)).predict(X)
    assert_allclose(X.T @ residual, 1e-3 * model.coef_, atol=1e-9)


@pytest.mark.parametrize("flaw", ["none", "heavy", "twin rows", "tiny"])
def test_float32_products_of_rows_are_refined_to_float64(rng, flaw):
    X, y = noisy_plane(rng, 400, 700)
    if flaw == "heavy":
        X[:, 0] *= 300
    elif flaw == "twin rows":
        X[1] = X[0] + 1e-3 * X[2, ::-1]
    unit = 1e-30 if flaw == "tiny" else 1
    coef = svd_ridge(X, y, 1e-3)[0]
    found = Ridge(1e-3 * unit**2).fit(X * unit, y).coef_ * unit
    assert_allclose(found, coef, rtol=0, atol=1e-10 * abs(coef).max())


@pytest.mark.parametrize("shape", SHAPES)
def test_one_alpha_for_each_target(rng, shape):
    X, Y = noisy_plane(rng, *SHAPES[shape], n_targets=4)
    alphas = [3.0, 0.0, 3.0, 0.5]
    expected = [svd_ridge(X, y, alpha)[0] for y, alpha in zip(Y.T, alphas)]
    assert_allclose(Ridge(alphas).fit(X, Y).coef_, expected, atol=1e-8)
    assert_allclose(Ridge(alphas).partial_fit(X, Y).coef_, expected, atol=1e-8)


@pytest.mark.parametrize(("n", "d", "k"), [(10, 3, 20), (4, 3, 2), (10, 3, 600), (5, 8, 600)])
@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_more_columns_of_y_than_rows_to_spare(rng, n, d, k, dependent, method):
    X, Y = noisy_plane(rng, n, d, n_targets=k)
    if dependent:
        X[:, 0] = X[:, 1]
        X[0] = X[1]
    assert_allclose(getattr(Ridge(0), method)(X, Y).coef_, svd_ridge(X, Y)[0], atol=1e-9)
    mixed = getattr(Ridge(np.arange(k) > 0), method)(X, Y).coef_
    assert_allclose(mixed[0], svd_ridge(X, Y[:, 0])[0], atol=1e-9)
    assert_allclose(mixed[1:], svd_ridge(X, Y[:, 1:], 1)[0], atol=1e-9)


@pytest.mark.parametrize("alpha", [0, 2.0])
@pytest.mark.parametrize("flaw", ["none", "correlated", "duplicate", "constant", "units", "wide"])
def test_many_non_negative_coefficients_are_optimal(rng, alpha, flaw):
    X, Y = noisy_plane(rng, 120 if flaw == "wide" else 400, 150, n_targets=2)
    if flaw == "correlated":
        X = X.cumsum(axis=1)
    elif flaw in ("duplicate", "constant"):
        X[:, :10] = X[:, 10:20] if flaw == "duplicate" else 3
    elif flaw == "units":
        X *= np.logspace(-6, 6, 150)
    assert_non_negative_optimum(X, Y, alpha)


@pytest.mark.parametrize("alpha", [0, 0.5])
@pytest.mark.parametrize("shape", [(25, 60), (40, 110)])
def test_non_negative_fits_of_mostly_zeros_are_optimal(rng, alpha, shape):
    for _ in range(20):
        X = rng.normal(size=shape) * (rng.random(shape) < 0.03)
        assert_non_negative_optimum(X, rng.normal(size=(len(X), 5)), alpha)


def assert_non_negative_optimum(X, Y, alpha):
    model = model_for(alpha, positive=True).fit(X, Y)
    descent = (Y - model.predict(X)).T @ (X - X.mean(axis=0)) - alpha * model.coef_
    allowed = 1e-9 * np.linalg.norm(Y) * np.hypot(np.linalg.norm(X, axis=0), alpha)
    assert model.coef_.min() == 0
    assert (np.where(model.coef_ > 0, abs(descent), descent) <= allowed).all()


@pytest.mark.parametrize("alpha", [0, 2.0])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_small_wide_fit_is_the_start_of_a_stream(rng, alpha, fit_intercept):
    X, y = noisy_plane(rng, 60, 130)
    X[1] = X[0]  # which leaves residuals
    fitted = model_for(alpha, fit_intercept=fit_intercept).fit(X[:50], y[:50])
    streamed = model_for(alpha, fit_intercept=fit_intercept).partial_fit(X[:50], y[:50])
    assert fitted.solver_ == "cholesky"
    if not alpha:
        assert_allclose(fitted.singular_, streamed.singular_)
        assert fitted.summary().statistics == pytest.approx(streamed.summary().statistics)
    for model in fitted, streamed:
        model.partial_fit(X[50:], y[50:])
    assert_allclose(fitted.coef_, streamed.coef_)


def test_more_targets_than_one_batch(rng):
    X, Y = noisy_plane(rng, 200, 3, n_targets=300)
    model = LinearRegression().fit(X, Y)
    assert_allclose(model.coef_, svd_ridge(X, Y)[0], atol=1e-12)
    assert_allclose(model.singular_, np.linalg.svdvals(X - X.mean(axis=0)))


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("X", [[[1.0, 2.0]], [[1.0, 2.0]] * 3, np.zeros((200_000, 2))])
def test_without_variation_the_mean_is_predicted(alpha, X):
    y = np.arange(len(X)) + 5.0
    model = model_for(alpha).fit(X, y)
    assert_array_equal(model.coef_, 0)
    assert_allclose(model.intercept_, y.mean())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_values_are_named_on_every_route(rng, shape, bad):
    X, y = noisy_plane(rng, *SHAPES[shape])
    X[-1, -1] = bad
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        Ridge().fit(X, y)


@pytest.mark.parametrize("duplicate", [False, True])
def test_tall_fit_is_frugal_and_the_same_on_any_threads(rng, duplicate):
    X, y = noisy_plane(rng, 100_000, 20)
    X[:, 0] = X[:, int(duplicate)]
    with threadpool_limits(1):
        serial = LinearRegression().fit(X, y)
    tracemalloc.start()
    model = LinearRegression().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert_array_equal(model.coef_, serial.coef_)
