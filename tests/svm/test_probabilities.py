from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import config_context, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, load_iris, make_classification
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit

from fastml import SVC
from fastml._ext.svm_probability import couple
from fastml.svm import _calibration
from fastml.svm._held_out import deal_folds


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


@pytest.mark.parametrize("weight", [None, np.arange(600) % 3 + 1.0], ids=["plain", "weighted"])
def test_two_classes_get_the_probabilities_of_calibrated_classifier_cv(weight):
    X, y = make_classification(600, 5, weights=[0.8], flip_y=0.1, random_state=0)
    X, y = X[np.argsort(y, kind="stable")], np.sort(y)
    model = SVC(gamma=0.2, probability=True, random_state=3).fit(X, y, weight)
    folds = PredefinedSplit(deal_folds(y, 3))
    calibrated = CalibratedClassifierCV(SVC(gamma=0.2), cv=folds, ensemble=False)
    expected = calibrated.fit(X, y, weight).predict_proba(X)
    assert_allclose(model.predict_proba(X), expected, atol=0.02)  # the folds are shifted a little


@pytest.mark.parametrize("n_classes", [2, 10])
def test_one_call_of_calibrated_classifier_cv_serves_all_pairs(n_classes, monkeypatch):
    sizes, fit = [], CalibratedClassifierCV.fit

    def counted(self, X, *rest):
        sizes.append(len(X))
        return fit(self, X, *rest)

    monkeypatch.setattr(CalibratedClassifierCV, "fit", counted)
    with config_context(enable_metadata_routing=True):
        SVC(probability=True, random_state=0).fit(*load_digits(n_class=n_classes, return_X_y=True))
    assert len(sizes) == 1 and sizes[0] <= 2 * _calibration.N_BINS


@pytest.mark.parametrize("distance", [0.3, 3, 30])
def test_merging_close_scores_keeps_the_sigmoid(distance, rng):
    labels, weights = rng.integers(2, size=20_000), rng.uniform(0.5, 2, 20_000)
    scores = rng.normal(size=20_000) + distance * (labels - 0.4)
    merged = _calibration._merge_close([(scores, labels, weights)])
    expected = _calibration._calibrate(scores, labels, weights)
    assert_allclose(_calibration._calibrate(*merged), expected, atol=2e-3)


def test_a_steep_sigmoid_is_read_in_full():
    found = _calibration._calibrate(np.array([-1e-3, 1e-3]), np.arange(2), np.full(2, 1e6))
    assert_allclose(found, [np.log(1e6 + 1) / 1e-3, 0], rtol=0.01, atol=0.01)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("rarest", [1, 0.15], ids=["balanced", "imbalanced"])
def test_many_classes_are_calibrated_as_well_as_by_libsvm(rarest, monkeypatch, rng):
    monkeypatch.setattr("fastml._solvers.kernel_svm.decision.CHUNK_VALUES", 10_000)
    monkeypatch.setattr("fastml.svm._held_out.CHUNK_VALUES", 2000)
    X, y = load_digits(return_X_y=True)
    kept = rng.random(len(y)) < rarest ** (y / 9)
    X, y = X[kept], y[kept]
    models = [kind(probability=True, random_state=0) for kind in (SVC, svm.SVC)]
    ours, theirs = (m.fit(X[::2], y[::2]).predict_proba(X[1::2]) for m in models)
    assert log_loss(y[1::2], ours) < log_loss(y[1::2], theirs)
    assert np.mean(ours.argmax(1) == y[1::2]) > 0.93


@pytest.mark.parametrize("C", [1e-9, 1e-3, 0.03])
@pytest.mark.parametrize("rows", [slice(50, 147), slice(3, 150, 2), slice(0, 150, 7)], ids=str)
def test_a_tiny_c_still_tells_the_classes_apart(C, rows):
    X, y = (part[rows] for part in load_iris(return_X_y=True))
    assert SVC(C=C, probability=True, random_state=0).fit(X, y).score(X, y) > 0.8


def test_rows_too_few_to_hold_out_are_still_learnt():
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    model = SVC(probability=True, random_state=0).fit(X, y)
    assert_array_equal(model.predict(X), y)
    assert model.predict_proba(X).max() < 0.7


@pytest.mark.parametrize("spread", [0, 1], ids=["alike", "noise"])
@pytest.mark.parametrize("sizes", [(300, 100), (240, 120, 40)], ids=str)
def test_useless_rows_give_the_classes_shares(spread, sizes, rng):
    X, y = spread * rng.normal(size=(400, 3)), np.repeat(np.arange(len(sizes)), sizes)
    found = SVC(probability=True, random_state=0).fit(X, y).predict_proba(X)
    assert_allclose(np.median(found, axis=0), np.divide(sizes, 400), atol=0.04)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_probabilities_survive_weights_of_any_size(unit):
    X, y = load_iris(return_X_y=True)
    model = SVC(C=1 / unit, probability=True, random_state=0).fit(X, y, np.full(150, unit))
    assert log_loss(y, model.predict_proba(X)) < 0.15


@pytest.mark.parametrize("absent", [0, 1, 2])
def test_a_class_without_weight_leaves_the_others_their_sigmoid(absent):
    X, y = load_iris(return_X_y=True)
    options, others = {"gamma": 0.3, "probability": True, "random_state": 0}, y != absent
    model = SVC(class_weight={absent: 0}, **options).fit(X, y)
    expected = SVC(**options).fit(X[others], y[others]).predict_proba(X)
    assert_allclose(model.predict_proba(X), np.insert(expected, absent, 0, axis=1), atol=0.03)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("present", [0, 1])
def test_the_only_class_with_weight_is_nearly_certain(n_classes, present):
    X, y = (part[: 50 * n_classes] for part in load_iris(return_X_y=True))
    weights = {label: float(label == present) for label in range(n_classes)}
    model = SVC(class_weight=weights, probability=True, random_state=0).fit(X, y)
    assert model.predict_proba(X)[:, present].min() > 0.95


@pytest.mark.parametrize("seed", range(12))
def test_rounding_does_not_tell_equal_rows_apart(seed):
    X, y = np.ones((8, 3)), np.repeat([0, 1], [2, 6])
    weight = np.exp(4 * np.random.default_rng(seed).normal(size=8)) + 1
    found = SVC(probability=True, random_state=0).fit(X, y, weight).predict_proba(X)
    totals = np.bincount(y, weight) + 1
    assert_allclose(found, np.tile(totals / totals.sum(), (8, 1)), atol=1e-3)
