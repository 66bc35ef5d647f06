"""LogisticRegressionCV against a grid search."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import config_context, linear_model
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold

from fastml import LogisticRegression, LogisticRegressionCV
from tests.support.linear import labelled

CS = [1.0, 0.01, 30.0]


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("n_classes", "scoring"), [(2, "accuracy"), (3, "neg_log_loss")])
def test_it_agrees_with_a_grid_search(n_classes, scoring, convert):
    X, codes = labelled(120, 6, n_classes)
    X, y, weight = convert(X), np.array(list("abc"))[codes], 1.0 + np.arange(120) % 2
    options = {"cv": 3, "scoring": scoring}
    model = LogisticRegressionCV(
        Cs=CS, l1_ratios=[0, 1], tol=1e-10, use_legacy_attributes=False, **options
    ).fit(X, y, weight)
    search = GridSearchCV(LogisticRegression(tol=1e-10), {"C": CS, "l1_ratio": [0, 1]}, **options)
    search.fit(X, y, sample_weight=weight)
    assert_allclose(
        model.scores_.mean(axis=0).T.ravel(), search.cv_results_["mean_test_score"], 1e-6
    )
    assert {"C": model.C_, "l1_ratio": model.l1_ratio_} == search.best_params_
    assert_allclose(model.coef_, search.best_estimator_.coef_, atol=1e-6)
    assert_allclose(model.score(X, y), search.score(X, y), rtol=1e-6)
    assert_allclose(model.objective(X, y, sample_weight=weight), model.loss_curve_[-1])


@pytest.mark.parametrize(("l1_ratios", "grid"), [(None, (4, 3)), ([0.2, 0.5], (4, 3, 2))])
@pytest.mark.parametrize(("n_classes", "labels"), [(2, [1]), (3, [0, 1, 2])])
def test_legacy_attributes(n_classes, labels, l1_ratios, grid):
    model = LogisticRegressionCV(Cs=3, cv=4, l1_ratios=l1_ratios).fit(*labelled(80, 5, n_classes))
    assert list(model.scores_) == list(model.coefs_paths_) == labels
    assert model.scores_[1].shape == model.n_iter_[0].shape == grid
    assert model.coefs_paths_[1].shape == (*grid, 6)
    assert model.C_.shape == model.l1_ratio_.shape == (len(labels),)


def test_without_a_refit_the_folds_best_fits_are_averaged():
    model = LogisticRegressionCV(Cs=CS, refit=False, fit_intercept=False).fit(*labelled(100, 8))
    best = model.scores_[1].argmax(axis=1)
    assert_allclose(model.coef_[0], model.coefs_paths_[1][np.arange(5), best].mean(axis=0))
    assert_allclose(model.C_, np.take(CS, best).mean())


def test_groups_reach_the_splitter_with_and_without_routing():
    X, y = labelled(90, 3)
    groups, weight = np.arange(90) % 3, 1.0 + np.arange(90) % 2
    listed = LogisticRegressionCV(cv=list(GroupKFold(3).split(X, y, groups))).fit(X, y, weight)
    direct = LogisticRegressionCV(cv=GroupKFold(3)).fit(X, y, weight, groups=groups)
    with config_context(enable_metadata_routing=True):
        scorer = get_scorer("accuracy").set_score_request(sample_weight=True)
        routed = LogisticRegressionCV(cv=GroupKFold(3), scoring=scorer)
        routed.fit(X, y, weight, groups=groups)
    assert_allclose(direct.scores_[1], listed.scores_[1])
    assert_allclose(routed.scores_[1], listed.scores_[1])


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_a_class_may_be_missing_from_a_fold():
    X, y = labelled(60, 3)
    y[0] = 2
    assert np.isfinite(LogisticRegressionCV(Cs=3).fit(X, y).coef_).all()


@pytest.mark.parametrize(
    "params",
    [{"Cs": []}, {"Cs": [1, -1]}, {"l1_ratios": [2]}, {"penalty": "elasticnet"}, {"cv": []}],
)
def test_bad_parameters(params):
    with pytest.raises(ValueError, match=r"Cs|l1_ratios|cv"):
        LogisticRegressionCV(**params).fit(*labelled(30, 2))


@pytest.mark.filterwarnings("ignore:F-score is ill-defined")
@pytest.mark.parametrize("scoring", ["neg_log_loss", "neg_brier_score", "f1_macro"])
def test_a_fold_is_scored_over_all_classes(rng, scoring):
    X, y = rng.normal(size=(60, 3)), np.r_[2, 2, np.arange(58) % 2]
    params = {"Cs": [1.0], "l1_ratios": [0], "scoring": scoring, "cv": KFold(3)}
    y[30] = 2
    ours, theirs = (
        estimator(**params, tol=1e-9, use_legacy_attributes=False).fit(X, y).scores_
        for estimator in (LogisticRegressionCV, linear_model.LogisticRegressionCV)
    )
    assert_allclose(ours, theirs, rtol=1e-5)


def test_a_named_scorer_takes_the_later_label_as_positive(rng):
    X = rng.normal(size=(60, 3))
    y = (X[:, 0] + rng.normal(size=60) > 0.5).astype(int)
    scores = [
        LogisticRegressionCV(Cs=2, scoring="f1", use_legacy_attributes=False).fit(X, labels).scores_
        for labels in (y, y + 1, np.array(["no", "yes"])[y])
    ]
    assert_allclose(scores[1:], [scores[0]] * 2)
