import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml._solvers.least_squares import cholesky
from fastml._solvers.least_squares.cholesky import REFINABLE, Cholesky


@pytest.fixture(autouse=True, params=[0, 1000], ids=["tiles", "LAPACK"])
def route(request, monkeypatch):
    monkeypatch.setattr(cholesky, "LAPACK_SIZE", request.param)


@pytest.mark.parametrize("d", [1, 7, 150, 211])
def test_factor_solution_and_condition(rng, d):
    X = rng.normal(size=(2 * d, d)) * np.logspace(0, 8, d)
    matrix, x = X.T @ X + np.eye(d), rng.normal(size=(d, 2))
    found = Cholesky.of(X.T @ X, 1)
    scaled = matrix / found.sizes / found.sizes.T
    assert_allclose(found.upper, np.linalg.cholesky(scaled).T, atol=1e-13)
    assert_allclose(found.solve(matrix @ (x / found.sizes)) * found.sizes, x, atol=1e-11)
    assert 0.2 < found.condition / np.linalg.norm(np.linalg.inv(scaled), 1) < 1.01
    root = found.inverse_root()
    assert_allclose(root @ root.T, np.linalg.inv(scaled), atol=1e-11)


@pytest.mark.parametrize("column", [1, 75, 149])
@pytest.mark.parametrize("deficit", [0, 1e-3])
def test_a_singular_or_indefinite_matrix_is_not_trusted(rng, column, deficit):
    X = rng.normal(size=(300, 150))
    X[:, column] = X[:, 0]
    assert Cholesky.of(X.T @ X - deficit * np.eye(150), 0).condition > REFINABLE
