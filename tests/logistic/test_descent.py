"""Batch gradient descent."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from fastml import LogisticRegression
from fastml._data.rows import Block, MemoryRows
from fastml._solvers.descent import gradient_descent
from fastml._solvers.objective import Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from tests.support.linear import labelled
from tests.support.shipping import shipping

pytestmark = pytest.mark.filterwarnings("error")


def descend(X, y, objective, learning_rate=None):
    options = {"fit_intercept": True, "tol": 1e-4, "max_iter": 5000, "progress": Progress()}
    rows = MemoryRows(Block(X, y))
    return gradient_descent(rows, objective, y.shape[1], learning_rate=learning_rate, **options)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("params", [{}, {"C": np.inf}, {"l1_ratio": 0.7}, {"fit_intercept": False}])
def test_default_steps_fall_to_newtons_answer_on_raw_columns(params, n_classes, convert):
    X, y = labelled(150, 4, n_classes)
    X = convert(X * [1, 3, 0.1, 2] + [0, 2, 0, 0])
    model = LogisticRegression(solver="gd", **params).fit(X, y)
    newton = LogisticRegression(tol=1e-10, **params).fit(X, y)
    assert_allclose(model.coef_, newton.coef_, atol=1e-3)
    assert np.diff(model.loss_curve_).max() <= 1e-12
    assert_allclose(model.loss_curve_[-1], model.objective(X, y))


def test_a_given_rate_takes_the_textbook_steps():
    X, y = labelled(50, 3)
    X += 2
    w, b = np.zeros(3), 0.0
    for _ in range(7):
        errors = expit(X @ w + b) - y
        w, b = w - 0.1 * (X.T @ errors + w / 2) / 50, b - 0.1 * errors.mean()
    with pytest.warns(ConvergenceWarning, match="Increase max_iter"):
        model = LogisticRegression(C=2, solver="gd", learning_rate=0.1, max_iter=7).fit(X, y)
    assert_allclose([*model.coef_[0], *model.intercept_], [*w, b])


def test_ridge_with_offsets_a_constant_column_and_a_strength_for_each_target():
    rng = np.random.default_rng(0)
    Z, Y, l2 = rng.standard_normal((80, 3)) * [1e4, 1, 0], rng.standard_normal((80, 2)), [1.0, 50.0]
    objective = Objective(Loss("squared_error"), Penalty(np.array(l2)[:, None]))
    fit = descend(Z + np.array([1.7e9, 0, 0.1]), Y + 1e6, objective)
    Z -= Z.mean(axis=0)
    expected = [np.linalg.solve(Z.T @ Z + a * np.eye(3), Z.T @ y) for a, y in zip(l2, Y.T)]
    assert_allclose(fit.coef * [1e4, 1, 1], np.multiply(expected, [1e4, 1, 1]), atol=1e-4)


@pytest.mark.parametrize("learning_rate", [5.0, 1e300])
def test_a_rate_that_diverges_is_an_error(learning_rate):
    X, y = labelled(50, 3)
    with pytest.raises(ValueError, match="diverged"):
        descend(X, X[:, :1].copy(), Objective(Loss("squared_error")), learning_rate)
    with pytest.raises(ValueError, match="diverged"):
        LogisticRegression(solver="gd", learning_rate=learning_rate, max_iter=200).fit(30 * X, y)


def test_slow_progress_is_not_taken_for_convergence():
    X, y = labelled(50, 3)
    with pytest.warns(ConvergenceWarning):
        LogisticRegression(solver="gd", learning_rate=1e-14, max_iter=50).fit(X, y)


def test_validation_curve():
    X, y = labelled(150, 3, 3)
    model = LogisticRegression(solver="gd").fit(X[:99], y[:99], X_val=X[99:], y_val=y[99:])
    assert len(model.validation_loss_curve_) == len(model.loss_curve_) == model.n_iter_[0]
    assert_allclose(model.validation_loss_curve_[-1], log_loss(y[99:], model.predict_proba(X[99:])))
    assert not hasattr(model.fit(X, y), "validation_loss_curve_")
    with pytest.raises(ValueError, match="together"):
        model.fit(X, y, X_val=X)
    with pytest.raises(ValueError, match="solver='gd'"):
        LogisticRegression().fit(X, y, X_val=X, y_val=y)


def test_it_runs_on_shipped_blocks():
    X, y = labelled(90, 3)
    with shipping():
        shipped = LogisticRegression(solver="gd").fit(X, y)
    assert_allclose(shipped.coef_, LogisticRegression().fit(X, y).coef_, atol=1e-3)
