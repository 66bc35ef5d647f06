"""Every estimator gives the right answer on awkward data, or a clear error."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils import get_tags
from threadpoolctl import threadpool_limits

from tests.stress.every import NAMES, assert_same, dataset, make, outputs
from tests.support.layouts import DENSE_LAYOUTS

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
every = pytest.mark.parametrize("name", NAMES)

EDGES = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]
# Their result depends on a random start or order, in which rows are known by position.
RANDOM = {"KMeans", "MiniBatchKMeans", "GaussianMixture", "SGDClassifier", "SGDRegressor"}
RANDOM |= {"SubgradientSVC", "LassoCV", "ElasticNetCV", "LogisticRegressionCV"}
NEED_THE_ORIGIN = {"BernoulliNB", "CategoricalNB", "ComplementNB", "MultinomialNB"}
NEED_THE_ORIGIN |= {"PolynomialFeatures", "VarianceThreshold"}
NEED_THE_ORIGIN |= {"SGDClassifier", "SGDRegressor", "SubgradientSVC"}  # each step does
UNIT_FREE = ["LinearRegression", "LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"]
UNIT_FREE += ["GaussianNB", "StandardScaler", "MinMaxScaler", "FactorAnalysis"]
SCALE_FREE = [*UNIT_FREE, "KMeans", "MiniBatchKMeans", "GaussianMixture", "SVC", "SVR"]
SCALE_FREE += ["KNeighborsClassifier", "KNeighborsRegressor"]
# Two routes to a hinge-type optimum agree only to about the root of the certified gap.
TOLERANCE = {"LinearSVC": 0.01, "LinearSVR": 0.03, "SVC": 0.01, "SVR": 0.01}
# From NumPy, LAPACK or a kernel: they mean that no check of ours explained the cause.
ACCIDENTS = ["broadcast", "zero-size", "NaN", "Buffer", "Singular matrix", "leading minor", "SVD"]


def fitted_outputs(name, X, y, **params):
    return outputs(make(name, **params).fit(X, y), X)


def assert_equivalent(name, got, expected):
    assert_same(got, expected, TOLERANCE.get(name, 3e-3))


def assert_finite_or_refused(name, X, y):
    try:
        results = fitted_outputs(name, X, y)
    except ValueError as error:
        assert not any(words in str(error) for words in ACCIDENTS)
    else:
        assert not any(np.isnan(values).any() for values in results.values())


@every
@pytest.mark.kernel
@settings(max_examples=8)
@given(n=st.sampled_from(EDGES), d=st.sampled_from(EDGES[:-6]), single=st.booleans())
def test_sizes_around_every_edge(name, n, d, single):
    X, y = dataset(name, n, d)
    X = X.astype(np.float32 if single else np.float64)
    assert_finite_or_refused(name, X, y)


@every
@pytest.mark.kernel
def test_a_row_gets_the_same_answer_in_any_batch(name):
    X, y = dataset(name, 257, 9)
    model = make(name).fit(X, y)
    whole = outputs(model, X)
    for n in EDGES:
        assert_same(outputs(model, X[:n]), {key: whole[key][:n] for key in whole}, 1e-5)


@every
@pytest.mark.parametrize(
    "flaw", ["one row", "one column", "constant", "all zero", "twins", "two distinct rows", "one y"]
)
def test_degenerate_data(name, flaw):
    X, y = dataset(name)
    X, y = {
        "one row": (X[:1], y[:1]),
        "one column": (X[:, :1], y),
        "constant": (np.c_[X, np.full(len(X), 3.0)], y),
        "all zero": (0 * X, y),
        "twins": (np.c_[X, X], y),
        "two distinct rows": (X[np.arange(len(X)) % 2], y),
        "one y": (X, np.ones_like(y)),
    }[flaw]
    assert_finite_or_refused(name, X, y)


@every
@pytest.mark.parametrize("scale", [1e-150, 1e-30, 1e30, 1e150])
def test_extreme_magnitudes(name, scale):
    X, y = dataset(name)
    if name not in SCALE_FREE:
        assert_finite_or_refused(name, X * scale, y)
        return
    got, expected = fitted_outputs(name, X * scale, y), fitted_outputs(name, X, y)
    key = "predict" if "predict" in got else "transform"
    assert_equivalent(name, {key: got[key]}, {key: expected[key]})


@pytest.mark.parametrize("name", UNIT_FREE)
def test_each_column_may_have_its_own_unit(name):
    X, y = dataset(name)
    got, expected = fitted_outputs(name, X * [1e-9, 1, 1e9, 3], y), fitted_outputs(name, X, y)
    key = next(key for key in ("predict_proba", "predict", "transform") if key in got)
    assert_equivalent(name, {key: abs(got[key])}, {key: abs(expected[key])})


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NEED_THE_ORIGIN])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 2.0**30), (np.float32, 2.0**11)])
def test_an_offset_changes_nothing(name, dtype, offset):
    X, y = dataset(name)
    # "scale" goes by the variance of all values together, as in scikit-learn.
    params = {"gamma": 0.3} if name in ("SVC", "SVR") else {}
    got = fitted_outputs(name, (X + np.array([offset, 0, 0, offset])).astype(dtype), y, **params)
    expected = fitted_outputs(name, X, y, **params)
    if name == "LinearDiscriminantAnalysis":  # its scores share a term that depends on the origin
        del got["decision_function"], expected["decision_function"]
    assert_equivalent(name, got, expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in RANDOM])
def test_row_order_changes_nothing(name):
    X, y = dataset(name)
    assert_equivalent(
        name, outputs(make(name).fit(X[::-1], y[::-1]), X), fitted_outputs(name, X, y)
    )


def scrambled(X):
    """CSR with 64-bit indices, in falling order, each value stored as two halves."""
    n, d = X.shape
    held = sp.csr_array(X.shape)
    held.data, held.indices = np.tile(X[:, ::-1] / 2, 2).ravel(), np.tile(np.arange(d)[::-1], 2 * n)
    held.indptr = 2 * d * np.arange(n + 1)
    return held


@every
@pytest.mark.kernel
def test_storage_changes_nothing(name):
    X, y = dataset(name)
    params = {"with_mean": False} if name == "StandardScaler" else {}
    holders = [*DENSE_LAYOUTS.values(), np.ndarray.tolist, pd.DataFrame, pl.DataFrame]
    if get_tags(make(name, **params)).input_tags.sparse and not name.startswith("SGD"):
        holders += [sp.csc_matrix, scrambled]  # sparse SGD damps the intercept's steps
    expected = fitted_outputs(name, X, y, **params)
    for hold in holders:
        assert_equivalent(name, fitted_outputs(name, hold(X), y, **params), expected)


@every
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_values_are_named_and_lose_nothing(name, bad):
    X, y = dataset(name)
    model = make(name).fit(X, y)
    if np.isnan(bad) and get_tags(model).input_tags.allow_nan:
        return
    expected, flawed = outputs(model, X), X.copy()
    flawed[-1, -1] = bad
    for call in lambda: model.fit(flawed[:, 1:], y), lambda: outputs(model, flawed):
        with pytest.raises(ValueError, match="NaN" if np.isnan(bad) else "inf"):
            call()
    assert_same(outputs(model, X), expected)


@every
def test_the_thread_count_changes_no_bit(name):
    X, y = dataset(name, 1500 if name in ("SVC", "SVR") else 12_000, 12)
    results = []
    for n_threads in 1, 3:
        with threadpool_limits(n_threads, "openmp"):
            results.append(outputs(make(name).fit(X, y), X[:2000]))
    assert_same(*results)


@every
@pytest.mark.parametrize("kind", [int, np.float32, np.int64])
def test_a_number_may_be_of_any_type(name, kind):
    X, y = dataset(name)
    for key, default in make(name).get_params().items():
        value = 1.0 if type(default) is float else default
        castable = type(default) is float or (type(default) is int and kind is np.int64)
        if castable and make(name)._rules[key].accepts(value):
            try:
                expected = fitted_outputs(name, X, y, **{key: value})
            except ValueError:  # the value itself makes no sense here
                continue
            assert_same(fitted_outputs(name, X, y, **{key: kind(value)}), expected, 1e-5)
