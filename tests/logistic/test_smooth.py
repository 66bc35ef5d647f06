"""The Newton-type solver reaches the optimum by each of its routes."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from fastml._data.rows import Block, MemoryRows
from fastml._ext.margins import Order
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from fastml._solvers.smooth import minimise
from fastml._solvers.smooth.plans import Plan
from tests.support.linear import CLASSIFYING, EPSILON, labelled, optimality_violation
from tests.support.shipping import ShippingRows

pytestmark = pytest.mark.filterwarnings("error")

PENALTIES = {
    "none": Penalty(),
    "l2": Penalty(l2=1.0),
    "l1": Penalty(l1=2.0),
    "net": Penalty(1.0, 1.0),
}
SMOOTH = ["log_loss", "softmax", "squared_hinge", "modified_huber", "squared_error", "huber"]


def solve(X, y, objective, k=1, weight=None, feeder=MemoryRows, **options):
    options = {
        "fit_intercept": True,
        "tol": 1e-4,
        "max_iter": 100,
        "progress": Progress(),
    } | options
    return minimise(feeder(Block(X, y, weight)), objective, k, **options)


def assert_optimal(X, y, objective, k=1, weight=None, **options):
    """A tight fit meets the optimality conditions, and a default fit is within 1e-6 of it."""
    tight = solve(X, y, objective, k, weight, tol=1e-12, **options)
    intercept = tight.intercept if options.get("fit_intercept", True) else None
    name, (l2, l1) = objective.loss.name, objective.penalty
    assert optimality_violation(name, X, y, tight.coef, intercept, l2, l1, weight) < 1e-6
    usual, rows = solve(X, y, objective, k, weight, **options), MemoryRows(Block(X, y, weight))
    assert_allclose(objective.value(rows, *usual[:2]), objective.value(rows, *tight[:2]), rtol=1e-6)
    return tight


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("name", [*SMOOTH, "squared_epsilon_insensitive"])
def test_every_loss_and_penalty(name, penalty, fit_intercept):
    X, y = labelled(200, 6, 3)
    if name not in CLASSIFYING:
        y = X[:, :3] + np.random.default_rng(0).standard_normal((200, 3)) + 5
    objective = Objective(Loss(name, EPSILON), PENALTIES[penalty])
    assert_optimal(X, y, objective, 3, np.arange(200.0) % 3, fit_intercept=fit_intercept)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("name", "plan", "penalty"),
    [
        (name, plan, penalty)
        for name, plan, penalties in [
            ("log_loss", Plan(Order.DIAGONAL, 0, 1, 1e10), PENALTIES),
            ("squared_hinge", Plan(Order.DIAGONAL, 0, 1, 1e10), PENALTIES),
            ("softmax", Plan(Order.DIAGONAL, 0, 1, 1e10), PENALTIES),
            ("log_loss", Plan(Order.BLOCKS, 30, 4, 1e4), PENALTIES),
            ("log_loss", Plan(Order.BLOCKS, 0, 6, 1), PENALTIES),
            ("softmax", Plan(Order.BLOCKS, 30, 4, 1e4), ["none", "l2"]),
            ("softmax", Plan(Order.PAIRS, 30, 4, 1e4), PENALTIES),
        ]
        for penalty in penalties
    ],
)
def test_every_model_of_the_hessian(name, plan, penalty, convert):
    k = 3 if name == "softmax" else 1
    X, y = labelled(3000, 8, max(k, 2), density=0.5)
    X *= np.logspace(-2, 3, 8)
    with mock.patch("fastml._solvers.smooth.newton.list_plans", return_value=[plan]):
        assert_optimal(convert(X), y, Objective(Loss(name), PENALTIES[penalty]), k)


@pytest.mark.parametrize("feeder", [MemoryRows, ShippingRows.split])
@pytest.mark.parametrize("penalty", ["l2", "l1", "net"])
@pytest.mark.parametrize(("name", "k"), [("log_loss", 1), ("softmax", 3), ("squared_hinge", 3)])
@pytest.mark.parametrize("density", [1.0, 0.1])
def test_more_columns_than_rows(density, name, k, penalty, feeder):
    X, y = labelled(60, 420, max(k, 2), density=density)
    X = X if density == 1 else sp.csr_array(X)
    assert_optimal(X, y, Objective(Loss(name), PENALTIES[penalty]), k, feeder=feeder)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_many_rows_with_a_column_that_a_sample_misleads_on(penalty):
    X, y = labelled(17_000, 4)
    X[:, 0] = np.arange(17_000) < 10
    assert_optimal(X, y, Objective(Loss("log_loss"), PENALTIES[penalty]))


@pytest.mark.parametrize("distance", [0, 3, 1e4, 1e200])
def test_any_start_gives_the_same_answer(distance):
    X, y = labelled(100, 4)
    objective = Objective(Loss("log_loss"), Penalty(l2=1.0))
    start = LinearFit(np.full((1, 4), float(distance)), np.ones(1))
    assert_optimal(X, y, objective, start=start)


def test_a_row_that_passes_a_corner_of_the_loss_does_not_end_the_fit():
    rng = np.random.default_rng(619)
    n, d = rng.integers(10, 300), rng.integers(2, 60)
    X = rng.normal(size=(n, d)) * 10 ** rng.uniform(-1, 2, d)
    y = X @ (rng.normal(size=d) / X.std(axis=0)) + rng.normal(size=n) * rng.choice([0.01, 0.3])
    loss = Loss("squared_epsilon_insensitive", EPSILON)
    objective = Objective(loss, Penalty(l2=10 ** -rng.uniform(0, 3)))
    assert_optimal(X, y[:, None], objective, max_iter=1000)


def test_running_out_of_iterations_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fit = solve(*labelled(100, 4), Objective(Loss("log_loss")), max_iter=1)
    assert fit.n_iter == 1


def test_softmax_on_two_classes_is_logistic_regression():
    X, y = labelled(200, 4)
    two, one = solve(X, y, Objective(Loss("softmax")), 2), solve(X, y, Objective(Loss("log_loss")))
    assert_allclose(np.diff(two.coef, axis=0), one.coef, rtol=1e-6)
    assert_allclose(np.diff(two.intercept), one.intercept, rtol=1e-6)


@pytest.mark.parametrize(("name", "k"), [("log_loss", 1), ("softmax", 3)])
def test_columns_that_occur_once_or_never(name, k):
    X, y = labelled(40, 5, max(k, 2))
    X = sp.hstack([X, sp.random_array((40, 10_000), density=0.002, random_state=0)], format="csr")
    objective = Objective(Loss(name), PENALTIES["l2"])
    assert_optimal(X, y, objective, k, start=solve(X, y[::-1].copy(), objective, k))


def test_a_softmax_start_need_not_sum_to_zero():
    X, y = labelled(100, 4, 3)
    start = LinearFit(np.full((3, 4), 0.1), np.ones(3))
    start = start._replace(coef=start.coef + solve(X, y, Objective(Loss("softmax")), 3).coef)
    assert_optimal(X, y, Objective(Loss("softmax"), PENALTIES["l2"]), 3, start=start)
