"""Naive Bayes for continuous columns."""

from typing import Self

import numpy as np

from fastml._base import fitting
from fastml._bayes import BayesClassifier, Link
from fastml._data.rows import Rows
from fastml._ext.gaussians import evaluate
from fastml._generative import SamplingMixin, class_priors
from fastml._params import ARRAY_LIKE, NON_NEGATIVE, NONE, one_of
from fastml._solvers.gaussians import draw, weighted_gaussians
from fastml._solvers.moments import Moments, moments
from fastml._typing import Array, Data

AUTO_SMOOTHING = 1e-9
ROUNDING = 1e-20  # of the pooled variance: a class with no more is constant


class GaussianNB(BayesClassifier, SamplingMixin):
    """Naive Bayes with a normal distribution for each class and column.

    Parameters
    ----------
    priors : array-like of shape (n_classes,), default=None
        Class probabilities. By default, each class's share of the weight.
    var_smoothing : "auto" or float, default="auto"
        What is added to every variance. "auto" adds 1e-9 of that column's own variance, so the
        columns' units do not matter, and gives a class that is constant in a column the variance
        pooled over the classes. A number adds that fraction of the largest column's variance.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    class_count_ : ndarray of shape (n_classes,)
        Weight seen in each class.
    class_prior_ : ndarray of shape (n_classes,)
        Class probabilities.
    theta_ : ndarray of shape (n_classes, n_features)
        Means.
    var_ : ndarray of shape (n_classes, n_features)
        Variances, smoothing included.
    epsilon_ : ndarray of shape (n_features,) or float
        The smoothing: a float if `var_smoothing` is.
    n_features_in_ : int
        Number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if X had any.

    Examples
    --------
    >>> from fastml import GaussianNB
    >>> model = GaussianNB().fit([[1.0], [1.2], [3.0], [3.4]], ["low", "low", "high", "high"])
    >>> model.predict([[1.5], [2.9]]).tolist()
    ['low', 'high']
    """

    _rules = {"priors": NONE | ARRAY_LIKE, "var_smoothing": one_of("auto") | NON_NEGATIVE}
    _accepts_sparse = False

    def __init__(self, *, priors: Data = None, var_smoothing: float | str = "auto") -> None:
        self.priors = priors
        self.var_smoothing = var_smoothing

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Find each class's means and variances, in one pass.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Their classes.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._estimate(self._summarise(self._labelled_rows(X, y, sample_weight)))

    @fitting
    def partial_fit(
        self, X: Data, y: Data, classes: Data = None, sample_weight: Data = None
    ) -> Self:
        """Add rows to the model, with the same result as `fit` on all rows so far.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            More training rows.
        y : array-like of shape (n_samples,)
            Their classes.
        classes : array-like of shape (n_classes,), default=None
            Every label that the stream may hold. The first call needs it.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        self
            The fitted estimator.
        """
        resumed = self.__sklearn_is_fitted__()
        summary = self._summarise(self._streamed_labelled_rows(X, y, classes, sample_weight))
        return self._estimate(Moments(**self._moments) + summary if resumed else summary)

    def _summarise(self, rows: Rows) -> Moments:
        return moments(rows, "diagonal", n_classes=len(self.classes_))

    def _estimate(self, summary: Moments) -> Self:
        total, counts = summary.total(), summary.weight
        total.require_no_underflow()
        variances = total.scatter / total.weight
        within = summary.scatter / np.where(counts > 0, counts, 1)[:, None]
        if isinstance(self.var_smoothing, str):
            # A variance of zero would make a rare 0/1 column outweigh all other evidence.
            pooled = summary.scatter.sum(axis=0) / total.weight
            within = np.where(within > ROUNDING * pooled, within, pooled)
            self.epsilon_ = AUTO_SMOOTHING * np.where(variances > 0, variances, 1)
        else:
            self.epsilon_ = self.var_smoothing * variances.max()
        self.class_count_ = counts.copy()
        self.class_prior_ = class_priors(self.priors, counts, renormalise=False)
        self.theta_ = summary.mean.copy()
        self.var_ = within + self.epsilon_
        self._constant_columns = np.flatnonzero(variances == 0)
        self._moments = summary.to_arrays()
        return self

    def _scores(self, X: Data, link: Link) -> Array:
        X = self._features(X)
        deviations = np.sqrt(self.var_)
        if not deviations.all():
            raise ValueError('A column is constant within a class. Use var_smoothing="auto".')
        gaussians = weighted_gaussians("diag", self._class_shares(), self.theta_, 1 / deviations)
        if link != "identity" and len(self._constant_columns):
            # They add the same to every class, and can add enough to round away the rest.
            gaussians.whiteners[:, self._constant_columns] = 0
        return evaluate(X, gaussians, link)

    def _class_shares(self) -> Array:
        return self.class_prior_ * (self.class_count_ > 0)

    def _draw(self, codes: Array, rng: np.random.Generator) -> Array:
        return draw(self.theta_, np.sqrt(self.var_), codes, rng)
