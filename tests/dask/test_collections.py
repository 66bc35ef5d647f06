"""The same estimators on Dask collections, on the default scheduler."""

import subprocess
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import fastml as fm

rng = np.random.default_rng(0)
LABELS = np.sort(rng.integers(3, size=300))  # sorted, so chunks lack classes
X = np.abs(rng.normal(size=(300, 6)) + 2 * rng.normal(size=(3, 6))[LABELS])
TARGET = X @ rng.normal(size=6) + rng.normal(size=300)
WEIGHT = rng.integers(0, 3, 300).astype(float)
FRAME = pd.DataFrame(X, columns=list("abcdef"))
ROW_METHODS = [
    "predict",
    "predict_proba",
    "decision_function",
    "transform",
    "score_samples",
    "kneighbors",
]

DISTRIBUTED = [
    fm.LinearRegression(),
    fm.Ridge(),
    fm.Lasso(0.05, tol=1e-8),
    fm.ElasticNet(0.05, tol=1e-8),
    fm.LogisticRegression(tol=1e-10, class_weight="balanced"),
    fm.LinearSVC(tol=1e-10),
    fm.LinearDiscriminantAnalysis(),
    fm.QuadraticDiscriminantAnalysis(),
    fm.GaussianNB(),
    fm.BernoulliNB(binarize=1.0),
    fm.MultinomialNB(),
    fm.ComplementNB(),
    fm.PCA(3),
    fm.FactorAnalysis(2, tol=1e-8),
    fm.StandardScaler(),
    fm.MinMaxScaler(),
    fm.VarianceThreshold(1.0),
    fm.KMeans(3, init=X[::100], tol=0),
    fm.GaussianMixture(
        3, means_init=X[::100], weights_init=[1 / 3] * 3, precisions_init=[np.eye(6)] * 3, tol=0.1
    ),
]
LOCAL = [fm.SVC(), fm.SVR(), fm.KNeighborsClassifier(), fm.SGDClassifier(), fm.LassoCV(alphas=3)]


def name(estimator):
    return type(estimator).__name__


def target_for(estimator):
    return LABELS if is_classifier(estimator) else TARGET


def lazy(values, rows=(70, 0, 130, 100)):
    return da.from_array(values, chunks=(rows, *[4] * (values.ndim - 1)))


def assert_same_methods(model, reference, data, local=X):
    methods = [method for method in ROW_METHODS if hasattr(reference, method)]
    assert methods
    for method in methods:
        result = getattr(model, method)(data)
        assert dask.is_dask_collection(result[0] if isinstance(result, tuple) else result)
        assert_allclose(dask.compute(result)[0], getattr(reference, method)(local), 1e-4, 1e-4)


@pytest.mark.parametrize("estimator", DISTRIBUTED, ids=name)
def test_fit_equals_the_fit_in_memory(estimator):
    y = target_for(estimator)
    model = clone(estimator).fit(lazy(X), lazy(y, 45), sample_weight=lazy(WEIGHT, 200))
    assert_same_methods(model, clone(estimator).fit(X, y, sample_weight=WEIGHT), lazy(X))


@pytest.mark.parametrize("estimator", LOCAL, ids=name)
def test_other_fits_refuse_but_their_methods_are_lazy(estimator):
    y = target_for(estimator)
    with pytest.raises(TypeError, match="needs all rows in memory"):
        clone(estimator).fit(lazy(X), lazy(y))
    model = clone(estimator).fit(X, y)
    assert_same_methods(model, model, lazy(X))


def test_categorical_naive_bayes():
    levels = np.floor(X)
    model = fm.CategoricalNB().fit(lazy(levels), LABELS)
    assert_same_methods(model, fm.CategoricalNB().fit(levels, LABELS), lazy(levels), levels)


@pytest.mark.parametrize("score", [fm.f_classif, fm.f_regression, fm.chi2])
def test_feature_scores(score):
    assert_allclose(score(lazy(X), lazy(LABELS, 45)), score(X, LABELS), rtol=1e-8)


@pytest.mark.parametrize("estimator", [fm.KMeans(3), fm.GaussianMixture(3)], ids=name)
def test_scalable_starts_find_the_groups(estimator):
    estimator = clone(estimator).set_params(random_state=0, n_init=2)
    expected = clone(estimator).fit(X).score(X)
    assert estimator.fit(lazy(X)).score(lazy(X)) == pytest.approx(expected, rel=0.02)


def test_parquet_with_string_labels_and_a_filter(tmp_path):
    table = FRAME.assign(kind=np.array(["x", "y", "z"])[LABELS], keep=(X[:, 0] > 0.3))
    table.loc[100:199, "keep"] = False  # empties a partition
    dd.from_pandas(table, chunksize=50).to_parquet(tmp_path)
    frame, table = dd.read_parquet(tmp_path), table[table.keep]
    frame, columns = frame[frame.keep], list(FRAME)

    model = fm.GaussianNB().fit(frame[columns], frame.kind)
    reference = fm.GaussianNB().fit(table[columns], table.kind)
    assert_array_equal(model.feature_names_in_, columns)
    assert_array_equal(model.predict(frame[columns]).compute(), reference.predict(table[columns]))
    assert model.score(frame[columns], frame.kind) == reference.score(table[columns], table.kind)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[columns[::-1]])


def test_unknown_chunk_sizes():
    keep = lazy(TARGET) > np.median(TARGET)
    model = fm.Ridge().fit(lazy(X)[keep], lazy(TARGET)[keep])
    keep = keep.compute()
    assert_allclose(model.coef_, fm.Ridge().fit(X[keep], TARGET[keep]).coef_)


def test_sparse_chunks():
    chunks = da.from_array(X * (X > 1), chunks=(100, -1)).map_blocks(sp.csr_matrix)
    model = fm.MultinomialNB().fit(chunks, LABELS)
    assert_same_methods(model, fm.MultinomialNB().fit(X * (X > 1), LABELS), chunks, X * (X > 1))


def test_data_too_large_to_keep_is_read_in_every_pass(monkeypatch):
    monkeypatch.setattr("fastml._data.dask_rows.RESIDENT_SHARE", 0)
    estimator = fm.KMeans(3, init=X[::100], tol=0)
    model = clone(estimator).fit(lazy(X))
    assert_array_equal(model.labels_.compute(), estimator.fit(X).labels_)


def test_a_refit_does_not_change_a_pending_result():
    model = fm.Ridge().fit(X, TARGET)
    pending, expected = model.predict(lazy(X)), model.predict(X)
    model.fit(X, -TARGET)
    assert_allclose(pending.compute(), expected)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((lazy(np.where(X > 5, np.nan, X)), TARGET), "NaN"),
        ((lazy(X), TARGET[1:]), "inconsistent"),
        ((lazy(X), None), "requires y"),
        ((lazy(X)[:0], TARGET[:0]), "0 sample"),
        ((lazy(TARGET), TARGET), "2D"),
    ],
)
def test_bad_collections_are_named(data, cause):
    with pytest.raises(ValueError, match=cause):
        fm.Ridge().fit(*data)


def test_heavy_packages_are_imported_only_when_needed():
    program = (
        "import sys, fastml; fastml.Ridge().fit([[0], [1]], [0, 1]).predict([[2]]);"
        "print(sorted({'dask', 'numba', 'matplotlib', 'tqdm'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
