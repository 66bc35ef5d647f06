import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.decomposition
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg.lapack import dgejsv
from scipy.stats import multivariate_normal
from threadpoolctl import threadpool_limits

from fastml import PCA
from tests.support.layouts import LAYOUTS
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

# A small scatter, a large one, Lanczos on a scatter and Lanczos on the rows; then all of it wide.
TALL = [(60, 7), (300, 150), (400, 300), (700, 600)]
SHAPES = TALL + [shape[::-1] for shape in TALL]


def decaying(rng, n, d):
    return rng.normal(size=(n, d)) / np.sqrt(1 + rng.permutation(d)) + rng.normal(size=d)


def centred(X):
    Z = X - X[0].astype(float)
    return Z - Z.mean(axis=0)


def jacobi_variances(X):
    """One-sided Jacobi is accurate for every eigenvalue, however the columns are scaled."""
    Z = centred(X)
    lengths, _, _, work, _, _ = dgejsv(Z if len(Z) > Z.shape[1] else Z.T, joba=2, jobu=3, jobv=3)
    return (lengths * work[0] / work[1]) ** 2 / (len(X) - 1)


def assert_exact(model, X, tol=1e-8):
    k, Z = model.n_components_, centred(X)
    _, lengths, axes = np.linalg.svd(Z, full_matrices=False)
    variances = lengths**2 / (len(X) - 1)
    assert_allclose(model.explained_variance_, variances[:k], rtol=tol)
    assert_allclose(model.explained_variance_ratio_, variances[:k] / variances.sum(), rtol=tol)
    assert_allclose(model.singular_values_, lengths[:k], rtol=tol)
    assert_allclose(model.noise_variance_, variances[k:].mean(), rtol=tol)
    signs = np.sign(axes[np.arange(k), abs(axes[:k]).argmax(axis=1)])
    assert_allclose(model.components_, axes[:k] * signs[:, None], atol=tol)


@estimator_checks([PCA(n_components=2), PCA(n_components=2, whiten=True)])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_route_is_exact(rng, shape):
    X = decaying(rng, *shape)
    assert_exact(PCA(4).fit(X), X)
    single = X.astype(np.float32)
    assert_exact(PCA(4).fit(single), single, tol=1e-4)
    with shipping():
        assert_exact(PCA(4).fit(X), X)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("density", [0.05, 0.5])
def test_sparse(rng, shape, density):
    X = decaying(rng, *shape) * (rng.random(shape) < density)
    model = PCA(3).fit(sp.csc_array(X))
    assert_exact(model, X)
    assert_allclose(model.transform(sp.csr_array(X)), model.transform(X), atol=1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(50, 20), (20, 50)])
def test_layouts(rng, layout, shape):
    X = decaying(rng, *shape)
    assert_exact(PCA(5).fit(LAYOUTS[layout](X)), X)


@pytest.mark.parametrize("shape", SHAPES)
def test_weights_are_repeats(rng, shape):
    X, weight = decaying(rng, *shape), rng.integers(0, 3, shape[0])
    weight[:4] = 1
    assert_exact(PCA(2).fit(X, sample_weight=weight), X.repeat(weight, axis=0))


def test_weights_that_sum_to_one_give_the_plain_weighted_variance(rng):
    X, weight = rng.normal(size=(50, 1)), rng.dirichlet(np.ones(50))
    expected = np.cov(X.T, aweights=weight, ddof=0)
    assert_allclose(PCA().fit(X, sample_weight=weight).explained_variance_, expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("scale", "offset"), [(1e150, 0), (1e-150, 0), (1, 1.7e9)])
def test_magnitudes_and_offsets(rng, shape, scale, offset):
    X = decaying(rng, *shape) * scale + offset
    assert_exact(PCA(3).fit(X), X)


@pytest.mark.parametrize("shape", SHAPES)
def test_sparse_with_a_timestamp(rng, shape):
    X = decaying(rng, *shape) * (rng.random(shape) < 0.05)
    X[:, 3] = rng.normal(1.7e12, 0.2, len(X))
    model = PCA(3).fit(sp.csr_array(X))
    assert_exact(model, X, tol=1e-6)
    assert_allclose(model.mean_, X.mean(axis=0), rtol=1e-12)


@pytest.mark.parametrize("shape", [*SHAPES, (40, 100)])
@pytest.mark.parametrize("k", [2, 5, None])
def test_mixed_units(rng, shape, k):
    X = decaying(rng, *shape)
    X[:, 2] *= 1e11
    X[:, 5] *= 1e6
    model, expected = PCA(k).fit(X), jacobi_variances(X)
    rank = min(model.n_components_, len(X) - 1)
    assert_allclose(model.explained_variance_[:rank], expected[:rank], rtol=1e-6)
    assert_allclose(model.components_ @ model.components_.T, np.eye(k or min(shape)), atol=1e-9)
    if k:
        assert_allclose(model.noise_variance_, expected[k:].mean(), rtol=1e-6)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_whitening_nearly_collinear_columns(rng, method):
    rotation = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    X = rng.normal(size=(300, 6)) * [1, 0.1, 2e-3, 1e-5, 1e-8, 1e-11] @ rotation
    scores = getattr(PCA(whiten=True), method)(X).transform(X)
    assert_allclose(np.cov(scores.T), np.eye(6), atol=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("k", [5, None])
def test_exact_low_rank(rng, shape, rank, k):
    X = rng.integers(5, size=(shape[0], rank)) @ rng.integers(1, 5, (rank, shape[1])) + 3.0
    model = PCA(k, whiten=True).fit(X)
    assert np.count_nonzero(model.explained_variance_) == rank
    assert model.noise_variance_ == 0
    assert_allclose(model.components_ @ model.components_.T, np.eye(k or min(shape)), atol=1e-9)
    assert_allclose(model.transform(X)[:, rank:], 0, atol=1e-9)
    assert_allclose(model.inverse_transform(model.transform(X)), X)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_repeated_eigenvalues(storage):
    X = np.tile(np.diag(np.r_[np.full(6, 2.0), np.ones(594)]), (2, 1))
    expected = np.linalg.eigvalsh(np.cov(X.T))[::-1]
    assert_allclose(PCA(6).fit(storage(X)).explained_variance_, expected[:6])


def test_flat_spectrum(rng):
    X = rng.normal(size=(900, 700))
    assert_exact(PCA(5).fit(X), X, tol=1e-7)


@pytest.mark.parametrize("wanted", [None, 0, 3, 0.3, 0.95, "mle"])
@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_scikit_learn(wanted, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(80, 5)) @ rng.normal(size=(5, 12)) + (1 + seed) * rng.normal(size=(80, 12))
    ours, theirs = PCA(wanted).fit(X), sklearn.decomposition.PCA(wanted, svd_solver="full").fit(X)
    for name in filter(lambda name: name.endswith("_"), vars(theirs)):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10, err_msg=name)
    assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-10)
    assert_allclose(ours.score_samples(X), theirs.score_samples(X))
    assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-10)
    assert_allclose(ours.inverse_transform(ours.transform(X)).mean(axis=0), ours.mean_)


def test_mle_ignores_units_and_finds_an_exact_rank(rng):
    signal = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 9))
    noisy = signal + 0.1 * rng.normal(size=signal.shape)
    assert [PCA("mle").fit(X).n_components_ for X in (signal, noisy, noisy * 1e-12)] == [3] * 3


def test_fraction_of_large_sparse_data(rng):
    X = sp.random_array((8200, 8100), density=0.002, rng=rng) * (1 / np.arange(1, 8101) ** 0.8)
    ratios = PCA(0.92).fit(X).explained_variance_ratio_
    assert ratios[:-1].sum() <= 0.92 < ratios.sum()


@pytest.mark.parametrize("whiten", [False, True])
def test_density_is_that_of_the_covariance(rng, whiten):
    X = decaying(rng, 100, 9)
    model = PCA(3, whiten=whiten).fit(X)
    covariance = model.get_covariance()
    assert_allclose(covariance, PCA(3).fit(X).get_covariance())
    assert_allclose(model.get_precision() @ covariance, np.eye(9), atol=1e-12)
    assert_allclose(model.score_samples(X), multivariate_normal(model.mean_, covariance).logpdf(X))


def test_singular_covariance_has_no_density(rng):
    X = np.c_[rng.normal(size=(20, 2)), np.ones(20)]
    with pytest.raises(ValueError, match="singular"):
        PCA().fit(X).score(X)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_partial_fit_equals_fit(n, d, batch, seed):
    X = decaying(np.random.default_rng(seed), n, d) + 1e6
    whole, stream = PCA().fit(X), PCA()
    for start in range(0, n, batch):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[start : start + batch])))
    rank = min(n - 1, d)
    assert (stream.n_samples_, stream.n_components_) == (n, whole.n_components_)
    assert_allclose(stream.explained_variance_, whole.explained_variance_, rtol=1e-8, atol=1e-18)
    assert_allclose(stream.components_[:rank], whole.components_[:rank], atol=1e-7)


@pytest.mark.parametrize("n", [40, 500])
@pytest.mark.parametrize("k", [5, 20])
def test_one_hot_columns_beside_large_units(rng, n, k):
    codes = [np.eye(30)[rng.integers(25, size=n)] for _ in range(3)]
    X = np.hstack([*codes, rng.normal(size=(n, 3)) * [1e5, 1e3, 10]])
    model, expected = PCA(k).fit(X), jacobi_variances(X)
    assert_allclose(model.explained_variance_, expected[:k], rtol=1e-9)
    assert_allclose(model.noise_variance_, expected[k:].mean(), rtol=1e-9)
    covariance = np.cov(model.transform(X).T) / np.sqrt(np.outer(expected[:k], expected[:k]))
    assert_allclose(covariance, np.eye(k), atol=1e-9)


def test_partial_fit_after_a_wide_fit_in_mixed_units(rng):
    X = decaying(rng, 60, 100) * np.r_[1e6, np.ones(99)]
    model = PCA(5).fit(X[:40]).partial_fit(X[40:])
    assert_allclose(model.explained_variance_, jacobi_variances(X)[:5], rtol=1e-8)


def test_partial_fit_after_fit(rng):
    X = decaying(rng, 300, 150)
    assert_exact(PCA(2).fit(X[:200, :9]).partial_fit(X[200:, :9]), X[:, :9])
    model = PCA(2).fit(X)
    with pytest.raises(ValueError, match="kept no summary"):
        model.partial_fit(X)
    assert_exact(model, X)


def test_tied_entries_get_the_same_sign_every_time(rng):
    for _ in range(10):
        X = rng.normal(size=(30, 2))
        assert (PCA().fit(X / X.std(axis=0)).components_[:, 0] > 0).all()


@pytest.mark.parametrize("shape", [(5000, 40), (700, 600)])
def test_threads_change_no_bit(rng, shape):
    X = decaying(rng, *shape)
    with threadpool_limits(1):
        alone = PCA(3).fit(X)
    assert_array_equal(PCA(3).fit(X).components_, alone.components_)


@pytest.mark.parametrize("last_unit", [1, 1e8])
def test_tall_fit_allocates_little(rng, last_unit):
    X = rng.normal(size=(200_000, 30)) * np.r_[np.ones(29), last_unit]
    tracemalloc.start()
    PCA().fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_bad_requests(rng):
    X = rng.normal(size=(4, 6))
    with pytest.raises(ValueError, match="between 0 and"):
        PCA(5).fit(X)
    with pytest.raises(ValueError, match="n_samples >= n_features"):
        PCA("mle").fit(X)
    with pytest.raises(ValueError, match="has 2 components"):
        PCA(2).fit(X).inverse_transform(X)
    with pytest.raises(ValueError, match="too small"):
        PCA().fit(X * 1e-170)
    with pytest.raises(ValueError, match="too large"):
        PCA().fit(X * 1e170)
    with pytest.raises(MemoryError, match="GB"):
        PCA().fit(sp.eye_array(2_000_000, format="csr"))


@pytest.mark.parametrize("name", ["mean_", "components_", "explained_variance_"])
@pytest.mark.parametrize("method", ["transform", "score_samples"])
def test_edited_attributes_raise(rng, name, method):
    X = rng.normal(size=(20, 6))
    model = PCA(3, whiten=True).fit(X)
    setattr(model, name, getattr(model, name)[..., :-1])
    with pytest.raises(ValueError):
        getattr(model, method)(X)
