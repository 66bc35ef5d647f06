from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import PredefinedSplit

from fastml import SVC
from fastml._ext.svm_probability import couple, fit_sigmoid
from fastml.svm._calibration import deal_folds


@pytest.mark.kernel
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("distance", [1, 100])
def test_the_sigmoid_is_a_stationary_point(unit, distance, rng):
    is_first, weights = np.arange(90) < 20, rng.uniform(0.5, 2, 90)
    values = unit * (rng.normal(size=90) + distance * is_first + 5)
    A, B = fit_sigmoid(values, weights, 20)
    first, second = weights[:20].sum(), weights[20:].sum()
    targets = np.where(is_first, (first + 1) / (first + 2), 1 / (second + 2))
    slopes = weights * (expit(-(A * values + B)) - targets)
    assert_allclose([slopes.sum(), slopes @ values / unit / distance], 0, atol=1e-4)


@pytest.mark.kernel
@pytest.mark.parametrize("values", [np.ones(40), np.arange(40.0)], ids=["alike", "reversed"])
def test_useless_values_give_the_classes_shares(values):
    A, B = fit_sigmoid(values, np.ones(40), 10)
    assert A == 0 and expit(-B) == pytest.approx(0.25, abs=0.01)


@pytest.mark.kernel
@pytest.mark.parametrize("k", [2, 3, 5, 17, 40])
@pytest.mark.parametrize("confidence", [0.1, 3, 50])
@pytest.mark.parametrize("noise", [0, 0.1, 1])
def test_coupling_solves_its_linear_system(k, confidence, noise, rng):
    first, second = np.array(list(combinations(range(k), 2))).T
    skill = rng.normal(size=(30, k))
    logits = skill[:, first] - skill[:, second] + noise * rng.normal(size=(30, len(first)))
    logits = np.ascontiguousarray(confidence * logits)
    found = couple(logits, k)
    assert (found > 0).all()
    for wins, p in zip(np.clip(expit(logits), 1e-7, 1 - 1e-7), found):
        misfits = np.eye(k)[first] * (1 - wins[:, None]) - np.eye(k)[second] * wins[:, None]
        expected = np.linalg.solve(misfits.T @ misfits + 1, np.ones(k))
        assert_allclose(p, expected / expected.sum(), atol=1e-5)


def test_folds_spread_each_class_evenly():
    codes = np.repeat(np.arange(4), [2, 11, 1, 40])
    counts = np.zeros((4, 5))
    np.add.at(counts, (codes, deal_folds(codes, 0)), 1)
    assert (np.ptp(counts, axis=1) <= 1).all()


@pytest.mark.parametrize("weight", [None, np.arange(100) % 3 + 1.0], ids=["plain", "weighted"])
def test_two_classes_get_the_probabilities_of_calibrated_classifier_cv(weight):
    X, y = (part[50:] for part in load_iris(return_X_y=True))
    model = SVC(gamma=0.2, probability=True, random_state=3).fit(X, y, weight)
    folds = PredefinedSplit(deal_folds(y, 3))
    calibrated = CalibratedClassifierCV(SVC(gamma=0.2), cv=folds, ensemble=False)
    expected = calibrated.fit(X, y, weight).predict_proba(X)
    assert_allclose(model.predict_log_proba(X), np.log(expected), atol=1e-3)
    assert_array_equal(model.predict(X), model.classes_[expected.argmax(1)])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_many_classes_are_calibrated_as_well_as_by_libsvm(monkeypatch):
    monkeypatch.setattr("fastml._solvers.kernel_svm.decision.CHUNK_VALUES", 10_000)
    monkeypatch.setattr("fastml.svm._calibration.CHUNK_VALUES", 2000)
    X, y = load_digits(return_X_y=True)
    ours, theirs = (
        kind(probability=True, random_state=0).fit(X[::4], y[::4]) for kind in (SVC, svm.SVC)
    )
    truth = np.eye(10)[y[1::4]]
    errors = [np.mean((m.predict_proba(X[1::4]) - truth) ** 2) for m in (ours, theirs)]
    assert errors[0] < 1.1 * errors[1]
    assert_allclose(ours.probA_, theirs.probA_, rtol=0.3)
