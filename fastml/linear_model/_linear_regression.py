"""Ordinary least squares."""

from typing import Self

import numpy as np
from scipy import linalg

from fastml._params import N_JOBS, one_of
from fastml._solvers.blas import factor_threads
from fastml._solvers.least_squares.columns import Columns, Solution
from fastml._solvers.least_squares.factored import standard_errors
from fastml._solvers.least_squares.problem import resolution_of
from fastml._solvers.qr import QRFactor
from fastml._typing import Array
from fastml.linear_model._least_squares import FixedPenaltyRegressor
from fastml.linear_model._summary import CoefficientTable, term_names


class LinearRegression(FixedPenaltyRegressor):
    """Ordinary least squares: minimises the weighted sum of ``(y - X @ w - b)**2``.

    Where columns depend on one another, to within their own rounding errors, the result is the
    solution with the least norm of ``w``. A column's units play no part in that judgement.

    Parameters
    ----------
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    positive : bool, default=False
        Whether to keep the coefficients non-negative.
    solver : {"auto", "gd"}, default="auto"
        "auto" takes the fastest accurate route, and "gd" is batch gradient descent.
    tol : float, default=1e-6
        Scales the accuracy of the iterative routes. It never decides the rank.
    learning_rate : float, default=None
        The step of "gd", on half the objective over the total weight. None takes steps that are
        sure to converge.
    max_iter : int, default=None
        Most steps of an iterative route; 20,000 if None.
    verbose : int, default=0
        Whether to show a progress bar.
    copy_X, n_jobs
        Accepted as in scikit-learn. X is never written to, and threads are automatic.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept, or 0.0 if none is fitted.
    rank_ : int
        The rank of the centred X, after a direct route without `positive`.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        Its singular values, after the same routes.
    solver_ : str
        The route taken: "cholesky", "qr", "nnls", "sparse_cg", "lbfgs" or "gd".
    n_iter_ : ndarray of shape (n_targets,)
        Its number of steps; 1 for a direct route.
    loss_curve_ : list of float
        The objective after each step; empty for a direct route.
    validation_loss_curve_ : list of float
        Half the mean squared error on ``X_val`` after each step, if ``fit`` was given one.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import LinearRegression
    >>> model = LinearRegression().fit([[1], [2], [3], [4], [5]], [10, 20, 28, 42, 50])
    >>> print(f"{model.coef_[0]:.1f} {model.intercept_:.1f}")
    10.2 -0.6
    """

    _rules = FixedPenaltyRegressor._rules | {"solver": one_of("auto", "gd"), "n_jobs": N_JOBS}
    _flattens_one_target = False
    _residual_per_tol = 1e-2

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        solver: str = "auto",
        learning_rate: float | None = None,
        max_iter: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive
        self.solver = solver
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.verbose = verbose

    @property
    def singular_(self) -> Array:
        """The singular values of the centred X, which are computed on first use."""
        if not hasattr(self, "rank_"):
            raise AttributeError("singular_ needs a fit by a direct route, without positive=True.")
        root = self._root
        if self._stream is not None:
            root = QRFactor(*self._stream["factor"]).R[:, : self.n_features_in_]
        return self._cached("singular", lambda: linalg.svdvals(root))

    def summary(self, confidence: float = 0.95) -> CoefficientTable:
        """Tabulate the coefficients with standard errors, t, p and confidence intervals.

        These assume independent noise of one variance. A weight counts as that many rows.

        Parameters
        ----------
        confidence : float, default=0.95
            The coverage of the intervals.

        Returns
        -------
        CoefficientTable
            The intercept and each feature, for one target after another.
        """
        self._check_fitted()
        if self._stream is None or self._residual_norms is None:
            raise ValueError(
                "summary() needs an unconstrained fit that kept a QR factor, which wide or large "
                'sparse data, solver="gd" and hundreds of targets do not. partial_fit keeps one.'
            )
        factor, centred = QRFactor(*self._stream["factor"]), self._stream["centred"]
        columns = Columns.of_factor(factor, self.n_features_in_, centred)
        df = factor.weight - self.rank_ - centred
        if df <= 0:
            raise ValueError(
                f"summary() needs more rows than the model's {self.rank_ + centred} free terms, "
                f"but the rows' weights sum to {factor.weight:g}."
            )
        with factor_threads(len(factor.R)):
            errors = standard_errors(factor, columns, resolution_of(self._stream["dtype"], 0))
        deviations, terms = self._residual_norms / np.sqrt(df), np.atleast_2d(self.coef_)
        if centred:
            terms = np.column_stack([np.ravel(self.intercept_), terms])
        targets = [f"y{t}" for t in range(len(terms))] if len(terms) > 1 else None
        return CoefficientTable(
            type(self).__name__,
            term_names(self, targets),
            terms.astype(np.float64).ravel(),
            np.outer(deviations, errors).ravel(),
            df,
            confidence,
            self._fit_statistics(columns, self._residual_norms, df, targets),
        )

    def _fit_statistics(
        self, columns: Columns, residual_norms: Array, df: float, targets: list[str] | None
    ) -> dict[str, float]:
        statistics = {"Rows": columns.weight, "Rank": self.rank_, "Degrees of freedom": df}
        prefixes = [f"{target}: " for target in targets] if targets else [""]
        totals = columns.norms[self.n_features_in_ :]
        for prefix, residual, total in zip(prefixes, residual_norms, totals):
            unexplained = (residual / total) ** 2 if total else np.nan
            statistics |= {
                prefix + "Residual standard deviation": residual / np.sqrt(df),
                prefix + "R-squared": 1 - unexplained,
                prefix + "Adjusted R-squared": 1 - unexplained * (df + self.rank_) / df,
            }
        return {name: float(value) for name, value in statistics.items()}

    def _alphas(self, n_targets: int) -> Array:
        return np.zeros(n_targets)

    def _keep(self, solution: Solution, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        self._residual_norms, self._root = solution.residual_norms, solution.root
        self.__dict__.pop("rank_", None)
        if solution.rank is not None:
            self.rank_: int = int(solution.rank)
        return super()._keep(solution, shape, dtype)
