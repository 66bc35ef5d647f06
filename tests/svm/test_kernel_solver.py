"""The dual solver's results, judged by the KKT conditions on a kernel matrix held whole."""

import tracemalloc
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.svm
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from fastml import SVC, SVR
from tests.support.layouts import LAYOUTS
from tests.svm.kernel_oracles import FORMULAS, dense, kernel_matrix, pair_coef, wavy

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def assert_optimal(K, beta, intercept, target, lower, upper, epsilon, tol):
    assert np.all((lower <= beta) & (beta <= upper))
    assert abs(beta.sum()) <= 1e-11 * max(np.abs(beta).sum(), 1)
    gradient = K @ beta - target + intercept
    rising = (gradient + np.where(beta >= 0, epsilon, -epsilon))[beta < upper]
    falling = (gradient + np.where(beta > 0, epsilon, -epsilon))[beta > lower]
    low, high = rising.min(initial=np.inf), falling.max(initial=-np.inf)
    assert max(high - low, high, -low) <= tol * (1 + 1e-6) + 1e-12


def check_fit(model, X, y, weight=None):
    model.fit(X, y, sample_weight=weight)
    K = kernel_matrix(model, X, X)
    bound = model.C * (np.ones(len(y)) if weight is None else weight)
    if isinstance(model, SVR):
        beta = np.zeros(len(y))
        beta[model.support_] = dense(model.dual_coef_)[0]
        assert_optimal(K, beta, model.intercept_[0], y, -bound, bound, model.epsilon, model.tol)
        return
    pairs = combinations(model.classes_, 2)
    for (a, b), coef, intercept in zip(pairs, pair_coef(model), model.intercept_):
        beta = np.zeros(len(y))
        beta[model.support_] = coef
        own = (y == a) | (y == b)
        sign = np.where(y[own] == (b if len(model.classes_) == 2 else a), 1, -1)
        ends = sign * bound[own]
        lower, upper = np.minimum(ends, 0), np.maximum(ends, 0)
        assert_optimal(K[np.ix_(own, own)], beta[own], intercept, sign, lower, upper, 0, model.tol)


def check_both(X, t, n_classes=2, weight=None, **params):
    labels = np.argsort(np.argsort(t)) * n_classes // len(t)
    check_fit(SVC(**params), X, labels, weight)
    check_fit(SVR(**params), X, t, weight)


@pytest.mark.kernel
@pytest.mark.parametrize("kernel", FORMULAS)
@pytest.mark.parametrize(("n", "d"), [(2, 1), (17, 3), (64, 16), (65, 17), (385, 5), (600, 70)])
def test_sizes_around_panels_and_working_sets(kernel, n, d):
    check_both(*wavy(n, d), kernel=kernel, gamma=0.5 / d, coef0=0.3)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_layouts(layout, dtype):
    X, t = wavy(150, 6)
    check_both(LAYOUTS[layout](X.astype(dtype)), t, 3, gamma=0.2)


@pytest.mark.kernel
@pytest.mark.parametrize("kernel", FORMULAS)
@pytest.mark.parametrize("cache_size", [0.3, 200])
def test_sparse_rows_some_of_them_empty(kernel, cache_size, rng):
    X = sp.random_array((500, 120), density=0.15, rng=rng).toarray()
    X[::50] = 0
    t = X @ rng.normal(size=120)
    check_both(sp.csr_array(X), t, kernel=kernel, gamma=0.1, cache_size=cache_size)


@pytest.mark.kernel
@pytest.mark.parametrize("cache_size", [1e-6, 0.3, 1.0])
@pytest.mark.parametrize("shrinking", [True, False])
def test_a_cache_that_overflows(cache_size, shrinking):
    X, t = wavy(900, 50)
    X[:, 3:] *= 0.05
    check_both(X, t, gamma=0.3, C=5, cache_size=cache_size, shrinking=shrinking)


@pytest.mark.kernel
@pytest.mark.parametrize(("n", "d"), [(385, 100), (512, 100), (577, 400), (1100, 100)])
@pytest.mark.parametrize("tol", [1e-3, 1e-9], ids=["float32", "float64"])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_noise_whose_whole_matrix_is_cached(n, d, tol, store, rng):
    X = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.25)
    check_both(store(X), rng.normal(size=n), gamma=4 / d, tol=tol)


@pytest.mark.kernel
@pytest.mark.parametrize(("n", "d"), [(40, 4), (500, 4), (500, 64)])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_violation_that_float32_hides_is_found(n, d, side):
    """The last row lies just outside the tube, far from the centre, where float32 is coarse."""
    X, t = wavy(n, d)
    X[-3:] = 0.3 * X[-3:] + 60
    t[-3:-1] = 100, -100
    params = {"gamma": 0.5 / d, "C": 1, "epsilon": 0.5}
    exact = SVR(tol=1e-10, **params).fit(X[:-1], t[:-1])
    t[-1] = exact.predict(X[-1:])[0] + side * (0.5 + 3e-5)
    check_fit(SVR(tol=1e-5, **params), X, t)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "params",
    [
        {"kernel": "linear", "C": 1e6},
        {"kernel": "poly", "gamma": 1, "coef0": 1, "C": 1e4},
        {"gamma": 0.1, "C": 1e6},
        {"gamma": 1, "C": 1e3},
        {"gamma": 0.5, "tol": 1e-10},
    ],
    ids=str,
)
def test_poor_conditioning_and_tight_tolerances(params):
    check_both(*wavy(500, 3), **params)


@given(st.integers(0, 999), st.integers(3, 90), st.sampled_from(FORMULAS), st.floats(-3, 4))
def test_ties_duplicates_and_weights(seed, n, kernel, log_C):
    rng = np.random.default_rng(seed)
    X, t = rng.integers(-1, 2, (n, 3)).astype(float), rng.integers(0, 4, n).astype(float)
    check_both(X, t, 3, rng.uniform(0.1, 3, n), kernel=kernel, gamma=0.4, C=10**log_C)


def test_many_classes():
    X, t = wavy(400, 4)
    check_fit(SVC(gamma=0.3), X, np.argsort(np.argsort(t)) // 25)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_objective_agrees_with_libsvm_and_the_loss_curve(name, kernel):
    X, t = wavy(600, 4)
    y = t if name == "SVR" else np.sign(t)

    def objective(model):
        beta, V = model.dual_coef_[0], X[model.support_]
        penalty = getattr(model, "epsilon", 0) * np.abs(beta).sum()
        return beta @ kernel_matrix(model, V, V) @ beta / 2 - beta @ y[model.support_] + penalty

    ours = {"SVC": SVC, "SVR": SVR}[name](kernel=kernel, gamma=0.25).fit(X, y)
    theirs = getattr(sklearn.svm, name)(kernel=kernel, gamma=0.25).fit(X, y)
    assert objective(ours) == pytest.approx(objective(theirs), rel=1e-5)
    assert ours.loss_curve_[-1] == pytest.approx(objective(ours), rel=1e-5)
    assert np.all(np.diff(ours.loss_curve_) <= 1e-6)


@pytest.mark.parametrize(("n_classes", "d"), [(2, 4), (2, 60), (6, 4), (6, 60)])
def test_threads_change_no_bit(n_classes, d):
    X, t = wavy(1500, d)
    y = np.argsort(np.argsort(t)) * n_classes // len(t)
    results = []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            model = SVC().fit(X, y)
            results.append((model.dual_coef_, model.loss_curve_, model.decision_function(X)))
    for one, several in zip(*results):
        np.testing.assert_array_equal(one, several)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_memory_keeps_to_the_cache_size(n_classes):
    X, t = wavy(3000, 50)
    y = np.argsort(np.argsort(t)) * n_classes // len(t)
    tracemalloc.start()
    SVC(cache_size=4).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20 + 2 * X.nbytes  # the whole matrix would take 72 MB


def least_hinge_loss(X, sign):
    n, d = X.shape
    constraints = -np.c_[sign[:, None] * X, sign, np.eye(n)]
    bounds = [(None, None)] * (d + 1) + [(0, None)] * n
    return linprog(np.r_[np.zeros(d + 1), np.ones(n)], constraints, -np.ones(n), bounds=bounds).fun


@pytest.mark.parametrize("scale", [1e3, 1e5, [1e2, 1e4, 1e5], 1e9, 1e150, [1e3, 1e40, 1e9]])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_large_units_reach_the_least_hinge_loss(scale, store):
    X, t = wavy(450, 3)
    sign = np.sign(t)
    model = SVC(kernel="linear").fit(store(X * scale), sign)
    loss = np.maximum(0, 1 - sign * model.decision_function(X * scale)).sum()
    assert loss == pytest.approx(least_hinge_loss(X, sign), rel=1e-3)


@pytest.mark.parametrize("kind", [SVC, SVR])
def test_a_timestamp_column_leaves_the_others_their_penalty(kind):
    X, t = wavy(450, 3)
    t += X.sum(axis=1)
    y = t if kind is SVR else t > 0
    model = kind(kernel="linear", C=0.05)
    expected = model.fit(X * [1e3, 1, 1], y).coef_ * [1e3, 1, 1]
    model.fit(X * [1e10, 1, 1] + [1.7e12, 0, 0], y)
    np.testing.assert_allclose(model.coef_ * [1e10, 1, 1], expected, atol=0.01)


def test_large_units_keep_the_margins_of_separable_pairs():
    X, y = load_iris(return_X_y=True)
    expected = SVC(kernel="linear", C=1e6, tol=1e-5).fit(X, y).coef_
    np.testing.assert_allclose(
        SVC(kernel="linear").fit(X * 1e20, y).coef_ * 1e20, expected, atol=0.05
    )


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("label", [False, True])
def test_one_huge_row_does_not_blur_the_rest(kernel, label):
    X, _ = wavy(500, 20)
    y = X[:, 1] > 0
    X[0], y[0] = 1e10, label
    assert SVC(kernel=kernel, gamma=0.05).fit(X, y).score(X, y) > 0.95


def test_huge_columns_that_cancel_are_reported():
    X, t = wavy(300, 2)
    X = 1e12 * X[:, :1] + np.c_[t, -t]
    with pytest.warns(ConvergenceWarning, match="largest columns"):
        SVC(kernel="linear").fit(X, t > 0)


def test_kernel_values_with_a_heavy_tail_do_not_stall_the_fit(rng):
    X = np.exp(rng.normal(7, 1, (600, 4)))
    with pytest.warns(ConvergenceWarning, match="too large for float64"):
        model = SVR(kernel="poly", gamma="auto").fit(X, 100 * X[:, 0] + rng.normal(0, 1e5, 600))
    assert model.n_iter_ < 2_000_000


def test_a_c_beyond_float64_is_lowered_with_a_warning():
    X, t = wavy(100, 2)
    with pytest.warns(ConvergenceWarning, match="the fit used C="):
        model = SVC(kernel="poly", degree=2, coef0=1, C=1e30).fit(X, t > 0)
    expected = SVC(kernel="poly", degree=2, coef0=1, C=1e6).fit(X, t > 0)
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X), atol=0.02)


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_hard_margin(scale, rng):
    X = rng.normal(size=(500, 2))
    X[:, 0] += 0.01 * np.sign(X[:, 0])
    X[:4] = [[0.01, 9], [0.01, -9], [-0.01, 9], [-0.01, -9]]
    model = SVC(kernel="linear", C=np.inf, tol=1e-8).fit(X * scale, X[:, 0] > 0)
    np.testing.assert_allclose(model.coef_ * scale, [[100, 0]], atol=1e-4)
    assert model.margins(X * scale, X[:, 0] > 0).geometric.min() == pytest.approx(0.01 * scale)


def test_hard_margin_with_rbf_fits_any_labels(rng):
    X, y = rng.normal(size=(200, 4)), rng.integers(2, size=200)
    assert SVC(C=np.inf).fit(X, y).margins(X, y).functional.min() > 0.999


@pytest.mark.parametrize(
    "model",
    [SVC(kernel="linear"), SVC(kernel="poly"), SVC(), SVR(kernel="linear"), SVR()],
    ids=str,
)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_hard_margin_says_when_there_is_none(model, n_classes, rng):
    X, y = rng.normal(size=(500, 1)), rng.integers(n_classes, size=500)
    with pytest.raises(ValueError, match="hard margin"):
        model.set_params(C=np.inf).fit(X, y)


@pytest.mark.parametrize("max_iter", [0, 1, 40])
def test_max_iter_warns(max_iter):
    X, t = wavy(500, 3)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        model = SVC(max_iter=max_iter).fit(X, t > 0)
    assert model.fit_status_ == 1
    assert model.n_iter_.tolist() == [max_iter]
    assert np.isfinite(model.decision_function(X)).all()


def test_a_tolerance_below_rounding_still_ends():
    X, t = wavy(450, 3)
    tight, tighter = (SVC(tol=tol).fit(X, t > 0) for tol in (1e-10, 1e-300))
    np.testing.assert_allclose(tight.decision_function(X), tighter.decision_function(X), atol=1e-8)
