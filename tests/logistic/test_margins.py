"""The loss pass against NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from threadpoolctl import threadpool_limits

from fastml._ext.hessians import regularise, relative_hessian, softmax_hessian
from fastml._ext.margins import Order, loss_pass
from fastml._solvers.objective import Loss
from tests.support.layouts import LAYOUTS
from tests.support.linear import CLASSIFYING, EPSILON, LOSSES, row_losses, row_slopes

pytestmark = pytest.mark.kernel


def case(name, n, d, k, dtype=np.float64):
    rng = np.random.default_rng([n, d, k])
    X = (rng.standard_normal((n, d)) * (rng.random((n, d)) < 0.7)).astype(dtype)
    codes = rng.integers(max(k, 2), size=n, dtype=np.int32)
    y = codes if name in CLASSIFYING else rng.standard_normal((n, k))
    weight = rng.integers(3, size=n).astype(float)
    return X, y, weight, rng.standard_normal((d + 1, k)) / np.sqrt(d)


def lower(grams):
    """Without the rows' padding."""
    return np.tril(grams[..., : grams.shape[1]])


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_and_its_slope(name, k):
    X, y, weight, theta = case(name, 77, 5, k)
    Z = with_ones(X)
    value, gradient, _ = loss_pass(X, y, weight, Loss(name, EPSILON), theta, Order.GRADIENT)
    assert_allclose(value, weight @ row_losses(name, Z @ theta, y), rtol=1e-13)
    assert_allclose(gradient, (Z.T * weight) @ row_slopes(name, Z @ theta, y), atol=1e-6)


@pytest.mark.parametrize("name", ["squared_hinge", "squared_error", "squared_epsilon_insensitive"])
def test_curvature_is_the_slope_of_the_gradient(name):
    X, y, weight, theta = case(name, 60, 3, 1)
    arguments = X, y, weight, Loss(name, EPSILON)
    _, gradient, grams = loss_pass(*arguments, theta, Order.BLOCKS)
    nudged = [
        loss_pass(*arguments, theta + 1e-7 * e[:, None], Order.GRADIENT)[1] for e in np.eye(4)
    ]
    assert_allclose(lower(grams)[0], np.tril(np.hstack(nudged - gradient)) / 1e-7, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("n", "d", "k"), [(1, 1, 1), (7, 7, 1), (129, 8, 3), (300, 25, 1), (65, 9, 8), (33, 70, 11)]
)
def test_every_order(n, d, k, layout, dtype):
    name = "softmax" if k > 1 else "log_loss"
    X, y, weight, theta = case(name, n, d, k, dtype)
    shift = None if layout == "CSR" else np.linspace(-1, 1, d)
    Z = with_ones(X - (0.0 if shift is None else shift))
    p = softmax(Z @ theta, axis=1) if k > 1 else expit(Z @ theta)
    slopes = weight[:, None] * (p - (y[:, None] == (np.arange(k) if k > 1 else 1)))
    curvatures = weight[:, None] * p * (1 - p)
    pairs = [weight * p[:, a] * p[:, b] for a in range(k) for b in range(a)]
    expected = {
        Order.GRADIENT: None,
        Order.DIAGONAL: np.hstack([Z.T @ curvatures, Z.T**2 @ curvatures]),
        Order.BLOCKS: np.tril([(Z.T * h) @ Z for h in curvatures.T]),
    } | ({Order.PAIRS: np.tril([(Z.T * h) @ Z for h in pairs])} if k > 1 else {})

    for order, wanted in expected.items():
        value, gradient, curvature = loss_pass(
            LAYOUTS[layout](X), y, weight, Loss(name), theta, order, shift
        )
        assert_allclose(value, weight @ row_losses(name, Z @ theta, y), rtol=1e-12)
        assert_allclose(gradient, Z.T @ slopes, atol=1e-11)
        if wanted is not None:
            assert_allclose(lower(curvature) if wanted.ndim == 3 else curvature, wanted, atol=1e-11)


@pytest.mark.parametrize("layout", ["C", "CSR"])
@pytest.mark.parametrize("order", [Order.BLOCKS, Order.PAIRS])
def test_sampled_matrices_are_close_and_keep_rare_columns(order, layout):
    X, y, _, theta = case("softmax", 20_000, 6, 3)
    X[3:, 0], X[:3, 0] = 0, 1
    arguments = LAYOUTS[layout](X), y, None, Loss("softmax"), theta
    leverage = 300 / loss_pass(*arguments, Order.DIAGONAL)[2][:, 3:]
    exact = lower(loss_pass(*arguments, order)[2])
    sampled = lower(loss_pass(*arguments, order, leverage=leverage)[2])
    assert 0 < abs(sampled - exact).max() < 0.15 * exact.max()
    assert_allclose(sampled[:, 0, 0], exact[:, 0, 0])


def test_a_pair_of_classes_with_tiny_weights_keeps_its_share_of_the_rows():
    X, y, _, theta = case("softmax", 20_000, 6, 3)
    theta[-1, 2] = -20
    arguments = X, y, None, Loss("softmax"), theta, Order.PAIRS
    exact = lower(loss_pass(*arguments)[2])
    leverage = np.full(theta.shape, 0.01)
    sampled = lower(loss_pass(*arguments, leverage=leverage, least_share=0.1)[2])
    assert (abs(sampled - exact).max(axis=(1, 2)) < 0.2 * exact.max(axis=(1, 2))).all()


@pytest.mark.parametrize(("order", "d"), [(Order.BLOCKS, 370), (Order.PAIRS, 200)])
def test_large_matrices_that_threads_share_out(order, d):
    X, y, weight, theta = case("softmax", 150, d, 8)
    Z = with_ones(X)
    p = softmax(Z @ theta, axis=1)
    pairs = [p[:, a] * p[:, b] for a in range(8) for b in range(a)]
    factors = pairs if order is Order.PAIRS else (p * (1 - p)).T
    results = []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            results.append(loss_pass(X, y, weight, Loss("softmax"), theta, order))
    for one, many in zip(*results):
        assert_array_equal(one, many)
    expected = np.tril([(Z.T * weight * factor) @ Z for factor in factors])
    assert_allclose(lower(results[1][2]), expected, atol=1e-11)


@pytest.mark.parametrize(("name", "theta"), [("log_loss", [-1.0]), ("softmax", [1.0, 0.0])])
def test_tiny_and_huge_losses_keep_their_digits(name, theta):
    theta, X = np.array([theta, np.zeros(len(theta))]), np.array([[100.0]])
    right, wrong = (
        loss_pass(X, np.array([y], np.int32), None, Loss(name), theta, Order.GRADIENT)
        for y in (0, 1)
    )
    assert_allclose([right[0], abs(right[1][1, 0]), wrong[0]], [np.exp(-100), np.exp(-100), 100])


@pytest.mark.parametrize("layout", ["C", "CSR"])
@pytest.mark.parametrize("order", list(Order)[1:])
def test_thread_count_changes_no_bit(order, layout):
    X, y, weight, theta = case("softmax", 9000, 12, 3)
    results = []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            results.append(loss_pass(LAYOUTS[layout](X), y, weight, Loss("softmax"), theta, order))
    for one, many in zip(*results):
        assert_array_equal(one, many)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_bad_input_is_refused(convert):
    X, y, weight, theta = case("log_loss", 20, 3, 1)
    loss = Loss("log_loss")
    for arguments in [
        (y[1:], weight, loss, theta),
        (y, weight[1:], loss, theta),
        (y, None, loss, theta[1:]),
    ]:
        with pytest.raises(ValueError, match=r"Expected|do not fit"):
            loss_pass(convert(X), *arguments, Order.GRADIENT)
    X[5, 1], weight[5] = np.nan, 0
    with pytest.raises(ValueError, match="NaN"):
        loss_pass(convert(X), y, weight, loss, 0 * theta, Order.VALUE)


def test_softmax_hessian_from_its_pairs():
    X, y, _, theta = case("softmax", 30, 2, 4)
    grams = loss_pass(X, y, None, Loss("softmax"), theta, Order.PAIRS)[2]
    Z = with_ones(X)
    rows = zip(softmax(Z @ theta, axis=1), Z)
    expected = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(z, z)) for p, z in rows)
    assert_allclose(softmax_hessian(grams, 4), np.tril(expected), atol=1e-13)


@pytest.mark.parametrize("held", range(4))
def test_relative_hessian_holds_the_class_with_the_most_curvature(held):
    X, y, _, theta = case("softmax", 30, 2, 4)
    theta /= 10
    theta[-1, held] += 1
    grams, l2 = loss_pass(X, y, None, Loss("softmax"), theta, Order.PAIRS)[2], np.arange(3.0)
    whole = softmax_hessian(grams, 4) + np.kron(np.eye(4) - 1 / 4, np.diag(l2))
    free, places = relative_hessian(grams, 4, l2)
    assert_array_equal(free, np.delete(np.arange(4), held))
    expected = whole.reshape(4, 3, 4, 3).transpose(0, 2, 1, 3)
    for a, b in zip(*np.tril_indices(3)):
        assert_allclose(lower(grams)[places[b, a]], np.tril(expected[free[a], free[b]]))


def test_regularise_changes_only_the_diagonal():
    matrix = np.array([[4.0, 1.0], [1.0, 0.0]])
    assert regularise(matrix, np.array([1.0, 0.0]), 0.5, 1e-9, 99.0) == 4
    assert_array_equal(matrix, [[7, 1], [1, 99]])
