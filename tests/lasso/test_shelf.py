import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastml._ext.columns import take_columns
from fastml._solvers.lasso.shelf import Shelf

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("n", [1, 17, 600])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("held_as", [np.float32, np.float64])
def test_the_shelf_holds_each_set_as_it_grows_and_shrinks(rng, n, order, dtype, held_as):
    X = rng.normal(size=(n, 50)).astype(dtype, order=order)
    mean, roots = rng.normal(size=50), rng.random(n)
    shelf = Shelf(X, mean, roots, held_as == np.float32)
    for size in 3, 5, 30, 50, 50, 12, 20, 1:
        chosen = np.sort(rng.choice(50, size, replace=False))
        held, lines = shelf.stock(chosen)
        assert_array_equal(np.sort(held), chosen)
        assert_array_equal(lines, ((X[:, held] - mean[held]).T * roots).astype(held_as))


def test_places_are_checked():
    X, chosen = np.ones((4, 3)), np.arange(2)
    with pytest.raises(IndexError, match="places"):
        take_columns(X, chosen, out=np.empty((2, 4)), places=chosen + 1)
    with pytest.raises(ValueError, match="lines of 4"):
        take_columns(X, chosen, out=np.empty((2, 3)), places=chosen)
