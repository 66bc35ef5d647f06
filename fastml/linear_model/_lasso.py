"""The lasso and the elastic net at a given penalty."""

from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import MultiOutputMixin

from fastml._base import fitting
from fastml._data.rows import Rows
from fastml._data.targets import as_floats
from fastml._iterative import IterativeEstimator
from fastml._solvers.lasso.problem import (
    Problem,
    Solution,
    from_moments,
    one_target,
    pose,
    prefers_gram,
)
from fastml._solvers.moments import Moments, moments
from fastml._solvers.objective import Loss, Objective, Penalty
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._typing import Array, Data, Seed
from fastml.linear_model._lasso_path import (
    RULES,
    alpha_grid,
    checked_factors,
    enet_path,
    lasso_path,
    make_penalty,
)
from fastml.linear_model._regressor import SquaredLossRegressor, target_shape


class BaseElasticNet(SquaredLossRegressor, IterativeEstimator):
    """What the four estimators share, whether the penalty is given or chosen."""

    max_iter: int
    tol: float
    positive: bool
    penalty_factor: Data

    def _strength(self) -> tuple[float, float]:
        """alpha and l1_ratio."""
        raise NotImplementedError

    def _factors(self) -> Array:
        return checked_factors(self.penalty_factor, self.n_features_in_)

    def _objective(self) -> Objective:
        alpha, l1_ratio = self._strength()
        penalty = Penalty.mixed(alpha * self._factors(), l1_ratio)
        return Objective(Loss("squared_error"), penalty, mean=True)

    def _solve(self, problem: Problem, start: Array, progress: Progress) -> Solution:
        alpha, l1_ratio = self._strength()
        penalty = make_penalty(l1_ratio, self._factors(), self.positive)
        solution = problem.solve(penalty, alpha, start, self.tol, self.max_iter, progress)
        if not solution.converged:
            warn_unconverged("Coordinate descent", self.max_iter)
        self.loss_curve_ = progress.losses
        return solution

    def _fit_each(
        self,
        problems: list[Problem],
        starts: Array,
        shape: tuple[int, ...],
        dtype: Any,
        X: Data,
        y: Data,
    ) -> Self:
        """Solve for one target after another, where the rows of y have this shape."""

        def solve(progress: Progress) -> list[Solution]:
            return [self._solve(*pair, progress) for pair in zip(problems, starts)]

        def attributes(*solutions: Solution) -> dict[str, Any]:
            coefs, intercepts, gaps, n_iters, _ = zip(*solutions)
            fitted = self._weights(np.array(coefs), np.array(intercepts), shape, dtype)
            if len(solutions) == 1:
                return fitted | {"dual_gap_": gaps[0], "n_iter_": n_iters[0]}
            return fitted | {"dual_gap_": np.array(gaps), "n_iter_": list(n_iters)}

        snapshot = attributes if len(problems) == 1 else None
        self.__dict__.update(attributes(*self._iterate(solve, snapshot, X, y)))
        return self

    def _path_on(self, X: Data, y: Data) -> tuple[Array, Array, float]:
        """Alphas, coefficients as (n_features, n_alphas), and this model's own alpha."""
        self._check_fitted()
        alpha, l1_ratio = self._strength()
        penalty = make_penalty(l1_ratio, self._factors(), self.positive)
        problem = pose(self._regression_rows(X, y, reset=False), self.fit_intercept, for_path=True)
        alphas = alpha_grid(problem, penalty, 100, 1e-3)
        start = np.zeros(self.n_features_in_)
        return alphas, problem.path(penalty, alphas, start, self.tol, self.max_iter).coefs.T, alpha

    @property
    def sparse_coef_(self) -> Any:
        """``coef_`` as a sparse matrix."""
        return sp.csr_matrix(self.coef_)


class ElasticNet(MultiOutputMixin, BaseElasticNet):
    """Least squares with a mix of L1 and L2 penalties.

    Minimises the weighted mean of ``(y - X @ w - b)**2 / 2``, plus
    ``alpha * sum(penalty_factor * (l1_ratio * abs(w) + (1 - l1_ratio) * w**2 / 2))``.

    Parameters
    ----------
    alpha : float, default=1.0
        Strength of the penalty.
    l1_ratio : float, default=0.5
        Share of the L1 norm in the penalty.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    max_iter : int, default=1000
        Most rounds of the solver.
    tol : float, default=1e-4
        The objective is certified to within ``tol / 100`` of its minimum, relatively.
    warm_start : bool, default=False
        Whether to start from the last fit's coefficients.
    positive : bool, default=False
        Whether to keep the coefficients non-negative.
    penalty_factor : array-like of shape (n_features,), default=None
        Multiplies each coefficient's penalty. Zero leaves it unpenalised.
    verbose : int, default=0
        Whether to show a progress bar.
    precompute, copy_X, random_state, selection
        Accepted as in scikit-learn. None of them changes the answer.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients; ``sparse_coef_`` holds them as a sparse matrix.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    dual_gap_ : float or ndarray of shape (n_targets,)
        The most by which the objective can exceed its minimum.
    n_iter_ : int or list of int
        Rounds taken.
    loss_curve_ : list of float
        The objective after each round, for one target after another.

    Examples
    --------
    >>> from fastml import ElasticNet
    >>> ElasticNet(alpha=0.1).fit([[0, 1], [1, 0], [2, 1]], [0, 1, 2]).coef_.round(2).tolist()
    [0.86, 0.0]
    """

    _rules = {name: rule for name, rule in RULES.items() if name not in ("alphas", "eps")}
    path = staticmethod(enet_path)

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Data = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Seed = None,
        selection: str = "cyclic",
        penalty_factor: Data = None,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.penalty_factor = penalty_factor
        self.verbose = verbose

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None, check_input: bool = True) -> Self:
        """Fit the coefficients.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets. Each is fitted on its own.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.
        check_input : bool, default=True
            Accepted as in scikit-learn. The input is always checked.

        Returns
        -------
        self
            The fitted estimator.
        """
        rows = self._regression_rows(X, y, sample_weight, multi_output=True)
        shape = target_shape(rows)
        problems = _pose_each_target(rows, shape, self.fit_intercept)
        starts = np.zeros((len(problems), rows.n_features))
        if self.warm_start and np.size(getattr(self, "coef_", ())) == starts.size:
            starts = as_floats(self.coef_, "coef_").reshape(starts.shape)
        return self._fit_each(problems, starts, shape, rows.dtype, X, y)

    def _strength(self) -> tuple[float, float]:
        return self.alpha, self.l1_ratio


class Lasso(ElasticNet):
    """Least squares with an L1 penalty, which sets some coefficients to exactly zero.

    Minimises the weighted mean of ``(y - X @ w - b)**2 / 2``, plus
    ``alpha * sum(penalty_factor * abs(w))``.

    Parameters
    ----------
    alpha : float, default=1.0
        Strength of the penalty.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    max_iter : int, default=1000
        Most rounds of the solver.
    tol : float, default=1e-4
        The objective is certified to within ``tol / 100`` of its minimum, relatively.
    warm_start : bool, default=False
        Whether to start from the last fit's coefficients.
    positive : bool, default=False
        Whether to keep the coefficients non-negative.
    penalty_factor : array-like of shape (n_features,), default=None
        Multiplies each coefficient's penalty. Zero leaves it unpenalised.
    verbose : int, default=0
        Whether to show a progress bar.
    precompute, copy_X, random_state, selection
        Accepted as in scikit-learn. None of them changes the answer.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients; ``sparse_coef_`` holds them as a sparse matrix.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    dual_gap_ : float or ndarray of shape (n_targets,)
        The most by which the objective can exceed its minimum.
    n_iter_ : int or list of int
        Rounds taken.
    loss_curve_ : list of float
        The objective after each round, for one target after another.

    Examples
    --------
    >>> from fastml import Lasso
    >>> Lasso(alpha=0.1).fit([[0, 1], [1, 0], [2, 1]], [0, 1, 2]).coef_.round(2).tolist()
    [0.85, 0.0]
    """

    _rules = {name: rule for name, rule in ElasticNet._rules.items() if name != "l1_ratio"}
    path = staticmethod(lasso_path)  # type: ignore[assignment]
    l1_ratio = 1.0

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Data = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Seed = None,
        selection: str = "cyclic",
        penalty_factor: Data = None,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.penalty_factor = penalty_factor
        self.verbose = verbose


def _pose_each_target(rows: Rows, shape: tuple[int, ...], fit_intercept: bool) -> list[Problem]:
    if not shape:
        return [pose(rows, fit_intercept)]
    if not prefers_gram(rows, n_targets=shape[0]):
        return [pose(rows.derive(one_target, t), fit_intercept) for t in range(shape[0])]
    summary, d = moments(rows, targets=True), rows.n_features
    return [from_moments(_part(summary, np.r_[:d, d + t]), fit_intercept) for t in range(shape[0])]


def _part(summary: Moments, columns: Array) -> Moments:
    scatter = summary.scatter[np.ix_(columns, columns)]
    return Moments(
        summary.weight, summary.mean[columns], summary.remainder[columns], scatter, "full"
    )
