"""Gaussian classes with a covariance each."""

from typing import Any

import numpy as np
from scipy.linalg import eigvalsh

from fastml._base import rowwise
from fastml._bayes import BayesClassifier, Link
from fastml._data.rows import Rows
from fastml._ext.gaussians import evaluate
from fastml._params import one_of, real
from fastml._solvers.blas import serial_blas
from fastml._solvers.gaussians import (
    LOG_ROOT_TWO_PI,
    Gaussians,
    cholesky_whitener,
    draw,
    inflation,
    principal_axes,
    weighted_gaussians,
)
from fastml._solvers.moments import Moments
from fastml._solvers.shrinkage import shrink
from fastml._typing import Array, Data
from fastml.discriminant_analysis._base import DOUBLE_TOLERANCE, DiscriminantAnalysis


class QuadraticDiscriminantAnalysis(BayesClassifier, DiscriminantAnalysis):
    """Gaussian discriminant analysis with a covariance for each class.

    A singular covariance raises ``numpy.linalg.LinAlgError``: in `fit`, or after `partial_fit`
    when the model is used, since later rows may mend it.

    Parameters
    ----------
    solver : {"svd", "eigen"}, default="svd"
        Both take the same route and support everything.
    shrinkage : "auto" or float in [0, 1], default=None
        A number blends each covariance with its mean variance times the identity. "auto" shrinks
        each class's correlations by the Ledoit-Wolf estimate, whatever the columns' units.
    priors : array-like of shape (n_classes,), default=None
        Class probabilities. By default, each class's share of the weight.
    reg_param : float in [0, 1], default=0.0
        Blends each covariance, after any shrinkage, with the identity.
    store_covariance : bool, default=False
        Whether to set ``covariance_``.
    tol : "auto" or float, default="auto"
        A covariance with an eigenvalue of at most this counts as singular. "auto" refuses only
        columns that are collinear to rounding error, whatever their units.
    covariance_estimator : estimator, default=None
        Fitted to each class's rows; its ``covariance_`` replaces the sample covariance.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    priors_ : ndarray of shape (n_classes,)
        Class probabilities.
    means_ : ndarray of shape (n_classes, n_features)
        Class means.
    covariance_ : list of ndarray of shape (n_features, n_features)
        Each class's covariance, where asked for.
    n_features_in_ : int
        Number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if X had any.

    Examples
    --------
    >>> from fastml import QuadraticDiscriminantAnalysis
    >>> X, y = [[-1], [1], [-10], [10]], ["narrow", "narrow", "wide", "wide"]
    >>> QuadraticDiscriminantAnalysis().fit(X, y).predict([[-8], [0], [8]]).tolist()
    ['wide', 'narrow', 'wide']
    """

    _rules = DiscriminantAnalysis._rules | {
        "solver": one_of("svd", "eigen"),
        "reg_param": real(0, 1),
    }

    def __init__(
        self,
        *,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: Data = None,
        reg_param: float = 0.0,
        store_covariance: bool = False,
        tol: float | str = "auto",
        covariance_estimator: Any = None,
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.reg_param = reg_param
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator

    @rowwise
    def decision_function(self, X: Data) -> Array:
        """Score each row for each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to score.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            log P(row, class), without the Gaussians' common factor of 2π. With two classes, the
            log odds of ``classes_[1]``.
        """
        X, gaussians = self._features(X), self._gaussians()
        offsets = gaussians.offsets + X.shape[1] * LOG_ROOT_TWO_PI
        scores = evaluate(X, gaussians._replace(offsets=offsets))
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @property
    def scalings_(self) -> list[Array]:
        """Each class's variances along its principal axes, descending. Found on first use."""
        return [variances for variances, _ in self._principal_axes()]

    @property
    def rotations_(self) -> list[Array]:
        """Each class's principal axes, as columns. Found on first use."""
        return [axes for _, axes in self._principal_axes()]

    def _fit(self, rows: Rows) -> None:
        super()._fit(rows)
        self._whiteners()

    def _estimate(self, summary: Moments, rows: Rows) -> None:
        self._keep_classes(summary, rows)
        self._covariances = self._class_covariances(summary, rows)
        if self.reg_param:
            shrink(self._covariances, self.reg_param, 1.0)
            self._rounding = DOUBLE_TOLERANCE  # the added variance is exact, whatever X's type
        if self.store_covariance:
            self.covariance_ = list(self._covariances.copy())
        self._covariances[summary.weight == 0] = np.eye(rows.n_features)

    def _whiteners(self) -> Array:
        return self._cached("whiteners", self._factorise)

    def _factorise(self) -> Array:
        whiteners = np.empty((len(self.classes_), self.n_features_in_, self.n_features_in_))
        if self._covariances.shape != whiteners.shape:
            raise ValueError(f"The model's covariances should have shape {whiteners.shape}.")
        with serial_blas:
            for code, covariance in enumerate(self._covariances):
                whitener = cholesky_whitener(covariance)
                if whitener is None or self._is_singular(covariance, whitener):
                    raise np.linalg.LinAlgError(
                        f"The covariance matrix of class {self.classes_[code]} is not full rank: "
                        "it has constant or collinear columns, or too few rows. Set shrinkage, "
                        "or a reg_param that is not negligible beside the columns' variances."
                    )
                whiteners[code] = whitener
        return whiteners

    def _is_singular(self, covariance: Array, whitener: Array) -> bool:
        if inflation(covariance, whitener) * self._rounding**2 >= 1:
            return True
        return not isinstance(self.tol, str) and eigvalsh(covariance)[0] <= self.tol

    def _principal_axes(self) -> list[tuple[Array, Array]]:
        self._check_fitted()
        with serial_blas:
            return self._cached("axes", lambda: [principal_axes(W) for W in self._whiteners()])

    def _gaussians(self) -> Gaussians:
        return weighted_gaussians("full", self._class_shares(), self.means_, self._whiteners())

    def _scores(self, X: Data, link: Link) -> Array:
        X = self._features(X)
        return evaluate(X, self._gaussians(), link)

    def _draw(self, codes: Array, rng: np.random.Generator) -> Array:
        self._whiteners()  # names a singular class
        return draw(self.means_, np.linalg.cholesky(self._covariances, upper=True), codes, rng)
