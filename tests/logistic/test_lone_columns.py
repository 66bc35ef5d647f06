"""Merging the columns that a row has to itself changes the basis and nothing else."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fastml import LogisticRegression
from fastml._data.features import as_features
from fastml._data.rows import Block, MemoryRows
from fastml._ext.lone_columns import count_uses
from fastml._solvers.smooth.lone_columns import merge_lone_columns


def documents(rng, dtype=np.float64):
    """Common and rare words, an empty row, and stored zeros."""
    rows, columns = rng.integers(1, 60, 900), (12_000 ** rng.random(900)).astype(int)
    X = as_features(sp.csr_array((rng.normal(size=900), (rows, columns)), (60, 12_000), dtype))
    X.data[::17] = 0
    return X


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("dtype", "unit"), [(np.float32, 1), (np.float64, 1), (np.float64, 1e200), (np.float64, 1e-200)]
)
def test_the_basis_is_orthonormal_and_spans_the_rows(rng, dtype, unit):
    X = documents(rng, dtype) * unit
    assert_array_equal(count_uses(X), np.bincount(X.indices, minlength=12_000).clip(max=2))
    rows, basis = merge_lone_columns(MemoryRows(Block(X)), 1)
    merged = rows.local("", "").X
    assert merged.has_canonical_format
    assert merged.shape[1] < len(np.unique(X.indices))
    assert_allclose((basis.T @ basis).toarray(), np.eye(merged.shape[1]), atol=1e-14)
    assert_allclose((merged @ basis.T).toarray(), X.toarray(), rtol=1e-14)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "NaN|infinity")])
def test_a_lone_value_that_is_not_finite_is_reported(rng, value, message):
    X = documents(rng)
    X.data[X.indices.argmax()] = value
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit(X, np.arange(60) % 2)
