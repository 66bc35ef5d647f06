"""The Cholesky factor in blocks against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastml._ext.cholesky import Cholesky
from fastml._ext.gram import padded_squares

pytestmark = pytest.mark.kernel


def factorise(matrix, m, damping=0.0):
    """The blocks are stored in reverse order, with NaN wherever they are not to be read."""
    width = len(matrix) // m
    places, upper = np.full((m, m), -1, np.intp), np.triu_indices(m)
    places[upper] = np.arange(len(upper[0]))[::-1]
    blocks = padded_squares(len(upper[0]), width)
    blocks[:] = np.nan
    for a, b in zip(*upper):
        block = matrix.reshape(m, width, m, width)[a, :, b]
        np.copyto(blocks[places[a, b], :, :width], block, where=np.tri(width, dtype=bool))
    return Cholesky(blocks, places, damping)


def with_symmetric_blocks(rng, m, width):
    parts = [(rng.normal(size=(m, m)), rng.normal(size=(width + 5, width))) for _ in range(3)]
    return sum(np.kron(left.T @ left, right.T @ right) for left, right in parts)


@pytest.mark.parametrize(
    ("m", "width"), [(1, 1), (1, 9), (5, 1), (4, 7), (1, 128), (2, 129), (1, 300), (3, 140)]
)
def test_solves_as_numpy_does(rng, m, width):
    matrix, vectors = with_symmetric_blocks(rng, m, width), rng.normal(size=(2, m, width))
    expected = np.linalg.solve(matrix + np.diag(matrix.diagonal()) / 8, vectors.reshape(2, -1).T)
    factorise(matrix, m, 1 / 8).solve(vectors)
    assert_allclose(vectors.reshape(2, -1).T, expected, atol=1e-12 * abs(expected).max())


def test_thread_count_changes_no_bit(rng):
    matrix, vectors = with_symmetric_blocks(rng, 3, 400), np.ones((2, 1, 3, 400))
    for n_threads, vector in zip((1, 3), vectors):
        with threadpool_limits(n_threads):
            factorise(matrix, 3).solve(vector)
    assert_array_equal(*vectors)


def test_an_unknown_that_depends_on_earlier_ones_is_held_still():
    vectors = np.full((1, 1, 3), 4.0)
    factorise(np.full((3, 3), 4.0), 1).solve(vectors)
    assert_array_equal(vectors.ravel(), [1, 0, 0])


def test_bad_shapes_are_refused():
    with pytest.raises(ValueError, match="padded"):
        Cholesky(np.ones((1, 3, 3)), np.zeros((1, 1), np.intp), 0)
    with pytest.raises(IndexError, match="Places"):
        Cholesky(padded_squares(1, 3), np.ones((1, 1), np.intp), 0)
    with pytest.raises(ValueError, match="vectors"):
        factorise(np.eye(3), 1).solve(np.ones((1, 1, 4)))
