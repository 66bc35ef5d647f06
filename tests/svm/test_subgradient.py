import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_breast_cancer, load_wine

from fastml import LinearSVC, SubgradientSVC
from tests.support.linear import labelled
from tests.support.protocol import estimator_checks

X5, Y5 = np.array([[-2, 4], [4, 1], [1, 6], [2, 4], [6, 2.0]]), np.array([-1, -1, 1, 1, 1])


@estimator_checks([SubgradientSVC(epochs=200)], lambda model: True)
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.kernel
@pytest.mark.parametrize("hold", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_the_tutorials_example_to_ten_digits(hold):
    model = SubgradientSVC(schedule="classic", eta=1.0, epochs=10_000).fit(hold(X5), Y5)
    np.testing.assert_allclose(model.coef_, [[1.75353189546445, 3.47498302933517]], 1e-10)
    np.testing.assert_allclose(model.intercept_, [-12.2452630147726], 1e-10)


@pytest.mark.parametrize("eta", [0.1, 0.5, 1.0, 1.7])
def test_classic_is_the_stated_rule(eta):
    X, y = labelled(20, 3)
    w, errors = np.zeros(4), []
    for epoch in range(1, 31):
        errors.append(0)
        for x, sign in zip(np.c_[X, -np.ones(20)], 2 * y - 1):
            violated = sign * (x @ w) < 1
            w = w + eta * (violated * sign * x - 2 / epoch * w)
            errors[-1] += violated
    model = SubgradientSVC("classic", eta=eta, epochs=30).fit(X, y)
    np.testing.assert_allclose([*model.coef_[0], -model.intercept_[0]], w, 1e-9)
    assert model.errors_.tolist() == errors
    hinge = np.maximum(0, 1 - model.margins(X, y).functional)
    assert model.objective(X, y) == pytest.approx(hinge.mean() + w @ w / 30)


def test_classic_takes_no_step_at_a_margin_of_exactly_one():
    model = SubgradientSVC("classic", eta=0.5, epochs=1).fit([[1], [1], [-9]], [1, 1, 0])
    assert model.errors_.tolist() == [2]


@pytest.mark.parametrize("hold", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_pegasos_converges_on_raw_data(load, hold):
    X, y = load(return_X_y=True)
    model = SubgradientSVC(random_state=0).fit(hold(X), y)
    exact = LinearSVC(loss="hinge").fit(X, y)
    assert 1 - 1e-4 < model.objective(X, y) / exact.objective(X, y) < 1.1
    assert model.errors_[-1] < model.errors_[0]
    assert len(model.errors_) == len(model.loss_curve_) == model.n_iter_ == 1000


@pytest.mark.parametrize("C", [0.01, 3])
def test_pegasos_minimises_the_weighted_objective(C, rng):
    X, y = labelled(200, 4)
    weight = rng.integers(4, size=200)
    model = SubgradientSVC(C=C, class_weight="balanced", random_state=0).fit(X, y, weight)
    exact = LinearSVC(loss="hinge", C=C, class_weight="balanced").fit(X, y, weight)
    found, best = (m.objective(X, y, sample_weight=weight) for m in (model, exact))
    assert found == pytest.approx(best, rel=0.01)


def test_many_rows_need_fewer_epochs():
    X, y = labelled(15_000, 2)
    model = SubgradientSVC(random_state=0).fit(X, y)
    assert model.n_iter_ == 200
    assert model.objective(X, y) < 1.01 * LinearSVC(loss="hinge").fit(X, y).objective(X, y)
