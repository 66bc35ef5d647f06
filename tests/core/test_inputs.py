import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml import PCA, BernoulliNB, Lasso, LinearDiscriminantAnalysis, LogisticRegression, Ridge
from fastml._data.features import as_features, estimator_features
from fastml._data.targets import encode_labels
from fastml._ext.checks import all_finite
from tests.support.layouts import DENSE_LAYOUTS, LAYOUTS

X = np.array([[1.0, 0, 2], [0, 3, 0], [4, 0, 0], [1, 1, 1]])
NAMES = ["a", "b", "c"]


def with_wide_indices(X):
    X = sp.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def misaligned(X):
    copy = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float64).reshape(X.shape)
    copy[:] = X
    return copy


HOLDERS = {
    "list": np.ndarray.tolist,
    "uint8": lambda X: X.astype(np.uint8),
    "float16": lambda X: X.astype(np.float16),
    "object": lambda X: X.astype(object),
    "big-endian": lambda X: X.astype(">f8"),
    "misaligned": misaligned,
    "matrix": lambda X: sp.csr_matrix(X).todense(),
    "masked": np.ma.masked_array,
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES),
    "pandas, unnamed": pd.DataFrame,
    "pandas, mixed": lambda X: pd.DataFrame(X, columns=NAMES).astype({"a": "Int64", "b": "int8"}),
    "pandas, objects": lambda X: pd.DataFrame(X).astype({0: object, 1: "category"}),
    "pandas, narrow": lambda X: pd.DataFrame(X, columns=NAMES).astype({"a": "f2", "b": "u1"}),
    "pandas, Arrow": lambda X: pd.DataFrame(X, columns=NAMES).astype("double[pyarrow]"),
    "pandas, sparse": lambda X: pd.DataFrame(X, columns=NAMES).astype(pd.SparseDtype(float, 0)),
    "polars": lambda X: pl.DataFrame(X, schema=NAMES),
    "polars, mixed": lambda X: pl.DataFrame(X, schema=NAMES).cast({"a": pl.UInt8}),
    "64-bit CSR": with_wide_indices,
    "integer CSC": lambda X: sp.csc_matrix(X.astype(int)),
    **{kind: getattr(sp, f"{kind}_array") for kind in ("coo", "lil", "dok", "bsr", "dia")},
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_any_holder_gives_the_clean_result(holder):
    held, y = HOLDERS[holder](X), [1, 2, 3, 5]
    expected = Lasso(0.01).fit(X, y).predict(X)
    assert Lasso(0.01).fit(held, y).predict(held) == pytest.approx(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_not_copied(layout, dtype):
    held = LAYOUTS[layout](X.astype(dtype))
    assert as_features(held) is held


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_mixed_columns_keep_their_values(frame):
    columns = {"a": [True, False], "b": [2**40 + 1, -3], "c": np.array([0.5, 1.5], np.float32)}
    expected = [[1, 2**40 + 1, 0.5], [0, -3, 1.5]]
    assert estimator_features(Lasso(), frame(columns), reset=True, sparse=True).tolist() == expected


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("values", [["pear", "fig"], np.array([0, 1], "datetime64[ms]")])
def test_columns_that_are_not_numbers_are_named(frame, values):
    with pytest.raises(ValueError, match="not numbers: 'odd'"):
        Lasso().fit(frame({"a": [1.0, 2.0], "odd": values}), [1, 2])


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect"):
        Lasso().fit(pl.LazyFrame({"a": [1.0, 2.0]}), [1, 2])


def test_a_memory_map_is_not_copied(tmp_path):
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert np.shares_memory(as_features(mapped), mapped)


@pytest.mark.parametrize("holder", ["pandas", "pandas, mixed", "polars", "polars, mixed"])
def test_feature_names_are_kept_and_checked(holder):
    frame = HOLDERS[holder](X)
    model = Lasso().fit(frame, X[:, 0])
    assert model.feature_names_in_.tolist() == NAMES
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[NAMES[::-1]])
    with pytest.warns(UserWarning, match="feature names"):
        model.predict(X)
    assert not hasattr(model.fit(X, X[:, 0]), "feature_names_in_")


@pytest.mark.parametrize(
    "missing",
    [
        pd.DataFrame({"a": pd.array([1, None], "Int64")}),
        pd.DataFrame({"a": pd.array([True, None], "bool[pyarrow]"), "b": [1, 2]}),
        pl.DataFrame({"a": [1, None]}),
        pl.DataFrame({"a": [True, None]}),
        np.ma.masked_equal([[1], [2]], 2),
        [[1], [None]],
    ],
)
def test_missing_values_are_named(missing):
    with pytest.raises(ValueError, match="NaN"):
        Lasso().fit(missing, [1, 2])


def test_unsorted_and_repeated_indices_are_summed_in_a_copy():
    held = sp.csr_array(([1.0, 2, 4, 8], [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 3))
    clean = as_features(held)
    assert (clean.indices.tolist(), clean.data.tolist()) == ([0, 2, 1], [2, 5, 8])
    assert (held.indices.tolist(), held.data.tolist()) == ([2, 0, 2, 1], [1, 2, 4, 8])


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (Ridge(), "predict"),
        (LogisticRegression(), "predict_proba"),
        (PCA(2), "transform"),
        (BernoulliNB(binarize=1.5), "predict_proba"),
    ],
    ids=["Ridge", "LogisticRegression", "PCA", "BernoulliNB"],
)
def test_predictions_sum_unsorted_and_repeated_indices(model, method):
    held = sp.csr_array(([1.0, 2, 1, 8], [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 3))
    predict = getattr(model.fit(X, [0, 1, 2, 0]), method)
    assert_allclose(predict(held), predict(np.array([[2, 0, 2], [0, 0, 0], [0, 8, 0]])))
    assert held.indices.tolist() == [2, 0, 2, 1]
    assert as_features(held, any_order=True).indices.tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize("any_order", [False, True])
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
@pytest.mark.parametrize(
    ("part", "position", "value"),
    [
        ("indices", 0, 9),
        ("indices", 3, -1),
        ("indptr", 1, 99),
        ("indptr", -1, 99),
        ("indptr", 0, 1),
    ],
)
def test_malformed_sparse_structure_is_refused(kind, part, position, value, any_order):
    held = kind(X)
    getattr(held, part)[position] = value
    with pytest.raises(ValueError, match="Malformed"):
        as_features(held, any_order=any_order)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
@given(n=st.integers(1, 40), d=st.integers(1, 40), where=st.integers(0), single=st.booleans())
def test_one_bad_value_is_found_anywhere(layout, n, d, where, single):
    values = np.ones((n, d), np.float32 if single else np.float64)
    assert all_finite(DENSE_LAYOUTS[layout](values))
    values.flat[where % values.size] = np.inf
    assert not all_finite(DENSE_LAYOUTS[layout](values))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([3, -1, 3, 7], np.int8),
        np.array([2**62, -(2**62), 0]),
        np.array([2**64 - 1, 0], np.uint64),
        np.array([True, False, True]),
        np.array([2.0, 1e30, -1.0]),
        np.array([2.0, 0.0, -1.0], np.float16),
        np.array([2**32 + 1, 0, 1, 0, 2])[::2],
        np.array([2**32 - 1, 1], np.uint32),
        np.arange(3000).astype(str),
        np.array(["pear", "apple", "pear"]),
        np.array([b"b", b"a"]),
        np.array(["pear", "apple", "pear"], object),
        np.array([5, 2, 5], object),
        np.array(["2020-01-02", "2020-01-01"], "datetime64[D]"),
    ],
)
def test_labels_are_coded_as_numpy_sorts_them(labels):
    classes, codes = encode_labels(labels)
    assert_array_equal(classes, np.unique(labels), strict=True)
    assert_array_equal(classes[codes], labels)


@pytest.mark.parametrize(
    ("y", "weight", "cause"),
    [
        ([0, 1, 0.5, 1], None, "continuous"),
        ([0, 1, np.nan, 1], None, "NaN"),
        (pd.Series(["a", None, "b", "a"]), None, "missing"),
        (np.array(["a", 1, "a", 1], object), None, "mixes"),
        ([0, 1, 0], None, "inconsistent"),
        (None, None, "requires y"),
        ([0, 1, 0, 1], [1, 1, 1], "sample_weight"),
        ([0, 1, 0, 1], [1, -1, 1, 1], "Negative"),
        ([0, 1, 0, 1], [1, np.inf, 1, 1], "infinity"),
        ([0, 1, 0, 1], [0, 0, 0, 0], "non-zero"),
    ],
)
def test_bad_targets_and_weights_are_named(y, weight, cause):
    with pytest.raises(ValueError, match=cause):
        LinearDiscriminantAnalysis().fit(X, y, sample_weight=weight)


def test_a_class_without_weight_is_removed(rng):
    model = LinearDiscriminantAnalysis()
    model.fit(rng.normal(size=(30, 2)), list("abc") * 10, sample_weight=[0, 1, 1] * 10)
    assert model.classes_.tolist() == ["b", "c"]
