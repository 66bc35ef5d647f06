"""The protocol, streams and the summary table."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import linear_model
from sklearn.base import clone

from fastml import LinearRegression, Ridge, RidgeCV
from tests.least_squares.oracles import noisy_plane
from tests.support.protocol import estimator_checks


@estimator_checks([LinearRegression(), Ridge(), Ridge(positive=True), RidgeCV()])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize("ours", [LinearRegression, Ridge, RidgeCV])
@pytest.mark.parametrize("n_targets", [None, 1, 2])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_attributes_match_scikit_learns(rng, ours, n_targets, fit_intercept):
    X, y = noisy_plane(rng, 20, 3, n_targets)
    theirs = getattr(linear_model, ours.__name__)(fit_intercept=fit_intercept).fit(X, y)
    model = ours(fit_intercept=fit_intercept).fit(X, y)
    assert_allclose(model.coef_, theirs.coef_, strict=True)
    assert_allclose(model.intercept_, theirs.intercept_, strict=True)
    assert_allclose(model.predict(X), theirs.predict(X), strict=True)


@pytest.mark.parametrize(
    "model",
    [LinearRegression(), LinearRegression(fit_intercept=False), Ridge(), Ridge(positive=True)],
)
@pytest.mark.parametrize("first", [1, 2000])
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_a_stream_equals_one_fit(rng, model, first, start):
    X, Y = noisy_plane(rng, 2100, 25, n_targets=2)
    X[:, 0] += 1.7e9
    weight = rng.random(2100)
    stream = clone(model)
    if not (model.fit_intercept or first == 1):
        X[:, 0] -= 1.7e9
    getattr(stream, start)(X[:first], Y[:first], weight[:first])
    for part in np.array_split(np.arange(first, 2100), 9):
        stream = pickle.loads(pickle.dumps(stream))
        stream.partial_fit(sp.csr_array(X[part]), Y[part], weight[part])
    assert_allclose(stream.coef_, clone(model).fit(X, Y, weight).coef_, atol=1e-10)


def test_a_long_stream_still_sees_a_dependency(rng):
    model = LinearRegression()
    for _ in range(300):
        X = np.eye(3)[rng.integers(3, size=4)]
        model.partial_fit(X, X @ [1, 2, 6])
    assert_allclose(model.coef_, [-2, -1, 3])


def test_a_stream_that_cannot_go_on_says_why_and_keeps_its_model(rng):
    X, y = noisy_plane(rng, 60, 400)
    model = Ridge().fit(X, y)
    with pytest.raises(ValueError, match="kept no summary"):
        model.partial_fit(X, y)
    model = Ridge().partial_fit(X, y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="number of targets"):
        model.partial_fit(X, np.c_[y, y])
    with pytest.raises(ValueError, match="fit_intercept"):
        model.set_params(fit_intercept=False).partial_fit(X, y)
    assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize(
    ("model", "extra", "message"),
    [
        (Ridge([1, 2]), {}, "one for each"),
        (Ridge([-1]), {}, "non-negative"),
        (Ridge(solver="gd", positive=True), {}, "positive"),
        (Ridge(), {"X_val": [[1]], "y_val": [1]}, "gd"),
        (RidgeCV([0, 1]), {}, "positive"),
        (RidgeCV([]), {}, "positive"),
        (RidgeCV(cv=2, alpha_per_target=True), {}, "cv=None"),
    ],
)
def test_bad_parameters_are_named(model, extra, message):
    with pytest.raises(ValueError, match=message):
        model.fit([[1], [2], [4], [5]], [1, 2, 3, 4], **extra)


def test_summary_matches_simple_regression(rng):
    X, y = noisy_plane(rng, 12, 1)
    table, line = LinearRegression().fit(X, y).summary(0.9), stats.linregress(X[:, 0], y)
    assert_allclose(table.std_err, [line.intercept_stderr, line.stderr])
    assert_allclose(table.p_value[1], line.pvalue)
    assert_allclose(table.conf_int[1], stats.t.interval(0.9, 10, line.slope, line.stderr))
    assert list(table.to_frame()) == ["coef", "std err", "t", "p", "5%", "95%"]


@pytest.mark.parametrize("n", [30, 20_000])
@pytest.mark.parametrize("noise", [1, 1e-7])
def test_summary_counts_weights_as_rows_for_each_target(rng, n, noise):
    X, weight = rng.normal(size=(n, 8)), rng.integers(0, 4, n)
    Y = X[:, :2] + noise * rng.normal(size=(n, 2))
    A = np.c_[np.ones(n), X].repeat(weight, axis=0)
    squares = np.linalg.lstsq(A, Y.repeat(weight, axis=0))[1]
    expected = np.sqrt(np.outer(squares / (len(A) - 9), np.linalg.inv(A.T @ A).diagonal()))
    for method in ("fit", "partial_fit"):
        table = getattr(LinearRegression(), method)(X, Y, weight).summary()
        assert_allclose(table.std_err, expected.ravel(), rtol=1e-6)
        assert table.names[9:11] == ["y1: intercept", "y1: x0"]


def test_undetermined_terms_have_no_standard_error(rng):
    x, y, groups = rng.normal(size=30), rng.normal(size=30), np.eye(3)[np.arange(30) % 3]
    full, reduced = (
        LinearRegression().fit(np.c_[x, g], y).summary() for g in (groups, groups[:, 1:])
    )
    assert_allclose(full.std_err, [np.nan, reduced.std_err[1], np.nan, np.nan, np.nan])
    doubled = LinearRegression().fit(np.c_[x, x], y).summary()
    assert np.isnan(doubled.std_err).tolist() == [False, True, True]


def test_names_stay_text(rng):
    X, y = noisy_plane(rng, 10, 2)
    table = LinearRegression().fit(pd.DataFrame(X, columns=["<b>&", "a\n\x1b"]), y).summary()
    assert "<th>&lt;b&gt;&amp;</th>" in table._repr_html_()
    assert r"a\n\x1b" in str(table)
    assert len({len(line) for line in str(table).splitlines()[1:7]}) == 1


def test_summary_refuses_what_it_cannot_give(rng):
    X, y = noisy_plane(rng, 10, 2)
    with pytest.raises(ValueError, match="unconstrained"):
        LinearRegression(positive=True).fit(X, y).summary()
    with pytest.raises(ValueError, match="more rows"):
        LinearRegression().fit(X[:3], y[:3]).summary()
    with pytest.raises(ValueError, match="confidence"):
        LinearRegression().fit(X, y).summary(95)
