import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml._solvers.smooth.directions import two_loops


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (33, 3)])
@pytest.mark.parametrize("n_pairs", [1, 4])
def test_two_loops_apply_the_updated_inverse(rng, shape, n_pairs):
    moves, size = rng.normal(size=(n_pairs, *shape)), np.prod(shape)
    changes = moves * rng.uniform(1, 2, moves.shape)
    pairs = [(move, change, np.vdot(move, change)) for move, change in zip(moves, changes)]
    inverse = np.eye(size) * pairs[-1][2] / np.square(changes[-1]).sum()
    for move, change, product in pairs:
        left = np.eye(size) - np.outer(move, change) / product
        inverse = left @ inverse @ left.T + np.outer(move, move) / product
    gradient = rng.normal(size=shape)
    step = two_loops(gradient, pairs, lambda *gradients: np.array(gradients))
    assert_allclose(step.ravel(), inverse @ gradient.ravel())


def test_a_model_that_holds_the_last_move_still_is_not_rescaled():
    # Far into a separable fit, the intercept has no curvature and is all that may move.
    inverse, move = np.array([[1.0], [1e-307]]), np.array([[0.0], [1.0]])
    pairs = [(1e6 * move, 0.1 * move, 1e5)]
    step = two_loops(1 - move, pairs, lambda *gradients: [inverse * g for g in gradients])
    assert step.tolist() == [[1.0], [0.0]]
