import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn import discriminant_analysis as reference
from sklearn.covariance import OAS

from fastml import LinearDiscriminantAnalysis as LDA
from fastml import QuadraticDiscriminantAnalysis as QDA
from tests.support.groups import groups
from tests.support.shipping import shipping

PRIORS = [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize("cls", [LDA, QDA])
@pytest.mark.parametrize(("d", "k"), [(1, 2), (5, 2), (3, 7)])
def test_probabilities_follow_bayes_rule(cls, d, k):
    X, y = groups(25 * k + 1, d, k)
    shares = np.bincount(y) / len(y)
    covariances = [np.cov(X[y == c].T, ddof=0) for c in range(k)]
    if cls is LDA:
        covariances = [sum(share * each for share, each in zip(shares, covariances))] * k
    joint = [multivariate_normal(X[y == c].mean(0), covariances[c]).logpdf(X) for c in range(k)]
    want = softmax(np.transpose(joint) + np.log(shares), axis=1)
    assert_allclose(cls().fit(X, y).predict_proba(X), want, atol=1e-12)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"priors": PRIORS},
        {"solver": "lsqr", "priors": PRIORS},
        {"solver": "lsqr", "shrinkage": 0.4},
        {"solver": "eigen", "shrinkage": "auto"},
        {"solver": "lsqr", "covariance_estimator": OAS()},
    ],
    ids=str,
)
def test_lda_matches_scikit_learn(params):
    X, y = groups(130, 6, 4)
    X *= np.arange(1, 7)
    ours = LDA(**params).fit(X, y)
    theirs = reference.LinearDiscriminantAnalysis(**params).fit(X, y)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-11)
    assert_allclose(ours.means_, theirs.means_)
    if "solver" in params:
        assert_allclose(ours.covariance_, theirs.covariance_)
    else:
        assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-11)
        assert_allclose(abs(ours.transform(X)), abs(theirs.transform(X)), atol=1e-11)
        assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)


@pytest.mark.parametrize(
    "params",
    [
        {"priors": PRIORS},
        {"reg_param": 0.3},
        {"solver": "eigen", "shrinkage": 0.4},
        {"solver": "eigen", "shrinkage": "auto"},
        {"solver": "eigen", "covariance_estimator": OAS()},
    ],
    ids=str,
)
def test_qda_matches_scikit_learn(params):
    X, y = groups(130, 6, 4)
    X *= np.arange(1, 7)
    ours = QDA(store_covariance=True, **params).fit(X, y)
    theirs = reference.QuadraticDiscriminantAnalysis(store_covariance=True, **params).fit(X, y)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X))
    assert_allclose(ours.covariance_, theirs.covariance_, atol=1e-12)
    assert_allclose(ours.scalings_, theirs.scalings_)
    assert_allclose(np.abs(ours.rotations_), np.abs(theirs.rotations_), atol=1e-9)


def test_qda_finds_small_principal_variances_in_mixed_units():
    X, y = groups(100, 3, 2)
    units = np.array([1e-20, 1e20, 1])
    variances = QDA().fit(X * units, y).scalings_[0]
    assert_allclose(variances.prod(), np.linalg.det(np.cov(X[y == 0].T, ddof=0)))


def test_transform_whitens_within_classes_and_ranks_directions():
    X, y = groups(200, 6, 4)
    Z = LDA(n_components=2).fit(X, y).transform(X)
    means = np.array([Z[y == c].mean(0) for c in range(4)])
    assert_allclose(np.cov((Z - means[y]).T, ddof=0), np.eye(2), atol=1e-12)
    assert means[:, 0].var() > means[:, 1].var()
    assert_allclose(
        LDA(n_components=2)
        .fit(X * [1e-9, -1, 1, 1, 5, 1e9], y)
        .transform(X * [1e-9, -1, 1, 1, 5, 1e9]),
        Z,
        atol=1e-10,
    )
    with pytest.raises(ValueError, match="n_components"):
        LDA(n_components=4).fit(X, y)


def test_lda_ignores_constant_and_duplicate_columns():
    X, y = groups(100, 3, 3)
    padded = np.c_[X, np.full(100, 0.3), X[:, 0], X @ [1e6, 2e6, 0] + 7]
    assert_allclose(LDA().fit(padded, y).predict_proba(padded), LDA().fit(X, y).predict_proba(X))
    assert_allclose(
        LDA().fit(np.ones((4, 2)), [0, 1, 1, 1]).predict_proba([[1, 5]]), [[0.25, 0.75]]
    )


@pytest.mark.parametrize("cls", [LDA, QDA])
def test_a_signal_in_the_difference_of_two_timestamps_is_found(cls, rng):
    y = np.arange(400) % 2
    start = 1.7e9 + rng.uniform(0, 3e7, 400)
    X = np.c_[start, start + 500 * y + rng.normal(1000, 50, 400)]
    assert cls().fit(X, y).score(X, y) == 1


def test_lda_uses_a_column_that_is_constant_within_classes(rng):
    y = np.arange(60) % 3
    X = np.c_[rng.normal(size=60), 1e-8 * y]
    assert LDA().fit(X, y).score(X, y) == 1


def test_wide_lda_matches_scikit_learn_without_a_square_matrix(rng):
    y = np.arange(30) % 3
    X = rng.normal(size=(30, 3000)) + rng.normal(size=(3, 3000))[y]
    tracemalloc.start()
    model = LDA().fit(X, y)
    drawn, _ = model.sample(2, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * X.nbytes
    assert drawn.shape == (2, 3000)
    assert_allclose(model.coef_, reference.LinearDiscriminantAnalysis().fit(X, y).coef_, atol=1e-10)


@pytest.mark.parametrize("n_copies", [0, 4])
@pytest.mark.parametrize("k", [2, 3, 15])
def test_wide_lda_equals_the_fit_on_the_covariance(rng, k, n_copies):
    y = np.arange(20) % k
    X = (rng.normal(size=(20, 90)) + rng.normal(size=(k, 90))[y]) * np.logspace(-4, 4, 90)
    X, y = np.r_[X, X[:n_copies]], np.r_[y, y[:n_copies]]
    weight = np.where(np.arange(len(X)) == 17, 0, rng.uniform(0.1, 3, len(X)))
    wide, square = LDA().fit(X, y, weight), LDA().partial_fit(X, y, np.unique(y), weight)
    for method in "decision_function", "transform":
        expected = getattr(square, method)(X)
        assert_allclose(getattr(wide, method)(X), expected, atol=1e-8 * np.abs(expected).max())


def test_a_wide_fit_can_be_continued():
    X, y = groups(60, 12, 3)
    model = LDA().fit(X[:10], y[:10]).partial_fit(X[10:], y[10:])
    assert_allclose(model.coef_, LDA().fit(X, y).coef_, atol=1e-11)


@pytest.mark.parametrize(("d", "k"), [(70, 100), (100, 70)])
@pytest.mark.parametrize("gap", [1, 1e5])
def test_many_directions_diagonalise_both_covariances(rng, d, k, gap):
    y = np.arange(5 * k) % k
    X = rng.normal(size=(5 * k, d)) + np.outer(y, gap * np.eye(d)[0] / k)
    model = LDA().fit(X, y)
    scores, means = model.transform(X), model.transform(model.means_)
    between = np.cov(means.T, bias=True)
    assert_allclose(np.cov((scores - means[y]).T, bias=True), np.eye(69 + (d < k)), atol=1e-8)
    assert_allclose(np.corrcoef(means.T), np.eye(len(between)), atol=1e-6)
    assert_allclose(model.explained_variance_ratio_, between.diagonal() / between.trace(), 1e-6)


def test_lda_fitted_on_float32_answers_it_in_float32():
    X, y = groups(60, 3, 3)
    X = (X + 1000).astype(np.float32)
    model = LDA().fit(X, y)
    assert model.predict_proba(X).dtype == model.decision_function(X).dtype == np.float32
    assert_allclose(model.predict_proba(X), model.predict_proba(X.astype(float)), rtol=1e-6)


def test_qda_names_a_singular_class():
    X, y = groups(60, 3, 2)
    X[y == 1, 2] = X[y == 1, 0] / 3
    with pytest.raises(np.linalg.LinAlgError, match="class 1 is not full rank"):
        QDA().fit(X, y)
    assert QDA(shrinkage="auto").fit(X, y).score(X, y) > 0.8
    streamed = QDA().partial_fit(X, y, [0, 1])
    with pytest.raises(np.linalg.LinAlgError, match="class 1"):
        streamed.predict(X)


def test_reg_param_mends_large_collinear_float32_columns():
    rng = np.random.default_rng(0)
    X, y = (1e5 * rng.normal(size=(600, 3))).astype(np.float32), np.arange(600) % 2
    X[:, 2] = X[:, 0] + X[:, 1]
    double = X.astype(np.float64)
    expected = reference.QuadraticDiscriminantAnalysis(reg_param=0.1).fit(double, y)
    found = QDA(reg_param=0.1).fit(X, y).predict_proba(double)
    assert_allclose(found, expected.predict_proba(double), atol=1e-3)


@pytest.mark.parametrize("unit", [1e3, 1e6, 1e9])
def test_reg_param_counts_beside_collinear_columns_in_any_units(rng, unit):
    X, y = np.rint(unit * rng.normal(size=(300, 3))), np.arange(300) // 100
    X[y > 0, 2] = X[y > 0, 0] + X[y > 0, 1]
    weight, new = rng.integers(3, size=300), X + rng.normal(size=X.shape)
    expected = reference.QuadraticDiscriminantAnalysis(reg_param=0.1)
    expected.fit(X.repeat(weight, axis=0), y.repeat(weight))
    with shipping():
        model = pickle.loads(pickle.dumps(QDA(reg_param=0.1).fit(X, y, weight)))
    assert_allclose(model.decision_function(new), expected.decision_function(new), rtol=1e-5)
    assert_allclose(model.scalings_, expected.scalings_, rtol=1e-6)
    drawn, classes = model.sample(3000, random_state=0)
    assert_allclose((drawn[classes == 1] @ [1, 1, -1]).var(), 0.3, rtol=0.2)


def test_a_reg_param_below_the_datas_own_rounding_is_refused(rng):
    X = 1e18 * rng.normal(size=(100, 2)) @ [[1, 0, 1], [0, 1, 1]]
    with pytest.raises(np.linalg.LinAlgError, match="not negligible"):
        QDA(reg_param=0.1).fit(X, np.arange(100) % 2)


def test_a_number_as_qda_tol_is_absolute():
    X, y = groups(60, 2, 2)
    with pytest.raises(np.linalg.LinAlgError):
        QDA(tol=1e-4).fit(X * [1, 1e-3], y)


@pytest.mark.parametrize("cls", [LDA, QDA])
def test_unsupported_combinations_say_why(cls):
    X, y = groups(40, 2, 2)
    assert not hasattr(cls(shrinkage="auto"), "partial_fit")
    with pytest.raises(ValueError, match="Only one"):
        cls(shrinkage=0.1, covariance_estimator=OAS()).fit(X, y)
    with pytest.raises(ValueError, match="sample_weight"):
        cls(covariance_estimator=OAS()).fit(X, y, np.ones(40))
    with pytest.warns(UserWarning, match="rescaled"):
        assert_allclose(cls(priors=[1, 3]).fit(X, y).priors_, [0.25, 0.75])


def test_covariances_too_large_for_memory_are_refused():
    with pytest.raises(MemoryError, match="GB"):
        QDA().fit(np.zeros((2, 10**6), np.float32), [0, 1])
