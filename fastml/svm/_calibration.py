"""Probabilities from decision values: a sigmoid for each pair of classes.

`CalibratedClassifierCV` fits one sigmoid to the held-out values of all pairs together. That takes
one call for any number of classes, and lets pairs with few rows learn from the others. First each
pair is put on a common footing, which its own sigmoid then undoes. With two classes the footing
changes nothing.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.special import log_expit
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin

from fastml._ext.svm_probability import couple
from fastml._typing import Array
from fastml.svm._held_out import FAR, HeldOut

# Pooled scores are merged into their means in bins of equal width in arcsinh(score).
BINS_PER_UNIT, N_BINS = 128, 2048
ROUNDING = 1e-12  # margins: a smaller gap or spread means nothing
EASIEST = 0.2  # of a pair's variance is added within its classes, or easy pairs would set the slope


def fit_sigmoids(
    hold_out: Callable[[], HeldOut], starts: Array, weight: Array
) -> tuple[Array, Array]:
    """Platt's A and B for each pair. Each class's weights begin at one of `starts`."""
    weight = weight / min(weight.mean(), 1)  # or Platt's two imagined rows could outweigh all
    totals = np.array([part.sum() for part in np.split(weight, starts[1:-1])])
    totals = totals[_classes_of_pairs(len(totals))]
    # A pair in which a class has no weight has nothing to go by but the classes' shares.
    slope, offset = np.zeros(len(totals)), np.log((totals[:, 0] + 1) / (totals[:, 1] + 1))
    if (kept := totals.all(axis=1)).any():
        slope[kept], offset[kept] = _log_odds(hold_out(), weight, totals[kept], offset[kept])
    return -slope, -offset


def _classes_of_pairs(n_classes: int) -> Array:
    return np.transpose(np.triu_indices(n_classes, 1))


def _log_odds(held: HeldOut, weight: Array, totals: Array, shares: Array) -> tuple[Array, Array]:
    """Each pair's slope and offset, given its two total weights and the log odds of those."""
    spans = [slice(start, end) for start, end in pairwise(held.starts)]
    classes = _classes_of_pairs(len(spans))
    counts = np.diff(held.starts)[classes]
    boundary, unit, spread = _footing(held, spans, weight, counts)
    thinning = totals.sum(axis=0) / totals  # gives every pair the same balance of classes
    thinning /= thinning.max(axis=1, keepdims=True)

    def pooled() -> Iterable[tuple[Array, Array, Array]]:
        for code, (span, pairs) in enumerate(zip(spans, held.pairs)):
            is_first = classes[pairs, :1] == code
            scores = (held.values[:, span] - boundary[pairs, None]) * unit[pairs, None]
            yield scores, is_first, thinning[pairs[:, None], 1 - is_first] * weight[span]

    pooled_slope, pooled_offset = _calibrate(*_merge_close(pooled()))
    slope = pooled_slope * unit
    offset = pooled_offset - slope * boundary + np.log(thinning[:, 1] / thinning[:, 0])

    # Held-out rows cannot tell a slope below this from none. They may even reverse it, if they are
    # few. The SVM's own ranking then stands, around the classes' shares.
    least = 1 / (spread * np.sqrt(counts.sum(axis=1)))
    return np.maximum(slope, least), np.where(slope > least, offset, shares - least * held.centre)


def _footing(
    held: HeldOut, spans: list[slice], weight: Array, counts: Array
) -> tuple[Array, Array, Array]:
    """For each pair: the value equally far from both classes, a unit, and the values' spread.

    The unit turns distances into the classes' standard deviations, and fades as they overlap.
    """
    moments = np.empty((2, *held.pairs.shape))
    for code, span in enumerate(spans):
        values, shares = held.values[:, span].clip(-FAR, FAR), weight[span] / weight[span].sum()
        moments[0, code] = mean = (values * shares).sum(axis=1)
        moments[1, code] = ((values - mean[:, None]) ** 2 * shares).sum(axis=1)
    by_pair = np.argsort(held.pairs.ravel(), kind="stable").reshape(-1, 2)
    means, variances = moments.reshape(2, -1)[:, by_pair]
    gap = means[:, 0] - means[:, 1]
    gap[gap < ROUNDING] = 0
    total = variances.mean(axis=1) + gap * gap / 4 + ROUNDING**2
    variances += total[:, None] / counts  # a few rows may lie close together by chance
    deviations = np.sqrt(variances)
    boundary = means[:, 1] + gap * deviations[:, 1] / deviations.sum(axis=1)
    unit = gap / np.sqrt(total * (variances.mean(axis=1) + EASIEST * total))
    return boundary, unit, np.maximum(np.sqrt(total), held.spread)


def _merge_close(parts: Iterable[tuple[Array, Array, Array]]) -> tuple[Array, Array, Array]:
    """Scores, their labels of 0 or 1 and their weights: a few thousand at most."""
    totals, sums = np.zeros((2, 2 * N_BINS))
    for scores, labels, weights in parts:
        bins = (np.arcsinh(scores) * BINS_PER_UNIT + N_BINS / 2).clip(0, N_BINS - 1)
        bins = (bins.astype(np.intp) + N_BINS * labels).ravel()
        totals += np.bincount(bins, weights.ravel(), 2 * N_BINS)
        sums += np.bincount(bins, (weights * scores).ravel(), 2 * N_BINS)
    used = np.flatnonzero(totals)
    return sums[used] / totals[used], used // N_BINS, totals[used]


class _Scores(ClassifierMixin, BaseEstimator):
    """A classifier with nothing to learn: its only column is its decision value."""

    classes_ = np.arange(2)

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        return self

    def decision_function(self, X: Array) -> Array:
        return X[:, 0]


def _calibrate(scores: Array, labels: Array, weights: Array) -> tuple[float, float]:
    """The slope and offset of the log odds of label 1."""
    from sklearn.calibration import CalibratedClassifierCV  # slow to import

    rows = np.arange(len(scores))  # they were held out already, so one split takes them all
    calibrated = CalibratedClassifierCV(_Scores(), cv=[(rows, rows)], ensemble=True)
    with config_context(
        assume_finite=True, skip_parameter_validation=True, enable_metadata_routing=False
    ):
        calibrated.fit(scores[:, None], labels, weights)
    # A steep sigmoid saturates, so it cannot be read from its probabilities.
    (sigmoid,) = calibrated.calibrated_classifiers_[0].calibrators
    return -sigmoid.a_, -sigmoid.b_


def log_probabilities(scores: Array, A: Array, B: Array, n_classes: int) -> Array:
    """Of each class, from each pair's decision value."""
    if not np.shape(A) == np.shape(B) == scores.shape[1:]:
        raise ValueError(f"probA_ and probB_ must have shape {scores.shape[1:]}.")
    if n_classes == 2:  # the value is then positive for the second class
        logits = scores * A - B
        return log_expit(np.hstack([logits, -logits]))
    return np.log(couple(np.ascontiguousarray(-(scores * A + B)), n_classes))
