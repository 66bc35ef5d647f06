import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog
from sklearn import svm
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.exceptions import ConvergenceWarning

from fastml import LinearSVC, LinearSVR
from fastml._solvers.linear_svm.interior import interior_point
from fastml._solvers.linear_svm.problem import Problem, class_hinges
from tests.support.layouts import LAYOUTS
from tests.support.linear import labelled, optimality_violation
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
storages = pytest.mark.parametrize("hold", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
every_loss = pytest.mark.parametrize(
    "loss", ["hinge", "squared_hinge", "epsilon_insensitive", "squared_epsilon_insensitive"]
)


def task(loss, n=120, d=5, **params):
    X, y = labelled(n, d, 3)
    if "hinge" in loss:
        return LinearSVC(loss=loss, **params), X, y
    return LinearSVR(loss=loss, epsilon=0.1, **params), X, y + X[:, 0]


# The weight checks compare predictions to 1e-7, which takes a gap of about the square of that.
@estimator_checks([LinearSVC(tol=1e-10), LinearSVR(loss="squared_epsilon_insensitive", tol=1e-10)])
def test_protocol(estimator, check):
    check(estimator)


@estimator_checks([LinearSVC(loss="hinge"), LinearSVR()], lambda model: True)
def test_protocol_of_plain_losses(estimator, check):
    check(estimator)


@storages
@pytest.mark.parametrize(
    ("n", "d", "C"), [(200, 6, 0.01), (200, 6, 3), (40, 300, 0.01), (40, 300, 3), (300, 250, 0.01)]
)
def test_plain_losses_reach_libsvms_optimum(hold, n, d, C):
    X, y = labelled(n, d, density=0.5)
    pairs = [
        (LinearSVC(loss="hinge", C=C), svm.SVC(kernel="linear", C=C, tol=1e-5), y),
        (LinearSVR(epsilon=0.1, C=C), svm.SVR(kernel="linear", C=C, tol=1e-5), y + X[:, 0]),
    ]
    for model, exact, target in pairs:
        found, exact = model.fit(hold(X), target).objective(X, target), exact.fit(X, target)
        assert found <= 1.0001 * model.objective(X, target, exact.coef_, exact.intercept_)
        assert model.loss_curve_[-1] == pytest.approx(found)


@storages
@pytest.mark.parametrize(("n", "d"), [(200, 6), (40, 300), (300, 250)])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("unit", [1, 300])
def test_the_squared_hinge_reaches_a_stationary_point(hold, n, d, penalty, unit):
    X, y = labelled(n, d, 3, density=0.5)
    X[:, :3] *= unit
    model = LinearSVC(penalty, C=0.1, tol=1e-6).fit(hold(X), y)
    strength = {penalty: 10.0}
    assert (
        optimality_violation("squared_hinge", X, y, model.coef_, model.intercept_, **strength)
        < 1e-4
    )


@pytest.mark.parametrize(("n", "d"), [(60, 30), (40, 400)])
def test_an_l1_hinge_reaches_the_linear_programs_optimum_with_exact_zeros(n, d):
    X, y = labelled(n, d)
    signed = (2 * y[:, None] - 1) * np.c_[X, -X, np.ones(n), -np.ones(n)]
    costs = np.r_[np.ones(2 * d), 0, 0, np.full(n, 0.2)]
    exact = linprog(costs, -np.c_[signed, np.eye(n)], -np.ones(n))
    model = LinearSVC("l1", "hinge", C=0.2).fit(X, y)
    assert model.objective(X, y) == pytest.approx(exact.fun, rel=1e-4)
    assert np.count_nonzero(model.coef_) <= np.count_nonzero(exact.x[: 2 * d]) + 2


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("n", "d", "free"), [(200, 4, True), (20, 60, True), (20, 60, False)])
def test_targets_that_can_be_met_exactly_get_the_shortest_weights(n, d, free, seed):
    """The loss then vanishes at the optimum, and C magnifies any error in a score."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * 30 + (0 if free else 1000)
    y = X @ rng.normal(size=d) / 1e4
    shortest = np.linalg.lstsq(X - free * X.mean(axis=0), y - free * y.mean())[0]
    model = LinearSVR(C=1000, fit_intercept=free).fit(X, y)
    assert model.objective(X, y) <= (1 + 1.1e-4) * (shortest @ shortest) / 2


@pytest.mark.parametrize("patience", [1, 1000])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_newtons_method_may_hand_over_at_any_point(patience, penalty, monkeypatch):
    """One class is separable from the rest, and the others are not."""
    X, y = labelled(1200, 20, 3)
    X[:, 0] += 1000 + 10 * (y == 0)
    expected = LinearSVC(penalty, C=100).fit(X, y).objective(X, y)
    monkeypatch.setattr("fastml._solvers.linear_svm.driver.USUAL_ITERATIONS", patience)
    model = LinearSVC(penalty, C=100).fit(X, y)
    assert [model.objective(X, y), model.loss_curve_[-1]] == pytest.approx([expected] * 2, 1e-5)


@storages
@pytest.mark.parametrize("C", [1, 1e4])
def test_raw_data_converges(hold, C):
    for model, (X, y) in [
        (LinearSVC(C=C), load_breast_cancer(return_X_y=True)),
        (LinearSVC(loss="hinge", C=C), load_breast_cancer(return_X_y=True)),
        (LinearSVR(C=C), load_diabetes(return_X_y=True, scaled=False)),
    ]:
        found = model.fit(hold(X), y).objective(X, y)
        assert found <= 1.0001 * model.set_params(tol=1e-6).fit(X, y).objective(X, y)


@storages
@every_loss
@pytest.mark.parametrize(("n", "d"), [(120, 5), (30, 250), (6000, 3)])
def test_a_shift_changes_only_the_intercept(hold, loss, n, d):
    model, X, y = task(loss, n, d)
    expected, coef = model.fit(X, y).objective(X, y), model.coef_
    X, y = X + 1e6 * (np.arange(d) < 2), y if "hinge" in loss else y + 1e6
    assert model.fit(hold(X), y).objective(X, y) == pytest.approx(expected, rel=2e-4)
    np.testing.assert_allclose(model.coef_, coef, atol=0.03 * abs(coef).max())


@every_loss
@pytest.mark.parametrize(("n", "d"), [(120, 5), (30, 250)])
def test_weights_equal_repeats(loss, n, d, rng):
    model, X, y = task(loss, n, d, C=0.01)
    weight = rng.integers(4, size=n)
    repeated = X.repeat(weight, axis=0), y.repeat(weight)
    expected = model.fit(*repeated).objective(*repeated)
    assert model.fit(X, y, weight).objective(*repeated) == pytest.approx(expected, rel=1e-4)


@every_loss
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "d"), [(6000, 3), (30, 250)])
def test_storage_changes_nothing_and_is_not_changed(loss, layout, n, d):
    model, X, y = task(loss, n, d)
    X = X.astype(np.float32).astype(float)
    expected = model.fit(X, y).objective(X, y)
    for dtype in np.float32, np.float64:
        held = LAYOUTS[layout](X.astype(dtype))
        assert model.fit(held, y).objective(X, y) == pytest.approx(expected, rel=1e-4)
        assert not abs(held - X).max()


@every_loss
@pytest.mark.parametrize(("n", "d"), [(120, 5), (30, 250)])
def test_without_an_intercept_liblinear_has_the_same_objective(loss, n, d):
    model, X, y = task(loss, n, d, fit_intercept=False, C=0.1)
    theirs = getattr(svm, type(model).__name__)(**model.get_params())
    theirs.set_params(tol=1e-6, max_iter=10**6, random_state=0).fit(X, y)
    assert not model.fit(X, y).intercept_.any()
    assert model.objective(X, y) == pytest.approx(model.objective(X, y, theirs.coef_), rel=1e-4)


@every_loss
@pytest.mark.parametrize(("n", "d"), [(6000, 3), (30, 250), (300, 250)])
@pytest.mark.parametrize("C", [1e-4, 10])
def test_nan_is_found_in_any_row(loss, n, d, C):
    model, X, y = task(loss, n, d, C=C)
    X[n - 2, 1] = np.nan
    for weight in None, np.arange(n) != n - 2:
        with pytest.raises(ValueError, match="NaN"):
            model.fit(X, y, weight)


@storages
def test_targets_inside_the_tube_need_no_weights(hold, rng):
    model = LinearSVR(epsilon=1).fit(hold(rng.normal(size=(20, 3))), 7 + rng.random(20))
    assert not model.coef_.any() and 7 < model.intercept_[0] < 8


@every_loss
@pytest.mark.parametrize("max_iter", [0, 1])
def test_running_out_of_iterations_warns(loss, max_iter):
    model, X, y = task(loss, 400, 250, max_iter=max_iter, C=0.003, tol=1e-8)
    with pytest.warns(ConvergenceWarning, match="Increase max_iter"):
        assert model.fit(X, y).n_iter_ == max_iter


@every_loss
def test_only_squared_losses_fit_in_passes(loss):
    model, X, y = task(loss)
    expected = model.fit(X, y).objective(X, y)
    if "squared" not in loss:
        with shipping(), pytest.raises(TypeError, match=f"squared_{loss}"):
            model.fit(X, y)
        return
    with shipping():
        model.fit(X, y)
    assert model.objective(X, y) == pytest.approx(expected, rel=1e-6)


def test_margins():
    X, y = [[0, 0], [3, 4], [-3, -4], [6, 8]], ["a", "b", "a", "b"]
    model = LinearSVC(loss="hinge", C=100, tol=1e-9).fit(X, y)
    for _ in "dense", "sparse":
        functional, geometric = model.margins(X, ["a", "b", "a", "a"])
        np.testing.assert_allclose(functional, [1, 1, 3, -3], 1e-6)
        np.testing.assert_allclose(geometric, [2.5, 2.5, 7.5, -7.5], 1e-6)
        model.sparsify()
    with pytest.raises(ValueError, match="do not exist"):
        model.margins(X, ["a", "b", "c", "a"])
    with pytest.raises(ValueError, match="need 2 classes"):
        LinearSVC().fit(X, [0, 1, 2, 2]).margins(X, [0, 1, 2, 2])


@pytest.mark.parametrize("unit", [1e3, 1e5])
def test_a_vanishing_squared_hinge_still_finds_the_widest_margin(unit, rng):
    X = rng.normal(size=(2000, 6))
    X = X[np.abs(X[:, 0]) > 0.05]
    y = X[:, 0] > 0
    widest = LinearSVC(loss="hinge", C=1e6, tol=1e-8).fit(X, y).coef_
    np.testing.assert_allclose(LinearSVC(C=1e7).fit(unit * X, y).coef_ * unit, widest, atol=0.03)


def test_a_squared_fit_does_not_end_on_a_step_that_passed_a_corner():
    rng = np.random.default_rng(4718)  # its last decrement hides an error of 2e-5
    d = rng.integers(2, 40)
    n = int(d * rng.uniform(1, 25)) + 5
    X = np.exp(rng.normal(size=(n, d)) * 1.5) * (rng.random((n, d)) < 0.3)
    y = X @ rng.normal(size=d) / d**0.5 + rng.choice([0, 0.05, 0.5]) * rng.normal(size=n)
    X *= 10 ** rng.uniform(0, rng.choice([0, 3]), d)
    model = LinearSVR(C=10 ** rng.uniform(-1, 4), epsilon=0.3, loss="squared_epsilon_insensitive")
    found = model.fit(X, y).objective(X, y)
    assert found == pytest.approx(model.set_params(tol=1e-9).fit(X, y).objective(X, y), rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("d", "spread"), [(2, 1e-3), (5, 1e-3), (100, 5e-3)])
def test_a_squared_l1_fit_is_accurate_on_columns_that_are_all_but_equal(d, spread, seed):
    rng = np.random.default_rng(seed)
    X = 3 + spread * rng.normal(size=(2000, d))
    y, weight = rng.random(2000) < 0.02, rng.exponential(size=2000) ** 2
    model = LinearSVC(C=1e-4, penalty="l1", fit_intercept=False).fit(X, y, weight)
    problem = Problem(X, *class_hinges(y), 1e-4 * weight, None, False, l1=True, squared=True)
    found = model.objective(X, y, sample_weight=weight)
    assert found == pytest.approx(interior_point(problem, 1e-9).objective, rel=1e-6)
    assert model.n_iter_ < 15
