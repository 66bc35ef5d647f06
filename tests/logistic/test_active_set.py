"""The active-set solver meets the optimality conditions of its quadratic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml._ext.active_set import ActiveSet

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(("rank", "size"), [(3, 1), (20, 7), (50, 17), (5, 40), (30, 70)])
def test_optimality_from_any_start_with_one_factor(rank, size):
    rng = np.random.default_rng(size)
    A = rng.standard_normal((rank, size)) * np.logspace(-1, 2, size)
    A[:, -1] = A[:, size // 2]
    hessian = A.T @ A + 1e-9 * np.eye(size)
    l1 = np.minimum(np.arange(size), 1) / 2
    solver = ActiveSet(hessian)
    for density in (0, 1, 0.3):
        pull = A.T @ rng.standard_normal(rank)
        start = rng.standard_normal(size) * (rng.random(size) < density)
        best = solver.minimise(start, hessian @ start - pull, l1)
        gradient, used = hessian @ best - pull, best != 0
        assert_allclose(gradient[used], -(l1 * np.sign(best))[used], atol=1e-7)
        assert (abs(gradient[~used]) <= l1[~used] + 1e-7).all()


def test_sizes_are_checked():
    with pytest.raises(ValueError, match="square"):
        ActiveSet(np.ones((2, 3)))
    with pytest.raises(ValueError, match="coordinates"):
        ActiveSet(np.eye(2)).minimise(np.ones(2), np.ones(3), np.ones(2))
