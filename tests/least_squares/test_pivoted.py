import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastml._ext.pivoted import PivotedQR, column_norms

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (9, 5)])
@pytest.mark.parametrize("unit", [0, 1e-310, 1e-170, 1, 1e170, 1e305])
def test_norms_of_any_size(rng, shape, unit):
    A = rng.normal(size=shape) * unit
    for view in (A, A.T, A[::-2]):
        assert_allclose(column_norms(view), [math.hypot(*column) for column in view.T], rtol=1e-12)


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (6, 1), (8, 8), (9, 23), (33, 17)])
@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_the_factors_give_the_columns_longest_first(rng, shape, unit):
    A = rng.normal(size=shape)
    found = PivotedQR(A * unit)
    Q, R = found.basis(), found.upper / unit
    assert_allclose(Q @ R, A[:, found.order], atol=1e-13)
    assert_allclose(Q.T @ Q, np.eye(min(shape)), atol=1e-13)
    assert_array_equal(R, np.triu(R))
    for j in range(len(R)):
        assert_allclose(abs(R[j, j]), np.linalg.norm(R[j:], axis=0).max())


@pytest.mark.parametrize("rank", [0, 1, 7])
def test_it_stops_at_the_floor(rng, rank):
    A = rng.normal(size=(20, rank)) @ rng.normal(size=(rank, 15))
    found = PivotedQR(A, floor=1e-10)
    assert len(found.upper) == rank
    assert_allclose(found.basis() @ found.upper, A[:, found.order], atol=1e-12)


def test_small_rows_keep_their_digits(rng):
    A, units = rng.normal(size=(12, 7)), np.logspace(100, -100, 12)[:, None]
    found = PivotedQR(A * units)
    assert_allclose(found.basis() @ found.upper / units, A[:, found.order], atol=1e-11)


def test_thread_count_changes_no_bit(rng):
    A = rng.normal(size=(100, 2001))
    with threadpool_limits(1):
        serial = PivotedQR(A).upper
    assert_array_equal(PivotedQR(A).upper, serial)
