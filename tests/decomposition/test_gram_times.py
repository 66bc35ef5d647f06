import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastml._ext.gram_times import gram_times, sparse_gram_times
from tests.support.layouts import DENSE_LAYOUTS

pytestmark = pytest.mark.kernel
each_size = pytest.mark.parametrize(
    ("n", "d", "k"), [(1, 1, 1), (47, 129, 8), (49, 7, 9), (900, 260, 33)]
)


@each_size
@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
@pytest.mark.parametrize("of_rows", [False, True])
def test_dense(rng, n, d, k, layout, of_rows):
    X, shift = rng.normal(size=(n, d)).astype(np.float32), rng.normal(size=d)
    Z = (X - shift).T if of_rows else X - shift
    vectors, weights = rng.normal(size=(k, Z.shape[1])), rng.random(len(Z))
    found = gram_times(DENSE_LAYOUTS[layout](X), shift, vectors, weights, of_rows)
    assert_allclose(found, vectors @ Z.T * weights @ Z, atol=1e-10)


@each_size
def test_sparse(rng, n, d, k):
    X = sp.random_array((n, d), density=0.2, rng=rng, format="csr")
    left, weights, right, vectors = *rng.random((2, n)), rng.random(d), rng.normal(size=(k, d))
    Z = X.toarray() - np.outer(left, right)
    found = sparse_gram_times(X, left, right, vectors, weights)
    assert_allclose(found, vectors @ Z.T * weights @ Z, atol=1e-10)
