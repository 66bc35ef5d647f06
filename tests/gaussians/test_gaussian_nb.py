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


def test_one_row_a_class():
    model = GaussianNB().fit([[0.0], [1.0]], ["a", "b"])
    assert model.predict([[0.4], [0.6]]).tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="constant within a class"):
        model.set_params(var_smoothing=0).fit([[0.0], [1.0]], ["a", "b"]).predict([[0.4]])


def test_priors_must_sum_to_one():
    with pytest.raises(ValueError, match="sum of the priors"):
        GaussianNB(priors=[0.5, 0.6]).fit(*groups(20, 2, 2))
