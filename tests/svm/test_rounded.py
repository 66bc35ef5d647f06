"""Newton's method on rounded corners, against objectives written out and the interior point."""

import numpy as np
import pytest
import scipy.sparse as sp

from fastml import LinearSVC
from fastml._ext.rounded import RoundedNewton
from fastml._solvers.linear_svm.interior import interior_point
from fastml._solvers.linear_svm.problem import Problem, class_hinges, tube_hinges
from fastml._solvers.linear_svm.rounded import round_corners
from tests.svm.linear_oracles import primal_and_dual

HOLDERS = {
    "dense": np.asarray,
    "fortran": np.asfortranarray,
    "float32": np.float32,
    "sparse": sp.csr_array,
}


def noisy(n, d, rng):
    X = rng.normal(size=(n, d)).astype(np.float32).astype(float)
    return X, X @ rng.normal(size=d) / d**0.5 + 0.3 + rng.normal(size=n)


@pytest.mark.kernel
@pytest.mark.parametrize("storage", HOLDERS)
@pytest.mark.parametrize("epsilon", [None, 0.0, 0.3])
@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize(("n", "d"), [(61, 1), (200, 8), (1003, 17), (9001, 3)])
def test_the_multipliers_prove_the_gap(n, d, free, epsilon, storage, rng):
    (X, y), cost = noisy(n, d, rng), rng.uniform(0.05, 0.2, n)
    y = np.sign(y) if epsilon is None else y
    hinges = class_hinges(y > 0) if epsilon is None else tube_hinges(y, epsilon)
    found = round_corners(Problem(HOLDERS[storage](X), *hinges, cost, None, free), 1e-5, 1.0)
    primal, dual = primal_and_dual(
        X, y, cost, found.coef, found.intercept, found.multipliers, epsilon, free=free, balance=1e-5
    )
    assert found.objective == pytest.approx(primal, rel=1e-10) and found.is_within(1e-5)
    assert primal - dual < 1.1e-5 * primal
    assert free or found.intercept == 0


@pytest.mark.parametrize("offset", [0, 100, 1e9])
@pytest.mark.parametrize("start", [0, 5])
def test_tall_rows_take_few_steps_from_anywhere(offset, start, rng):
    X, y = noisy(5000, 6, rng)
    X += offset
    problem = Problem(X, *class_hinges(y > 0), np.ones(5000), X.mean(axis=0))
    newton = RoundedNewton(problem, np.full(6, start), start, 4)
    assert newton.solve(1e-4) and newton.n_steps < 25
    shortfalls = problem.shortfalls(newton.coef, newton.intercept)
    assert newton.objective == pytest.approx(problem.objective(newton.coef, shortfalls), rel=1e-9)
    assert newton.bound <= interior_point(problem, 1e-9).objective <= newton.objective


@pytest.mark.parametrize("seed", range(40))
def test_hard_problems_are_solved_or_given_up(seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(20, 300), rng.integers(1, 5)
    X = np.round(rng.normal(size=(n, d)), seed % 3) * 10 ** rng.uniform(-2, 4, d)
    y = X[:, 0] / X[:, 0].std() + (seed % 2) * rng.normal(size=n)
    hinges = class_hinges(y > 0.1) if seed % 4 < 2 else tube_hinges(y, 0.1)
    problem = Problem(X, *hinges, np.full(n, 10 ** rng.uniform(-2, 5)))
    best = interior_point(problem, 1e-7)
    found = round_corners(problem, 1e-4, 1.0) or best
    objective = problem.objective(found.coef, problem.shortfalls(found.coef, found.intercept))
    assert objective <= best.objective * (1 + 1.1e-4)


def test_a_sample_may_miss_a_class(rng):
    X, y = rng.normal(size=(7000, 2)), np.arange(7000) % 7 == 1
    X[y] += 2
    best = interior_point(Problem(X, *class_hinges(y), np.ones(7000)), 1e-8).objective
    assert LinearSVC(loss="hinge").fit(X, y).objective(X, y) == pytest.approx(best, rel=1e-4)


def test_mismatched_arrays_are_refused():
    problem = Problem(np.ones((5, 2)), *class_hinges(np.arange(4) > 1), np.ones(5))
    with pytest.raises(ValueError, match="5 rows"):
        RoundedNewton(problem, np.zeros(2), 0, 1)


def test_rows_that_can_be_fitted_exactly_are_given_up_early(rng):
    X = rng.normal(size=(2000, 20))
    problem = Problem(X, *tube_hinges(X @ rng.normal(size=20), 0.0), np.full(2000, 100.0))
    newton = RoundedNewton(problem, np.zeros(20), 0, 16)
    assert not newton.solve(1e-4) and newton.n_steps < 12
