import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import feature_selection as selection

import fastml
from fastml import VarianceThreshold, chi2, f_classif, f_regression
from tests.support.layouts import LAYOUTS
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

each_score = pytest.mark.parametrize("score", [f_classif, f_regression, chi2])


@pytest.fixture
def counts(rng):
    """Only columns 1 and 4 depend on the class."""
    y = rng.integers(3, size=200)
    return rng.poisson(1 + np.outer(y, [0, 3, 0, 0, 2, 0])).astype(float), y


@estimator_checks([VarianceThreshold()])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_variance_threshold(rng, layout, dtype):
    X = (rng.normal(size=(99, 5)) * [1, 0, 1e-20, 0, np.nan] + [0, 0.7, 0, 0, 0]).astype(dtype)
    X[4, 1] = np.nan
    model = VarianceThreshold().fit(LAYOUTS[layout](X))
    assert_array_equal(model.get_support(indices=True), [0, 2])
    assert_allclose(model.variances_[[0, 2]], np.nanvar(X[:, [0, 2]].astype(float), axis=0))
    kept = model.transform(LAYOUTS[layout](X))
    assert_array_equal(kept.toarray() if sp.issparse(kept) else kept, X[:, [0, 2]], strict=True)
    assert model.inverse_transform(kept).shape == X.shape
    X[7, 3] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        model.transform(LAYOUTS[layout](X))


def test_variance_threshold_in_batches(counts):
    X, weight = counts[0], counts[1] + 1
    model = VarianceThreshold(2).partial_fit(X[:1], sample_weight=weight[:1])
    model.partial_fit(X[1:], sample_weight=weight[1:])
    assert_allclose(model.variances_, X.repeat(weight, axis=0).var(axis=0))
    assert_array_equal(model.get_support(indices=True), [1, 4])
    with pytest.raises(ValueError, match="No feature"):
        VarianceThreshold(100).fit(X)


def test_variance_threshold_keeps_a_frames_types():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [5.0, 5, 5], "c": [0.5, 1, 2]})
    kept = VarianceThreshold().set_output(transform="pandas").fit_transform(frame)
    pd.testing.assert_frame_equal(kept, frame[["a", "c"]])


@each_score
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_agree_with_scikit_learn(counts, score, layout):
    X, y = counts
    assert_allclose(score(LAYOUTS[layout](X), y), getattr(selection, score.__name__)(X, y), 1e-9)


def test_f_regression_through_the_origin(counts):
    expected = selection.f_regression(*counts, center=False)
    assert_allclose(f_regression(*counts, center=False), expected)


@each_score
def test_weights_are_repeats(rng, counts, score):
    X, y = counts
    weight = rng.integers(0, 4, len(y))
    y[weight == 0] = 7
    with shipping():
        found = score(X, y, sample_weight=weight)
    assert_allclose(found, score(X.repeat(weight, axis=0), y.repeat(weight)), 1e-9)


@pytest.mark.parametrize("score", [f_classif, f_regression])
def test_f_tests_ignore_units_and_offsets(counts, score):
    X, y = counts
    moved = X * [1e150, 1e-150, 1, 1, 1, 1] + [0, 0, 1.7e9, 1e15, -1e12, 0]
    assert_allclose(score(moved, y + 10**12), score(X, y), 1e-9)


def test_constant_and_perfect_columns():
    y = np.arange(12) % 2
    X = np.c_[np.full(12, 0.1), y, np.zeros(12)]
    with pytest.warns(UserWarning, match=r"\[0 2\] are constant"):
        assert_array_equal(f_classif(X, y), [[np.nan, np.inf, np.nan], [np.nan, 0, np.nan]])
    statistic, p_values = f_regression(X, y)
    assert statistic[0] == 0 and 1e15 < statistic[1] < np.inf
    assert_allclose(p_values, [1, 0, 1], atol=1e-70)
    assert np.isnan(f_regression(X, y, force_finite=False)[0][0])
    assert_allclose(chi2(X, y)[0], [0, 6, np.nan], atol=1e-15)


@each_score
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_nan_is_refused(counts, score, storage):
    X, y = counts
    X[9, 2] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        score(storage(X), y)


def test_impossible_tests_are_refused(counts):
    X, y = counts
    with pytest.raises(ValueError, match="egative"):
        chi2(X - 0.5, y)
    with pytest.raises(ValueError, match="one class"):
        f_classif(X, 0 * y)
    with pytest.raises(ValueError, match="Weights count as repeats"):
        f_regression(X, y, sample_weight=np.full(len(y), 1 / len(y)))


@pytest.mark.parametrize(
    "selector",
    [
        lambda: selection.SelectKBest(f_classif, k=2),
        lambda: selection.SelectKBest(f_regression, k=2),
        lambda: selection.SelectKBest(chi2, k=2),
        lambda: selection.SelectFromModel(fastml.Lasso(alpha=0.1)),
        lambda: selection.RFE(fastml.LogisticRegression(), n_features_to_select=2),
        lambda: selection.SequentialFeatureSelector(fastml.Ridge(), n_features_to_select=2, cv=3),
    ],
)
def test_meta_selectors(counts, selector):
    assert_array_equal(selector().fit(*counts).get_support(indices=True), [1, 4])


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_frame_keeps_its_type_and_names(rng, library, dtype):
    X = rng.integers(9, size=(37, 3)).astype(dtype) * np.array([1, 0, 1], dtype)
    frame = pytest.importorskip(library).DataFrame(dict(zip("abc", X.T)))
    model = VarianceThreshold().fit(frame)
    np.testing.assert_array_equal(model.transform(frame), X[:, ::2], strict=True)
    kept = model.set_output(transform=library).transform(frame)
    assert list(kept.columns) == ["a", "c"]
    np.testing.assert_array_equal(kept.to_numpy(), X[:, ::2], strict=True)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_infinity_is_found_in_a_dropped_column_of_a_frame(library):
    frame = pytest.importorskip(library).DataFrame
    varying = {"b": [1.0, 2.0], "c": [3.0, 4.0]}
    model = VarianceThreshold().fit(frame({"a": [1.0, 1.0]} | varying))
    with pytest.raises(ValueError, match="infinity"):
        model.transform(frame({"a": [np.inf, 1.0]} | varying))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("place", [(0, 0), (36, 0), (0, 1), (36, 2)])
def test_infinity_is_found_in_any_column(rng, order, place):
    X = np.asarray(rng.normal(size=(37, 3)) * [1, 0, 1], order=order)
    model = VarianceThreshold().fit(X)
    X[5], X[place] = np.nan, np.inf
    with pytest.raises(ValueError, match="infinity"):
        model.transform(X)


@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.parametrize("constant", [[], [0], [1, 4], [0, 1, 2, 3]])
def test_selecting_from_polars_leaves_the_frame_alone(rng, joined, constant):
    pl = pytest.importorskip("polars")
    X = np.asfortranarray(rng.normal(size=(200_000, 6)))
    X[:, constant] = 1
    frame = pl.DataFrame(X.copy("F") if joined else [column.copy() for column in X.T])
    assert_array_equal(VarianceThreshold().fit_transform(frame), np.delete(X, constant, axis=1))
    assert_array_equal(frame.to_numpy(), X)
