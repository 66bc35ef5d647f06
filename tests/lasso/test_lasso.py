from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, ShuffleSplit

from fastml import ElasticNet, ElasticNetCV, Lasso, LassoCV, enet_path, lasso_path
from fastml._ext.active_set import ActiveSet
from tests.support.layouts import LAYOUTS
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

TALL, WIDE, BOTH = (120, 15), (40, 400), (900, 650)


def make(shape, seed=0, density=0.6):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=shape) + rng.normal(size=(shape[0], 1))) * (rng.random(shape) < density)
    return X, X[:, :5] @ rng.normal(size=min(5, shape[1])) + 0.3 * rng.normal(size=len(X)) + 2


def assert_optimal(model, X, y, weight=None, tolerance=1e-4):
    """The subgradient conditions, measured in each column's own units."""
    weight = np.ones(len(y)) / len(y) if weight is None else weight / weight.sum()
    coef, factor = model.coef_, 1 if model.penalty_factor is None else model.penalty_factor
    residual = y - X @ coef - model.intercept_
    if model.fit_intercept:
        assert abs(weight @ residual) <= tolerance * y.std()
        X = X - weight @ X
    l1, l2 = model.alpha * model.l1_ratio * factor, model.alpha * (1 - model.l1_ratio) * factor
    pull = X.T @ (weight * residual) - l2 * coef
    at_zero = np.maximum((pull if model.positive else abs(pull)) - l1, 0)
    violation = np.where(coef == 0, at_zero, abs(pull - l1 * np.sign(coef)))
    assert (violation <= tolerance * np.sqrt(weight @ X**2) * y.std() + 1e-300).all()
    assert not model.positive or coef.min() >= 0


@estimator_checks(
    [Lasso(), ElasticNet(tol=1e-10), LassoCV(alphas=5), ElasticNetCV(alphas=5, tol=1e-10)]
)
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [TALL, WIDE, BOTH])
@pytest.mark.parametrize("layout", ["C", "Fortran", "CSR"])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.3, 0.0])
@pytest.mark.parametrize(
    ("positive", "fit_intercept"), [(False, True), (True, True), (False, False)]
)
def test_fit_is_optimal(rng, shape, layout, l1_ratio, positive, fit_intercept):
    X, y = make(shape)
    weight = rng.integers(0, 4, len(y)).astype(float)
    factor = rng.uniform(0.5, 2, shape[1]) * (np.arange(shape[1]) > 1)
    model = ElasticNet(
        0.02,
        l1_ratio=l1_ratio,
        positive=positive,
        fit_intercept=fit_intercept,
        penalty_factor=factor,
        tol=1e-7,
    ).fit(LAYOUTS[layout](X), y, weight)
    assert_optimal(model, X, y, weight)
    assert model.objective(X, y, sample_weight=weight) == pytest.approx(model.loss_curve_[-1])


@given(
    n=st.integers(1, 40),
    d=st.sampled_from([1, 2, 7, 33, 300]),
    seed=st.integers(0, 99),
    alpha=st.sampled_from([0, 1e-6, 1e-2, 1]),
    sparse=st.booleans(),
)
def test_any_small_problem_is_solved(n, d, seed, alpha, sparse):
    X, y = make((n, d), seed)
    X[:, -1] = X[:, 0]
    model = Lasso(alpha).fit(sp.csr_array(X) if sparse else X, y)
    if n > 1:
        assert_optimal(model, X, y, tolerance=2e-3)
    else:
        assert_allclose(model.predict(X), y)


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("tol", [1.0, 1e-4])
def test_the_gap_bounds_the_distance_to_the_optimum(shape, tol):
    X, y = make(shape)
    model, best = (Lasso(0.01, tol=t).fit(X, y) for t in (tol, 1e-12))
    excess = model.objective(X, y) - best.objective(X, y)
    assert excess - 1e-12 <= model.dual_gap_ <= tol / 100 * model.objective(X, y)


@pytest.mark.parametrize("shape", [TALL, BOTH])
@pytest.mark.parametrize("layout", ["C", "CSR"])
def test_raw_columns_converge_and_offsets_change_nothing(rng, shape, layout):
    X, y = make(shape)
    X *= 10.0 ** rng.integers(-3, 8, shape[1])
    X[:, 0], X[:, 7] = rng.integers(0, 60, len(y)), 0.7
    y += X[:, 0]
    plain = Lasso(0.01).fit(X, y)
    assert_optimal(plain, X, y, tolerance=1e-3)
    X[:, 0] += 1.7e9
    shifted = Lasso(0.01).fit(LAYOUTS[layout](X), y)
    assert_allclose(shifted.coef_ * X.std(0), plain.coef_ * X.std(0), atol=1e-3)
    assert shifted.coef_[7] == 0


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_extreme_magnitudes(scale):
    X, y = make(TALL)
    assert_allclose(
        Lasso(0.1 * scale).fit(X * scale, y).coef_ * scale, Lasso(0.1).fit(X, y).coef_, atol=1e-6
    )


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("layout", ["C", "CSR"])
def test_passes_on_shipped_blocks_give_the_same_model(shape, layout):
    X, y = make(shape)
    with shipping():
        shipped = Lasso(0.05, tol=1e-8).fit(LAYOUTS[layout](X), y)
    assert_allclose(shipped.coef_, Lasso(0.05, tol=1e-8).fit(X, y).coef_, atol=1e-7)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_each_target_is_fitted_alone(shape):
    X, y = make(shape)
    Y = np.c_[y, X[:, 3] - y]
    model = Lasso(0.05).fit(X, Y)
    assert_allclose(model.predict(X).T, [Lasso(0.05).fit(X, y).predict(X) for y in Y.T], atol=1e-6)


def test_warm_start_resumes_and_running_out_warns():
    X, y = make(WIDE)
    with pytest.warns(ConvergenceWarning):
        model = Lasso(0.02, max_iter=1, warm_start=True).fit(X, y)
    model.set_params(max_iter=1000).fit(X, y)
    assert model.fit(X, y).n_iter_ == 1


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("free", [0, 2])
def test_path_starts_where_the_first_coefficient_enters(shape, free):
    X, y = make(shape)
    factor = 1.0 * (np.arange(shape[1]) >= free)
    alphas, coefs, _ = lasso_path(X, y, alphas=30, eps=0.1, penalty_factor=factor)
    assert_allclose(coefs[free:, 0], 0, atol=1e-9)
    assert coefs[free:, 1].any()
    last = Lasso(alphas[-1], fit_intercept=False, penalty_factor=factor).fit(X, y)
    assert_allclose(coefs[:, -1], last.coef_, atol=1e-4)


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize(
    "cv", [KFold(3), KFold(2, shuffle=True, random_state=0), ShuffleSplit(2, random_state=0)]
)
def test_cross_validation_matches_separate_fits(rng, shape, cv):
    X, y = make(shape)
    weight = rng.uniform(0.5, 2, len(y))
    model = ElasticNetCV(l1_ratio=[0.5, 1], alphas=3, eps=0.05, cv=cv, tol=1e-9).fit(X, y, weight)
    for i, ratio in enumerate([0.5, 1]):
        for a, alpha in enumerate(model.alphas_[i]):
            for fold, (train, test) in enumerate(cv.split(X)):
                single = ElasticNet(alpha, l1_ratio=ratio, tol=1e-9)
                errors = single.fit(X[train], y[train], weight[train]).predict(X[test]) - y[test]
                expected = np.average(errors**2, weights=weight[test])
                assert model.mse_path_[i, a, fold] == pytest.approx(expected, rel=1e-5)
    chosen = ElasticNet(model.alpha_, l1_ratio=model.l1_ratio_, tol=1e-9).fit(X, y, weight)
    assert_allclose(model.coef_, chosen.coef_, atol=1e-6)
    assert model.alpha_ == model.alphas_.flat[model.mse_path_.mean(2).argmin()]


def test_bad_input_is_named():
    X, y = make(TALL)
    with pytest.raises(ValueError, match="penalty_factor"):
        Lasso(penalty_factor=[1, 2]).fit(X, y)
    with pytest.raises(ValueError, match="l1_ratio=0"):
        enet_path(X, y, l1_ratio=0)
    with pytest.raises(ValueError, match="multi-task"):
        lasso_path(X, np.c_[y, y])
    with pytest.raises(ValueError, match="'eps'"):
        lasso_path(X, y, eps=-1)


def test_constant_target_gives_zero_coefficients():
    X, _ = make(TALL)
    assert_array_equal(LassoCV().fit(X, np.full(len(X), 3.0)).coef_, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("targets", [(), (1,), (2,)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_shapes_and_types_are_those_of_scikit_learn(rng, dtype, targets, fit_intercept):
    X, y = make(TALL)[0].astype(dtype), rng.normal(size=(TALL[0], *targets)).astype(dtype)
    ours, theirs = (
        estimator(0.05, fit_intercept=fit_intercept, tol=1e-6).fit(X, y)
        for estimator in (Lasso, linear_model.Lasso)
    )
    for name in "coef_", "intercept_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4, strict=True)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4, strict=True)
    assert np.shape(ours.n_iter_) == np.shape(ours.dual_gap_) == np.shape(theirs.dual_gap_)


def test_a_path_keeps_the_axis_of_a_column_of_targets():
    X, y = make(TALL)
    assert_array_equal(lasso_path(X, y[:, None])[1], lasso_path(X, y)[1][None], strict=True)


@pytest.mark.parametrize("shape", [(60, 150), (60, 700)])
@pytest.mark.parametrize("layout", ["C", "CSR"])
def test_a_path_into_interpolation_is_optimal_throughout(shape, layout):
    """The support fills the rank, among duplicate and empty columns, so pivoting takes over."""
    X, y = make(shape)
    X[:, 1], X[:, 2], X[:, 3] = X[:, 0], 0, X[:, 4] + X[:, 5]
    with mock.patch("fastml._solvers.lasso.quadratic.ActiveSet", wraps=ActiveSet) as pivots:
        alphas, coefs, _ = lasso_path(LAYOUTS[layout](X), y, eps=1e-6, alphas=60)
    assert pivots.called
    pulls = X.T @ (y[:, None] - X @ coefs) / len(y) / alphas
    assert abs(pulls).max() <= 1 + 1e-4
    assert_allclose(pulls[coefs != 0], np.sign(coefs[coefs != 0]), atol=1e-4)


@pytest.mark.parametrize(("shape", "l1_ratio"), [((20, 60), 1.0), ((90, 110), 0.5)])
@pytest.mark.parametrize("seed", range(3))
def test_a_poor_warm_start_on_nearly_parallel_columns(shape, l1_ratio, seed):
    X, y = make(shape, seed, density=1)
    rng = np.random.default_rng(seed)
    X = X * 10 ** rng.uniform(-2, 3, shape[1]) + 100
    model = ElasticNet(1e-4, l1_ratio=l1_ratio, fit_intercept=False, warm_start=True)
    cold = model.fit(X, y).objective(X, y)
    model.coef_ = rng.normal(size=shape[1])
    assert model.fit(X, y).objective(X, y) == pytest.approx(cold, rel=1e-5)
