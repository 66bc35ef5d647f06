import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from fastml import LinearSVC, LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from tests.support.linear import LOSSES, labelled, row_losses
from tests.support.protocol import estimator_checks

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
both = pytest.mark.parametrize("kind", [SGDClassifier, SGDRegressor])
storages = pytest.mark.parametrize("hold", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
UNITS, OFFSETS = np.array([1e4, 1, 30, 1e7, 0.5]), np.array([0, 2000, -100, 1.7e9, 0])


def data(kind, n=300, n_classes=3, density=1.0):
    X, y = labelled(n, 5, n_classes, density=density)
    noise = np.random.default_rng(1).normal(0, 0.3, n)
    return X, y if kind is SGDClassifier else X @ [0.6, -0.5, 0.3, 0.2, 0] + noise


def stream(model, X, y, size):
    classes = [np.unique(y)] if isinstance(model, SGDClassifier) else []
    for start in range(0, len(y), size):
        model.partial_fit(X[start : start + size], y[start : start + size], *classes)
    return model


def assert_same_weights(model, other, tolerance=1e-9):
    np.testing.assert_allclose(model.coef_, other.coef_, tolerance, tolerance)
    np.testing.assert_allclose(model.intercept_, other.intercept_, tolerance, tolerance)


@estimator_checks(
    [SGDClassifier(), SGDClassifier("log_loss", average=True), SGDRegressor()], lambda model: True
)
def test_protocol(estimator, check):
    check(estimator)


SETTINGS = [
    {},
    {"penalty": None},
    {"penalty": "l1", "alpha": 0.01},
    {"penalty": "elasticnet", "alpha": 0.01, "l1_ratio": 0.4},
    {"fit_intercept": False},
    {"average": 400},
    {"learning_rate": "constant"},
    {"learning_rate": "invscaling", "power_t": 0.4},
    {"learning_rate": "optimal", "alpha": 0.1, "loss": "huber"},
    {"learning_rate": "constant", "loss": "squared_epsilon_insensitive"},
]


@both
@storages
@pytest.mark.parametrize("params", SETTINGS, ids=str)
def test_a_given_rate_takes_scikit_learns_steps(kind, hold, params):
    X, y = data(kind, density=0.8)
    weight = np.random.default_rng(0).uniform(0.5, 3, len(y))
    params = {"shuffle": False, "max_iter": 3, "tol": None, "eta0": 0.02} | params
    ours = kind(**params).fit(hold(X), y, sample_weight=weight)
    theirs = getattr(linear_model, kind.__name__)(**params).fit(hold(X), y, sample_weight=weight)
    assert_same_weights(ours, theirs, 1e-7)
    assert (ours.t_, ours.n_iter_) == (theirs.t_, theirs.n_iter_)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (SGDRegressor, {}),
        (SGDRegressor, {"loss": "epsilon_insensitive", "learning_rate": "pa1"}),
        (SGDClassifier, {}),
        (SGDClassifier, {"loss": "log_loss", "alpha": 0.01}),
        (SGDClassifier, {"loss": "modified_huber", "alpha": 0.01}),
        (SGDClassifier, {"loss": "perceptron"}),
        (SGDClassifier, {"learning_rate": "pa2"}),
    ],
)
def test_defaults_repeat_scikit_learn_on_standard_rows_in_order(kind, params):
    X, y = data(kind)
    params = {"shuffle": False, "max_iter": 2, "tol": None} | params
    theirs = getattr(linear_model, kind.__name__)(**params).fit(X, y)
    assert_same_weights(kind(**params).fit(X, y), theirs, 1e-6)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("loss", ["hinge", "log_loss", "squared_hinge", "squared_error"])
def test_defaults_get_near_the_optimum(loss, raw):
    kind = SGDRegressor if loss == "squared_error" else SGDClassifier
    X, y = data(kind, 2000, 2)
    X = X * UNITS + OFFSETS if raw else X
    exact = {"log_loss": LogisticRegression(C=5), "squared_error": Ridge(0.2)}
    exact = exact.get(loss, LinearSVC(loss=loss, C=5)).fit(X, y)
    models = [kind(loss, random_state=seed).fit(X, y) for seed in range(5)]
    optimum = models[0].objective(X, y, exact.coef_, exact.intercept_)
    assert 1 - 1e-4 < np.median([model.objective(X, y) for model in models]) / optimum < 1.2


@storages
@pytest.mark.parametrize("loss", list(LOSSES)[5:])
@pytest.mark.parametrize(("unit", "offset"), [(1e5, 0), (1, 1e6), (1e-5, 0)])
def test_targets_may_have_any_unit(hold, loss, unit, offset):
    X, y = data(SGDRegressor, 1000)
    X, y = hold(X * UNITS + OFFSETS), y * unit + offset
    model = SGDRegressor(loss, penalty=None, epsilon=0.1 * unit, random_state=0)
    assert model.fit(X, y).score(X, y) > 0.8


@both
@storages
@pytest.mark.parametrize("size", [1, 7, 500])
def test_a_raw_stream_learns(kind, hold, size):
    X, y = data(kind, 1000, 2)
    best = kind(random_state=0).fit(X, y).score(X, y)
    X = hold(X * UNITS + OFFSETS)
    assert stream(kind(random_state=0), X, y, size).score(X, y) > best - 0.1


def test_a_stream_survives_a_column_that_wakes_up_late():
    X, y = data(SGDRegressor, 2000)
    X[:1000, 4], X[1000:, 4] = 0, 1e6 * X[1000:, 4]
    assert stream(SGDRegressor(random_state=0), X, y, 10).score(X, y) > 0.8


@both
@pytest.mark.parametrize("average", [False, True, 120])
def test_batches_equal_an_epoch(kind, average):
    X, y = data(kind)
    params = {"shuffle": False, "eta0": 0.01, "average": average}
    model = stream(kind(**params), X[:100], y[:100], 50)
    model = stream(pickle.loads(pickle.dumps(model)), X[100:], y[100:], 50)
    assert_same_weights(model, kind(max_iter=1, tol=None, **params).fit(X, y))
    assert model.t_ == len(y) + 1


@storages
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_batch_leaves_the_stream_as_it_was(hold, bad):
    X, y = data(SGDRegressor)
    model = stream(SGDRegressor(random_state=0), hold(X), y, 100)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        model.partial_fit(hold(X[:1] * bad), y[:1])
    assert pickle.dumps(model) == before


@both
def test_a_seed_fixes_every_bit(kind):
    X, y = data(kind, 3000, 11)
    with threadpool_limits(1, "openmp"):
        first = kind(random_state=1).fit(X, y)
    assert_same_weights(kind(random_state=1).fit(X, y), first, 0)
    assert_same_weights(kind(random_state=1).fit(X, y, X_val=X, y_val=y), first, 0)
    assert (kind(random_state=2).fit(X, y).coef_ != first.coef_).any()


@both
def test_only_the_ratios_of_weights_matter(kind, rng):
    X, y = data(kind)
    weight = rng.integers(3, size=len(y))
    kept, model = weight > 0, kind(random_state=0).fit(X, y, sample_weight=1024 * weight)
    assert_same_weights(model, kind(random_state=0).fit(X[kept], y[kept], None, None, weight[kept]))


@pytest.mark.parametrize("params", [{}, {"average": True}, {"penalty": "l1"}, {"eta0": 0.1}])
@pytest.mark.parametrize("unit", [1, 50])
def test_leaving_out_empty_columns_changes_no_weight(unit, params):
    X = unit * sp.random_array((60, 2000), density=0.005, format="csr", random_state=0)
    y, model = np.arange(60) % 3, SGDClassifier(alpha=1e-6, max_iter=3, tol=None, random_state=0)
    expected = model.set_params(**params).fit(X, y, coef_init=np.zeros((3, 2000))).coef_
    np.testing.assert_allclose(model.fit(X, y).coef_, expected, atol=1e-3 * abs(expected).max())


def test_class_weight_is_a_sample_weight():
    X, y = data(SGDClassifier)
    model = SGDClassifier(class_weight={2: 4, 1: 1, 0: 1}, random_state=0).fit(X, y)
    weight = np.where(y == 2, 4, 1)
    assert_same_weights(model, SGDClassifier(random_state=0).fit(X, y, sample_weight=weight))


@pytest.mark.parametrize("eta0", ["auto", 0.01])
def test_objective_and_curves(eta0, rng):
    X, y = data(SGDClassifier)
    weight = rng.uniform(1, 3, len(y))
    model = SGDClassifier("log_loss", penalty="elasticnet", alpha=0.02, eta0=eta0, random_state=0)
    model.fit(X, y, sample_weight=weight, X_val=X[:50], y_val=y[:50])
    losses, w = row_losses("log_loss", model.decision_function(X), y), model.coef_
    expected = losses @ weight / (weight.sum() if eta0 == "auto" else len(y))
    expected += 0.02 * (0.85 / 2 * (w**2).sum() + 0.15 * abs(w).sum())
    assert model.objective(X, y, sample_weight=weight) == pytest.approx(expected)
    assert model.loss_curve_[-1] == pytest.approx(expected, rel=0.05)
    assert model.validation_loss_curve_[-1] == pytest.approx(losses[:50].mean())
    assert len(model.loss_curve_) == len(model.validation_loss_curve_) == model.n_iter_
    assert not hasattr(model.fit(X, y), "validation_loss_curve_")


@both
def test_a_fit_stops_after_enough_epochs_without_progress(kind):
    X, y = data(kind, n_classes=2)
    curve = np.array(kind(n_iter_no_change=3, random_state=0).fit(X, y).loss_curve_)
    stalled = curve[1:] > np.minimum.accumulate(curve)[:-1] - 1e-3
    assert np.flatnonzero(np.convolve(stalled, np.ones(3), "valid") == 3).tolist() == [
        len(curve) - 4
    ]
    assert kind(tol=None, max_iter=1500).fit(X, y).n_iter_ == 1500
    with pytest.warns(ConvergenceWarning, match="2 iterations"):
        kind(max_iter=2).fit(X, y)


def test_the_adaptive_rate_falls_until_the_noise_is_gone():
    X, y = data(SGDRegressor)
    model = SGDRegressor(learning_rate="adaptive", eta0=0.05, random_state=0).fit(X, y)
    np.testing.assert_allclose(model.coef_, Ridge(1e-4 * len(y)).fit(X, y).coef_, atol=3e-3)


@both
def test_early_stopping_holds_rows_out_unless_given_some(kind):
    X, y = data(kind)
    model = kind(early_stopping=True, validation_fraction=0.2, random_state=0)
    assert model.fit(X, y).t_ == 240 * model.n_iter_ + 1
    assert model.fit(X, y, X_val=X[:40], y_val=y[:40]).t_ == 300 * model.n_iter_ + 1
    assert model.n_iter_ < 50 and model.score(X, y) > 0.5


@both
def test_a_warm_start_equals_given_weights(kind):
    X, y = data(kind)
    model = kind(warm_start=True, max_iter=2, random_state=0).fit(X, y)
    cold = model.coef_
    given = kind(max_iter=2, random_state=0).fit(X, y, model.coef_, model.intercept_)
    assert_same_weights(model.fit(X, y), given, 0)
    assert (model.coef_ != cold).any()


def test_l1_gives_exact_zeros_and_sparse_weights_still_stream():
    X, y = data(SGDRegressor)
    model = SGDRegressor(penalty="l1", alpha=0.1, random_state=0).fit(X, y)
    assert model.coef_[4] == 0 != model.coef_[0]
    assert model.sparsify().partial_fit(X, y).score(X, y) > 0.5


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("loss", ["log_loss", "modified_huber"])
def test_probabilities_are_scikit_learns(loss, n_classes):
    X, y = data(SGDClassifier, n_classes=n_classes)
    ours, theirs = SGDClassifier(loss).fit(X, y), linear_model.SGDClassifier(loss).fit(X, y)
    theirs.coef_, theirs.intercept_ = ours.coef_, ours.intercept_
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-12)
    np.testing.assert_allclose(np.exp(ours.predict_log_proba(X)), ours.predict_proba(X))
    ours.intercept_ = ours.intercept_ - 1e4
    np.testing.assert_allclose(ours.predict_proba(X).sum(axis=1), 1)
    assert not hasattr(SGDClassifier(), "predict_proba")


@pytest.mark.parametrize("eta0", [0.4, 5, 1e200])
def test_a_rate_that_diverges_says_so(eta0):
    with pytest.raises(ValueError, match="diverged"):
        SGDRegressor(learning_rate="constant", eta0=eta0, random_state=0).fit(*data(SGDRegressor))


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({"alpha": 0}, {}, "alpha must be > 0"),
        ({"learning_rate": "pa1", "loss": "log_loss"}, {}, "only works with loss 'hinge'"),
        ({"penalty": "elasticnet", "l1_ratio": None}, {}, "l1_ratio must be set"),
        ({"early_stopping": True, "validation_fraction": 0.999}, {}, "leaves none"),
        ({"loss": abs}, {}, "jit_loss"),
        ({}, {"coef_init": np.ones(5)}, "initial coef"),
        ({}, {"intercept_init": np.ones(2)}, "initial intercept"),
        ({}, {"X_val": np.ones((2, 5))}, "together"),
    ],
)
def test_bad_settings_are_named(params, arguments, message):
    with pytest.raises(ValueError, match=message):
        SGDClassifier(**params).fit(*data(SGDClassifier), **arguments)
