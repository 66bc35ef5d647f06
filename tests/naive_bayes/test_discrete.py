import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import naive_bayes
from threadpoolctl import threadpool_limits

from fastml import BernoulliNB, CategoricalNB, ComplementNB, MultinomialNB
from fastml._ext.counts import count_categories, count_features, score_categories
from fastml._ext.products import project
from tests.support.layouts import DENSE_LAYOUTS, LAYOUTS
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

MODELS = [BernoulliNB, CategoricalNB, ComplementNB, MultinomialNB]
SHAPES = [(1, 1), (17, 7), (300, 9), (9000, 16), (40, 2100)]


def counts(rng, n, d, k=3):
    y = np.arange(n) % k
    return rng.poisson(rng.uniform(0.2, 2, (k, d))[y]).astype(float), y


@estimator_checks([model() for model in MODELS])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("threshold", [None, 0.0, 1.0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_feature_counts(rng, layout, shape, threshold, dtype):
    (X, y), weight = counts(rng, *shape), rng.random(shape[0])
    found = count_features(
        LAYOUTS[layout](X.astype(dtype)), y.astype(np.int32), weight, 3, threshold
    )
    assert_allclose(found, np.eye(3)[y].T * weight @ (X if threshold is None else threshold < X))


@pytest.mark.kernel
@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("k", [1, 3, 9])
def test_category_counts_and_scores(rng, layout, shape, k):
    (X, y), sizes = counts(rng, *shape, k), rng.integers(1, 5, shape[1])
    slots = np.minimum(X.astype(int), sizes) + np.cumsum(sizes + 1) - (sizes + 1)
    expected = np.zeros((k, (sizes + 1).sum()))
    np.add.at(expected, (y[:, None], slots), 1)
    X = DENSE_LAYOUTS[layout](X + 0.5)
    assert_array_equal(count_categories(X, y.astype(np.int32), None, k, sizes), expected)
    terms, bias = rng.random(expected.T.shape), rng.random(k)
    scores = terms[slots].sum(axis=1) + bias
    assert_allclose(score_categories(X, sizes, terms, bias, "identity"), scores)
    assert_array_equal(score_categories(X, sizes, terms, bias, "argmax"), scores.argmax(axis=1))


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("k", [1, 2, 8, 9, 17])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("n", [1, 70])
def test_scores_of_thresholded_rows(rng, layout, k, order, n):
    X, weights = counts(rng, n, 131)[0], np.asarray(rng.random((k, 131)), order=order)
    assert_allclose(project(LAYOUTS[layout](X), weights, threshold=1), (X > 1) @ weights.T)
    X[-1, -1] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        project(LAYOUTS[layout](X), weights, threshold=1)


def test_a_value_equal_to_the_threshold_is_absent_in_float32():
    model = BernoulliNB(binarize=0.1).fit(np.float32([[0.1], [0.2]]), [0, 1])
    assert model.feature_count_.tolist() == [[0], [1]]
    assert model.predict(np.float32([[0.1], [0.2]])).tolist() == [0, 1]


def test_laplace_smoothing_by_hand():
    model = MultinomialNB().fit([[2, 1, 0], [0, 0, 1], [0, 1, 3]], ["a", "b", "b"])
    assert_allclose(np.exp(model.feature_log_prob_), [[3 / 6, 2 / 6, 1 / 6], [1 / 8, 2 / 8, 5 / 8]])
    assert_allclose(np.exp(model.predict_joint_log_proba([[1, 0, 1]])), [[1 / 36, 5 / 96]])


@pytest.mark.parametrize(
    "model",
    [
        *(model() for model in MODELS),
        BernoulliNB(binarize=1, alpha=0.3, class_prior=[0.2, 0.5, 0.3]),
        CategoricalNB(min_categories=12, fit_prior=False),
        ComplementNB(norm=True),
        MultinomialNB(alpha=np.arange(1, 7)),
    ],
)
def test_same_model_as_scikit_learn(rng, model):
    (X, y), weight = counts(rng, 200, 6), rng.random(200)
    theirs = getattr(naive_bayes, type(model).__name__)(**model.get_params()).fit(X, y, weight)
    model.fit(X, y, weight)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        ours, expected = (getattr(m, name) for m in (model, theirs))
        assert_allclose(*(np.hstack(v) if isinstance(v, list) else v for v in (ours, expected)))
    for method in ("predict", "predict_proba", "predict_log_proba", "predict_joint_log_proba"):
        expected = getattr(theirs, method)(X)
        for queries in [X] if isinstance(model, CategoricalNB) else [X, sp.csr_array(X)]:
            assert_allclose(getattr(model, method)(queries), expected, atol=1e-12)


@pytest.mark.parametrize("model", MODELS)
@given(seed=st.integers(0, 999), cut=st.integers(2, 38))
def test_batches_blocks_and_weights_equal_one_fit_on_repeats(model, seed, cut):
    rng = np.random.default_rng(seed)
    (X, y), weight = counts(rng, 40, 4), np.r_[1, 1, 1, rng.integers(0, 3, 36), 1]
    expected = model().fit(X.repeat(weight, axis=0), y.repeat(weight)).predict_proba(X)
    stream = model().partial_fit(X[:cut], y[:cut], [0, 1, 2], weight[:cut])
    with shipping():
        stream.partial_fit(X[cut:], y[cut:], sample_weight=weight[cut:])
    assert_allclose(stream.predict_proba(X), expected)


@pytest.mark.parametrize("model", MODELS)
def test_thread_count_changes_no_bit(rng, model):
    (X, y), weight = counts(rng, 30_000, 20), rng.random(30_000)
    with threadpool_limits(1):
        serial = model().fit(X, y, weight).predict_proba(X)
    assert_array_equal(model().fit(X, y, weight).predict_proba(X), serial)


@pytest.mark.parametrize("model", MODELS)
def test_without_smoothing_impossible_classes_get_zero(model):
    X = [[1, 0, 1], [0, 1, 1]]
    assert_allclose(model(alpha=0).fit(X, [0, 1]).predict_proba(X), np.eye(2))


@pytest.mark.parametrize("model", [BernoulliNB, CategoricalNB, MultinomialNB])
def test_a_class_not_yet_seen_has_no_probability(model):
    fitted = model().partial_fit([[1, 0]], ["b"], classes=["a", "b"])
    assert fitted.predict_proba([[0, 0]]).tolist() == [[0, 1]]


def test_an_unseen_category_is_no_evidence(rng):
    X, y = counts(rng, 50, 3)
    expected = CategoricalNB().fit(X[:, :2], y).predict_proba(X[:, :2])
    queries = np.c_[X[:, :2], np.full(50, 1e300)]
    assert_allclose(CategoricalNB().fit(X, y).predict_proba(queries), expected)


def test_samples_follow_the_model(rng):
    model = BernoulliNB(class_prior=[0.2, 0.3, 0.5]).fit(*counts(rng, 90, 4))
    X, y = model.sample(40_000, random_state=0)
    assert_array_equal(model.sample(40_000, random_state=0)[0], X)
    again = BernoulliNB().fit(X, y)
    assert_allclose(np.exp(again.class_log_prior_), [0.2, 0.3, 0.5], atol=0.01)
    assert_allclose(np.exp(again.feature_log_prob_), np.exp(model.feature_log_prob_), atol=0.02)


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (MultinomialNB(), sp.csr_array([[1, -1.0], [0, 1]]), "Negative"),
        (BernoulliNB(), sp.csr_array([[1, np.nan], [0, 1]]), "NaN"),
        (BernoulliNB(binarize=None), [[3], [0]], "between 0 and 1"),
        (MultinomialNB(), [[1e308, 1e308], [1, 1]], "too large"),
        (MultinomialNB(alpha=[1, 2]), [[1], [0]], "one for each feature"),
        (MultinomialNB(class_prior=[1]), [[1], [0]], "Number of priors"),
        (CategoricalNB(), [[1e14], [0]], "GB.*OrdinalEncoder"),
        (CategoricalNB(min_categories=[1.5]), [[1], [0]], "min_categories"),
    ],
)
def test_bad_input_is_named(model, X, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, [0, 1])


@pytest.mark.parametrize("model", MODELS)
def test_edited_attributes_raise(rng, model):
    X, y = counts(rng, 20, 4)
    fitted = model().fit(X, y)
    fitted.predict(X)
    fitted.feature_log_prob_ = model().fit(X[:, :2], y).feature_log_prob_
    with pytest.raises(ValueError, match="features"):
        fitted.predict(X)
