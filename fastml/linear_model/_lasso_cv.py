"""The lasso and the elastic net, with the penalty chosen by cross-validation."""

from typing import Any, Self

import numpy as np
from sklearn.model_selection import check_cv

from fastml._base import fitting
from fastml._data.targets import as_floats
from fastml._params import ARRAY_LIKE, CV, N_JOBS
from fastml._solvers.lasso.folds import pose_folds
from fastml._solvers.progress import warn_unconverged
from fastml._typing import Array, Data, Seed
from fastml.linear_model._lasso import BaseElasticNet
from fastml.linear_model._lasso_path import RULES, alpha_grid, enet_path, lasso_path, make_penalty

_CV_RULES = {name: rule for name, rule in RULES.items() if name not in ("alpha", "warm_start")}


class ElasticNetCV(BaseElasticNet):
    """:class:`ElasticNet` with `alpha` and `l1_ratio` chosen by cross-validation.

    Parameters
    ----------
    l1_ratio : float or list of float, default=0.5
        Shares of the L1 norm in the penalty to choose from.
    eps : float, default=1e-3
        Smallest alpha over largest, where `alphas` is a count.
    alphas : int or array-like, default=100
        How many alphas to space geometrically, or the alphas themselves.
    cv : int, splitter or iterable, default=None
        The folds; five consecutive ones by default.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    max_iter : int, default=1000
        Most rounds of the solver.
    tol : float, default=1e-4
        The objective is certified to within ``tol / 100`` of its minimum, relatively.
    positive : bool, default=False
        Whether to keep the coefficients non-negative.
    penalty_factor : array-like of shape (n_features,), default=None
        Multiplies each coefficient's penalty. Zero leaves it unpenalised.
    verbose : int, default=0
        Whether to show a progress bar.
    precompute, copy_X, random_state, selection, n_jobs
        Accepted as in scikit-learn. None of them changes the answer.

    Attributes
    ----------
    alpha_ : float
        The alpha with the lowest mean squared error over the folds.
    l1_ratio_ : float
        The share chosen with it.
    alphas_ : ndarray of shape (n_alphas,)
        The alphas tried, with a row for each of several ratios if they were generated.
    mse_path_ : ndarray of shape (n_alphas, n_folds)
        Each fold's error at each alpha, with a first axis for several ratios.
    coef_, intercept_, dual_gap_, n_iter_, loss_curve_
        Of the fit on all rows, as in :class:`ElasticNet`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastml import ElasticNetCV
    >>> ElasticNetCV(l1_ratio=[0.1, 1.0]).fit(*load_diabetes(return_X_y=True)).l1_ratio_
    1.0
    """

    _rules = _CV_RULES | {"l1_ratio": RULES["l1_ratio"] | ARRAY_LIKE, "cv": CV, "n_jobs": N_JOBS}
    path = staticmethod(enet_path)

    def __init__(
        self,
        *,
        l1_ratio: Data = 0.5,
        eps: float = 1e-3,
        alphas: Data = 100,
        cv: Any = None,
        n_jobs: int | None = None,
        fit_intercept: bool = True,
        precompute: Data = "auto",
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        positive: bool = False,
        random_state: Seed = None,
        selection: str = "cyclic",
        penalty_factor: Data = None,
        verbose: int = 0,
    ) -> None:
        self.l1_ratio = l1_ratio
        self.eps = eps
        self.alphas = alphas
        self.cv = cv
        self.n_jobs = n_jobs
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.penalty_factor = penalty_factor
        self.verbose = verbose

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Choose the penalty on the folds, then fit on all rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight, in fitting and in scoring.
        groups : array-like of shape (n_samples,), default=None
            Passed to the splitter.

        Returns
        -------
        self
            The fitted estimator.
        """
        rows = self._regression_rows(X, y, sample_weight)
        block = rows.local(type(self).__name__, "Fit Lasso or ElasticNet at a few alphas")
        row_numbers = np.arange(rows.n_rows)  # a splitter may give masks or negative indices
        splits = [
            (row_numbers[train], row_numbers[test])
            for train, test in check_cv(self.cv).split(block.X, block.y, groups)
        ]
        if not splits:
            raise ValueError("cv gave no folds.")
        ratios = self._ratios()
        penalties = [make_penalty(ratio, self._factors(), self.positive) for ratio in ratios]
        whole, folds = pose_folds(block, splits, self.fit_intercept)
        grids = np.array([alpha_grid(whole, p, self.alphas, self.eps) for p in penalties])
        start = np.zeros(rows.n_features)

        errors, converged = np.empty((*grids.shape, len(splits))), True
        for fold, (problem, test_errors) in enumerate(folds):
            for i, (penalty, grid) in enumerate(zip(penalties, grids)):
                path = problem.path(penalty, grid, start, self.tol, self.max_iter)
                errors[i, :, fold] = test_errors(path)
                converged &= path.converged
        if not converged:
            warn_unconverged("Coordinate descent on a fold", self.max_iter)

        best = np.unravel_index(errors.mean(axis=2).argmin(), grids.shape)
        self.alpha_, self.l1_ratio_ = float(grids[best]), float(ratios[best[0]])
        self.alphas_ = grids if len(ratios) > 1 and not np.ndim(self.alphas) else grids[0]
        self.mse_path_ = np.squeeze(errors)
        return self._fit_each([whole], start[None], (), rows.dtype, X, y)

    def _ratios(self) -> Array:
        ratios = as_floats(self.l1_ratio, "l1_ratio").ravel()
        if not ratios.size or ratios.min() < 0 or ratios.max() > 1:
            raise ValueError(f"l1_ratio must hold numbers from 0 to 1. Got {self.l1_ratio!r}.")
        return ratios

    def _strength(self) -> tuple[float, float]:
        return self.alpha_, self.l1_ratio_


class LassoCV(ElasticNetCV):
    """:class:`Lasso` with `alpha` chosen by cross-validation.

    Parameters
    ----------
    eps : float, default=1e-3
        Smallest alpha over largest, where `alphas` is a count.
    alphas : int or array-like, default=100
        How many alphas to space geometrically, or the alphas themselves.
    cv : int, splitter or iterable, default=None
        The folds; five consecutive ones by default.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    max_iter : int, default=1000
        Most rounds of the solver.
    tol : float, default=1e-4
        The objective is certified to within ``tol / 100`` of its minimum, relatively.
    positive : bool, default=False
        Whether to keep the coefficients non-negative.
    penalty_factor : array-like of shape (n_features,), default=None
        Multiplies each coefficient's penalty. Zero leaves it unpenalised.
    verbose : int, default=0
        Whether to show a progress bar.
    precompute, copy_X, random_state, selection, n_jobs
        Accepted as in scikit-learn. None of them changes the answer.

    Attributes
    ----------
    alpha_ : float
        The alpha with the lowest mean squared error over the folds.
    alphas_ : ndarray of shape (n_alphas,)
        The alphas tried.
    mse_path_ : ndarray of shape (n_alphas, n_folds)
        Each fold's error at each alpha.
    coef_, intercept_, dual_gap_, n_iter_, loss_curve_
        Of the fit on all rows, as in :class:`ElasticNet`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastml import LassoCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> round(LassoCV().fit(X, y).score(X, y), 2)
    0.52
    """

    _rules = {name: rule for name, rule in ElasticNetCV._rules.items() if name != "l1_ratio"}
    path = staticmethod(lasso_path)  # type: ignore[assignment]
    l1_ratio = 1.0

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Data = 100,
        cv: Any = None,
        n_jobs: int | None = None,
        fit_intercept: bool = True,
        precompute: Data = "auto",
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        positive: bool = False,
        random_state: Seed = None,
        selection: str = "cyclic",
        penalty_factor: Data = None,
        verbose: int = 0,
    ) -> None:
        self.eps = eps
        self.alphas = alphas
        self.cv = cv
        self.n_jobs = n_jobs
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.penalty_factor = penalty_factor
        self.verbose = verbose
