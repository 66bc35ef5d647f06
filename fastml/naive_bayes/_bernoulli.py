"""Naive Bayes for features that are present or absent."""

from typing import Any

import numpy as np
from sklearn.utils import Tags

from fastml._bayes import Link
from fastml._generative import SamplingMixin
from fastml._memory import require_memory
from fastml._params import NON_NEGATIVE, NONE
from fastml._typing import Array, Data
from fastml.naive_bayes._discrete import DiscreteNB, finite_logs, linear_scores, log_shares

ROUNDING = 1e-9  # by which a sum of weights may differ with the order of adding


class BernoulliNB(SamplingMixin, DiscreteNB):
    """Naive Bayes in which each class tosses a coin of its own for each feature.

    Unlike in `MultinomialNB`, a feature's absence is evidence too.

    Parameters
    ----------
    alpha : float or array-like of shape (n_features,), default=1.0
        Added to the counts of both presence and absence. 1 is Laplace smoothing.
    force_alpha : bool, default=True
        If False, an `alpha` below 1e-10 is raised to that, with a warning.
    binarize : float or None, default=0.0
        A feature is present where it exceeds this. None takes X as it is, between 0 and 1.
    fit_prior : bool, default=True
        Whether the priors are the classes' shares of the data, rather than equal.
    class_prior : array-like of shape (n_classes,), default=None
        Priors to use whatever the data.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    class_count_ : ndarray of shape (n_classes,)
        The total weight of each class.
    class_log_prior_ : ndarray of shape (n_classes,)
        log P(class).
    feature_count_ : ndarray of shape (n_classes, n_features)
        The weight of the rows of each class in which each feature is present.
    feature_log_prob_ : ndarray of shape (n_classes, n_features)
        log P(feature is present | class).
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import BernoulliNB
    >>> model = BernoulliNB().fit([[1, 0], [1, 1], [0, 1], [0, 1]], [1, 1, 0, 0])
    >>> model.predict([[1, 0], [0, 1]]).tolist()
    [1, 0]
    """

    _rules = DiscreteNB._rules | {"binarize": NONE | NON_NEGATIVE}

    def __init__(
        self,
        *,
        alpha: Any = 1.0,
        force_alpha: bool = True,
        binarize: float | None = 0.0,
        fit_prior: bool = True,
        class_prior: Data = None,
    ) -> None:
        super().__init__(
            alpha=alpha, force_alpha=force_alpha, fit_prior=fit_prior, class_prior=class_prior
        )
        self.binarize = binarize

    def _threshold(self, dtype: np.dtype) -> float | None:
        if self.binarize is None:
            return None
        # Rounded like X, so that 0.1 in float32 does not exceed a threshold of 0.1.
        return float(dtype.type(min(float(self.binarize), float(np.finfo(dtype).max))))

    def _smooth(self, alpha: Array) -> Array:
        totals = self.class_count_[:, None]
        if self.binarize is None and (self.feature_count_ > totals * (1 + ROUNDING)).any():
            raise ValueError("With binarize=None, X must lie between 0 and 1.")
        return log_shares(self.feature_count_ + alpha, totals + 2 * alpha)

    def _scores(self, X: Data, link: Link) -> Array:
        X = self._features(X)
        log_odds, bias = self._cached("weights", self._linear_form)
        return linear_scores(X, log_odds, bias, link, self._threshold(X.dtype))

    def _linear_form(self) -> tuple[Array, Array]:
        """What each present feature adds to the score, and the score of a row that has none."""
        with np.errstate(divide="ignore", invalid="ignore"):
            absent = finite_logs(np.log(-np.expm1(self.feature_log_prob_)))
        log_odds = finite_logs(self.feature_log_prob_) - absent
        return log_odds, self.class_log_prior_ + absent.sum(axis=1)

    def _class_shares(self) -> Array:
        return np.exp(self.class_log_prior_)

    def _draw(self, codes: Array, rng: np.random.Generator) -> Array:
        shape = len(codes), self.n_features_in_
        require_memory(16 * shape[0] * shape[1], f"A sample of shape {shape}", "Draw fewer rows.")
        rows = rng.random(shape)
        np.less(rows, np.exp(self.feature_log_prob_)[codes], out=rows)
        if self.binarize is not None and self.binarize >= 1:  # 1 would count as absent
            rows *= 2 * self.binarize
        return rows

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = False
        return tags
