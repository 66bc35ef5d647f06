"""LogisticRegression as users meet it."""

import pickle
import tracemalloc
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from fastml import LogisticRegression, LogisticRegressionCV
from fastml._solvers.loss_sums import loss_sums
from tests.support.layouts import LAYOUTS
from tests.support.linear import labelled, optimality_violation, row_losses
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

strict = pytest.mark.filterwarnings("error")
STORAGES = pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])


@estimator_checks([LogisticRegression(tol=1e-12), LogisticRegressionCV(Cs=2, cv=3, tol=1e-12)])
def test_protocol(estimator, check):
    check(estimator)


def test_the_boundary_lies_midway():
    model = LogisticRegression().fit([[1], [2], [4], [5]], [0, 0, 1, 1])
    assert_allclose(-model.intercept_ / model.coef_[0], 3)


@strict
@STORAGES
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_defaults_reach_the_optimum_on_raw_data(load, l1_ratio, convert):
    X, y = load(return_X_y=True)
    model, tight = (
        LogisticRegression(l1_ratio=l1_ratio, tol=tol).fit(convert(X), y) for tol in (1e-4, 1e-12)
    )
    name = "softmax" if y.max() > 1 else "log_loss"
    assert (
        optimality_violation(name, X, y, tight.coef_, tight.intercept_, 1 - l1_ratio, l1_ratio)
        < 1e-7
    )
    assert_allclose(model.objective(X, y), tight.objective(X, y), rtol=1e-6)
    assert_allclose(model.loss_curve_[-1], model.objective(X, y))
    assert np.diff(model.loss_curve_).max() < 1e-9


@strict
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_storage_changes_nothing(layout, dtype):
    X, y = labelled(200, 5, 3)
    X = X.astype(dtype)
    model = LogisticRegression().fit(LAYOUTS[layout](X), y)
    assert model.coef_.dtype == dtype
    assert_allclose(model.coef_, LogisticRegression().fit(X.astype(float), y).coef_, atol=1e-4)


@strict
@STORAGES
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    powers=st.lists(st.integers(-150, 150), min_size=3, max_size=3),
    offset=st.sampled_from([0, 1e3, 1.7e9]),
    n_classes=st.integers(2, 3),
)
def test_units_and_offsets_do_not_change_an_unpenalised_fit(convert, powers, offset, n_classes):
    X, y = labelled(150, 3, n_classes)
    moved = convert((X + np.array([offset, 0, 0])) * 10.0 ** np.array(powers))
    plain, model = (LogisticRegression(C=np.inf).fit(data, y) for data in (X, moved))
    assert_allclose(model.predict_proba(moved), plain.predict_proba(X), atol=1e-4)


@strict
@STORAGES
@pytest.mark.parametrize("params", [{}, {"C": np.inf}, {"l1_ratio": 1}])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_constant_and_duplicate_columns(n_classes, params, convert):
    X, y = labelled(150, 2, n_classes)
    X = np.column_stack([X, X[:, 0], np.full(150, 0.1), np.zeros(150)])
    model = LogisticRegression(**params).fit(convert(X), y)
    assert_array_equal(model.coef_[:, 3:], 0)
    if params:
        narrow = LogisticRegression(**params).fit(X[:, :2], y)
        assert_allclose(model.objective(X, y), narrow.objective(X[:, :2], y), rtol=1e-6)
    else:
        assert_allclose(model.coef_[:, 0], model.coef_[:, 2])


@strict
@pytest.mark.parametrize("n_other_columns", [0, 300])
def test_the_signal_may_be_the_gap_between_two_timestamps(n_other_columns):
    rng = np.random.default_rng(0)
    begin, duration = 1.7e9 + rng.uniform(0, 3e7, 2000), rng.normal(600, 60, 2000)
    y = rng.random(2000) < expit((duration - 600) / 30)
    X = np.column_stack([begin, begin + duration, rng.standard_normal((2000, n_other_columns))])
    assert_allclose(LogisticRegression(C=0.01).fit(X, y).coef_[0, :2], [-1 / 30, 1 / 30], rtol=0.2)


@strict
@pytest.mark.parametrize("C", [1.0, np.inf])
@pytest.mark.parametrize("outlier", [1e6, 1e9, 1e15])
def test_a_far_outlier_on_the_right_side_changes_nothing(outlier, C):
    X, y = labelled(200, 3)
    clean = LogisticRegression(C=C).fit(X, y)
    far = outlier * np.sign(clean.coef_) * [1, 0, 0]
    model = LogisticRegression(C=C).fit(np.vstack([far, X]), np.r_[1, y])
    assert_allclose(model.coef_, clean.coef_, atol=1e-3)


@strict
@STORAGES
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_weights_are_repeats_and_zero_is_removal(l1_ratio, convert):
    X, y = labelled(90, 4, 3)
    counts = np.arange(90) % 3
    X[0], y[0] = 1e300, 7
    model = LogisticRegression(l1_ratio=l1_ratio, class_weight="balanced", tol=1e-10)
    repeated = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).coef_
    assert_allclose(model.fit(convert(X), y, counts).coef_, repeated, atol=1e-6)


@pytest.mark.parametrize("solver", ["lbfgs", "gd"])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [0, 1, 2, 2]])
def test_separable_classes_warn(labels, solver):
    X = [[1], [2], [4], [5]]
    with pytest.warns(ConvergenceWarning, match="separable") as seen:
        model = LogisticRegression(penalty=None, solver=solver, max_iter=500).fit(X, labels)
    assert len(seen) == 1
    assert model.predict(X).tolist() == labels


@pytest.mark.parametrize(("n", "d", "n_classes"), [(100, 3, 2), (100, 3, 3), (4000, 200, 2)])
def test_one_separating_category_warns(n, d, n_classes):
    X, y = labelled(n, d, n_classes)
    X[:, 0] = (np.arange(n) < 20) & (y == 1)
    with pytest.warns(ConvergenceWarning, match="separable"):
        LogisticRegression(C=np.inf).fit(X, y)


def test_the_older_penalty_parameter():
    X, y = labelled(100, 6)
    for old, new in [("l1", {"l1_ratio": 1}), ("l2", {"l1_ratio": 0}), (None, {"C": np.inf})]:
        expected = LogisticRegression(**new).fit(X, y).coef_
        assert_array_equal(LogisticRegression(old, l1_ratio=0.3).fit(X, y).coef_, expected)


def test_objective_at_given_weights():
    X, y = labelled(50, 3, 3)
    model = LogisticRegression(C=2, l1_ratio=0.25, class_weight={0: 3}).fit(X, y)
    W, b = np.arange(9.0).reshape(3, 3) / 9, np.array([1.0, 0, -1])
    loss = np.where(y == 0, 3, 1) @ row_losses("softmax", X @ W.T + b, y)
    assert_allclose(model.objective(X, y, W, b), 2 * loss + 0.375 * (W**2).sum() + 0.25 * W.sum())
    assert model.sparsify().objective(X, y) < model.objective(X, y, W, b)
    with pytest.raises(ValueError, match="coef has shape"):
        model.objective(X, y, W[:2])


def test_a_warm_start_saves_iterations():
    X, y = labelled(200, 5, 3)
    model = LogisticRegression(warm_start=True)
    cold = model.fit(X, y).n_iter_[0]
    assert model.fit(X, y).n_iter_[0] == 1 < cold
    with pytest.raises(ValueError, match="warm_start"):
        model.fit(X[:, 1:], y)
    assert model.n_features_in_ == 5


def test_summary_of_a_two_by_two_table_has_woolfs_error():
    X, y, counts = [[0], [0], [1], [1]], [0, 1, 0, 1], np.array([30, 10, 15, 25])
    model = pickle.loads(pickle.dumps(LogisticRegression(C=np.inf).fit(X, y, counts)))
    table = model.summary()
    assert table.names == ["intercept", "x0"]
    assert_allclose(table.coef, np.log([1 / 3, 5]), rtol=1e-5)
    assert_allclose(table.std_err, np.sqrt([1 / 30 + 1 / 10, (1 / counts).sum()]), rtol=1e-5)
    assert_allclose(table.statistics["Log-likelihood"], counts @ np.log(counts / 40))
    with pytest.raises(ValueError, match="without a penalty"):
        LogisticRegression().fit(X, y).summary()


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_summary_of_a_softmax(fit_intercept):
    X, y = labelled(300, 2, 3)
    X += 3
    model = LogisticRegression(C=np.inf, fit_intercept=fit_intercept).fit(X, y)
    Z = np.column_stack([np.ones(300), X]) if fit_intercept else X
    P = softmax(model.decision_function(X), axis=1)
    hessian = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(z, z)) for p, z in zip(P, Z))
    assert_allclose(model.summary().std_err, np.sqrt(np.linalg.pinv(hessian, 1e-10).diagonal()))


def test_summary_marks_undetermined_terms():
    X, y = labelled(200, 2)
    plain = LogisticRegression(C=np.inf).fit(X, y).summary()
    table = LogisticRegression(C=np.inf).fit(X[:, [0, 1, 1]] + [1.7e9, 0, 0], y).summary()
    assert np.isnan(table.std_err).tolist() == [False, False, True, True]
    assert_allclose(table.std_err[1], plain.std_err[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("X", "y", "params", "message"),
    [
        ([[0.0], [1.0]], [1, 1], {}, "at least 2 classes"),
        ([[0.0], [1.0]], [0, 1], {"class_weight": {0: 0}}, "at least 2 classes"),
        ([[0.0], [np.inf]], [0, 1], {}, "infinity"),
        ([[0.0], [1e200], [3e200]], [0, 1, 0], {}, "overflow"),
        ([[0.0], [1.0]], [0, 1], {"C": 0}, "'C' parameter"),
    ],
)
def test_bad_input(X, y, params, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**params).fit(X, y)


@STORAGES
@pytest.mark.parametrize("params", [{}, {"l1_ratio": 0.5}, {"C": np.inf}])
def test_shipped_blocks_give_the_same_model(params, convert):
    X, y = labelled(200, 4, 3)
    weight = np.arange(200) % 3
    model = LogisticRegression(tol=1e-10, **params)
    expected = model.fit(X, y, weight).coef_
    with shipping():
        assert_allclose(
            model.fit(convert(X + np.array([1e7, 0, 0, 0])), y, weight).coef_, expected, atol=1e-6
        )


@strict
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("shape", [(200, 4, 2), (20_000, 6, 3), (100, 1500, 3)])
def test_class_weights_are_weights_on_the_classes_rows(shape, l1_ratio):
    X, y = labelled(*shape)
    weighted = LogisticRegression(l1_ratio=l1_ratio).fit(X, y, np.where(y == 1, 40, 1))
    model = LogisticRegression(l1_ratio=l1_ratio, class_weight={1: 40}).fit(X, y)
    assert_allclose([model.objective(X, y), model.loss_curve_[-1]], weighted.loss_curve_[-1], 3e-6)


def peak_memory(model, *data):
    tracemalloc.start()
    try:
        model.fit(*data)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(60_000, 40, 2), (24_000, 260, 8)])
def test_a_tall_fit_needs_little_memory_and_ignores_the_thread_count(shape):
    (X, y), model = labelled(*shape), LogisticRegression()
    assert peak_memory(model, X, y) < X.nbytes / 4
    with threadpool_limits(1):
        assert_array_equal(LogisticRegression().fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize("kind", [bool, np.uint8, np.int32, np.int64, float, "U3", object])
def test_labels_and_weights_need_little_memory_beside_ten_narrow_columns(kind):
    X, y = labelled(200_000, 10)
    X, y, weight = X.astype(np.float32), y.astype(kind), np.arange(len(y)) % 3.0
    assert peak_memory(LogisticRegression(), X, y, weight) < X.nbytes / 4
    balanced = LogisticRegression(class_weight="balanced")
    assert peak_memory(balanced, X, y) < X.nbytes / 4


@pytest.mark.parametrize(("solver", "n_features"), [("lbfgs", 3), ("gd", 3), ("saga", 500)])
def test_verbose_shows_a_bar(solver, n_features, capsys):
    LogisticRegression(solver=solver, l1_ratio=1, verbose=1).fit(*labelled(40, n_features))
    assert "loss=" in capsys.readouterr().err


@pytest.mark.parametrize("C", [1e8, np.inf])
def test_nearly_separable_classes_under_a_weak_penalty_take_few_passes(rng, monkeypatch, C):
    """Pixels, some of them rarely lit. Without a cautious model this takes thousands of steps."""
    y, lit = np.arange(200) % 8, rng.random((200, 600)) < np.logspace(0, -2, 600)
    X = 255 * lit * np.abs(rng.normal(size=(200, 12)) @ rng.normal(size=(12, 600)))
    passes = mock.Mock(wraps=loss_sums)
    monkeypatch.setattr("fastml._solvers.smooth.problem.loss_sums", passes)
    with pytest.warns(ConvergenceWarning, match="separable") if np.inf == C else nullcontext():
        model = LogisticRegression(C=C).fit(X, y)
    assert passes.call_count < 1000
    assert model.score(X, y) == 1
    assert (np.diff(model.loss_curve_) <= 0).all()
    if np.inf > C:  # the objective is strongly convex, so its gradient bounds the excess
        errors = model.predict_proba(X) * (np.eye(8)[y] == 0)
        errors -= np.eye(8)[y] * errors.sum(axis=1, keepdims=True)
        gradient = C * errors.T @ X + model.coef_
        assert np.square(gradient).sum() / 2 <= 1e-5 * model.objective(X, y)
