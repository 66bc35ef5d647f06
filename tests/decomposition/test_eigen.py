import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from fastml._solvers import eigen


@pytest.mark.parametrize(("size", "k"), [(1, 1), (30, 30), (100, 3), (300, 3), (520, 10)])
def test_top_eigenpairs(rng, size, k):
    values = np.linspace(2, 1, size)  # close enough together to need restarts
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    matrix = (rotation * values) @ rotation.T
    found, vectors = eigen.top_eigenpairs(matrix, k)
    assert_allclose(found, values[:k], rtol=1e-12)
    assert_allclose(vectors @ vectors.T, np.eye(k), atol=1e-12)
    assert (np.linalg.norm(vectors @ matrix - found[:, None] * vectors, axis=1) < 3e-10).all()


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
