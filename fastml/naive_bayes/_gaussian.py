"""Naive Bayes for continuous columns."""

from typing import Any, Self

import numpy as np

from fastml._base import fitting
from fastml._bayes import BayesClassifier, Link
from fastml._data.rows import Block, Rows
from fastml._ext.column_moments import extremes
from fastml._ext.gaussians import evaluate
from fastml._generative import SamplingMixin, class_priors
from fastml._params import ARRAY_LIKE, NON_NEGATIVE, NONE, one_of
from fastml._solvers.gaussians import draw, weighted_gaussians
from fastml._solvers.moments import Moments, moments
from fastml._typing import Array, Data

AUTO_SMOOTHING = 1e-9
ROUNDING = 1e-20  # of the pooled variance: a class with no more is constant
LOPSIDED = 0.3  # a flag's standard deviation over its range, when one row in ten has it set
SAMPLE_ROWS = 16  # enough to rule out that a continuous column has only two values


class GaussianNB(BayesClassifier, SamplingMixin):
    """Naive Bayes with a normal distribution for each class and column.

    Parameters
    ----------
    priors : array-like of shape (n_classes,), default=None
        Class probabilities. By default, each class's share of the weight.
    var_smoothing : "auto" or float, default="auto"
        What is added to every variance. "auto" adds 1e-9 of that column's own variance, so the
        columns' units do not matter. It also puts the variance pooled over the classes in place of
        one that says little: a constant class's, and those of a two-valued column, such as a flag,
        that is rare in some class. A number adds that fraction of the largest column's variance.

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
        """Find each class's means and variances.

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
        return self._learn(self._labelled_rows(X, y, sample_weight), resume=False)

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
        resume = self.__sklearn_is_fitted__()
        return self._learn(self._streamed_labelled_rows(X, y, classes, sample_weight), resume)

    def _learn(self, rows: Rows, resume: bool) -> Self:
        summary = moments(rows, "diagonal", n_classes=len(self.classes_))
        bounds = rows.reduce(_flag_bounds, merge=_widest)
        if resume:
            summary, bounds = Moments(**self._moments) + summary, _widest(self._bounds, bounds)
        total, counts = summary.total(), summary.weight
        total.require_no_underflow()
        variances = total.scatter / total.weight
        within = summary.scatter / np.where(counts > 0, counts, 1)[:, None]
        if isinstance(self.var_smoothing, str):
            # A variance near zero would make a rare 0/1 column outweigh all other evidence.
            pooled = summary.scatter.sum(axis=0) / total.weight
            flags = _rare_flags(total, within[counts > 0], bounds)
            within = np.where(flags | (within <= ROUNDING * pooled), pooled, within)
            self.epsilon_ = AUTO_SMOOTHING * np.where(variances > 0, variances, 1)
        else:
            self.epsilon_ = self.var_smoothing * variances.max()
        self.class_count_ = counts.copy()
        self.class_prior_ = class_priors(self.priors, counts, renormalise=False)
        self.theta_ = summary.mean.copy()
        self.var_ = within + self.epsilon_
        self._constant_columns = np.flatnonzero(variances == 0)
        self._moments: dict[str, Any] = summary.to_arrays()
        self._bounds: Array = bounds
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


def _flag_bounds(block: Block) -> Array:
    """Each column's least and greatest value; NaN where the first rows show three values."""
    picks = slice(SAMPLE_ROWS) if block.weight is None else block.weight.nonzero()[0][:SAMPLE_ROWS]
    ordered = np.sort(block.X[picks], axis=0)
    varied = ((ordered[:1] < ordered) & (ordered < ordered[-1:])).any(axis=0)
    if varied.all():
        return np.full((2, block.X.shape[1]), np.nan)
    return np.where(varied, np.nan, np.array(extremes(block.X, block.weight), np.float64))


def _widest(left: Array, right: Array) -> Array:
    return np.array([np.minimum(left[0], right[0]), np.maximum(left[1], right[1])])


def _rare_flags(total: Moments, within: Array, bounds: Array) -> Array:
    """Which columns take only two values, one of which is rare in some class."""
    below, above = np.abs(total.mean_from(bounds))
    # A variance reaches this product only if every value lies at one of the bounds.
    two_valued = total.scatter / total.weight >= (1 - 1e-10) * below * above
    return two_valued & (np.sqrt(within.min(axis=0)) < LOPSIDED * (below + above))
