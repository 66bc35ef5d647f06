"""Each method proves its answer with multipliers, which these tests check on their own."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from fastml._data.rows import Block
from fastml._ext.barrier import Hinges
from fastml._ext.dual import DualDescent
from fastml._solvers.linear_svm.columns import improve_by_columns
from fastml._solvers.linear_svm.driver import _suits_newton
from fastml._solvers.linear_svm.interior import interior_point, interior_points
from fastml._solvers.linear_svm.problem import Problem, class_hinges, tube_hinges
from fastml._solvers.linear_svm.repeats import merge_repeats
from fastml._solvers.linear_svm.row_space import rotate
from fastml._solvers.linear_svm.working_set import improve, working_set_size
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from tests.support.linear import labelled
from tests.svm.linear_oracles import primal_and_dual

storages = pytest.mark.parametrize("hold", [np.asarray, sp.csr_array], ids=["dense", "sparse"])


@pytest.mark.kernel
@given(
    d=st.sampled_from([1, 7, 8, 9, 17, 70]),
    storage=st.sampled_from(["float64", "float32", "sparse"]),
    epsilon=st.sampled_from([None, 0.0, 0.3]),
    squared=st.booleans(),
    free=st.booleans(),
)
def test_descent_measures_its_gap_and_closes_it(d, storage, epsilon, squared, free):
    X, codes = labelled(50, d, 3, density=0.8)
    X, rng = X.astype(np.float32).astype(float), np.random.default_rng(0)
    cost, y = rng.uniform(0.1, 1, 50) / d, codes if epsilon is None else X[:, 0] + codes
    k, shift = 3 if y is codes else 1, X.mean(axis=0) if free and storage != "sparse" else None
    descent = DualDescent(
        sp.csr_array(X) if storage == "sparse" else X.astype(storage), y, cost, shift,
        np.arange(k, dtype=np.int32), np.zeros(k) if free else None, epsilon or 0, squared,
    )  # fmt: skip
    for max_epochs in 1, *[300] * 5:
        objectives, gaps, _ = descent.advance(np.full(k, 1e-9), max_epochs)
        for c in range(k):
            primal, dual = primal_and_dual(
                X if shift is None else X - shift, np.where(y == c, 1, -1) if y is codes else y,
                cost, descent.coef[c], descent.intercept[c], descent.multipliers[c], epsilon,
                squared, free=free,
            )  # fmt: skip
            assert [objectives[c], gaps[c]] == pytest.approx([primal, primal - dual], abs=1e-9)
    assert (gaps < 1e-5 * objectives).all()


def views(hinges, n):
    """The shortfalls, duals, slacks, stiffnesses and the exchange, by the rows of barrier.pxd."""
    rows = np.asarray(hinges.table)[:, :n]
    return rows[2], rows[6:8], rows[8:10], rows[3], rows[4]


@pytest.mark.kernel
@pytest.mark.parametrize("n", [1, 7, 8, 9, 33])
def test_a_hinges_step_solves_its_newton_equations(n, rng):
    sign, cost = rng.choice([-1.0, 1.0], n), rng.uniform(1, 2, n)
    a, shortfall, scores = rng.uniform(0.1, 0.9, n), rng.normal(size=n), rng.normal(size=n)
    (surplus, loss), mu = rng.uniform(0.5, 1, (2, n)), 0.2
    hinges = Hinges(sign, cost, 0)
    shortfalls, duals, slacks, stiffness, exchange = views(hinges, n)
    shortfalls[:], duals[:], slacks[:] = shortfall, (a, 1 - a), (surplus, loss)
    expected = cost @ (a * surplus + (1 - a) * loss), cost @ np.maximum(shortfall, 0)
    assert hinges.linearise() == pytest.approx(expected)

    errors = np.zeros((2, n))
    for corrected in False, True:
        hinges.aim(mu, corrected)
        forces, exchange[:] = exchange.copy(), scores
        length, bend = hinges.respond()
        systems = [[[s, x, 0], [-t, 0, 1 - x], [0, -1, 1]] for s, t, x in zip(surplus, loss, a)]
        wanted = mu / cost - [a * surplus, (1 - a) * loss] - errors
        wanted = np.column_stack([*wanted, shortfall - sign * scores - loss + surplus])
        da, d_surplus, d_loss = np.linalg.solve(systems, wanted[..., None])[..., 0].T
        errors = np.array([da * d_surplus, -da * d_loss])
        assert bend == pytest.approx(cost @ errors.sum(axis=0))
        np.testing.assert_allclose(forces - stiffness * scores, sign * cost * (a + da))

    old, change = np.array([a, 1 - a, surplus, loss]), np.array([da, -da, d_surplus, d_loss])
    assert length == pytest.approx(min(1, 0.995 / (-change / old).max()))
    hinges.move(length)
    np.testing.assert_allclose(np.vstack([duals, slacks]), old + length * change)
    np.testing.assert_allclose(shortfalls, shortfall - length * sign * scores)


def assert_solves(solve, n, d, hold=np.asarray, task="l2", C=1.0, free=True, density=0.5):
    X, codes = labelled(n, d, density=density)
    X[:, 0] = 100 * (X[:, 0] + 9 * codes * ("separable" in task))
    cost, y = C * np.random.default_rng(0).uniform(0.5, 2, n), 2.0 * codes - 1
    hinges, epsilon, l1, squared = class_hinges(y > 0), None, "l1" in task, "squared" in task
    if "tube" in task:
        y, epsilon = y + X[:, -1], 0.3
        hinges = tube_hinges(y, epsilon)
    *_, found = solve(Problem(hold(X), *hinges, cost, None, free, l1, squared), 1e-5)
    primal, dual = primal_and_dual(
        X, y, cost, found.coef, found.intercept, found.multipliers, epsilon, squared, l1, free
    )
    assert found.objective == pytest.approx(primal) and found.is_within(1e-5)
    assert primal - dual < 1.1e-5 * primal
    assert free or found.intercept == 0
    return found


@pytest.mark.parametrize("task", ["l2", "l1", "tube", "squared l2", "squared l1", "squared tube"])
@pytest.mark.parametrize("C", [1e-3, 1, 1e3])
@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize(("n", "d"), [(100, 5), (30, 40)])
@pytest.mark.parametrize("small_step", [0, np.inf], ids=["large", "small"])
def test_the_interior_point_method(n, d, task, C, free, small_step, monkeypatch):
    monkeypatch.setattr("fastml._solvers.linear_svm.design.SMALL_STEP", small_step)
    assert_solves(lambda *args: [interior_point(*args)], n, d, task=task, C=C, free=free)


@pytest.mark.kernel
@pytest.mark.parametrize("d", [1, 7, 8, 9, 25, 70])
@pytest.mark.parametrize("n", [15, 16, 129, 300])
@pytest.mark.parametrize("task", ["l2", "squared l1", "tube"])
def test_small_systems_take_the_steps_of_large_ones(n, d, task, monkeypatch):
    small = assert_solves(improve, n, d, task=task)
    monkeypatch.setattr("fastml._solvers.linear_svm.design.SMALL_STEP", 0)
    expected = assert_solves(improve, n, d, task=task)
    np.testing.assert_allclose(small.coef, expected.coef, atol=1e-7)


@pytest.mark.kernel
def test_problems_side_by_side_get_the_answers_that_they_get_alone():
    X, codes = labelled(400, 12, 40)
    X[:, 3], X[:, 5] = 7, X[:, 4]
    problems = [Problem(X, *class_hinges(codes == k), np.ones(400)) for k in range(41)]
    for problem, found in zip(problems, interior_points(problems, 1e-5), strict=True):
        np.testing.assert_equal(found, interior_point(problem, 1e-5))
        assert found.is_within(1e-5) and abs(found.coef[3]) < 1e-9


@pytest.mark.kernel
@pytest.mark.parametrize("n_squared", [0, 9])
def test_hinges_start_on_the_central_path_and_in_balance(n_squared, rng):
    sign, cost, shortfall = (-1.0) ** np.arange(9), rng.uniform(1, 2, 9), rng.normal(size=9)
    hinges = Hinges(sign, cost, n_squared)
    shortfalls, duals, slacks, *_ = views(hinges, 9)
    shortfalls[:] = shortfall
    hinges.centre(1.0, 0.3)
    (a, rest), (surplus, loss) = duals, slacks
    np.testing.assert_allclose((a / 2 if n_squared else loss) - surplus, shortfall)
    np.testing.assert_allclose(cost * a * surplus, 0.3)
    hinges.balance(9)
    assert sign * cost @ a == pytest.approx(0, abs=1e-14)
    np.testing.assert_allclose(rest, 1 if n_squared else 1 - a)


@pytest.mark.parametrize("tol", [1e-4, 1e-8])
def test_large_multipliers_that_cancel_do_not_lift_the_bound_above_the_optimum(tol, rng):
    X = rng.normal(size=(240, 13)) * np.logspace(-2, 3, 13)
    w = rng.normal(size=13) / 1000
    found = interior_point(Problem(X, *tube_hinges(X @ w, 0), np.full(240, 1000.0)), tol)
    assert [found.objective, found.bound] == pytest.approx([w @ w / 2] * 2, rel=2e-4)


def test_the_interior_point_method_without_factors(monkeypatch):
    monkeypatch.setattr("fastml._solvers.linear_svm.design.MAX_FACTORED", 0)
    monkeypatch.setattr("fastml._solvers.linear_svm.design.SMALL_COPY", 0)
    assert_solves(improve, 80, 60, sp.csr_array, density=0.1)


@storages
@pytest.mark.parametrize("task", ["l2", "l1", "tube"])
def test_merged_rows_prove_a_bound_for_all(task, hold):
    assert working_set_size(9000, 4) < 9000
    assert_solves(improve, 9000, 4, hold, task)


def test_a_squared_loss_merges_the_rows_that_a_start_leaves_without_loss():
    start = LinearFit(np.array([[0.003, 0, 0, 0]]), np.array([-1.3]))
    assert_solves(lambda *args: improve(*args, start), 9000, 4, task="squared, separable")


@storages
@pytest.mark.parametrize("free", [True, False])
def test_a_few_columns_prove_a_bound_for_all(hold, free):
    found = assert_solves(improve_by_columns, 60, 900, hold, "l1", free=free)
    assert np.count_nonzero(found.coef) <= 70


@storages
@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize("flaw", ["none", "repeated row", "huge column"])
def test_the_span_of_the_rows_keeps_scores_and_lengths(hold, free, flaw, rng):
    X = rng.normal(size=(12, 40)) * (np.arange(40) != 5)
    X[3] = X[3 + (flaw == "repeated row")]
    X[:, 9] *= 1e7 if flaw == "huge column" else 1
    Z, restore = rotate(hold(X), free, 1e-6)
    v, b = rng.normal(size=(2, Z.shape[1])), rng.normal(size=2)
    w, intercept = restore(v, b)
    np.testing.assert_allclose(X @ w.T + intercept, Z @ v.T + b, atol=1e-7)
    np.testing.assert_allclose(w @ w.T, v @ v.T)
    assert Z.shape[1] == np.linalg.matrix_rank(X - free * X[0])


@pytest.mark.parametrize("weight", [None, np.arange(20_000) % 4.0], ids=["plain", "weighted"])
@storages
def test_repeated_rows_are_merged_with_their_weight(hold, weight, rng):
    X, y = rng.integers(0, 2, (20_000, 3)).astype(float), rng.integers(0, 3, 20_000, np.int32)
    merged = merge_repeats(Block(hold(X), y, weight))
    expected = np.bincount((X @ [1, 2, 4] + 8 * y).astype(int), weight)
    codes = (merged.X @ [1, 2, 4] + 8 * merged.y).astype(int)
    assert merged.n_rows == 24
    np.testing.assert_array_equal(merged.weight, expected[codes])


def test_rows_that_only_look_alike_are_not_merged():
    block = Block(np.zeros((2000, 2)), np.ones(2000))
    block.X[1, 1] = 1e-30
    assert merge_repeats(block) is block


def test_enough_large_columns_to_separate_the_rows_rule_out_newton(rng):
    X, y = rng.normal(size=(30, 400)), np.arange(30) % 2
    objective = Objective(Loss("squared_hinge"), Penalty(l1=1.0), scale=0.1, mean=False)
    assert _suits_newton(Block(X, y), objective, 1)
    X[:, :30] *= 1000
    assert not _suits_newton(Block(X, y), objective, 1)
