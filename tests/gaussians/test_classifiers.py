"""What LDA, QDA and Gaussian naive Bayes have in common."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastml import GaussianNB, LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from tests.support.groups import groups
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

LDA, QDA = LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
PLAIN = {"lda": LDA, "qda": QDA, "nb": GaussianNB}
UNIT_FREE = PLAIN | {
    "lda-auto": partial(LDA, shrinkage="auto"),
    "qda-auto": partial(QDA, shrinkage="auto"),
}
STREAMING = PLAIN | {
    "lda-shrunk": partial(LDA, "lsqr", 0.3, [0.5, 0.3, 0.2]),
    "qda-shrunk": partial(QDA, shrinkage=0.3, reg_param=0.1),
    "nb-smoothed": partial(GaussianNB, var_smoothing=0.1),
}


def each(models):
    return pytest.mark.parametrize("make", models.values(), ids=models)


# Some checks have fewer rows than columns, which QDA refuses without regularisation.
@estimator_checks([LDA(), LDA("eigen", "auto"), QDA(reg_param=0.1), GaussianNB()])
def test_protocol(estimator, check):
    check(estimator)


@each(UNIT_FREE)
@given(powers=st.lists(st.integers(-150, 150), min_size=4, max_size=4))
def test_units_do_not_matter(make, powers):
    X, y = groups(90, 4, 3)
    scaled = X * 10.0 ** np.array(powers)
    want = make().fit(X, y).predict_proba(X)
    assert_allclose(make().fit(scaled, y).predict_proba(scaled), want, atol=1e-10)


@each(UNIT_FREE)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1.7e9), (np.float32, 3e3)])
def test_offsets_do_not_matter(make, dtype, offset):
    X, y = groups(300, 4, 3)
    far = (X + offset).astype(dtype)
    near = far.astype(float) - offset
    want = make().fit(near, y).predict_proba(near)
    assert_allclose(make().fit(far, y).predict_proba(far), want, atol=1e-5)


@each(UNIT_FREE | STREAMING)
def test_weights_are_repeats(make, rng):
    X, y = groups(120, 4, 3)
    counts = rng.integers(0, 4, len(y))
    want = make().fit(X.repeat(counts, axis=0), y.repeat(counts)).predict_proba(X)
    spoilt = np.where(counts[:, None], X, 1e100)
    assert_allclose(make().fit(spoilt, y, counts).predict_proba(X), want, atol=1e-11)


@each(STREAMING)
@pytest.mark.parametrize("batch", [1, 25])
def test_a_stream_sorted_by_class_equals_one_fit(make, batch, rng):
    X, y = groups(60, 3, 3)
    X, y, weights = X[y.argsort()] + 1e4, np.sort(y), rng.uniform(0.5, 2, 60)
    model = make()
    for part in np.split(np.arange(60), range(batch, 60, batch)):
        model.partial_fit(X[part], y[part], [0, 1, 2], weights[part])
    assert_allclose(model.predict_proba(X), make().fit(X, y, weights).predict_proba(X), atol=1e-9)


@each(STREAMING)
def test_partial_fit_continues_a_pickled_fit(make):
    X, y = groups(100, 3, 3)
    model = pickle.loads(pickle.dumps(make().fit(X[:50], y[:50]))).partial_fit(X[50:], y[50:])
    assert_allclose(model.predict_proba(X), make().fit(X, y).predict_proba(X), atol=1e-11)


@each(PLAIN)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_an_unseen_class_is_impossible(make, n_classes):
    X, y = groups(90, 2, n_classes)
    model = make(priors=np.ones(n_classes) / n_classes)
    model.partial_fit(X[y > 0], y[y > 0], range(n_classes))
    probabilities = model.predict_proba(np.vstack([X, [0, 0]]))
    assert not probabilities[:, 0].any()
    assert_allclose(probabilities.sum(axis=1), 1)
    assert model.sample(50, 0)[1].all()


@each(UNIT_FREE)
def test_blocks_give_the_same_model(make, rng):
    X, y = groups(200, 4, 3)
    weights = rng.integers(0, 3, 200)
    with shipping():
        model = make().fit(X, y, weights)
    assert_allclose(model.predict_proba(X), make().fit(X, y, weights).predict_proba(X), atol=1e-11)


@each(PLAIN)
@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_variances_beyond_float64_are_refused(make, unit):
    X, y = groups(60, 2, 2)
    with pytest.raises(ValueError, match="to square"):
        make().fit(X * [1, unit], y)


@each(PLAIN)
def test_threads_change_no_bit(make):
    X, y = groups(20_000, 12, 3)
    results = []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            results.append(make().fit(X, y).predict_proba(X))
    assert_array_equal(*results)


@each(PLAIN)
def test_samples_follow_the_model(make):
    X, codes = groups(300, 3, 3)
    model = make(priors=[0.6, 0.3, 0.1]).fit(X, np.array(["a", "b", "c"])[codes])
    drawn, labels = model.sample(100_000, random_state=0)
    again = make().fit(drawn, labels)
    assert_array_equal(again.classes_, ["a", "b", "c"])
    assert_allclose(again.predict_proba(X), model.predict_proba(X), atol=0.03)
    assert_array_equal(model.sample(5, 1)[0], model.sample(5, 1)[0])
    with pytest.raises(ValueError, match="n_samples"):
        model.sample(0)


@each(PLAIN)
@pytest.mark.parametrize("priors", [[1.0], [1.5, -0.5], [np.nan, 1], [[0.5, 0.5]], [0, 0]])
def test_bad_priors_leave_the_model_as_it_was(make, priors):
    X, y = groups(40, 2, 2)
    model = make().fit(X, y)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match="priors"):
        model.set_params(priors=priors).fit(X + 1, y)
    assert_array_equal(model.predict_proba(X), before)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (LDA, "coef_"),
        (QDA, "means_"),
        (QDA, "priors_"),
        (GaussianNB, "theta_"),
        (GaussianNB, "var_"),
    ],
)
def test_attributes_of_a_wrong_shape_raise(make, name):
    X, y = groups(60, 3, 3)
    model = make().fit(X, y)
    setattr(model, name, getattr(model, name)[..., :-1])
    with pytest.raises(ValueError, match="shape"):
        model.predict(X)
