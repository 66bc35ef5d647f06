"""Gaussian classes with a covariance each."""

from typing import Any

import numpy as np
from scipy.linalg import solve_triangular, svdvals

from fastml._base import rowwise
from fastml._bayes import BayesClassifier, Link
from fastml._data.rows import Rows
from fastml._ext.gaussians import evaluate
from fastml._ext.householder import triangle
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
from fastml._solvers.qr import class_factor
from fastml._solvers.shrinkage import shrink
from fastml._typing import Array, Data
from fastml.discriminant_analysis._base import DOUBLE_TOLERANCE, DiscriminantAnalysis

FACTOR_TOLERANCE = 1e-13  # as DOUBLE_TOLERANCE, but for a QR factor
BLURRED = 1e9  # an `inflation` at which a covariance's rounding shows in the seventh digit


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
    _refactored: list[Array | None]  # the whiteners of any classes that were read again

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
        whiteners = self._factorise()
        if self.reg_param and not self.shrinkage and self.covariance_estimator is None:
            # Beside collinear columns in large units, a covariance's rounding drowns reg_param.
            self._refactored = [
                self._whitener_from_rows(rows, code) if inflated > BLURRED else None
                for code, (_, inflated) in enumerate(whiteners)
            ]
        self._cached("whiteners", lambda: self._checked(whiteners))

    def _estimate(self, summary: Moments, rows: Rows) -> None:
        self._keep_classes(summary, rows)
        self._covariances = self._class_covariances(summary, rows)
        self._refactored = [None] * len(self.classes_)
        if self.reg_param:
            shrink(self._covariances, self.reg_param, 1.0)
            self._rounding = DOUBLE_TOLERANCE  # the added variance is exact, whatever X's type
        if self.store_covariance:
            self.covariance_ = list(self._covariances.copy())
        self._covariances[summary.weight == 0] = np.eye(rows.n_features)

    def _whiteners(self) -> Array:
        return self._cached("whiteners", lambda: self._checked(self._factorise()))

    def _factorise(self) -> list[tuple[Array | None, float]]:
        """Each covariance's whitener, if it has one, and its inflation."""
        shape = len(self.classes_), self.n_features_in_, self.n_features_in_
        if self._covariances.shape != shape:
            raise ValueError(f"The model's covariances should have shape {shape}.")
        with serial_blas:
            whiteners = [cholesky_whitener(covariance) for covariance in self._covariances]
        return [
            (whitener, np.inf if whitener is None else inflation(covariance, whitener))
            for covariance, whitener in zip(self._covariances, whiteners)
        ]

    def _whitener_from_rows(self, rows: Rows, code: int) -> Array:
        factor, identity = class_factor(rows, code), np.eye(rows.n_features)
        spread = factor.R * np.sqrt((1 - self.reg_param) / factor.weight)
        upper = triangle(np.vstack([spread, np.sqrt(self.reg_param) * identity]))
        with serial_blas:
            return solve_triangular(upper * np.sign(upper.diagonal())[:, None], identity).T

    def _checked(self, found: list[tuple[Array | None, float]]) -> Array:
        """The whiteners, with those from the rows put in. Raises for a singular class."""
        whiteners = np.empty_like(self._covariances)
        for code, (whitener, inflated) in enumerate(found):
            rounding = self._rounding
            if (refactored := self._refactored[code]) is not None:
                whitener, rounding = refactored, FACTOR_TOLERANCE
                inflated = inflation(self._covariances[code], refactored)
            if whitener is None or inflated * rounding**2 >= 1 or self._is_under_tol(whitener):
                raise np.linalg.LinAlgError(
                    f"The covariance matrix of class {self.classes_[code]} is not full rank: "
                    "it has constant or collinear columns, or too few rows. Set shrinkage, "
                    "or a reg_param that is not negligible beside the columns' variances."
                )
            whiteners[code] = whitener
        return whiteners

    def _is_under_tol(self, whitener: Array) -> bool:
        if isinstance(self.tol, str):
            return False
        with serial_blas:
            return bool(svdvals(whitener)[0] * np.sqrt(self.tol) >= 1)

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
        with serial_blas:
            roots = np.linalg.inv(self._whiteners()).transpose(0, 2, 1)
        return draw(self.means_, roots, codes, rng)
