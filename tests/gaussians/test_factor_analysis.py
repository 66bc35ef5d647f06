import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal, special_ortho_group
from sklearn import datasets, decomposition
from sklearn.callback import ScoringMonitor
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from fastml import FactorAnalysis
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

each_solver = pytest.mark.parametrize("solver", ["auto", "em"])


def factors(n, d, k, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(n, k)) @ rng.normal(size=(k, d))
    return signal + rng.normal(size=(n, d)) * rng.uniform(0.7, 2, d) + rng.normal(size=d)


@estimator_checks([FactorAnalysis(), FactorAnalysis(2, rotation="varimax")])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("n", "d", "k"), [(300, 12, 3), (30, 90, 2), (600, 280, 3), (270, 400, 2)])
def test_the_gradient_vanishes(n, d, k):
    X = factors(n, d, k)
    model = FactorAnalysis(k).fit(X)
    precision = np.linalg.inv(model.get_covariance())
    slope = precision - precision @ np.cov(X.T, ddof=0) @ precision
    assert_allclose(slope.diagonal() * model.noise_variance_, 0, atol=2e-4)
    assert_allclose(model.components_ @ slope, 0, atol=1e-5)
    assert_allclose(model.loglike_[-1], model.score(X) * n)
    assert np.all(np.diff(model.loglike_) > 0)


@given(
    n=st.sampled_from([25, 200]),
    d=st.integers(4, 30),
    true_k=st.integers(1, 6),
    k=st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def test_likelihood_is_never_below_scikit_learns(n, d, true_k, k, seed):
    X = factors(n, d, true_k, seed)
    theirs = decomposition.FactorAnalysis(k, svd_method="lapack").fit(X)
    assert FactorAnalysis(k).fit(X).score(X) > theirs.score(X) - 1e-6


@pytest.mark.parametrize("shape", [(300, 12), (30, 90)])
def test_em_climbs_to_the_same_model(shape):
    X = factors(*shape, 2)
    em, default = FactorAnalysis(2, solver="em", tol=1e-7).fit(X), FactorAnalysis(2).fit(X)
    assert np.all(np.diff(em.loglike_) > 0)
    assert_allclose(em.loglike_[-1], em.score(X) * len(X))
    assert_allclose(em.components_, default.components_, atol=2e-3)
    assert_allclose(em.noise_variance_, default.noise_variance_, rtol=2e-3)


@pytest.mark.parametrize("rotation", [None, "varimax"])
@given(powers=st.lists(st.integers(-150, 150), min_size=8, max_size=8))
def test_units_do_not_matter(rotation, powers):
    X, units = factors(200, 8, 2), 10.0 ** np.array(powers)
    want, got = (FactorAnalysis(2, rotation=rotation).fit(A) for A in (X, X * units))
    assert_allclose(got.components_ / units, want.components_, atol=1e-8)
    assert_allclose(got.transform(X * units), want.transform(X), atol=1e-8)


@pytest.mark.parametrize("shape", [(50, 8), (200, 20), (25, 60)])
def test_units_do_not_choose_among_many_maxima(shape):
    for seed in range(20):
        X, units = (
            factors(*shape, 1, seed),
            2.0 ** np.random.default_rng(seed).integers(-9, 9, shape[1]),
        )
        want, got = (FactorAnalysis(4).fit(A) for A in (X, X * units))
        assert_allclose(got.noise_variance_ / units**2, want.noise_variance_, rtol=1e-6)
        assert np.diff(got.loglike_).min() > -1e-3


@pytest.mark.parametrize("shape", [(200, 8), (20, 50)])
def test_offsets_do_not_matter(shape):
    far = factors(*shape, 2) + 1.7e9
    got, want = FactorAnalysis(2).fit(far), FactorAnalysis(2).fit(far - 1.7e9)
    assert_allclose(got.components_, want.components_, atol=1e-8)


@pytest.mark.parametrize("rotation", [None, "quartimax"])
def test_the_posterior_is_the_conditional_gaussian(rotation):
    X = factors(200, 8, 3)
    model = FactorAnalysis(3, rotation=rotation).fit(X)
    W, covariance = model.components_, model.get_covariance()
    gain = np.linalg.solve(covariance, W.T)
    assert_allclose(model.transform(X), (X - X.mean(axis=0)) @ gain, atol=1e-10)
    assert_allclose(model.posterior_covariance_, np.eye(3) - W @ gain, atol=1e-10)
    assert_allclose(model.score_samples(X), multivariate_normal(model.mean_, covariance).logpdf(X))


@each_solver
@pytest.mark.parametrize("rotation", ["varimax", "quartimax"])
@pytest.mark.parametrize("seed", range(3))
def test_rotation_pairs_the_sciences_and_the_humanities(solver, rotation, seed):
    rng = np.random.default_rng(seed)
    # Mathematics, physics, history and literature.
    marks = 60 + rng.normal(size=(1000, 2)) @ [[10, 9, 2, 1], [1, 2, 9, 10]]
    marks += rng.normal(0, 4, marks.shape)
    loadings = FactorAnalysis(2, rotation=rotation, solver=solver).fit(marks).components_
    maths, physics, history, literature = abs(loadings).argmax(axis=0)
    assert maths == physics != history == literature
    assert (abs(loadings).max(axis=0) > 2.5 * abs(loadings).min(axis=0)).all()


@pytest.mark.parametrize(("rotation", "weight"), [("varimax", 1), ("quartimax", 0)])
def test_no_other_rotation_is_simpler(rotation, weight):
    def simplicity(loadings):
        return (loadings**4).sum() - weight / 15 * ((loadings**2).sum(axis=1) ** 2).sum()

    X = factors(300, 15, 4)
    model = FactorAnalysis(4, rotation=rotation).fit(X)
    assert_allclose(model.get_covariance(), FactorAnalysis(4).fit(X).get_covariance(), atol=1e-10)
    loadings = model.components_ / X.std(axis=0)
    for turn in special_ortho_group(4, seed=0).rvs(50):
        slight = np.linalg.qr(np.eye(4) + 1e-3 * turn)[0]
        assert simplicity(loadings) > max(map(simplicity, [turn @ loadings, slight @ loadings]))


@pytest.mark.parametrize("shape", [(100, 6), (12, 40)])
def test_weights_are_repeats_in_any_blocks(shape, rng):
    X, counts = factors(*shape, 2), rng.integers(0, 4, shape[0])
    want = FactorAnalysis(2).fit(X.repeat(counts, axis=0))
    with shipping():
        shipped = FactorAnalysis(2).fit(X, sample_weight=counts)
    for got in shipped, FactorAnalysis(2).fit(X, sample_weight=counts):
        assert_allclose(got.components_, want.components_, atol=1e-6)
        assert_allclose(got.loglike_[-1], want.loglike_[-1])


def test_a_noise_variance_may_tend_to_zero():
    X = datasets.load_iris().data  # with one factor, petal length is that factor
    model = FactorAnalysis(1).fit(X)
    assert 0 < model.noise_variance_[2] < 1e-6
    assert_allclose(
        abs(model.transform(X)[:, 0]), abs(X[:, 2] - X[:, 2].mean()) / X[:, 2].std(), atol=1e-4
    )


DEGENERATE = {
    "duplicate column": lambda X: np.c_[X, X[:, 0]],
    "constant column": lambda X: np.c_[X, np.full(len(X), 0.1)],
    "constant": np.ones_like,
    "wide and constant": lambda X: np.ones((3, 5)),
    "wide with one live column": lambda X: np.c_[X[:3, 0], np.ones((3, 5))],
    "two rows": lambda X: X[:2, :4],
    "one row": lambda X: X[:1],
    "one column": lambda X: X[:, :1],
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@each_solver
@pytest.mark.parametrize("k", [None, 0, 1, 2])
@pytest.mark.parametrize("spoil", DEGENERATE.values(), ids=DEGENERATE)
def test_degenerate_data_gives_a_finite_model(solver, k, spoil):
    X = spoil(factors(50, 6, 2))
    model = FactorAnalysis(k, solver=solver, rotation="varimax", max_iter=100).fit(X)
    assert np.isfinite(model.transform(X)).all()
    assert model.noise_variance_.min() > 0
    assert_allclose(model.score(X), -model.loss_curve_[-1], atol=1e-2)


def test_as_many_factors_as_columns_reproduce_the_covariance():
    X = factors(100, 5, 2)
    assert_allclose(FactorAnalysis().fit(X).get_covariance(), np.cov(X.T, ddof=0))


@each_solver
def test_wide_data_needs_no_square_matrix(solver):
    X = factors(20, 3000, 2)
    tracemalloc.start()
    model = FactorAnalysis(2, solver=solver, tol=10).fit(X)
    model.score(X), model.transform(X), model.sample(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * X.nbytes


def test_samples_follow_the_model():
    model = FactorAnalysis(2).fit(factors(200, 6, 2))
    X = model.sample(100_000, random_state=0)
    assert_allclose(X.mean(axis=0), model.mean_, atol=0.03)
    assert_allclose(np.cov(X.T), model.get_covariance(), atol=0.1)


def test_a_given_start_is_used():
    X = factors(200, 8, 2)
    first = FactorAnalysis(2).fit(X)
    assert FactorAnalysis(2, noise_variance_init=first.noise_variance_).fit(X).n_iter_ <= 2
    from_zero = FactorAnalysis(2, noise_variance_init=np.full(8, 1e-30)).fit(X)
    assert_allclose(from_zero.score(X), first.score(X))
    with pytest.raises(ValueError, match="8 variances"):
        FactorAnalysis(2, noise_variance_init=[1, 1]).fit(X)


@each_solver
def test_running_out_of_iterations_warns(solver):
    with pytest.warns(ConvergenceWarning):
        assert FactorAnalysis(2, solver=solver, max_iter=2).fit(factors(200, 8, 2)).n_iter_ == 2


def test_threads_change_no_bit():
    X, results = factors(2000, 270, 3), []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            results.append(FactorAnalysis(3).fit(X).components_)
    assert_array_equal(*results)


def test_the_search_escapes_the_first_maximum():
    gains = []
    for seed in range(8):
        X = factors(100, 40, 12, seed)
        one_start = FactorAnalysis(3, noise_variance_init=X.var(axis=0) / 2).fit(X)
        gains.append(FactorAnalysis(3).fit(X).score(X) - one_start.score(X))
    assert min(gains) > -1e-6
    assert max(gains) > 0.01


def test_callbacks_see_every_iteration():
    monitor = ScoringMonitor(scoring=lambda model, X, y=None: model.score(X))
    X = factors(200, 8, 2)
    model = FactorAnalysis(2, noise_variance_init=np.ones(8)).set_callbacks(monitor).fit(X, X[:, 0])
    assert len(monitor.get_logs().data) == model.n_iter_ + 1


def test_a_first_maximum_that_copies_columns_does_not_end_the_search():
    noise = np.random.default_rng(81).standard_normal((50, 41), dtype=np.float32)
    X = (0.8 * noise[:, 1:] + 0.6 * noise[:, :-1]).astype(float)
    assert FactorAnalysis(2).fit(X).score(X) > decomposition.FactorAnalysis(2).fit(X).score(X)


@pytest.mark.parametrize("seed", [117, 133])
def test_wide_data_with_rival_maxima_gets_a_longer_search(seed):
    X = factors(20, 100, 1, seed)
    X /= X.std(axis=0)
    theirs = decomposition.FactorAnalysis(3, svd_method="lapack").fit(X)
    assert FactorAnalysis(3).fit(X).score(X) > theirs.score(X)


def test_distributed_rows_are_never_gathered(monkeypatch):
    monkeypatch.setattr("fastml._solvers.factors.likelihood.qr_factor", None)
    with shipping():
        assert FactorAnalysis(2).fit(factors(12, 40, 2)).components_.shape == (2, 40)
        with pytest.raises(TypeError, match="Use PCA"):
            FactorAnalysis(2).fit(factors(12, 5000, 2))


@pytest.mark.parametrize("k", [2, 3, 4, 5])
def test_wide_copies_of_a_few_rows_are_fitted_exactly(k):
    for seed in range(8):
        X = np.random.default_rng(seed).normal(size=(k + 1, 150))[np.arange(40) % (k + 1)]
        model = FactorAnalysis(k).fit(X)
        assert model.loglike_[-1] / len(X) == pytest.approx(model.score(X), abs=1e-2)
        assert_allclose(model.noise_variance_, 1e-12 * X.var(axis=0), rtol=1e-2)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(8))
def test_an_outlier_leaves_the_likelihood_no_lower_than_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    n, d, k = (int(rng.choice(sizes)) for sizes in ([50, 400], [11, 50, 100], [2, 4, 8]))
    X = rng.normal(size=(n, 4)) @ rng.normal(size=(4, d)) + rng.normal(size=(n, d))
    X[0] *= 1e4
    theirs = decomposition.FactorAnalysis(k, max_iter=40).fit(X)
    assert FactorAnalysis(k).fit(X).score(X) > theirs.score(X) - 1e-3


@pytest.mark.parametrize("seed", range(6))
def test_wide_data_with_an_outlier_in_two_columns(seed):
    X = factors(20, 40, 4, seed)
    X[0, :2] += 1e4
    theirs = decomposition.FactorAnalysis(2).fit(X)
    assert FactorAnalysis(2).fit(X).score(X) > theirs.score(X) - 1e-3
