import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from fastml._ext.bisection import largest_pairs
from fastml._ext.tridiagonal import Reduction, diagonalise
from fastml._solvers import eigen


@pytest.mark.parametrize(
    ("size", "k"),
    [(1, 1), (30, 30), (100, 3), (131, 131), (210, 210), (250, 3), (300, 3), (520, 4)],
)
def test_top_eigenpairs(rng, size, k):
    values = np.linspace(2, 1, size)  # close enough together to need restarts
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    matrix = (rotation * values) @ rotation.T
    found, vectors = eigen.top_eigenpairs(matrix, k)
    assert_allclose(found, values[:k], rtol=1e-12)
    assert_allclose(vectors @ vectors.T, np.eye(k), atol=1e-12)
    assert (np.linalg.norm(vectors @ matrix - found[:, None] * vectors, axis=1) < 3e-10).all()


@pytest.mark.kernel
@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 9, 16, 17, 45, 520])
def test_the_reduction_is_a_rotation(rng, size):
    matrix, order = (
        np.cov(rng.normal(size=(size, 30)), ddof=0).reshape(size, size),
        rng.permutation(size),
    )
    matrix[size // 2] = matrix[:, size // 2] = 0
    turns = []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            reduction = Reduction(matrix, order, 2.0)
            turns.append(reduction.restore(np.eye(size)))
    turn, beside = turns[0], np.diag(reduction.subdiagonal, 1)
    assert_array_equal(*turns)
    assert_allclose(turn @ turn.T, np.eye(size), atol=1e-13)
    turned = turn @ matrix[np.ix_(order, order)] @ turn.T
    assert_allclose(2 * turned, np.diag(reduction.diagonal) + beside + beside.T, atol=1e-12)


@pytest.fixture(params=["random", "close pairs", "split", "graded", "underflowing"])
def tridiagonal(request, rng, size):
    """The diagonal, the subdiagonal and the matrix."""
    diagonal, beside = rng.normal(size=size), rng.normal(size=size - 1)
    if request.param == "close pairs":
        diagonal, beside = np.abs(np.arange(size) - size // 2.0), np.ones(size - 1)
    elif request.param == "split":
        diagonal[::2] = beside[::3] = 0
    elif request.param != "random":
        units = np.logspace(0, -30 if request.param == "graded" else -300, size)[::-1] * 1e100
        diagonal, beside = diagonal * units, beside * units[1:]
    return diagonal, beside, np.diag(diagonal) + np.diag(beside, 1) + np.diag(beside, -1)


@pytest.mark.kernel
@pytest.mark.parametrize("size", [1, 2, 3, 8, 9, 21, 70])
def test_rotations_diagonalise(tridiagonal, size):
    diagonal, beside, matrix = tridiagonal
    values, vectors = diagonalise(diagonal, beside)
    assert_allclose(vectors @ vectors.T, np.eye(size), atol=1e-13)
    assert_allclose((vectors.T * values) @ vectors, matrix, atol=1e-13 * abs(matrix).max())


@pytest.mark.kernel
@pytest.mark.parametrize(("size", "k"), [(1, 1), (2, 2), (9, 1), (33, 33), (150, 70)])
def test_bisection_finds_the_largest_pairs(tridiagonal, size, k):
    diagonal, beside, matrix = tridiagonal
    values, vectors = largest_pairs(diagonal, beside, k)
    rounding = 1e-13 * (abs(matrix).max() or 1)
    assert_allclose(values, np.linalg.eigvalsh(matrix)[::-1][:k], atol=rounding)
    assert_allclose(np.linalg.norm(vectors, axis=1), 1)
    assert_allclose(vectors @ matrix, values[:, None] * vectors, atol=rounding)


@pytest.mark.parametrize("gap", [0, 1e-15, 1e-13, 1e-11, 1e-9])
def test_close_eigenvalues_get_orthogonal_vectors(rng, gap):
    values = np.r_[1 - gap * np.arange(30), np.linspace(0.9, 0, 190)]
    rotation = np.linalg.qr(rng.normal(size=(220, 220)))[0]
    matrix = (rotation * values) @ rotation.T
    found, vectors = eigen.top_eigenpairs(matrix, 40)
    assert_allclose(vectors @ vectors.T, np.eye(40), atol=1e-13)
    assert_allclose(vectors @ matrix, found[:, None] * vectors, atol=1e-13)
    assert_allclose(found, values[:40], rtol=1e-13)


@pytest.mark.parametrize("k", [2, 70])
@pytest.mark.parametrize("unit", [0, 1e-300, 1, 1e300])
@pytest.mark.parametrize("size", [70, 210])
def test_equal_eigenvalues_of_any_size(k, unit, size):
    values, vectors = eigen.top_eigenpairs(unit * (np.eye(size) + 1), k)
    assert_allclose(values, unit * np.r_[size + 1, np.ones(k - 1)], rtol=1e-12)
    assert_allclose(vectors @ vectors.T, np.eye(k), atol=1e-12)


def test_running_out_of_steps_warns(monkeypatch):
    monkeypatch.setattr(eigen, "MAX_STEPS", 3)
    with pytest.warns(ConvergenceWarning, match="Lanczos"):
        eigen.lanczos(lambda block: block * np.linspace(1, 2, 300), eigen.random_block(2, 300), 2)


def test_extension_makes_up_for_lost_rank(rng):
    basis, new = np.eye(3, 8), np.r_[0, 0, 0, rng.normal(size=5)]
    block = np.array([new, 2 * new, basis[0], np.zeros(8)])
    whole = np.vstack([basis, eigen.orthonormal_extension(basis, block)])
    assert_allclose(whole @ whole.T, np.eye(7), atol=1e-14)
    assert_allclose(whole.T @ (whole @ new), new)
