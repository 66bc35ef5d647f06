import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

from fastml import Ridge, RidgeCV
from fastml._solvers.least_squares.leave_one_out.tall import Spectrum
from tests.least_squares.oracles import noisy_plane, precise_left_out_errors
from tests.support.shipping import shipping

ALPHAS = [1e-6, 1.0, 300.0]


def refitted_errors(X, Y, weight, rows, **params):
    """The weighted squared errors of these rows, each from a fit without it."""
    errors = []
    for row in rows:
        others = weight * (np.arange(len(X)) != row)
        models = [Ridge(alpha, **params).fit(X, Y, others) for alpha in ALPHAS]
        errors.append([weight[row] * (m.predict(X[[row]])[0] - Y[row]) ** 2 for m in models])
    return np.moveaxis(errors, 1, -1)


@pytest.mark.parametrize(("n", "d"), [(20, 4), (12, 11), (10, 30), (3000, 25), (60, 400)])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "flaw", ["none", "units", "dependent", "lone row", "large lone row", "outlier"]
)
def test_leave_one_out_equals_refitting(rng, n, d, fit_intercept, flaw):
    X, Y = noisy_plane(rng, n, d, n_targets=2)
    weight = np.r_[2, 0, rng.uniform(0.5, 2, n - 2)]
    if flaw == "units":
        X[:, :2] *= [1e-9, 1e12]
    elif flaw == "dependent":
        X[:, 0], X[2] = X[:, 1], X[3]
    elif flaw == "lone row":
        X[1:, 0] = 0
    elif flaw == "large lone row":
        X[:, 0] = 1e7 * (np.arange(n) == 0)
    elif flaw == "outlier":
        X[2, 1] = 99_999_999
    model = RidgeCV(ALPHAS, fit_intercept=fit_intercept, store_cv_results=True).fit(X, Y, weight)
    expected = refitted_errors(X, Y, weight, range(4), fit_intercept=fit_intercept)
    assert_allclose(model.cv_results_[:4], expected, rtol=1e-5)
    assert_allclose(model.best_score_, -model.cv_results_[weight > 0].mean(axis=(0, 1)).min())


@pytest.mark.parametrize("shape", [(12, 30), (70, 90), (30, 5)])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-140, 1e100), (1e140, 1e-100)])
def test_errors_follow_the_units(rng, shape, x_unit, y_unit):
    (X, y), alphas = noisy_plane(rng, *shape), np.array([0.1, 10])
    plain = RidgeCV(alphas, store_cv_results=True).fit(X, y)
    scaled = RidgeCV(alphas * x_unit**2, store_cv_results=True).fit(X * x_unit, y * y_unit)
    assert_allclose(scaled.cv_results_ / y_unit**2, plain.cv_results_, rtol=1e-6)


@pytest.mark.parametrize(("n", "d"), [(30, 25), (30, 29), (20, 40)])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("flaw", ["far row", "farther row", "many far rows", "weights", "twins"])
def test_leverages_near_one_keep_their_digits(rng, n, d, fit_intercept, flaw):
    (X, y), weight, alphas = noisy_plane(rng, n, d), np.ones(n), [1e-9, 1e-6, 1.0]
    if flaw == "weights":
        weight = 10 ** rng.uniform(-4, 4, n)
    elif flaw == "twins":
        X[1] = X[0] + 1e-4 * rng.normal(size=d)
    elif flaw == "many far rows":
        X[:18] *= 10 ** rng.uniform(0, 5, (18, 1))
    else:
        X[3] *= 1e4 if flaw == "far row" else 1e7
    model = RidgeCV(alphas, fit_intercept=fit_intercept, store_cv_results=True).fit(X, y, weight)
    for alpha, squares in zip(alphas, model.cv_results_.T):
        sizes = np.abs(precise_left_out_errors(X, y, alpha, weight, fit_intercept))
        assert_allclose(np.sqrt(squares / weight), sizes, rtol=2e-6, atol=2e-6 * np.median(sizes))


@pytest.mark.parametrize("n_repeats", [1, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_many_lone_values_equal_refitting(rng, n_repeats, fit_intercept):
    X, Y = noisy_plane(rng, 400, 60, n_targets=2)
    X[:, :20], weight = 3e4 * np.eye(400, 20), rng.uniform(0.5, 2, 400)
    model = RidgeCV(ALPHAS * n_repeats, fit_intercept=fit_intercept, store_cv_results=True)
    expected = refitted_errors(X, Y, weight, range(22), fit_intercept=fit_intercept)
    squares = model.fit(X, Y, weight).cv_results_[:22, :, :3]
    assert_allclose(np.sqrt(squares), np.sqrt(expected), atol=1e-5)


def test_a_far_row_of_wide_sparse_data_equals_refitting(rng):
    X, Y = noisy_plane(rng, 150, 1500, n_targets=2, density=0.04)
    X[2] *= 1e7
    model = RidgeCV(ALPHAS, store_cv_results=True).fit(sp.csr_array(X), Y)
    assert_allclose(model.cv_results_[1:3], refitted_errors(X, Y, np.ones(150), [1, 2]), rtol=1e-5)


def test_shipped_blocks_give_the_same_score(rng):
    X, Y = noisy_plane(rng, 3000, 25, n_targets=2)
    X[2000, 1] = 1e9
    with shipping():
        shipped = RidgeCV(ALPHAS).fit(X, Y, X[:, 0] ** 2)
    assert_allclose(shipped.best_score_, RidgeCV(ALPHAS).fit(X, Y, X[:, 0] ** 2).best_score_)


@pytest.mark.parametrize("shape", [(60, 400), (400, 60), (50, 60)])
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e9, 0), (1, 1e11)])
def test_an_alphas_errors_do_not_depend_on_how_many_are_tried(rng, shape, unit, offset):
    X, y = noisy_plane(rng, *shape)
    X[:, 1] = X[:, 1] * unit + offset
    few, many = (RidgeCV(ALPHAS * n, store_cv_results=True).fit(X, y, X[:, 0] ** 2) for n in (1, 4))
    assert_allclose(many.cv_results_[:, :3], few.cv_results_)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_one_hot_columns_beside_large_units_need_no_eigenvectors(rng, monkeypatch, fit_intercept):
    X = np.c_[np.eye(30)[rng.integers(29, size=100)], 1e5 * rng.normal(2, size=100)]
    Y, weight = rng.normal(size=(100, 2)), rng.uniform(0.5, 2, 100)
    model = RidgeCV(fit_intercept=fit_intercept, store_cv_results=True)
    expected = clone(model).set_params(alphas=model.alphas * 3).fit(X, Y, weight).cv_results_
    monkeypatch.delattr(Spectrum, "of")
    assert_allclose(model.fit(X, Y, weight).cv_results_, expected[..., :3], rtol=1e-8)


@pytest.mark.parametrize(("n", "d"), [(900, 300), (300, 600)])
def test_sparse_with_an_offset_equals_dense(rng, n, d):
    X, y = noisy_plane(rng, n, d, density=0.04)
    X[:, 0] = rng.integers(5, size=n)
    dense = RidgeCV().fit(X, y)
    X[:, 0] += 1.7e9
    sparse = RidgeCV().fit(sp.csr_array(X), y + 1.7e9)
    assert_allclose(sparse.best_score_, dense.best_score_, rtol=1e-6)
    assert_allclose(sparse.coef_, dense.coef_, atol=1e-5)


@pytest.mark.parametrize(
    ("n_targets", "params"),
    [
        (None, {"store_cv_results": True, "alpha_per_target": True}),
        (3, {"store_cv_results": True, "alpha_per_target": True}),
        (None, {"scoring": "r2", "store_cv_results": True}),
        (300, {"store_cv_results": True, "alpha_per_target": True}),
        (300, {"alpha_per_target": True}),
        (3, {"scoring": "r2", "store_cv_results": True}),
        (3, {"scoring": "neg_mean_absolute_error", "alpha_per_target": True}),
        (None, {"cv": 3}),
        (3, {"cv": 4, "scoring": "neg_mean_absolute_error"}),
    ],
)
def test_options_mean_what_they_do_in_scikit_learn(rng, params, n_targets):
    X, y = noisy_plane(rng, 40, 5, n_targets)
    alphas, weight = np.logspace(-2, 2, 9), rng.uniform(0.5, 2, 40)
    model, theirs = (c(alphas, **params).fit(X, y, weight) for c in (RidgeCV, linear_model.RidgeCV))
    for name in ["alpha_", "best_score_", "coef_"] + ["cv_results_"] * (
        "store_cv_results" in params
    ):
        assert_allclose(getattr(model, name), getattr(theirs, name), strict=True)


def test_groups_reach_the_splitter(rng):
    X, y = noisy_plane(rng, 30, 3)
    groups = np.arange(30) % 3
    splits = list(GroupKFold(3).split(X, y, groups))
    model = RidgeCV(cv=GroupKFold(3)).fit(X, y, groups=groups)
    assert model.best_score_ == RidgeCV(cv=splits).fit(X, y).best_score_


def test_constant_columns_leave_the_others_mean():
    model = RidgeCV([1.0], store_cv_results=True).fit(np.ones((3, 2)), [0, 0, 3])
    assert_allclose(model.cv_results_[:, 0], [2.25, 2.25, 9])


def test_a_decomposition_too_large_for_memory_is_refused():
    X = sp.eye_array(10**6, format="csr")
    with pytest.raises(ValueError, match=r"GB.*cv=5"):
        RidgeCV().fit(X, np.ones(10**6))
