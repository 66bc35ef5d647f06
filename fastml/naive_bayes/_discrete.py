"""Fitting for the naive Bayes classifiers that count."""

import warnings
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from fastml._base import fitting
from fastml._bayes import BayesClassifier, Link
from fastml._data.rows import Block, Rows
from fastml._data.targets import as_floats
from fastml._ext.counts import count_features
from fastml._ext.products import project
from fastml._params import ARRAY_LIKE, BOOLEAN, NON_NEGATIVE, NONE
from fastml._typing import Array, Data, Matrix

MIN_ALPHA = 1e-10  # under force_alpha=False
# Stands in for log(0), which only alpha=0 produces, so that a count of zero cancels it. It is
# far below any real log probability, yet adding it and taking it away leaves eight decimals.
LOG_ZERO = -1e8


class DiscreteNB(BayesClassifier):
    """Probabilities are smoothed counts, so batches simply add up."""

    _rules = {
        "alpha": NON_NEGATIVE | ARRAY_LIKE,
        "force_alpha": BOOLEAN,
        "fit_prior": BOOLEAN,
        "class_prior": NONE | ARRAY_LIKE,
    }
    feature_log_prob_: Any

    def __init__(
        self,
        *,
        alpha: Any = 1.0,
        force_alpha: bool = True,
        fit_prior: bool = True,
        class_prior: Data = None,
    ) -> None:
        self.alpha = alpha
        self.force_alpha = force_alpha
        self.fit_prior = fit_prior
        self.class_prior = class_prior

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Count the features in each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Their classes.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._learn(self._labelled_rows(X, y, sample_weight), resume=False)

    @fitting
    def partial_fit(
        self, X: Data, y: Data, classes: Data = None, sample_weight: Data = None
    ) -> Self:
        """Add a batch to the counts, which gives the model of a fit on all rows so far.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            More training rows.
        y : array-like of shape (n_samples,)
            Their classes.
        classes : array-like of shape (n_classes,), default=None
            Every class that any batch may hold. The first call needs it.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.

        Returns
        -------
        self
            The fitted estimator.
        """
        resume = self.__sklearn_is_fitted__()
        return self._learn(self._streamed_labelled_rows(X, y, classes, sample_weight), resume)

    def _learn(self, rows: Rows, resume: bool) -> Self:
        totals = rows.class_totals(len(self.classes_))
        self.class_count_: Array = totals + self.class_count_ if resume else totals
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            self.class_log_prior_ = np.log(self._priors())
            self._count(rows, resume)
            self.feature_log_prob_ = self._smooth(self._checked_alpha())
        return self

    def _count(self, rows: Rows, resume: bool) -> None:
        """Set the counts, adding the earlier ones if `resume`."""
        counts = rows.reduce(_feature_counts, len(self.classes_), self._threshold(rows.dtype))
        if resume:
            counts += self.feature_count_
        if not np.isfinite(counts.sum()):
            raise ValueError("The counts are too large to add up in float64. Rescale X.")
        self.feature_count_: Array = counts

    def _threshold(self, dtype: np.dtype) -> float | None:
        """Above what a value of this type counts as 1, and otherwise as 0; None to count it all."""
        return None

    @abstractmethod
    def _smooth(self, alpha: Array) -> Any:
        """``feature_log_prob_``, from the counts."""

    def _priors(self) -> Array:
        n_classes = len(self.classes_)
        if self.class_prior is None:
            shares = self.class_count_ if self.fit_prior else np.ones(n_classes)
            return shares / shares.sum()
        priors = as_floats(self.class_prior, "class_prior")
        if priors.shape != (n_classes,):
            raise ValueError("Number of priors must match number of classes.")
        if priors.min() < 0 or not priors.any():
            raise ValueError("class_prior must be non-negative, and positive for some class.")
        return priors

    def _checked_alpha(self) -> Array:
        alpha = as_floats(self.alpha, "alpha")
        if alpha.shape not in ((), (self.n_features_in_,)) or alpha.min() < 0:
            raise ValueError(
                f"alpha must be a non-negative number, or {self.n_features_in_} of them: one for "
                "each feature."
            )
        if not self.force_alpha and alpha.min() < MIN_ALPHA:
            warnings.warn(
                f"alpha was raised to {MIN_ALPHA}. Pass force_alpha=True to keep it.", stacklevel=2
            )
            return np.maximum(alpha, MIN_ALPHA)
        return alpha

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.classifier_tags.poor_score = True  # on continuous data, which the checks use
        return tags


def log_shares(smoothed: Array, totals: Array | None = None) -> Array:
    """The log of each count's share of its total, by default its row's sum. Overwrites them."""
    smoothed /= smoothed.sum(axis=1, keepdims=True) if totals is None else totals
    return np.log(smoothed, out=smoothed)


def finite_logs(logs: Array) -> Array:
    """The same weights, with `LOG_ZERO` for what is impossible, stored feature by feature."""
    weights = np.asfortranarray(logs, np.float64)
    if np.isfinite(weights).all():
        return weights
    return np.nan_to_num(weights, nan=LOG_ZERO, neginf=LOG_ZERO, posinf=-LOG_ZERO)


def linear_scores(
    X: Matrix, weights: Array, bias: Array | None, link: Link, threshold: float | None = None
) -> Array:
    """`project`, except that one row of weights is a lone class, and not one class of two."""
    if len(weights) > 1 or link == "identity":
        return project(X, weights, bias, None, link, False, threshold)
    n_rows = len(project(X, weights))
    if link == "argmax":
        return np.zeros(n_rows, np.intp)
    return np.full((n_rows, 1), float(link == "softmax"))


def _feature_counts(block: Block, n_classes: int, threshold: float | None) -> Array:
    return count_features(block.X, block.y, block.weight, n_classes, threshold)
