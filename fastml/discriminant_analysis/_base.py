"""Fitting a Gaussian to each class, at once or from a stream."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.metaestimators import available_if

from fastml._base import fitting
from fastml._data.features import FLOAT32
from fastml._data.rows import Rows
from fastml._data.targets import as_floats
from fastml._generative import SamplingMixin, class_priors
from fastml._memory import require_memory
from fastml._params import ARRAY_LIKE, BOOLEAN, NON_NEGATIVE, NONE, Rule, one_of, real
from fastml._solvers.moments import Moments, Scatter, moments
from fastml._solvers.shrinkage import shrink, shrink_by_ledoit_wolf
from fastml._typing import Array, Data

# A direction with a smaller standard deviation, in standard units, is taken for rounding error.
DOUBLE_TOLERANCE, SINGLE_TOLERANCE = 1e-6, 1e-5
WORKING_COPIES = 4  # of the covariances, that a fit holds at once


def _can_stream(model: "DiscriminantAnalysis") -> bool:
    if isinstance(model.shrinkage, str) or model.covariance_estimator is not None:
        raise AttributeError(
            'partial_fit keeps only means and covariances, but shrinkage="auto" and '
            "covariance_estimator need the rows themselves. Give shrinkage as a number."
        )
    return True


class DiscriminantAnalysis(SamplingMixin):
    _rules = {
        "shrinkage": NONE | one_of("auto") | real(0, 1),
        "priors": NONE | ARRAY_LIKE,
        "store_covariance": BOOLEAN,
        "tol": one_of("auto") | NON_NEGATIVE,
        "covariance_estimator": NONE | Rule(lambda value: hasattr(value, "fit"), "an estimator"),
    }
    _accepts_sparse = False

    shrinkage: float | str | None
    priors: Data
    covariance_estimator: Any

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Estimate the classes' priors, means and covariance.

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
        rows = self._labelled_rows(X, y, sample_weight)
        self._require_two_classes()
        if self.covariance_estimator is not None and self.shrinkage:
            raise ValueError("Only one of covariance_estimator and shrinkage can be set.")
        self._fit(rows)
        return self

    @available_if(_can_stream)
    @fitting
    def partial_fit(
        self, X: Data, y: Data, classes: Data = None, sample_weight: Data = None
    ) -> Self:
        """Add rows to the model, with the same result as `fit` on all rows so far.

        A class that has not been seen yet has probability 0. The method exists unless
        `shrinkage` is "auto" or there is a `covariance_estimator`.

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
        earlier = self._summary() if self.__sklearn_is_fitted__() else None
        rows = self._streamed_labelled_rows(X, y, classes, sample_weight)
        self._require_two_classes()
        summary = self._summarise(rows, self._scatter() if earlier is None else earlier.kind)
        self._estimate(summary if earlier is None else earlier + summary, rows)
        return self

    def _fit(self, rows: Rows) -> None:
        self._estimate(self._summarise(rows, self._scatter()), rows)

    def _scatter(self) -> Scatter:
        return "full"

    @abstractmethod
    def _estimate(self, summary: Moments, rows: Rows) -> None:
        """Set the fitted attributes. In a stream, `rows` is only the last batch."""

    def _summarise(self, rows: Rows, scatter: Scatter) -> Moments:
        n_classes = len(self.classes_)
        if scatter != "diagonal":
            n_values = (n_classes if scatter == "full" else 1) * rows.n_features**2
            advice = "Reduce the number of columns first."
            require_memory(8 * WORKING_COPIES * n_values, "Discriminant analysis", advice)
        return moments(rows, scatter, n_classes=n_classes)

    def _summary(self) -> Moments:
        return Moments(**self._moments)

    def _keep_classes(self, summary: Moments, rows: Rows) -> None:
        by_column = replace(summary, scatter=np.atleast_2d(summary.squares), kind="diagonal")
        by_column.total().require_no_underflow()
        self.priors_ = class_priors(self.priors, summary.weight, renormalise=True)
        self.means_ = summary.mean.copy()
        self._moments: dict[str, Any] = summary.to_arrays()
        self._rounding = SINGLE_TOLERANCE if rows.dtype == FLOAT32 else DOUBLE_TOLERANCE
        self.__dict__.pop("covariance_", None)

    def _class_covariances(self, summary: Moments, rows: Rows) -> Array:
        """Of shape (k, d, d), with shrinkage."""
        if self.covariance_estimator is not None:
            return self._delegated_covariances(rows)
        covariances = summary.scatter / np.where(summary.weight, summary.weight, 1)[:, None, None]
        if isinstance(self.shrinkage, str):
            shrink_by_ledoit_wolf(covariances, summary, rows)
        elif self.shrinkage:
            shrink(covariances, self.shrinkage)
        return covariances

    def _delegated_covariances(self, rows: Rows) -> Array:
        if rows.is_weighted:
            raise ValueError("A covariance_estimator cannot use sample_weight. Use shrinkage.")
        block = rows.local("A covariance_estimator", "Use shrinkage")
        estimator = clone(self.covariance_estimator, safe=False)
        covariances = np.empty((len(self.classes_), rows.n_features, rows.n_features))
        for code in range(len(covariances)):
            estimator.fit(block.X[block.y == code])
            if not hasattr(estimator, "covariance_"):
                name = type(estimator).__name__
                raise ValueError(f"{name} does not have a covariance_ attribute.")
            covariances[code] = as_floats(estimator.covariance_, "covariance_")
        return covariances

    def _class_shares(self) -> Array:
        """The priors of the classes seen so far; their weights if none of them has a prior."""
        counts = self._moments["weight"]
        if counts.all():
            return self.priors_
        shares = self.priors_ * (counts > 0)
        return shares / shares.sum() if shares.any() else counts / counts.sum()
