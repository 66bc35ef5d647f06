"""Users' own functions. Each takes a while to compile, so tests share them."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone

from fastml import (
    SVC,
    NearestNeighbors,
    SGDClassifier,
    SGDRegressor,
    jit_kernel,
    jit_loss,
    jit_metric,
)
from tests.support.linear import labelled

XOR = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1.0]]), [0, 1, 1, 0]


@jit_loss
def logistic(y, score):
    return math.log1p(math.exp(-y * score)), -y / (1 + math.exp(y * score))


@jit_loss
def touchy_squares(y, score):
    if y == 101:
        raise KeyError("not that one")
    if y == 102:
        return math.nan, 0.0
    return (score - y) ** 2 / 2 + 0 / (y - 103), math.inf if y == 104 else score - y


@jit_kernel
def quadratic(a, b):
    return (1 + (a * b).sum()) ** 2


@jit_metric
def second_column(a, b):
    return math.sqrt(a[1] * b[1]) * 0 + abs(a[1] - b[1])


@pytest.mark.kernel
@pytest.mark.parametrize("n_classes", [2, 11])
def test_a_loss_gives_the_built_in_ones_fit(n_classes):
    X, y = labelled(2000, 4, n_classes)
    own, built_in = (
        SGDClassifier(loss, random_state=0).fit(X, y, X_val=X[:9], y_val=y[:9])
        for loss in (logistic, "log_loss")
    )
    np.testing.assert_allclose(own.coef_, built_in.coef_, atol=1e-9)
    np.testing.assert_allclose(own.loss_curve_, built_in.loss_curve_)
    np.testing.assert_allclose(own.validation_loss_curve_, built_in.validation_loss_curve_)
    assert own.objective(X, y) == pytest.approx(built_in.objective(X, y))


def test_a_loss_learns_from_raw_columns(rng):
    X = rng.normal(2000, 300, (500, 3))
    y = X @ [1.0, -2, 0.5]
    assert SGDRegressor(touchy_squares, random_state=0).fit(X, y).score(X, y) > 0.99


@pytest.mark.parametrize(
    ("target", "message"),
    [(101, "KeyError.*not that one"), (102, "NaN"), (103, "ZeroDivisionError"), (104, "infinity")],
)
def test_a_failed_call_is_raised_and_the_model_kept(target, message, rng):
    X, y = rng.normal(size=(50, 2)), rng.normal(size=50)
    model = SGDRegressor(touchy_squares).fit(X, y)
    before, y[30] = model.coef_.copy(), target
    for call in model.fit, model.partial_fit, model.objective:
        with pytest.raises(ValueError, match=rf"touchy_squares.*{message}.*{target}"):
            call(X, y)
    np.testing.assert_array_equal(model.coef_, before)


def test_a_metric_may_neither_read_past_its_rows_nor_give_nan():
    for X, message in (
        ([[1.0], [2]], "IndexError"),
        ([[0, 1.0], [0, -1]], "math domain|NaN|positive"),
    ):
        with pytest.raises(ValueError, match=message):
            NearestNeighbors(n_neighbors=1, metric=second_column).fit(X).kneighbors(X)


@pytest.mark.parametrize(
    "function",
    [lambda y, score: (sys.getsizeof(y), 0.0), lambda y, score: y],
    ids=["Python object", "one result"],
)
def test_what_numba_cannot_compile_is_explained(function):
    with pytest.raises(TypeError, match=r"(?s)could not compile.*\(loss, derivative\).*Numba says"):
        SGDRegressor(jit_loss(function)).fit(*XOR)


@pytest.mark.parametrize("decorator", [jit_loss, jit_kernel, jit_metric])
@pytest.mark.parametrize(
    "function", [3, max, lambda a: a], ids=["number", "built-in", "one argument"]
)
def test_only_functions_of_two_arguments_are_decorated(decorator, function):
    with pytest.raises(TypeError, match="needs a Python function"):
        decorator(function)


def test_a_function_is_not_taken_for_another_kind():
    with pytest.raises(ValueError, match="jit_loss"):
        SGDRegressor(quadratic).fit(*XOR)


def test_a_decorated_function_is_still_a_function():
    assert quadratic(np.ones(2), np.ones(2)) == 9
    assert quadratic.__name__ == "quadratic"
    assert clone(SVC(kernel=quadratic)).kernel is quadratic


def test_models_pickle_with_named_functions_and_with_closures():
    power = 2
    for kernel in quadratic, jit_kernel(lambda a, b: (1 + a[0] * b[0] + a[1] * b[1]) ** power):
        model = pickle.loads(pickle.dumps(SVC(kernel=kernel).fit(*XOR)))
        assert model.predict(XOR[0]).tolist() == XOR[1]


def test_numba_is_imported_only_to_compile():
    """A model loads and predicts without it, even if its loss was defined in another script."""
    model = SGDRegressor(jit_loss(lambda y, score: (abs(score - y), np.sign(score - y)))).fit(*XOR)
    program = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).predict([[1, 2]]);"
        "print('numba' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(model), capture_output=True, check=True
    )
    assert done.stdout.strip() == b"False"
