import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastml._data.rows import Block
from fastml._ext.column_moments import extremes
from fastml._ext.gram import mirror, row_gram
from fastml._solvers.moments import Moments, block_moments, moments, present_moments
from tests.support.layouts import DENSE_LAYOUTS, LAYOUTS
from tests.support.shipping import ShippingRows

pytestmark = pytest.mark.kernel

KINDS = ["diagonal", "full", "pooled"]
WIDTHS = [1, 2, 3, 5, 8, 9, 13, 16, 23, 24, 25, 47, 49, 100, 320, 321, 530, 1153]


def two_pass(X, weight):
    """Weight, mean and scatter, with deviations from a row so that offsets cancel exactly."""
    origin = X[weight.argmax()].astype(float)
    mean = np.average(X - origin, axis=0, weights=weight)
    deviations = X - origin - mean
    return weight.sum(), origin + mean, (deviations.T * weight) @ deviations


def assert_matches(found, X, weight=None, labels=None, tol=1e-13):
    weight = np.ones(len(X)) if weight is None else weight
    groups = [slice(None)] if labels is None else [labels == c for c in range(labels.max() + 1)]
    total, mean, scatter = map(np.array, zip(*(two_pass(X[g], weight[g]) for g in groups)))
    if labels is None or found.kind == "pooled":
        scatter = scatter.sum(axis=0)
    spread = np.sqrt(scatter.diagonal(0, -2, -1))
    assert_allclose(found.weight, total, rtol=1e-13)
    assert (abs(found.mean - mean) <= 1e-13 * spread + 3e-16 * abs(mean)).all()
    assert_allclose(found.squares, spread**2, rtol=1e-13)
    if found.kind != "diagonal":
        bound = tol * spread[..., None] * spread[..., None, :]
        assert (abs(found.scatter - scatter) <= bound).all()
        assert_array_equal(found.scatter, found.scatter.swapaxes(-1, -2))


@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_width(rng, d, kind):
    X, weight = rng.normal(5, 1, (301, d)), rng.integers(0, 4, 301).astype(float)
    labels = rng.integers(3, size=301, dtype=np.int32)
    assert_matches(block_moments(Block(X), kind), X)
    assert_matches(block_moments(Block(X, labels, weight), kind, 3), X, weight, labels)
    rough = block_moments(Block(X, labels, weight), kind, 3, single=True)
    assert_matches(rough, X, weight, labels, tol=2e-6)


@pytest.mark.parametrize("d", [*range(1, 18), 31, 256, 257])
@pytest.mark.parametrize("layout", ["C", "Fortran"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_read_in_place(rng, d, layout, dtype):
    X, y = LAYOUTS[layout](rng.normal(5, 1, (531, d)).astype(dtype)), rng.normal(size=531)
    for weight in None, rng.integers(0, 4, 531).astype(float):
        assert_matches(block_moments(Block(X, None, weight), "diagonal"), X, weight)
        assert_matches(block_moments(Block(X, None, weight)), X, weight)
        assert_matches(block_moments(Block(X, y, weight), targets=True), np.c_[X, y], weight)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [7, 20, 330])
def test_every_layout(rng, layout, dtype, d):
    X = (rng.normal(3, 1, (150, d)) * (rng.random((150, d)) < 0.6)).astype(dtype)
    labels = rng.integers(2, size=150, dtype=np.int32)
    for kind in KINDS:
        found = block_moments(Block(LAYOUTS[layout](X), labels), kind, 2)
        assert_matches(found, X, labels=labels)


@pytest.mark.parametrize(
    ("d", "t"), [(1, 1), (7, 1), (8, 1), (6, 20), (383, 3), (384, 1), (5, 600)]
)
@pytest.mark.parametrize("layout", ["C", "Fortran", "CSR"])
def test_targets_are_further_columns(rng, d, t, layout):
    X, y = rng.normal(size=(90, d)), rng.normal(1e6, 1, (90, t))
    for kind in ("diagonal", "full"):
        found = block_moments(Block(LAYOUTS[layout](X), y), kind, targets=True)
        assert_matches(found, np.c_[X, y])


@pytest.mark.parametrize("layout", ["C", "CSR"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("single", [False, True])
def test_offsets_units_and_constants(rng, layout, kind, single):
    X = rng.normal(size=(400, 6)) * [1, 1e150, 1e-150, 0, 1e-3, 0] + [1.7e9, 0, 0, 0.7, 1e10, 0]
    labels, weight = rng.integers(2, size=400, dtype=np.int32), rng.random(400)
    rows = ShippingRows.split(Block(LAYOUTS[layout](X), labels, weight))
    found = moments(rows, kind, n_classes=2, single=single)
    assert_matches(found, X, weight, labels, tol=2e-6 if single else 1e-13)
    assert_matches(found.total(), X, weight, tol=2e-6 if single else 1e-13)
    assert (found.mean[:, 3] == 0.7).all()


@pytest.mark.parametrize("first_weight", [0, 1e-30])
def test_unrepresentative_first_rows(rng, first_weight):
    X, weight = rng.normal(size=(500, 3)), np.ones(500)
    X[:100] += 1e12
    weight[:100] = first_weight
    assert_matches(block_moments(Block(X, None, weight)), X, weight)
    assert_matches(moments(ShippingRows.split(Block(X, None, weight))), X, weight)


@given(st.integers(1, 60), st.integers(1, 12), st.sampled_from(KINDS), st.integers(0, 99))
def test_merging_equals_one_block(n, d, kind, seed):
    rng = np.random.default_rng(seed)
    block = Block(rng.normal(1e8, 1, (n, d)), rng.integers(4, size=n, dtype=np.int32))
    whole = block_moments(block, kind, 5)
    merged = Moments(**moments(ShippingRows.split(block), kind, n_classes=5).to_arrays())
    assert_array_equal(merged.weight, whole.weight)
    assert_allclose(merged.mean_from(whole.mean), whole.remainder, atol=1e-14)
    assert_allclose(merged.scatter, whole.scatter, atol=1e-12)
    assert not merged.mean[4].any()


def test_about_origin(rng):
    X = rng.normal(2, 1, (50, 4))
    assert_allclose(block_moments(Block(X)).about_origin(), X.T @ X)


@pytest.mark.parametrize("shape", [(20_000, 20), (1500, 600), (8200, 330)])
@pytest.mark.parametrize("kind", KINDS)
def test_threads_change_no_bit(rng, shape, kind):
    block = Block(rng.normal(size=shape), rng.integers(2, size=shape[0], dtype=np.int32))
    with threadpool_limits(1):
        alone = block_moments(block, kind, 2)
    assert_array_equal(block_moments(block, kind, 2).scatter, alone.scatter)
    assert_matches(alone, block.X, labels=block.y)


@pytest.mark.parametrize("layout", ["C", "CSR"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (np.inf, "inf"), (1e200, "too large")])
def test_bad_values_are_named(rng, layout, kind, bad, word):
    X = rng.normal(size=(100, 9))
    X[77, 8] = bad
    with pytest.raises(ValueError, match=word):
        block_moments(Block(LAYOUTS[layout](X)), kind)


def test_sizes_and_codes_are_checked():
    X = np.ones((4, 2))
    with pytest.raises(ValueError, match="one target, weight and label"):
        block_moments(Block(X, None, np.ones(3)))
    for code in (-1, 2):
        with pytest.raises(ValueError, match="between 0 and 1"):
            block_moments(Block(X, np.full(4, code, np.int32)), "full", 2)


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (25, 9), (200, 1500), (401, 30)])
@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
def test_row_gram(rng, shape, layout):
    X, shift, scale = rng.normal(size=shape), *rng.normal(size=(2, shape[1]))
    Z = (X - shift) * scale
    for single, tol in [(False, 1e-14), (True, 1e-5)]:
        found = row_gram(DENSE_LAYOUTS[layout](X), shift, scale, single)
        assert_allclose(found, Z @ Z.T, atol=tol * shape[1])


@pytest.mark.parametrize("n", [1, 7, 8, 9, 64, 75, 130])
def test_mirror(rng, n):
    square = rng.normal(size=(n, n))
    expected = np.tril(square) + np.tril(square, -1).T
    mirror(square)
    assert_array_equal(square, expected)


@pytest.mark.parametrize("d", [40, 600])
@pytest.mark.parametrize("kind", KINDS)
def test_very_sparse_rows_with_full_columns(rng, d, kind):
    X = rng.normal(2, 1, (700, d)) * (rng.random((700, d)) < 0.03)
    X[:, 5], X[:, 9], X[:, 20] = rng.normal(1.7e9, 1, 700), 0.7, rng.random(700) < 0.9
    labels, weight, y = rng.integers(3, size=700, dtype=np.int32), rng.random(700), X[:, 5] + 1
    sparse = LAYOUTS["CSR"](X)
    assert_matches(block_moments(Block(sparse, labels, weight), kind, 3), X, weight, labels)
    assert_matches(block_moments(Block(sparse, y), kind, targets=True), np.c_[X, y])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("d", [3, 17, 40])
def test_missing_values_are_skipped(rng, layout, d):
    X, weight = rng.normal(size=(600, d)) * (rng.random((600, d)) < 0.7), rng.random(600)
    X[:, 0], X[:, 1] = X[:, 0] + 1.7e9, 0.7
    X[rng.random(X.shape) < 0.2] = X[:, 2] = np.nan
    found = present_moments(ShippingRows.split(Block(LAYOUTS[layout](X), None, weight)))
    assert found.weight[2] == found.scatter[2] == 0
    for j in set(range(d)) - {2}:
        present = ~np.isnan(X[:, j])
        column = Moments(found.weight[j], found.mean[j], 0, found.scatter[j], "diagonal")
        assert_matches(column, X[present, j : j + 1], weight[present])


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (9, 16), (257, 17), (30_000, 5)])
def test_extremes(rng, layout, shape):
    X, weight = rng.normal(5, 1, shape), rng.integers(2, size=shape[0]).astype(float)
    X[1:][rng.random(X[1:].shape) < 0.1], weight[0] = np.nan, 1
    low, high = extremes(DENSE_LAYOUTS[layout](X), weight)
    assert_array_equal(low, np.nanmin(X[weight > 0], axis=0))
    assert_array_equal(high, np.nanmax(X[weight > 0], axis=0))
