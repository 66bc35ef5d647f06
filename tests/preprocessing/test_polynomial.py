import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing

from fastml import PolynomialFeatures
from tests.support.layouts import LAYOUTS
from tests.support.protocol import estimator_checks


def products(X, low, high, distinct, bias):
    choose = itertools.combinations if distinct else itertools.combinations_with_replacement
    degrees = [0] * bias + list(range(max(low, 1), high + 1))
    terms = [term for degree in degrees for term in choose(range(X.shape[1]), degree)]
    return np.array([X[:, list(term)].prod(axis=1) for term in terms]).reshape(-1, len(X)).T


@estimator_checks([PolynomialFeatures()])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.kernel
@pytest.mark.parametrize("degree", [(0, 1), (0, 2), (2, 2), (1, 3), (3, 4)])
@pytest.mark.parametrize("shape", [(1, 1), (600, 2), (17, 9), (130, 17)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_product_is_in_its_place(rng, degree, shape, dtype):
    X = rng.integers(-2, 4, shape).astype(dtype)
    for distinct, bias in itertools.product([False, True], repeat=2):
        expected = products(X, *degree, distinct, bias)
        model = PolynomialFeatures(degree, interaction_only=distinct, include_bias=bias).fit(X)
        assert model.n_output_features_ == expected.shape[1]
        for order in "CF":
            out = model.set_params(order=order).transform(X)
            assert out.flags[order + "_CONTIGUOUS"]
            assert out.dtype == dtype
            assert_array_equal(out, expected)
        sparse = model.transform(sp.csr_array(X))
        assert sparse.has_canonical_format
        assert_array_equal(sparse.toarray(), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("order", "CF")
def test_storage_does_not_matter(rng, layout, order):
    X = rng.normal(size=(9000, 5))
    out = PolynomialFeatures(3, order=order).fit_transform(LAYOUTS[layout](X))
    assert_allclose(out.toarray() if sp.issparse(out) else out, products(X, 0, 3, False, True))


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(3001, 30), (600_001, 1)])
def test_columns_may_straddle_tasks(rng, shape):
    X = rng.normal(size=shape)
    out = PolynomialFeatures(order="F").fit_transform(X)
    assert_array_equal(out, products(X, 0, 2, False, True))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("d", [2, 20])
def test_bad_values_and_overflow_are_named(order, d):
    X = np.ones((70, d))
    for degree, value, word in [
        (1, np.nan, "NaN"),
        (2, np.inf, "infinity"),
        (2, 1e200, "overflow"),
    ]:
        model = PolynomialFeatures(degree, order=order).fit(np.ones((1, d)))
        X[-1, -1] = value
        with pytest.raises(ValueError, match=word):
            model.transform(X)


def test_sparse_columns_past_32_bits():
    d = 100_000
    X = sp.csc_matrix(([2.0, 3.0], ([0, 0], [0, d - 1])), shape=(2, d))
    out = PolynomialFeatures(include_bias=False).fit_transform(X.tocsr())
    assert out.indices.tolist() == [0, d - 1, d, 2 * d - 1, d * (d + 3) // 2 - 1]
    assert out.data.tolist() == [2, 3, 4, 6, 9]
    assert isinstance(PolynomialFeatures().fit_transform(X[:, :3]), sp.csc_matrix)


def test_no_stored_values():
    assert PolynomialFeatures(include_bias=False).fit_transform(sp.csr_array((3, 2))).nnz == 0


@pytest.mark.parametrize("params", [{"degree": 0}, {"degree": (2, 3)}, {"interaction_only": True}])
def test_names_and_powers_match_scikit_learns(rng, params):
    X = pd.DataFrame(rng.random((4, 3)), columns=["a", "b", "c"])
    model, theirs = (
        c(**params).fit(X) for c in (PolynomialFeatures, preprocessing.PolynomialFeatures)
    )
    assert_array_equal(model.powers_, theirs.powers_)
    frames = (m.set_output(transform="pandas").transform(X) for m in (model, theirs))
    pd.testing.assert_frame_equal(*frames)


@pytest.mark.parametrize(
    ("params", "X", "message"),
    [
        ({"degree": 6}, np.ones((1000, 200)), "1000 rows and 98619368491 columns.*GB"),
        ({"degree": 6}, sp.csr_array(np.ones((1000, 200))), "GB"),
        ({"degree": (55, 55), "interaction_only": True}, np.ones((1, 55)), "GB"),
        ({"degree": 10**9}, np.ones((1, 10**5)), "too many to index"),
        ({"degree": (3, 2)}, [[1]], "min_degree"),
        ({"degree": 0, "include_bias": False}, [[1]], "empty"),
        ({"degree": 3}, [[1e150]], "overflow"),
        ({"degree": 3}, sp.csr_array([[1e150]]), "overflow"),
    ],
)
def test_what_cannot_be_made_is_refused(params, X, message):
    with pytest.raises(ValueError, match=message):
        PolynomialFeatures(**params).fit_transform(X)
