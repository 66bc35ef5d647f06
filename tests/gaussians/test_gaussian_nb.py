import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn import naive_bayes

from fastml import GaussianNB
from tests.support.groups import groups


def test_joint_probabilities_are_products_of_normals():
    X, y = groups(100, 5, 3)
    want = [
        norm(X[y == c].mean(0), X[y == c].std(0)).logpdf(X).sum(1) + np.log(np.mean(y == c))
        for c in range(3)
    ]
    assert_allclose(GaussianNB().fit(X, y).predict_joint_log_proba(X).T, want, rtol=1e-7)


def test_a_number_smooths_as_in_scikit_learn():
    X, y = groups(100, 3, 3)
    X *= [1, 10, 100]
    ours, theirs = (
        cls(var_smoothing=1e-3).fit(X, y) for cls in (GaussianNB, naive_bayes.GaussianNB)
    )
    for name in ("theta_", "var_", "epsilon_", "class_prior_", "class_count_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-12)
    assert_allclose(ours.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-12)


def test_a_column_that_was_constant_says_nothing():
    X, y = groups(100, 2, 3)
    model = GaussianNB().fit(np.c_[X, np.full(100, 0.1)], y)
    want = GaussianNB().fit(X, y).predict_proba(X)
    assert_allclose(model.predict_proba(np.c_[X, np.full(100, 1e9)]), want, atol=1e-12)


def test_rare_flags_do_not_drown_the_evidence(rng):
    y = (np.arange(400) < 100).astype(int)
    flags = np.eye(400)[:, 100:110]  # each is set in one row of class 0, and in none of class 1
    X = np.c_[4 * y + rng.normal(size=400), flags]
    model = GaussianNB().fit(X, y)
    assert model.score(X, y) > 0.95
    assert_allclose(model.var_[1, 1:], 300 / 400 * flags[100:].var(axis=0), rtol=1e-6)


def survey(rng, n=3000):
    """One telling column, then flags that are rare in both classes and say nothing."""
    y = rng.integers(2, size=n)
    return np.c_[3 * y + rng.normal(size=n), rng.random((n, 200)) < 0.002], y


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (-0.37, 5), (1e9, 1e15)])
def test_chance_differences_between_rare_flags_do_not_count(rng, unit, offset):
    (X, y), (X_new, y_new) = survey(rng), survey(rng)
    model = GaussianNB().fit(X * unit + offset, y)
    assert model.score(X_new * unit + offset, y_new) > 0.88  # the first column alone gives 0.93
    assert_allclose(model.var_[0, 1:], model.var_[1, 1:])


def test_common_flags_and_three_valued_columns_keep_their_variances(rng):
    X, y = survey(rng)
    X = np.c_[rng.random(len(y)) < 0.3 + 0.2 * y, X[:, 1:20].sum(axis=1) > 0].astype(float)
    X[-1, 1] = 0.5
    assert_allclose(GaussianNB().fit(X, y).var_, [X[y == c].var(0) for c in (0, 1)], rtol=1e-7)


def test_flags_are_found_across_batches_and_without_weightless_rows(rng):
    X, y = survey(rng)
    X[2000:, 1] *= 2  # two values in each batch, but three in all
    X[[5, 2005], 1] = 1, 2
    weight, stream = np.r_[0, np.ones(len(y) - 1)], GaussianNB()
    X[0] = 0.5
    for part in np.split(np.arange(len(y)), [2, 1000, 2000]):
        stream.partial_fit(X[part], y[part], [0, 1], weight[part])
    assert_allclose(stream.var_, GaussianNB().fit(X[1:], y[1:]).var_, rtol=1e-10)


def test_one_row_a_class():
    model = GaussianNB().fit([[0.0], [1.0]], ["a", "b"])
    assert model.predict([[0.4], [0.6]]).tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="constant within a class"):
        model.set_params(var_smoothing=0).fit([[0.0], [1.0]], ["a", "b"]).predict([[0.4]])


def test_priors_must_sum_to_one():
    with pytest.raises(ValueError, match="sum of the priors"):
        GaussianNB(priors=[0.5, 0.6]).fit(*groups(20, 2, 2))
