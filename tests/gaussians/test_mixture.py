import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn import mixture as reference
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from fastml import GaussianMixture
from fastml._ext.gaussians import evaluate
from fastml._ext.mixtures import expect
from fastml._solvers.gaussians import weighted_gaussians
from fastml._solvers.mixture import hard_rows
from tests.support.groups import groups
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

FORMS = ["full", "tied", "diag", "spherical"]
STARTS = ["kmeans", "k-means++", "random", "random_from_data"]
each_form = pytest.mark.parametrize("form", FORMS)
fixed_steps = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def given_start(form, means, **params):
    """Parameters for a fit from these means, equal weights and unit covariances."""
    k, d = means.shape
    precisions = {
        "full": np.tile(np.eye(d), (k, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }[form]
    start = {"weights_init": np.ones(k) / k, "means_init": means, "precisions_init": precisions}
    return {"n_components": k, "covariance_type": form, "tol": 0, "max_iter": 5} | start | params


def as_matrices(model):
    k, d = model.means_.shape
    if model.covariance_type in ("full", "tied"):
        return np.broadcast_to(model.covariances_, (k, d, d))
    return model.covariances_.reshape(k, -1, 1) * np.eye(d)


def textbook_em(X, form, means, n_iter, floor):
    k, d = means.shape
    weights, covariances, bounds = np.ones(k) / k, [np.eye(d)] * k, []
    for _ in range(n_iter):
        densities = [multivariate_normal(*part).logpdf(X) for part in zip(means, covariances)]
        joint = np.log(weights)[:, None] + densities
        bounds.append(logsumexp(joint, axis=0).mean())
        shares = softmax(joint, axis=0)
        weights, means = shares.mean(axis=1), shares @ X / shares.sum(axis=1)[:, None]
        covariances = [np.cov(X.T, aweights=share, ddof=0) + floor * np.eye(d) for share in shares]
        if form == "tied":
            covariances = [np.tensordot(weights, covariances, 1)] * k
        elif form == "diag":
            covariances = [np.diag(each.diagonal()) for each in covariances]
        elif form == "spherical":
            covariances = [each.trace() / d * np.eye(d) for each in covariances]
    return weights, means, covariances, bounds


@estimator_checks(
    [GaussianMixture(), GaussianMixture(2, covariance_type="diag")],
    random_order=lambda model: model.n_components > 1,
)
def test_protocol(estimator, check):
    check(estimator)


@fixed_steps
@each_form
@pytest.mark.parametrize(("d", "spread"), [(2, 1), (13, 0.5), (13, 1e5)])
def test_iterates_are_those_of_textbook_em(form, d, spread):
    X, y = groups(400, d, 3, spread)
    start = X[[np.argmax(y == c) for c in range(3)]]
    model = GaussianMixture(**given_start(form, start, reg_covar=1e-4)).fit(X)
    got = model.weights_, model.means_, as_matrices(model), model.lower_bounds_
    for ours, theirs in zip(got, textbook_em(X, form, start, 5, 1e-4)):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


@fixed_steps
@each_form
def test_a_fixed_point_is_not_computed_again(form, monkeypatch):
    X, y = groups(400, 5, 3, spread=3)
    start, passes = X[[np.argmax(y == c) for c in range(3)]], []
    monkeypatch.setattr(hard_rows, "expect", lambda *args: passes.append(1) or expect(*args))
    model = GaussianMixture(**given_start(form, start, reg_covar=1e-4, max_iter=90)).fit(X)
    assert len(passes) < 60
    got = model.weights_, model.means_, as_matrices(model), model.lower_bounds_
    for ours, theirs in zip(got, textbook_em(X, form, start, 90, 1e-4)):
        assert_allclose(ours, theirs, rtol=1e-11, atol=1e-12)


@pytest.fixture
def rows_read(monkeypatch):
    """The number in each pass, with hard rows skipped however small the data is."""
    counts = []
    monkeypatch.setattr(hard_rows, "MIN_WORK", 0)
    monkeypatch.setattr(
        hard_rows, "expect", lambda X, *args: counts.append(len(X)) or expect(X, *args)
    )
    return counts


@fixed_steps
@pytest.mark.parametrize("form", ["diag", "spherical"])
@pytest.mark.parametrize("seed", range(3))
def test_skipping_hard_rows_changes_no_iterate(form, seed, rows_read):
    X, y = groups(1000, 6, 5, spread=12, seed=seed)
    start = np.vstack([X[[np.argmax(y == c) for c in range(5)]], X[y == 0][1]])  # two share a group
    model = GaussianMixture(**given_start(form, start, reg_covar=1e-4, max_iter=60)).fit(X)
    assert rows_read.count(len(X)) < len(rows_read) - rows_read.count(hard_rows.SAMPLE_ROWS) - 10
    got = model.weights_, model.means_, as_matrices(model), model.lower_bounds_
    for ours, theirs in zip(got, textbook_em(X, form, start, 60, 1e-4)):
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-11)


@fixed_steps
def test_hard_rows_keep_their_weights_from_start_to_start(rows_read, monkeypatch, rng):
    X, weights = groups(1000, 6, 5, spread=12)[0] + 1e5, rng.integers(0, 3, 1000)
    X[weights == 0] = 1e100
    model = GaussianMixture(6, covariance_type="diag", n_init=3, tol=0, max_iter=30, random_state=0)
    got = model.fit(X, sample_weight=weights).lower_bounds_
    assert min(rows_read) < 250
    monkeypatch.setattr(hard_rows, "MIN_WORK", np.inf)
    assert_allclose(got, model.fit(X, sample_weight=weights).lower_bounds_, rtol=1e-10)


@given(d=st.integers(1, 30), power=st.integers(-4, 0), seed=st.integers(0, 1000))
def test_drift_bounds_every_change_of_log_density(d, power, seed):
    rng = np.random.default_rng(seed)
    parts = rng.random(3), rng.normal(size=(3, d)), rng.uniform(0.1, 9, (3, d))
    sizes = 10.0**power * rng.random(3) ** 3
    moved = (part * np.exp(rng.normal(0, size, part.shape)) for part, size in zip(parts, sizes))
    old, new = weighted_gaussians("diag", *parts), weighted_gaussians("diag", *moved)
    X = old.means[0] + rng.normal(size=(200, d)) * np.geomspace(1e-3, 1e3, 200)[:, None]
    before = evaluate(X, old)
    allowed = hard_rows.drift_between(old, new) * (old.offsets - before + d / 2)
    assert (abs(evaluate(X, new) - before) <= allowed * (1 + 1e-6) + 1e-14 * abs(before)).all()


@each_form
def test_matches_scikit_learn_from_the_same_start(form):
    X, _ = groups(300, 4, 3)
    params = given_start(form, X[:3], reg_covar=1e-6, tol=1e-3, max_iter=100)
    ours, theirs = GaussianMixture(**params).fit(X), reference.GaussianMixture(**params).fit(X)
    for name in vars(theirs):
        if name.endswith("_"):
            assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10, err_msg=name)
    for name in ("predict", "predict_proba", "score_samples", "score", "aic", "bic"):
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-10, err_msg=name)


@fixed_steps
@given(
    form=st.sampled_from(FORMS),
    start=st.sampled_from(STARTS),
    d=st.integers(1, 9),
    seed=st.integers(0, 1000),
)
def test_likelihood_never_falls(form, start, d, seed):
    X, _ = groups(600, d, 3, seed=seed)
    model = GaussianMixture(
        2,
        covariance_type=form,
        init_params=start,
        reg_covar=1e-13,
        tol=0,
        max_iter=15,
        random_state=seed,
    ).fit(X)
    assert np.diff([*model.lower_bounds_, model.score(X)]).min() > -1e-10


@fixed_steps
@each_form
def test_weights_are_repeats(form, rng):
    X, _ = groups(150, 3, 3)
    counts, params = rng.integers(0, 4, 150), given_start(form, X[:3])
    spoilt = np.where(counts[:, None], X, 1e100)
    weighted = GaussianMixture(**params).fit(spoilt, sample_weight=counts)
    repeated = GaussianMixture(**params).fit(X.repeat(counts, axis=0))
    assert_allclose(weighted.covariances_, repeated.covariances_)
    assert_allclose(weighted.bic(X, counts), repeated.bic(X.repeat(counts, axis=0)))


@each_form
@pytest.mark.parametrize("start", ["kmeans", "k-means++", "random_from_data"])
def test_starts_from_the_data_find_two_groups(form, start):
    X, y = groups(200, 2, 2, spread=15)
    model = GaussianMixture(2, covariance_type=form, init_params=start, n_init=4, random_state=0)
    assert adjusted_rand_score(y, model.fit_predict(X)) == 1


@each_form
def test_random_responsibilities_start_near_one_gaussian(form):
    X, _ = groups(5000, 2, 2)
    model = GaussianMixture(
        3, covariance_type=form, init_params="random", max_iter=0, random_state=0
    )
    single = GaussianMixture(covariance_type=form).fit(X)
    assert_allclose(as_matrices(model.fit(X)) - as_matrices(single), 0, atol=0.05)
    assert len(np.unique(model.means_, axis=0)) == 3


@pytest.mark.parametrize("form", FORMS[:3])
@given(powers=st.lists(st.integers(-150, 150), min_size=3, max_size=3))
def test_groups_in_one_column_are_found_in_any_units(form, powers):
    rng, y, units = np.random.default_rng(0), np.arange(200) % 2, 10.0 ** np.array(powers)
    X = rng.normal(size=(200, 3)) + np.outer(y, [12, 0, 0])
    want = GaussianMixture(2, covariance_type=form, random_state=0).fit(X)
    got = GaussianMixture(2, covariance_type=form, random_state=0).fit(X * units)
    assert adjusted_rand_score(y, got.predict(X * units)) == 1
    assert_allclose(got.score(X * units) + np.log(units).sum(), want.score(X))


@each_form
def test_the_floor_does_not_grow_with_the_distance_between_groups(form, rng):
    X = rng.normal(size=(2000, 2)) + 1e6 * (np.arange(2000) % 2)[:, None]
    model = GaussianMixture(2, covariance_type=form, random_state=0).fit(X)
    assert_allclose(as_matrices(model), [np.eye(2)] * 2, atol=0.15)


@each_form
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1.7e9), (np.float32, 3e3)])
def test_offsets_do_not_matter(form, dtype, offset):
    far = (groups(300, 3, 3, spread=4)[0] + offset).astype(dtype)
    near = far.astype(float) - offset
    got, want = (
        GaussianMixture(3, covariance_type=form, random_state=0).fit(X) for X in (far, near)
    )
    assert_allclose(got.covariances_, want.covariances_, atol=1e-5)


@fixed_steps
@each_form
def test_a_distant_start_costs_no_digits(form, rng):
    X = rng.normal(size=(100, 2))
    near, far = (
        GaussianMixture(**given_start(form, np.full((1, 2), at), max_iter=1)).fit(X)
        for at in (0, 1e9)
    )
    assert_allclose(far.covariances_, near.covariances_, rtol=1e-9)


DEGENERATE = {
    "collinear": lambda X: np.c_[X, X @ [3, 0.1]] * 1e7,
    "constant column": lambda X: np.c_[X, np.full(len(X), 0.1)],
    "constant": np.ones_like,
    "three distinct rows": lambda X: X[np.arange(len(X)) % 3] * 1e-150,
    "outlier": lambda X: np.vstack([X, [1e12, 0]]),
    "wide": lambda X: X.reshape(5, -1),
}


@each_form
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("spoil", DEGENERATE.values(), ids=DEGENERATE)
def test_degenerate_data_gives_a_finite_model(form, start, spoil):
    X = spoil(groups(60, 2, 2)[0])
    model = GaussianMixture(4, covariance_type=form, init_params=start, random_state=0).fit(X)
    assert np.isfinite(model.score_samples(X)).all()
    assert np.isfinite(model.sample(20)[0]).all()
    assert_allclose(model.weights_.sum(), 1)


@fixed_steps
def test_a_small_absolute_floor_survives_collinear_data():
    X = DEGENERATE["collinear"](groups(200, 2, 2)[0])
    assert np.isfinite(GaussianMixture(3, reg_covar=1e-6, random_state=0).fit(X).score(X))


@each_form
def test_no_floor_and_no_variance_is_an_error(form):
    with pytest.raises(ValueError, match="collapsed"):
        GaussianMixture(covariance_type=form, reg_covar=0).fit(np.ones((5, 2)))


@fixed_steps
@each_form
def test_warm_starts_continue(form):
    X, _ = groups(200, 3, 3)
    model = GaussianMixture(**given_start(form, X[:3], max_iter=2, warm_start=True)).fit(X)
    model = pickle.loads(pickle.dumps(model)).fit(X)
    assert_allclose(
        model.means_, GaussianMixture(**given_start(form, X[:3], max_iter=4)).fit(X).means_
    )
    with pytest.raises(ValueError, match="must match"):
        model.set_params(n_components=2).fit(X)


class KeepModels(list):
    def setup(self, estimator, context): ...

    def teardown(self, estimator, context): ...

    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.append(fitted_estimator)


@fixed_steps
@each_form
def test_a_callbacks_model_stays_as_it_was(form):
    X, _ = groups(200, 3, 3)
    seen, params = KeepModels(), given_start(form, X[:3])
    GaussianMixture(**params).set_callbacks(seen).fit(X)
    assert_array_equal(seen[0].means_, GaussianMixture(**params | {"max_iter": 1}).fit(X).means_)


def test_more_starts_never_do_worse():
    X, _ = groups(300, 2, 8, spread=4)
    params = {"init_params": "random_from_data", "random_state": 0}
    bounds = [GaussianMixture(8, n_init=n, **params).fit(X).lower_bound_ for n in (1, 3, 9)]
    assert bounds[0] <= bounds[1] <= bounds[2] > bounds[0]


def test_running_out_of_iterations_warns():
    X, _ = groups(100, 2, 2)
    with pytest.warns(ConvergenceWarning):
        model = GaussianMixture(2, max_iter=2, tol=0, random_state=0).fit(X)
    assert not model.converged_
    assert len(model.loss_curve_) == model.n_iter_ == 2


@each_form
def test_online_em_approaches_batch_em(form):
    X, _ = groups(12_000, 3, 3, spread=2)
    X += 1e6
    online = GaussianMixture(3, covariance_type=form, random_state=0)
    for batch in np.split(X, 120):
        online.partial_fit(batch)
    batch = GaussianMixture(3, covariance_type=form, random_state=0, tol=1e-6).fit(X)
    assert online.score(X) > batch.score(X) - 0.005


@each_form
def test_online_em_without_forgetting_is_exact_for_one_component(form, rng):
    X, weights = groups(50, 3, 2)[0], rng.uniform(0.5, 2, 50)
    online = GaussianMixture(covariance_type=form, learning_decay=1)
    for part in np.split(np.arange(50), [10, 11, 30]):
        online.partial_fit(X[part], sample_weight=weights[part])
    want = GaussianMixture(covariance_type=form).fit(X, sample_weight=weights)
    assert_allclose(online.means_, want.means_)
    assert_allclose(online.covariances_, want.covariances_)


@each_form
def test_samples_follow_the_model(form):
    model = GaussianMixture(2, covariance_type=form, random_state=0).fit(groups(200, 3, 2, 3)[0])
    X, codes = model.sample(60_000)
    assert_allclose(np.bincount(codes) / len(X), model.weights_, atol=0.01)
    for code, covariance in enumerate(as_matrices(model)):
        assert_allclose(X[codes == code].mean(axis=0), model.means_[code], atol=0.03)
        assert_allclose(np.cov(X[codes == code].T), covariance, atol=0.05)


@fixed_steps
@each_form
@pytest.mark.parametrize("start", ["kmeans", "random"])
def test_blocks_give_the_same_model(form, start, rng):
    X, weights = groups(200, 3, 3, spread=9)[0], rng.integers(0, 3, 200)
    model = GaussianMixture(3, covariance_type=form, init_params=start, random_state=0)
    want = model.fit(X, sample_weight=weights).score_samples(X)
    with shipping():
        assert_allclose(model.fit(X, sample_weight=weights).score_samples(X), want)


def test_threads_change_no_bit():
    X, results = groups(20_000, 9, 4)[0], []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            results.append(GaussianMixture(4, random_state=0).fit(X).covariances_)
    assert_array_equal(*results)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_components": 11}, "n_samples"),
        ({"weights_init": [0.5, 0.6]}, "sum to 1"),
        ({"means_init": np.zeros((2, 3))}, "shape"),
        ({"means_init": np.full((2, 2), np.nan)}, "NaN"),
        ({"means_init": np.full((2, 2), 1e200)}, "overflows"),
        ({"precisions_init": [[[1, 2], [2, 1]]] * 2}, "positive-definite"),
        ({"precisions_init": [[[1, 0.5], [0, 1]]] * 2}, "symmetric"),
        ({"precisions_init": [1, 0], "covariance_type": "spherical"}, "positive"),
    ],
)
def test_bad_starts_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(**{"n_components": 2} | params).fit(groups(10, 2, 2)[0])


def test_a_mixture_written_by_hand_scores():
    model = GaussianMixture(covariance_type="spherical")
    model.weights_, model.means_, model.precisions_cholesky_ = [1.0], [[1.0, 2.0]], [0.5]
    assert_allclose(model.score_samples([[0, 0]]), multivariate_normal([1, 2], 4).logpdf([0, 0]))


def test_float32_rows_get_float32_results():
    X = pickle.loads(pickle.dumps(groups(50, 2, 2)[0].astype(np.float32)))
    model = GaussianMixture(2, random_state=0).fit(X)
    assert model.predict_proba(X).dtype == model.score_samples(X).dtype == np.float32
    assert_allclose(model.score_samples(X), model.score_samples(X.astype(float)), rtol=1e-6)
