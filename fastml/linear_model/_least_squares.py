"""Fitting, for the estimators that minimise a sum of squares."""

import math
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from fastml._base import fitting
from fastml._data.rows import Rows
from fastml._iterative import IterativeEstimator
from fastml._params import BOOLEAN, NON_NEGATIVE, NONE, POSITIVE, VERBOSE, integer
from fastml._solvers.descent import gradient_descent
from fastml._solvers.least_squares.columns import Solution, about_centre
from fastml._solvers.least_squares.problem import (
    DEFAULT_MAX_ITER,
    LeastSquares,
    solve_stream,
)
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from fastml._solvers.qr import QRFactor, qr_factor
from fastml._typing import Array, Data
from fastml.linear_model._regressor import SquaredLossRegressor, target_shape


class SumOfSquaresRegressor(MultiOutputMixin, SquaredLossRegressor):
    """Minimises the weighted sum of squared errors, plus each target's alpha times |coef|²."""

    def _alphas(self, n_targets: int) -> Array:
        raise NotImplementedError

    def _objective(self) -> Objective:
        return sum_of_squares(self._alphas(len(np.atleast_2d(self.coef_))))

    def _attributes(self, solution: Solution, shape: tuple[int, ...], dtype: Any) -> dict[str, Any]:
        return self._weights(solution.coef.T, solution.intercept, shape, dtype)


class FixedPenaltyRegressor(SumOfSquaresRegressor, IterativeEstimator):
    """What `LinearRegression` and `Ridge` share."""

    _rules = {
        "fit_intercept": BOOLEAN,
        "copy_X": BOOLEAN,
        "tol": NON_NEGATIVE,
        "positive": BOOLEAN,
        "max_iter": NONE | integer(1),
        "learning_rate": NONE | POSITIVE,
        "verbose": VERBOSE,
    }
    _residual_per_tol: ClassVar[float]  # turns `tol` into an iterative route's relative residual
    _stream: dict[str, Any] | None  # the QR factor of all rows so far, and what it was made for
    solver: str
    tol: float
    positive: bool
    max_iter: int | None
    learning_rate: float | None

    @fitting
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        X_val: Data = None,
        y_val: Data = None,
    ) -> Self:
        """Fit the coefficients.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets. Each is fitted on its own.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.
        X_val, y_val : array-like, default=None
            Held-out rows and targets, for the ``validation_loss_curve_`` of ``solver="gd"``.

        Returns
        -------
        self
            The fitted estimator.
        """
        rows = self._regression_rows(X, y, sample_weight, multi_output=True)
        validation, shape = self._validation_rows(X_val, y_val), target_shape(rows)
        if self.solver != "gd" and validation is not None:
            raise ValueError('X_val and y_val are for solver="gd", whose steps they follow.')
        if self.solver == "gd" and self.positive:
            raise ValueError('solver="gd" cannot keep the coefficients positive.')
        alphas, max_iter = self._alphas(math.prod(shape)), self.max_iter or DEFAULT_MAX_ITER
        self.__dict__.pop("validation_loss_curve_", None)

        def solve(progress: Progress) -> Solution:
            self.loss_curve_ = progress.losses
            if self.solver == "gd":
                return self._descend(rows, validation, alphas, max_iter, progress)
            tol = self.tol * self._residual_per_tol
            problem = LeastSquares(rows, len(alphas), self.fit_intercept, resumable=True)
            return problem.solve(alphas, self.positive, tol, max_iter, progress)

        def snapshot(reported: Solution | LinearFit) -> dict[str, Any]:
            return self._attributes(_as_solution(reported), shape, rows.dtype)

        return self._keep(self._iterate(solve, snapshot, X, y), shape, rows.dtype)

    @fitting
    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Add a batch, which gives the model of a fit on all rows so far, whatever the solver.

        It can follow a ``fit`` that kept a QR factor, as an unpenalised one on tall data does.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            More training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.

        Returns
        -------
        self
            The fitted estimator.
        """
        resume = self.__sklearn_is_fitted__()
        rows = self._regression_rows(X, y, sample_weight, multi_output=True, reset=not resume)
        shape, dtype = target_shape(rows), rows.dtype
        factor = about_centre(qr_factor(rows), self.fit_intercept)
        if resume:
            earlier, earlier_dtype = self._earlier_rows(len(factor.shift))
            factor, dtype = earlier + factor, min(dtype, earlier_dtype)  # the coarser type
        alphas = self._alphas(math.prod(shape))
        solution = solve_stream(factor, self.fit_intercept, alphas, self.positive, dtype)
        self.loss_curve_ = []
        self.__dict__.pop("validation_loss_curve_", None)
        return self._keep(solution, shape, dtype)

    def _earlier_rows(self, n_columns: int) -> tuple[QRFactor, np.dtype]:
        if self._stream is None:
            raise ValueError(
                "partial_fit cannot follow this fit, which kept no summary of its rows. "
                "Pass the first batch to partial_fit too."
            )
        if self._stream["centred"] != self.fit_intercept:
            raise ValueError("fit_intercept has changed since the earlier batches.")
        factor = QRFactor(*self._stream["factor"])
        if len(factor.shift) != n_columns:
            raise ValueError("y has a different number of targets than in the earlier batches.")
        return factor, np.dtype(self._stream["dtype"])

    def _descend(
        self, rows: Rows, validation: Rows | None, alphas: Array, max_iter: int, progress: Progress
    ) -> Solution:
        fit = gradient_descent(
            rows,
            sum_of_squares(alphas),
            len(alphas),
            fit_intercept=self.fit_intercept,
            learning_rate=self.learning_rate,
            tol=self.tol,
            max_iter=max_iter,
            progress=progress,
            validation=validation,
        )
        if validation is not None:
            self.validation_loss_curve_ = fit.validation_losses
        return _as_solution(fit)

    def _keep(self, solution: Solution, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        self.__dict__.update(self._attributes(solution, shape, dtype))
        self.n_iter_ = np.full(len(solution.intercept), solution.n_iter)
        self.solver_ = solution.method
        self._stream = solution.factor and {
            "factor": tuple(solution.factor),
            "centred": bool(self.fit_intercept),
            "dtype": dtype.name,
        }
        return self


def sum_of_squares(alphas: Array) -> Objective:
    strength = float(alphas[0]) if (alphas == alphas[0]).all() else alphas[:, None]
    return Objective(Loss("squared_error"), Penalty(l2=2 * strength), scale=2)


def _as_solution(fit: Solution | LinearFit) -> Solution:
    if isinstance(fit, Solution):
        return fit
    return Solution(fit.coef.T, fit.intercept, "gd", fit.n_iter)
