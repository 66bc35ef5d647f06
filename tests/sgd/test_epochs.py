"""The epoch kernel against steps taken one by one."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from fastml._data.rows import Block
from fastml._solvers.objective import Loss
from fastml._solvers.progress import Progress
from fastml._solvers.sgd.epochs import Descent, Rule, State, Stopping
from fastml._solvers.sgd.scaling import Scaling
from tests.support.layouts import LAYOUTS
from tests.support.linear import EPSILON, LOSSES

pytestmark = pytest.mark.kernel
UNSCALED = Scaling()


def slow_descent(X, y, weight, name, rule, coef, intercept, n_epochs, sparse):
    """One score's last weights, its averaged ones, and each epoch's objective."""
    loss, w, b, t = LOSSES[name], coef.copy(), intercept, 0
    due, paid, kept, curve = 0.0, np.zeros(len(w)), [], []
    for epoch in range(1, n_epochs + 1):
        l2, total = rule.l2 / (epoch if rule.step == "classic" else 1), 0.0
        for x, target, share in zip(X, y, weight):
            t += 1
            rate, score = rule.rate / (t + rule.offset) ** rule.power, x @ w + b
            value = float(loss(score, target))
            slope = (loss(score + 1e-6, target) - loss(score - 1e-6, target)) / 2e-6
            step, total = -rate * share * slope, total + share * value
            if rule.step == "capped":
                limit = abs(target - score) / (x @ x + rule.intercept_rate)
                step = np.clip(step, -limit, limit)
            elif rule.step == "pa1":
                step = -slope * share * min(rate, value / (x @ x)) if x.any() else 0
            elif rule.step == "pa2":
                step = -slope * share * value / (x @ x + 0.5 / rate)
            shrink = 1 - rate * l2
            w = (shrink if rule.step == "classic" else max(shrink, 0)) * w + step * x
            b = (shrink if rule.step == "classic" else 1) * b + step * rule.intercept_rate
            due += rate * rule.l1
            cut = np.sign(w) * np.maximum(abs(w) - due - np.sign(w) * paid, 0) - w
            cut *= (x != 0) if sparse else 1
            w, paid = w + cut, paid + cut
            if t >= rule.average_from:
                kept.append(np.append(w, b))
        size = w @ w + (b * b if rule.step == "classic" else 0)
        curve.append(total / len(X) + l2 / 2 * size + rule.l1 * abs(w).sum())
    return np.append(w, b), np.mean(kept, axis=0) if kept else None, np.array(curve)


def descend(X, y, name, rule, start, n_epochs=3, weight=None, scaling=UNSCALED, seed=None):
    block, loss, progress = Block(X, y, weight), Loss(name, EPSILON), Progress()
    picks = np.arange(len(y))
    descent = Descent(block, picks, scaling, loss, rule, Stopping(n_epochs), start, seed)
    return descent.run(progress), progress.losses


def assert_matches(name, rule, d=5, k=1, layout="C", dtype=np.float64):
    rng = np.random.default_rng(d)
    X = (rng.normal(size=(21, d)) * (rng.random((21, d)) < 0.7) / np.sqrt(d)).astype(dtype)
    codes, weight = rng.integers(max(k, 2), size=21, dtype=np.int32), rng.uniform(0.5, 1.5, 21)
    y = rng.normal(size=21) if k == 1 and name in list(LOSSES)[5:] else codes
    start = State(rng.normal(size=(k, d)), rng.normal(size=k))
    state, curve = descend(LAYOUTS[layout](X), y, name, rule, start, 3, weight)
    total = 0
    for c in range(k):
        targets = np.where(codes == c + (k == 1), 1.0, -1.0) if y is codes else y
        last, mean, objectives = slow_descent(
            X.astype(float), targets, weight, name, rule, start.coef[c], start.intercept[c], 3,
            layout == "CSR",
        )  # fmt: skip
        total += objectives
        np.testing.assert_allclose([*state.coef[c], state.intercept[c]], last, 1e-6, 1e-7)
        if mean is not None:
            np.testing.assert_allclose(
                [*state.average[0][c], state.average[1][c]], mean, 1e-6, 1e-7
            )
    np.testing.assert_allclose(curve, total, 1e-6)
    assert state.next_step == 3 * 21 + 1


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss(name, k):
    assert_matches(name, Rule(0.1, l2=0.1), k=k)


RULES = {
    "optimal": Rule(10, offset=30, power=1, l2=0.1),
    "invscaling": Rule(0.3, power=0.25, intercept_rate=0.01),
    "no intercept": Rule(0.3, l2=0.1, intercept_rate=0),
    "elastic net": Rule(0.2, l2=0.05, l1=0.03, average_from=1),
    "late average": Rule(0.2, l2=0.05, average_from=30),
    "vanishing factor": Rule(0.5, l2=1.8, average_from=1),
    "zero factor": Rule(0.5, l2=3, average_from=1),
    "capped": Rule(5, "capped", l2=0.01),
    "pa1": Rule(0.5, "pa1"),
    "pa2": Rule(0.5, "pa2"),
    "negative, then zero factor": Rule(1, "classic", l2=2),
    "growing factor": Rule(1.4, "classic", l2=2),
}


@pytest.mark.parametrize("layout", ["C", "CSR"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("d", "k"), [(5, 1), (40, 1), (140, 1), (5, 3)])
def test_every_rule(rule, layout, d, k):
    name = "squared_error" if rule == "capped" else "hinge"
    assert_matches(name, RULES[rule], d, k, layout)


@pytest.mark.parametrize("k", [5, 8, 19])
@pytest.mark.parametrize("name", ["hinge", "log_loss"])
@pytest.mark.parametrize("power", [1, 0], ids=["steady", "vanishing factor"])
@pytest.mark.parametrize("average_from", [np.inf, 1])
def test_many_classes_of_sparse_rows_share_a_table(k, name, power, average_from):
    rule = Rule(0.5, power=power, l2=0.98, average_from=average_from)
    assert_matches(name, rule, 13, k, "CSR")


def test_a_table_of_scaled_columns_ignores_the_thread_count(rng):
    X, y = (
        sp.random_array((3000, 40), density=0.3, format="csr", rng=rng),
        rng.integers(11, size=3000, dtype=np.int32),
    )
    scaling, rule = Scaling(None, rng.uniform(0.5, 1, 40)), Rule(0.05, l2=0.01)
    fit = partial(descend, X, y, "log_loss", rule, State(None, np.zeros(11)), scaling=scaling)
    with threadpool_limits(1, "openmp"):
        alone = fit()[0].coef
    np.testing.assert_array_equal(fit()[0].coef, alone)
    dense = descend(X.toarray(), y, "log_loss", rule, State(None, np.zeros(11)), scaling=scaling)
    np.testing.assert_allclose(alone, dense[0].coef, atol=0.01)


@pytest.mark.parametrize("power", [0, 0.25, 0.6, 1])
def test_rates_follow_the_schedule_over_many_steps(power):
    """With no columns to speak of and a slope of one, the intercept adds up the rates."""
    rule, start = Rule(1e-3, offset=2, power=power), State(None, np.zeros(1))
    state = descend(np.zeros((150, 1)), np.full(150, 9.0), "epsilon_insensitive", rule, start)[0]
    np.testing.assert_allclose(state.intercept, 1e-3 * (np.arange(3.0, 453) ** -power).sum())


@settings(max_examples=20)
@given(
    d=st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 31, 32, 33, 65, 129]),
    k=st.sampled_from([1, 4, 9, 17]),
    layout=st.sampled_from(list(LAYOUTS)),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_every_shape_and_storage(d, k, layout, dtype):
    assert_matches("log_loss", RULES["late average"], d, k, layout, dtype)


@pytest.mark.parametrize("hold", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_scaling_equals_descent_on_scaled_rows(rng, hold):
    Z, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    shift, scale = np.array([100, 0, -3.0]), np.array([0.01, 5, 1])
    X, rule = Z / scale + shift, Rule(0.05, average_from=7)
    start = State(rng.normal(size=(1, 3)), rng.normal(size=1))
    raw_start = State(start.coef * scale, start.intercept - start.coef * scale @ shift)
    plain = descend(Z, y, "huber", rule, start)[0].fit()
    raw = descend(hold(X), y, "huber", rule, raw_start, scaling=Scaling(shift, scale))[0].fit()
    np.testing.assert_allclose(X @ raw.coef.T + raw.intercept, Z @ plain.coef.T + plain.intercept)


@pytest.mark.parametrize("l1", [0, 0.02])
def test_scaling_leaves_the_penalty_on_the_users_weights(rng, l1):
    X = rng.normal(size=(200, 3)) * [5, 1, 0.3]
    y, scaling = X @ [0.2, 1, -2], Scaling(None, 1 / X.std(axis=0))
    rule = Rule(0.03, power=0.25, l2=0.1, l1=l1, intercept_rate=0, average_from=5000)
    coef = descend(X, y, "squared_error", rule, State(None, np.zeros(1)), 100, None, scaling, 0)
    coef = coef[0].fit().coef[0]
    expected = np.linalg.solve(X.T @ X / 200 + 0.1 * np.eye(3), X.T @ y / 200 - l1 * np.sign(coef))
    np.testing.assert_allclose(coef, expected, atol=0.02)


def test_each_epoch_visits_every_row_once_in_a_new_order():
    """Row i sets weight i to the rate at its step."""
    X, y, orders = np.eye(50), np.full(50, 1e9), []
    for first_step in 1, 51:
        start, rule = State(None, np.zeros(1), first_step), Rule(1, power=1, intercept_rate=0)
        steps = 1 / descend(X, y, "epsilon_insensitive", rule, start, 1, seed=3)[0].coef[0]
        np.testing.assert_allclose(np.sort(steps), first_step + np.arange(50))
        orders.append(np.argsort(steps).tolist())
    assert orders[0] != orders[1] and orders[0] != sorted(orders[0])


def test_mismatched_arrays_are_refused():
    X, start = np.ones((4, 2)), State(None, np.zeros(1))
    with pytest.raises(ValueError, match="for 4 rows"):
        descend(X, np.ones(3), "huber", Rule(1), start)
    with pytest.raises(ValueError, match="weights of shape"):
        descend(X, np.ones(4), "huber", Rule(1), start._replace(coef=np.ones((1, 3))))
