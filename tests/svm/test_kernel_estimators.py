"""`SVC` and `SVR` as users meet them."""

import _thread
import pickle
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.callback import ScoringMonitor
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score

from fastml import SVC, SVR, jit_kernel, jit_metric
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping
from tests.svm.kernel_oracles import FORMULAS, dense, wavy

XOR = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]]), np.array([0, 1, 1, 0])


@jit_kernel
def quadratic(a, b):
    total = 1.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total * total if a[0] < 1e6 else np.nan


def gaussian(A, B):
    return rbf_kernel(A, B, gamma=0.3)


def values(model, X):
    return model.predict(X) if isinstance(model, SVR) else model.decision_function(X)


def task(kind, n=120, d=3):
    X, t = wavy(n, d)
    return X, t if kind is SVR else np.digitize(t, [-0.5, 0.5])


@estimator_checks([SVC(tol=1e-10), SVR(tol=1e-10), SVC(kernel="linear", tol=1e-10)])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_matrix])
def test_attributes_are_those_of_scikit_learn(kernel, n_classes, store):
    X = wavy(80, 7)[0]
    X, y = store(X[:, 1:]), np.array(list("abcd"))[X[:, :n_classes].argmax(axis=1)]
    params = {"kernel": kernel, "tol": 1e-6, "class_weight": {"a": 2.0}}
    ours, theirs = SVC(**params).fit(X, y), sklearn.svm.SVC(**params).fit(X, y)
    for name in ("support_", "n_support_", "classes_", "class_weight_", "shape_fit_"):
        assert_array_equal(getattr(ours, name), getattr(theirs, name))
    for name in ["support_vectors_", "dual_coef_", "intercept_"] + ["coef_"] * (kernel == "linear"):
        assert sp.issparse(getattr(ours, name)) == sp.issparse(getattr(theirs, name))
        assert_allclose(dense(getattr(ours, name)), dense(getattr(theirs, name)), atol=1e-3)
    assert hasattr(ours, "coef_") == (kernel == "linear")
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)


@pytest.mark.parametrize("kind", [SVC, SVR])
def test_weights_are_repeats_and_zero_is_removal(kind, rng):
    (X, y), weight = task(kind), rng.integers(0, 4, 120)
    weighted = kind(tol=1e-9).fit(X, y, sample_weight=weight)
    repeated = kind(tol=1e-9).fit(X.repeat(weight, 0), y.repeat(weight))
    assert_allclose(values(weighted, X), values(repeated, X), atol=1e-7)
    assert_array_equal(X[weighted.support_], weighted.support_vectors_)
    assert weight[weighted.support_].all()


def test_classes_without_weight_are_never_predicted():
    X, t = wavy(900, 60)
    y = np.digitize(t, [-1, 0, 1])
    model = SVC(class_weight={0: 0, 2: 0}).fit(X, y)
    assert set(model.predict(X)) == {1, 3}


@pytest.mark.parametrize("kind", [SVC, SVR])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_an_offset_changes_only_the_intercept(kind, kernel):
    X, y = task(kind)
    moved = X + np.array([1.7e9, 0, -3e5])
    model = kind(kernel=kernel, gamma=0.3, tol=1e-8)
    expected = values(model.fit(X, y), X)
    assert_allclose(values(model.fit(moved, y), moved), expected, atol=1e-4)


@pytest.mark.parametrize("kernel", ["poly", "rbf"])
@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_the_default_gamma_removes_the_unit(kernel, scale):
    X, y = task(SVC)
    model = SVC(kernel=kernel, tol=1e-8)
    expected = values(model.fit(X, y), X)
    assert_allclose(values(model.fit(X * scale, y), X * scale), expected, atol=1e-6)


def test_a_variance_that_underflows_is_an_error():
    X, y = task(SVC)
    with pytest.raises(ValueError, match="out of range"):
        SVC().fit(X * 1e-170, y)


@pytest.mark.parametrize(("scale", "offset"), [(1e-150, 0), (1e-6, 0), (1e150, 0), (1, 1.7e9)])
def test_the_targets_unit_does_not_matter(scale, offset):
    X, y = task(SVR)
    model = SVR(C=scale, epsilon=0.1 * scale).fit(X, y * scale + offset)
    assert_allclose((model.predict(X) - offset) / scale, SVR().fit(X, y).predict(X), atol=0.01)


@pytest.mark.parametrize("kernel", [*FORMULAS, gaussian, quadratic])
def test_degenerate_data(kernel):
    X = np.ones((150, 2))
    assert_array_equal(SVC(kernel=kernel).fit(X, np.arange(150) > 40).predict(X), True)
    for n in (1, 150):
        model = SVR(kernel=kernel).fit(X[:n], np.full(n, 7.0))
        assert len(model.support_) == 0
        assert_array_equal(model.predict(X), 7)


@pytest.mark.parametrize("kernel", ["rbf", quadratic])
def test_xor(kernel):
    model = pickle.loads(pickle.dumps(SVC(kernel=kernel).fit(*XOR)))
    assert_array_equal(model.predict(XOR[0]), XOR[1])


@pytest.mark.kernel
@pytest.mark.parametrize("kind", [SVC, SVR])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_a_compiled_kernel_equals_its_formula(kind, store):
    X, y = task(kind, 600)
    own = kind(kernel=quadratic, tol=1e-8).fit(store(X), y)
    formula = kind(kernel="poly", degree=2, gamma=1, coef0=1, tol=1e-8).fit(X, y)
    assert_allclose(values(own, store(X)), values(formula, X), atol=1e-6)


def test_a_compiled_kernel_that_fails_is_named():
    X, y = task(SVC)
    model = SVC(kernel=quadratic).fit(X, y)
    with pytest.raises(ValueError, match=r"quadratic.*NaN"):
        model.fit(X + 1e7, y)
    with pytest.raises(ValueError, match="X contains NaN"):
        model.predict(X * np.nan)
    with pytest.raises(ValueError, match="'kernel' parameter"):
        SVC(kernel=jit_metric(quadratic)).fit(X, y)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", [SVC, SVR])
def test_precomputed_and_callable_kernels_equal_the_formula(kind):
    X, y = task(kind, 650)
    X, y, new = X[:600], y[:600], X[600:]
    expected = values(kind(gamma=0.3, tol=1e-8).fit(X, y), new)
    given = kind(kernel="precomputed", tol=1e-8).fit(np.asfortranarray(gaussian(X, X)), y)
    assert_allclose(values(given, gaussian(new, X)), expected, atol=1e-6)
    for cache_size in (200, 1):
        called = kind(kernel=gaussian, tol=1e-8, cache_size=cache_size).fit(X, y)
        assert_allclose(values(called, new), expected, atol=1e-6)


def test_a_callable_is_never_asked_for_more_than_a_block():
    sizes = []

    def recording(A, B):
        sizes.append(len(A) * len(B))
        if len(sizes) > 30:
            raise KeyError("enough")
        return gaussian(A, B)

    with pytest.raises(KeyError, match="enough"):
        SVR(kernel=recording, cache_size=10).fit(*wavy(4000, 2))
    assert max(sizes) <= 2**20


def shared_letters(A, B):
    return [[len(set(a) & set(b)) for b in B] for a in A]


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_a_callable_may_take_any_samples(container):
    words = container(["moon", "mono", "noon", "tart", "start", "art"])
    model = SVC(kernel=shared_letters).fit(words, [0, 0, 0, 1, 1, 1])
    assert_array_equal(model.predict(["rat", "no"]), [1, 0])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda A, B: 1.0, "jit_kernel"),
        (lambda A, B: A @ B.T * np.nan, "NaN"),
        ("precomputed", "square"),
    ],
)
def test_bad_kernels(kernel, message):
    with pytest.raises(ValueError, match=message):
        SVC(kernel=kernel).fit(*task(SVC))


def test_cross_validation_of_a_precomputed_kernel():
    X, y = task(SVC)
    scores = cross_val_score(SVC(kernel="precomputed"), gaussian(X, X), y)
    assert_allclose(scores, cross_val_score(SVC(gamma=0.3), X, y))


@pytest.mark.parametrize("kernel", ["rbf", "precomputed", gaussian])
def test_margins_are_distances_in_the_feature_space(kernel):
    X, t = wavy(100, 3)
    K, y = gaussian(X, X), t > 0
    data = K if kernel == "precomputed" else X
    model = SVC(kernel=kernel, gamma=0.3).fit(data, y)
    beta = model.dual_coef_[0]
    norm = np.sqrt(beta @ K[np.ix_(model.support_, model.support_)] @ beta)
    margins = model.margins(data, y)
    assert_allclose(margins.functional, np.where(y, 1, -1) * model.decision_function(data))
    assert_allclose(margins.geometric, margins.functional / norm)


@pytest.mark.parametrize("kernel", ["rbf", "precomputed", gaussian])
def test_probabilities_with_zero_weights_and_a_class_of_one(kernel):
    X, y = task(SVC)
    y[-1], weight = 9, np.arange(120) % 3
    data = gaussian(X, X) if kernel == "precomputed" else X
    model = SVC(kernel=kernel, probability=True, random_state=0).fit(data, y, sample_weight=weight)
    probabilities = model.predict_proba(data)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(model.predict(data), model.classes_[probabilities.argmax(1)])


def test_probabilities_must_be_asked_for_before_the_fit():
    model = SVC().fit(*XOR)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="probability=False"):
        model.set_params(probability=True).predict_proba(XOR[0])


@pytest.mark.parametrize("kind", [SVC, SVR])
def test_callbacks_see_usable_models(kind):
    X, y = task(kind, 400)
    monitor = ScoringMonitor(scoring="r2" if kind is SVR else "accuracy")
    model = kind(tol=0.1).set_callbacks(monitor).fit(X, y)
    assert len(monitor.get_logs().data) > len(model.loss_curve_)
    assert_array_equal(model.dual_coef_, kind(tol=0.1).fit(X, y).dual_coef_)


def test_verbose_draws_a_bar(capsys):
    SVC(verbose=True).fit(*XOR)
    assert "SVC" in capsys.readouterr().err


@pytest.mark.parametrize("n_classes", [2, 5])
def test_an_interrupted_fit_leaves_the_earlier_model(n_classes, rng):
    model = SVC(C=1e4).fit(*XOR)
    X, y = rng.normal(size=(50_000, 8)), rng.integers(n_classes, size=50_000)
    # A process that a shell starts in the background inherits no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert_array_equal(model.predict(XOR[0]), XOR[1])


def test_distributed_rows_are_refused():
    with shipping(), pytest.raises(TypeError, match="LinearSVC"):
        SVC().fit(*XOR)


def test_the_kernel_may_be_named_by_a_numpy_string():
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert SVC(kernel=np.str_("rbf")).fit(X, y).predict(X).tolist() == y
