import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import softmax

from fastml._data.rows import Block
from fastml._ext.margins import Order
from fastml._solvers import loss_sums
from fastml._solvers.objective import Loss


@pytest.mark.kernel
@pytest.mark.parametrize("k", [2, 3, 8, 9, 17, 24, 25, 50])
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("by_columns", [True, False])
def test_sparse_sums_by_rows_and_by_columns(rng, monkeypatch, k, constant, dtype, by_columns):
    monkeypatch.setattr(loss_sums, "CACHED_SUMS", 0 if by_columns else np.inf)
    X = (rng.normal(size=(70, 30)) * (rng.random((70, 30)) < 0.3)).astype(dtype)
    y, weight = rng.integers(k, size=70, dtype=np.int32), rng.integers(3, size=70) * 1.0
    block, theta = Block(sp.csr_array(X), y, weight), rng.normal(size=(31, k))
    A = np.c_[X.astype(float), np.full(70, constant)]
    p = softmax(A @ theta, axis=1)
    slopes, curvatures = weight[:, None] * (p - np.eye(k)[y]), weight[:, None] * p * (1 - p)
    for order in Order.GRADIENT, Order.DIAGONAL:
        found = loss_sums.loss_sums(block, Loss("softmax"), theta, order, None, constant)
        assert_allclose(found[0], -weight @ np.log(p[np.arange(70), y]))
        assert_allclose(found[1], A.T @ slopes, atol=1e-12)
    assert_allclose(found[2], np.c_[A.T @ curvatures, A.T**2 @ curvatures], atol=1e-12)
    assert ("columns" in block.scratch) == by_columns
