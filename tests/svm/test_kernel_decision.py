"""Decision values and votes, against sums over the fitted attributes."""

import pickle
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp

from fastml import SVC, SVR
from fastml._ext.svm_expansion import Expansion
from fastml._solvers.kernel_svm import decision
from tests.support.layouts import LAYOUTS
from tests.svm.kernel_oracles import FORMULAS, dense, kernel_matrix, pair_coef, wavy

pytestmark = pytest.mark.kernel


def pair_values(model, X):
    return kernel_matrix(model, X, model.support_vectors_) @ pair_coef(model).T + model.intercept_


def check_outputs(model, X):
    values, k = pair_values(model, X), len(model.classes_)
    model.set_params(decision_function_shape="ovo")
    np.testing.assert_allclose(model.decision_function(X).reshape(values.shape), values, atol=1e-10)
    if k == 2:
        np.testing.assert_array_equal(model.predict(X), model.classes_[1 * (values[:, 0] > 0)])
        return
    votes, sums = np.zeros((2, len(values), k))
    for (a, b), value in zip(combinations(range(k), 2), values.T):
        votes[:, a], votes[:, b] = votes[:, a] + (value >= 0), votes[:, b] + (value < 0)
        sums[:, a], sums[:, b] = sums[:, a] + value, sums[:, b] - value
    np.testing.assert_array_equal(model.predict(X), model.classes_[votes.argmax(1)])
    scores = votes + sums / (3 * np.abs(sums) + 3)
    model.set_params(decision_function_shape="ovr", break_ties=True)
    np.testing.assert_allclose(model.decision_function(X), scores, atol=1e-10)
    np.testing.assert_array_equal(model.predict(X), model.classes_[scores.argmax(1)])
    model.set_params(break_ties=False)


@pytest.mark.parametrize("kernel", FORMULAS)
@pytest.mark.parametrize("n_classes", [2, 7])
@pytest.mark.parametrize("sparse", [False, True])
def test_any_number_of_rows(kernel, n_classes, sparse, rng):
    X = rng.normal(size=(500, 40)) * (rng.random((500, 40)) < 0.2)
    store = sp.csr_matrix if sparse else np.asarray
    model = SVC(kernel=kernel, gamma=0.1, coef0=0.2, degree=4)
    model.fit(store(X[:200]), rng.integers(n_classes, size=200))
    for n in (1, 4, 5, 16, 17, 50, 64, 66, 300):
        check_outputs(model, store(X[-n:]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_rows_need_not_be_stored_like_the_training_rows(layout, dtype, store, rng):
    X = rng.normal(size=(300, 30)) * (rng.random((300, 30)) < 0.2)
    model = SVC(gamma=0.1).fit(store(X[:100]), rng.integers(3, size=100))
    check_outputs(model, LAYOUTS[layout](X[100:].astype(dtype)))


@pytest.mark.parametrize("kernel", ["rbf", "poly", "sigmoid"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_float32_never_decides_a_close_call(kernel, n_classes):
    X, t = wavy(400, 5)
    model = SVC(kernel=kernel, gamma=0.2).fit(X, np.digitize(t, [0, 1][: n_classes - 1]))
    labels = model.predict(X)
    inside, outside = X[labels == 0][:40], X[labels != 0][:40]
    for _ in range(32):  # bisect towards the boundary, on batches too small to be screened
        middle = (inside + outside) / 2
        stays = (model.predict(middle) == 0)[:, None]
        inside, outside = np.where(stays, middle, inside), np.where(stays, outside, middle)
    predicted = model.predict(np.r_[inside, inside, outside, outside])
    np.testing.assert_array_equal(predicted == 0, np.arange(160) < 80)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_rbf_between_close_rows_far_from_the_centre(store, rng):
    X = np.zeros((300, 20))
    X[:, :2] = rng.normal(size=(300, 2))
    y = X[:, 0] * X[:, 1] > 0
    X[:, 0] += rng.choice([0, 1e9, 3e9], 300)
    model = SVC(gamma=1.0).fit(store(X), y)
    check_outputs(model, store(X))
    assert model.score(store(X), y) > 0.9


def test_a_row_far_from_all_others_gets_the_intercept():
    X, t = wavy(100, 3)
    model = SVR().fit(X, t)
    np.testing.assert_array_equal(model.predict(np.full((2, 3), 1e200)), [model.intercept_[0]] * 2)


def test_overflow_is_an_error():
    X, t = wavy(200, 3)
    model = SVC(kernel="poly").fit(X, t > 0)
    with pytest.raises(ValueError, match="overflows"):
        model.predict(X * 1e150)
    with pytest.raises(ValueError, match="overflow"):
        model.set_params(gamma=1.0).fit(X * 1e100, t > 0)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_linear_weights_in_chunks(store, monkeypatch, rng):
    monkeypatch.setattr(decision, "CHUNK_VALUES", 100)
    monkeypatch.setattr(decision, "MAX_DENSE_WEIGHTS", 10)
    X = store(rng.normal(size=(90, 30)) * (rng.random((90, 30)) < 0.2))
    model = SVC(kernel="linear").fit(X, rng.integers(4, size=90))
    expected = pair_coef(model) @ dense(model.support_vectors_)
    np.testing.assert_allclose(dense(model.coef_), expected, atol=1e-12)
    check_outputs(model, X)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "precomputed"])
@pytest.mark.parametrize("name", ["dual_coef_", "intercept_", "n_support_", "vectors"])
def test_attributes_of_the_wrong_shape_raise(kernel, name, rng):
    X = rng.normal(size=(40, 40))
    X = X @ X.T
    model = SVC(kernel=kernel).fit(X, np.arange(40) % 3)
    model.predict(X)
    if name == "vectors":
        name = "support_" if kernel == "precomputed" else "support_vectors_"
    for damaged in (getattr(model, name)[:-1], getattr(model, name)[..., :-1]):
        copy = pickle.loads(pickle.dumps(model))
        setattr(copy, name, damaged)
        with pytest.raises(ValueError, match=r"do not match|columns"):
            copy.predict(X)


def test_assigning_an_attribute_takes_effect():
    X, t = wavy(60, 2)
    model = SVR().fit(X, t)
    before = model.predict(X)
    model.intercept_ += 5
    np.testing.assert_allclose(model.predict(X), before + 5)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("outlier", [1, 1e4])
def test_wide_rows_are_screened_by_their_own_error_bounds(n_classes, outlier, rng):
    X, y = rng.normal(size=(900, 300)), np.arange(900) % n_classes
    X[:, 0] += y
    X[0] *= outlier
    model = SVC(gamma=1 / 300).fit(X[:700], y[:700])
    new, labels = X[700:], model.predict(X[700:])
    inside, outside = new[labels == 0][:40], new[labels != 0][:40]
    for _ in range(40):  # bisect towards the boundary, past float32's resolution
        middle = (inside + outside) / 2
        is_inside = model.predict(middle)[:, None] == 0
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    rough = Expansion(*model._decider()._parts, single=True)
    assert (rough.decide(np.vstack([inside, outside]), "winner") == -1).all()
    winners = rough.decide(new, "winner")
    assert np.mean(winners < 0) < 0.1 or outlier > 1
    np.testing.assert_array_equal(winners[winners >= 0], labels[winners >= 0])
