import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax
from threadpoolctl import threadpool_limits

from fastml._ext.products import back_project, project
from tests.support.layouts import LAYOUTS

pytestmark = pytest.mark.kernel

SHAPES = [
    (1, 1, 1),
    (7, 3, 2),
    (33, 8, 1),
    (65, 17, 7),
    (300, 129, 13),
    (17, 300, 70),
    (150, 2101, 1),
    (999, 2, 3),
    (301, 3, 1),
    (517, 4, 5),
    (4101, 11, 5),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_products_match_numpy(rng, layout, dtype, n, d, k):
    X = (rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.7)).astype(dtype)
    W, bias, shift = rng.normal(size=(k, d)), rng.normal(size=k), rng.normal(size=d)
    R = rng.normal(size=(n, k))
    stored, scores = LAYOUTS[layout](X), (X - shift) @ W.T + bias
    against = np.c_[np.zeros(n), scores] if k == 1 else scores

    assert_allclose(project(stored, W, bias, shift), scores, atol=1e-11)
    assert_allclose(project(stored, W, bias), X @ W.T + bias, atol=1e-11)
    assert_allclose(project(stored, np.asfortranarray(W)), X @ W.T, atol=1e-11)
    short = W.astype(np.float32)
    assert_allclose(project(stored, short), X @ short.T.astype(float), atol=1e-11)
    assert_allclose(project(stored, W, bias, shift, single=True), scores, atol=2e-4)
    assert_array_equal(project(stored, W, bias, shift, "argmax"), against.argmax(1))
    assert_allclose(project(stored, W, bias, shift, "softmax"), softmax(against, 1), rtol=1e-11)
    assert_allclose(
        project(stored, W, bias, shift, "log_softmax"), log_softmax(against, 1), atol=1e-11
    )
    assert_allclose(back_project(stored, R, shift), R.T @ (X - shift), atol=1e-10)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d", "k"), [(1001, 333, 201), (41, 35, 4100)])
def test_weights_beyond_the_cache(rng, order, dtype, n, d, k):
    X, W = rng.integers(-3, 4, (n, d)).astype(dtype), rng.integers(-3, 4, (k, d))
    weights, shift = W.astype(dtype, order), np.ones(d)
    assert_array_equal(project(X, weights), X @ W.T)
    assert_array_equal(project(X, weights, None, shift, single=True), (X - 1) @ W.T)
    assert_array_equal(project(X, weights, threshold=0.5), (X > 0.5) @ W.T)


@pytest.mark.parametrize("single", [False, True])
def test_probabilities_are_accurate_over_the_whole_range(single):
    limit, eps = (80, 2.0**-23) if single else (700, 2.0**-52)
    z = np.linspace(-limit, limit, 20_001, dtype=np.float32)[:, None]
    got = project(z, np.ones((1, 1)), None, np.zeros(1), "softmax", single)
    assert_allclose(got, softmax(np.c_[np.zeros(len(z)), z], 1), rtol=5 * eps)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("where", [(0, 0), (36, 10), (20, 7)])
def test_non_finite_input_is_named_even_under_a_zero_weight(layout, bad, word, where):
    X = np.ones((37, 11))
    X[where] = bad
    with pytest.raises(ValueError, match=word):
        project(LAYOUTS[layout](X), np.zeros((2, 11)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "d", "k"), [(2501, 17, 27), (300, 333, 201)])
@pytest.mark.parametrize("kind", ["plain", "close", "offset", "shifted", "huge", "tiny", "barred"])
def test_winners_are_those_of_float64(rng, layout, n, d, k, kind):
    X, W, bias = rng.normal(size=(n, d)), rng.normal(size=(k, d)), rng.normal(size=k)
    shift = rng.normal(size=d) if kind == "shifted" else None
    if kind in ("close", "shifted"):
        W, bias = W[0] + 1e-7 * W, 1e-7 * bias
    elif kind == "offset":
        X, bias = X + 1e5, bias - 1e5 * W.sum(axis=1)
    elif kind == "huge":
        X[::2] *= 1e60
    elif kind == "tiny":
        X, W, bias = X * 1e-22, W * 1e-22, bias * 1e-44
    elif kind == "barred":
        bias[::2] = -np.inf
    expected = ((X if shift is None else X - shift) @ W.T + bias).argmax(axis=1)
    assert_array_equal(project(LAYOUTS[layout](X), W, bias, shift, "argmax"), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_first_of_equal_scores_wins(rng, dtype):
    X, W = (rng.integers(-1, 2, (n, 40)).astype(dtype) for n in (1000, 50))
    assert_array_equal(project(X, W, link="argmax"), (X @ W.T).argmax(axis=1))
    X[500, 3] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        project(X, W, link="argmax")


def test_mismatched_shapes_raise():
    X = np.ones((4, 3))
    with pytest.raises(ValueError, match="weights"):
        project(X, np.ones((2, 4)))
    with pytest.raises(ValueError, match="intercepts"):
        project(X, np.ones((2, 3)), np.ones(3))
    with pytest.raises(ValueError, match="mean"):
        project(X, np.ones((2, 3)), None, np.ones(2))
    with pytest.raises(ValueError, match="4 rows"):
        back_project(X, np.ones((5, 1)))


@pytest.mark.parametrize("layout", ["C", "CSR"])
def test_thread_count_changes_no_bit(rng, layout):
    X, R = LAYOUTS[layout](rng.normal(size=(30_000, 20))), rng.normal(size=(30_000, 3))
    results = []
    for n_threads in (1, 2, 5):
        with threadpool_limits(n_threads):
            results.append(back_project(X, R).tobytes())
    assert len(set(results)) == 1
