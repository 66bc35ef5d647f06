"""The short cut for small fits, against the general solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from fastml._data.rows import Block, MemoryRows
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from fastml._solvers.smooth.newton import Newton
from fastml._solvers.smooth.problem import Problem
from fastml._solvers.smooth.small import fit_if_small


def pose(rng, d, fit_intercept=True, C=0.5, class_weight=(), repeats=1):
    X = rng.normal(size=(200, d)) * 10.0 ** rng.integers(-2, 3, d)
    y = rng.random(200) < expit(X[:, 0] / X[:, 0].std())
    rows = MemoryRows(Block(X.repeat(repeats, axis=1), y.astype(np.int32), rng.random(200)))
    loss = Loss("log_loss", class_weight=class_weight)
    return Problem(rows, Objective(loss, Penalty(1.0), C), 1, fit_intercept)


@pytest.mark.kernel
@pytest.mark.parametrize("d", [1, 7, 8, 20])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_whole_steps_are_those_of_the_textbook(rng, d, fit_intercept):
    problem, progress = pose(rng, d, fit_intercept, class_weight=(2.0, 0.5)), Progress()
    fit = fit_if_small(problem, None, 1e-6, 100, progress)

    block = problem.rows.local("", "")
    X, y = np.column_stack([block.X, np.ones((200, int(fit_intercept)))]), block.y
    weight, ridge = 0.5 * block.weight * np.where(y, 0.5, 2), np.arange(X.shape[1]) < d
    theta, curve = np.zeros(X.shape[1]), []
    for _ in range(fit.n_iter):
        p = expit(X @ theta)
        hessian = X.T * (weight * p * (1 - p)) @ X + np.diag(ridge)
        theta -= np.linalg.solve(hessian, X.T @ (weight * (p - y)) + ridge * theta)
        curve.append(weight @ np.logaddexp(0, (1 - 2 * y) * (X @ theta)) + ridge @ theta**2 / 2)
    assert_allclose(progress.losses, curve, rtol=1e-10)
    assert_allclose(X @ theta, block.X @ fit.coef[0] + fit.intercept, atol=1e-8)

    newton, optimum = Newton(problem, None, 1e-14), Progress()
    newton.run(100, optimum)
    assert curve[-1] <= (1 + 1e-6) * optimum.losses[-1]


def test_a_start_at_the_optimum_takes_one_iteration(rng):
    problem = pose(rng, 3)
    fit = fit_if_small(problem, None, 1e-10, 100, Progress())
    assert fit_if_small(problem, fit, 1e-6, 100, Progress()).n_iter == 1


def test_a_request_to_stop_is_obeyed(rng):
    class Impatient(Progress):
        def report(self, loss, solution=None):
            self.seen = solution()
            return self.seen.n_iter == 2

    progress = Impatient()
    fit = fit_if_small(pose(rng, 3), None, 1e-12, 100, progress)
    assert fit.n_iter == 2
    assert_allclose(fit.coef, progress.seen.coef, rtol=0)


@pytest.mark.parametrize(
    ("options", "start", "max_iter"),
    [
        pytest.param({}, None, 1, id="few iterations"),
        pytest.param({"C": 1e14, "repeats": 2}, None, 100, id="singular"),
        pytest.param({}, LinearFit(np.zeros((1, 3)), np.array([15.0])), 100, id="overshoot"),
    ],
)
def test_it_gives_up_without_a_trace(rng, options, start, max_iter):
    progress = Progress()
    assert fit_if_small(pose(rng, 3, **options), start, 1e-6, max_iter, progress) is None
    assert not progress.losses
