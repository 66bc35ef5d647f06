"""Conjugate gradients, non-negative fits and gradient descent."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from fastml import LinearRegression, Ridge, RidgeCV
from fastml._ext.conjugate import advance
from tests.least_squares.oracles import noisy_plane, svd_ridge
from tests.support.shipping import shipping


@pytest.mark.parametrize(("n", "d"), [(900, 300), (300, 600)])
@pytest.mark.parametrize("alpha", [0, 0.5])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_conjugate_gradients_match_the_svd(rng, n, d, alpha, fit_intercept):
    X, Y = noisy_plane(rng, n, d, n_targets=3, density=0.04)
    X[:, 0], Y[:, 2], weight = 2.0, 7.0, rng.integers(0, 5, n).astype(float)
    with shipping():
        model = Ridge(alpha, fit_intercept=fit_intercept).fit(sp.csr_array(X), Y, weight)
    coef, intercept = svd_ridge(X, Y, alpha, weight, fit_intercept)
    assert model.solver_ == "sparse_cg"
    assert_allclose(model.coef_, coef, atol=1e-5)
    assert_allclose(model.intercept_, intercept, atol=1e-5)
    objective = model.objective(X, Y, sample_weight=weight)
    assert_allclose(model.loss_curve_[-1], objective, atol=1e-6)


@pytest.mark.kernel
@pytest.mark.parametrize("n", [1, 7, 16, 37])
def test_a_conjugate_gradient_step(rng, n):
    state, scales, diagonal = rng.normal(size=(3, n)), rng.uniform(1, 2, (2, n)), rng.random(n)
    x, residual, direction = state.copy()
    step = 3.0 / (direction @ ((diagonal + 0.5) * direction))
    residual -= step * (diagonal + 0.5) * direction
    energy, size = scales @ residual**2
    assert_allclose(
        advance(state, diagonal * direction, scales, 0.5, 3.0), [3 * step, energy, size]
    )
    turned = scales[0] * residual + energy / 3 * direction
    assert_allclose(state, [x + step * direction, residual, turned])


def test_preconditioning_keeps_the_minimum_norm(rng):
    levels = [np.eye(200)[(200 * rng.random(2000) ** 3).astype(int)] for _ in range(2)]
    X = np.c_[np.round(rng.normal(size=(2000, 2)) * 64) / 64, *levels]
    y = X @ rng.normal(size=402) + rng.normal(size=2000)
    units = np.r_[1e9, np.ones(401)]
    model = LinearRegression().fit(sp.csr_array(X * units + 2.0**40 * np.eye(402)[1]), y)
    assert model.solver_ == "sparse_cg"
    assert_allclose(model.coef_ * units, svd_ridge(X, y)[0], atol=1e-5)


@pytest.mark.parametrize("positive", [False, True])
def test_empty_columns_change_nothing(rng, positive):
    X, y = noisy_plane(rng, 900, 300, density=0.04)
    padded = sp.hstack([sp.csr_array((900, 5000)), sp.csr_array(X)], format="csr")
    model, dense = (Ridge(positive=positive).fit(A, y) for A in (padded, X))
    assert_allclose(model.coef_, np.r_[np.zeros(5000), dense.coef_], atol=1e-5)
    assert_allclose(model.intercept_, dense.intercept_, atol=1e-5)


@pytest.mark.parametrize("x_unit", [1e-150, 1e150])
@pytest.mark.parametrize("y_unit", [1e-150, 1e150])
def test_extreme_magnitudes(rng, x_unit, y_unit):
    X, y = noisy_plane(rng, 900, 300, density=0.04)
    model = LinearRegression().fit(sp.csr_array(X * x_unit), y * y_unit)
    assert_allclose(model.coef_ * x_unit / y_unit, svd_ridge(X, y)[0], atol=1e-5)


def test_running_out_of_iterations_warns(rng):
    X, y = noisy_plane(rng, 900, 300, density=0.04)
    with pytest.warns(ConvergenceWarning, match="2 iterations"):
        assert Ridge(max_iter=2).fit(sp.csr_array(X), y).n_iter_.tolist() == [2]


@pytest.mark.parametrize(("n", "d"), [(30, 5), (3000, 25), (40, 90), (40, 400), (900, 300)])
@pytest.mark.parametrize("alpha", [0, 2])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_non_negative_fit_meets_the_optimality_conditions(rng, n, d, alpha, store):
    X, Y = noisy_plane(rng, n, d, n_targets=2, density=min(1, 12 / d))
    weight, units = rng.random(n), np.r_[1e6, np.ones(d - 1)]
    model = Ridge(alpha, positive=True).fit(store(X * units), Y, weight)
    residual = (Y - model.predict(X * units)).T * weight
    descent = residual @ X - alpha * model.coef_ / units
    assert model.coef_.min() == 0
    assert_allclose(residual.sum(axis=1), 0, atol=1e-8)
    assert descent.max() < 1e-4
    assert_allclose(descent[model.coef_ > 0], 0, atol=1e-4)


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(3.0), Ridge([1.0, 30.0])])
@pytest.mark.parametrize("learning_rate", [None, 0.1])
def test_gradient_descent_reaches_the_direct_answer(rng, model, learning_rate):
    X, Y = noisy_plane(rng, 120, 3, n_targets=2)
    train, held_out = (X[:90], Y[:90]), {"X_val": X[90:], "y_val": Y[90:]}
    direct = model.set_params(solver="auto").fit(*train).coef_
    model.set_params(solver="gd", learning_rate=learning_rate).fit(*train, **held_out)
    assert_allclose(model.coef_, direct, atol=1e-4)
    assert len(model.loss_curve_) == len(model.validation_loss_curve_) == model.n_iter_[0]
    assert np.diff(model.loss_curve_).max() < 1e-9
    assert_allclose(model.loss_curve_[-1], model.objective(*train))
    squares = (model.predict(X[90:]) - Y[90:]) ** 2
    assert_allclose(model.validation_loss_curve_[-1], squares.sum(axis=1).mean() / 2)
    assert not hasattr(model.fit(*train), "validation_loss_curve_")


def test_a_diverging_rate_is_named(rng):
    with pytest.raises(ValueError, match="diverge"):
        LinearRegression(solver="gd", learning_rate=10).fit(*noisy_plane(rng, 50, 3))


@pytest.mark.parametrize(
    ("model", "alpha"), [(LinearRegression(), 0), (Ridge(2.0), 2), (RidgeCV([5.0]), 5)]
)
def test_objective_is_the_penalised_sum_of_squares(rng, model, alpha):
    X, y = noisy_plane(rng, 30, 3)
    coef = rng.normal(size=3)
    expected = ((y - X @ coef - 1) ** 2).sum() + alpha * coef @ coef
    assert_allclose(model.fit(X, y).objective(X, y, coef, 1), expected)
    assert model.objective(X, y) < model.objective(X, y, model.coef_ + 1e-4)


@pytest.mark.parametrize("alpha", [1e-12, 1e-6, 1e-4])
def test_a_faint_penalty_still_picks_the_least_coefficients(rng, alpha):
    X, y = noisy_plane(rng, 300, 700, density=0.04)
    X *= 10 ** rng.uniform(-1, 2, 700)
    with shipping():
        model = Ridge(alpha).fit(sp.csr_array(X), y)
    coef = svd_ridge(X, y, alpha)[0]
    assert model.solver_ == "sparse_cg"
    assert np.linalg.norm(model.coef_ - coef) < 1e-3 * np.linalg.norm(coef)
