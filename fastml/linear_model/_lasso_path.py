"""Regularisation paths of the lasso and the elastic net."""

from typing import Any

import numpy as np

from fastml._data.ingest import regression_rows
from fastml._data.targets import as_floats
from fastml._ext.coordinate import Penalty
from fastml._params import (
    ARRAY_LIKE,
    BOOLEAN,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    RANDOM_STATE,
    VERBOSE,
    integer,
    one_of,
    real,
)
from fastml._solvers.lasso.problem import Problem, one_target, pose
from fastml._solvers.progress import warn_unconverged
from fastml._typing import Array, Data, Seed
from fastml.linear_model._regressor import target_shape

SMALLEST_ALPHA = 1e-15  # stands in for a grid where no alpha gives a nonzero coefficient

RULES = {
    "alpha": NON_NEGATIVE,
    "alphas": integer(1) | ARRAY_LIKE,
    "copy_X": BOOLEAN,
    "eps": POSITIVE,
    "fit_intercept": BOOLEAN,
    "l1_ratio": real(0, 1),
    "max_iter": integer(1),
    "penalty_factor": NONE | ARRAY_LIKE,
    "positive": BOOLEAN,
    "precompute": BOOLEAN | one_of("auto") | ARRAY_LIKE,
    "random_state": RANDOM_STATE,
    "selection": one_of("cyclic", "random"),
    "tol": NON_NEGATIVE,
    "verbose": VERBOSE,
    "warm_start": BOOLEAN,
}


def checked_factors(penalty_factor: Data, n_features: int) -> Array:
    if penalty_factor is None:
        return np.ones(n_features)
    factors = as_floats(penalty_factor, "penalty_factor")
    if factors.shape != (n_features,) or factors.min() < 0:
        raise ValueError(f"penalty_factor must hold {n_features} non-negative numbers.")
    return factors


def make_penalty(l1_ratio: float, factors: Array, positive: bool) -> Penalty:
    return Penalty(l1_ratio * factors, (1 - l1_ratio) * factors, positive)


def alpha_grid(problem: Problem, penalty: Penalty, alphas: Data, eps: float) -> Array:
    """The given alphas in falling order, or that many from the largest useful one down."""
    if np.ndim(alphas):
        grid = as_floats(alphas, "alphas")
        if grid.ndim != 1 or not grid.size or grid.min() < 0:
            raise ValueError("alphas must be a non-empty list of non-negative numbers.")
        return np.sort(grid)[::-1]
    if penalty.l2.any() and not penalty.l1.any():
        raise ValueError(
            "No alpha zeroes the coefficients where l1_ratio=0. Pass alphas as a list."
        )
    largest = problem.largest_alpha(penalty)
    return (
        largest * eps ** np.linspace(0, 1, alphas) if largest else np.full(alphas, SMALLEST_ALPHA)
    )


def enet_path(
    X: Data,
    y: Data,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    alphas: Data = 100,
    precompute: Data = "auto",
    Xy: Data = None,
    copy_X: bool = True,
    coef_init: Data = None,
    verbose: int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    check_input: bool = True,
    tol: float = 1e-4,
    max_iter: int = 1000,
    random_state: Seed = None,
    selection: str = "cyclic",
    sample_weight: Data = None,
    penalty_factor: Data = None,
) -> tuple[Any, ...]:
    """Solve the elastic net, without an intercept, for a falling sequence of alphas.

    The objective is that of :class:`ElasticNet`. Centre X and y first to allow for an intercept.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Training rows.
    y : array-like of shape (n_samples,)
        Targets.
    l1_ratio : float, default=0.5
        Share of the L1 norm in the penalty.
    eps : float, default=1e-3
        Smallest alpha over largest, where `alphas` is a count.
    alphas : int or array-like, default=100
        How many alphas to space geometrically, or the alphas themselves.
    precompute, Xy, copy_X, verbose, check_input, random_state, selection
        Accepted as in scikit-learn. None of them changes the answer.
    coef_init : array-like of shape (n_features,), default=None
        Where to start.
    return_n_iter : bool, default=False
        Whether to return the number of rounds for each alpha too.
    positive : bool, default=False
        Whether to keep the coefficients non-negative.
    tol : float, default=1e-4
        Each objective is certified to within ``tol / 100`` of its minimum, relatively.
    max_iter : int, default=1000
        Most rounds for each alpha.
    sample_weight : array-like of shape (n_samples,), default=None
        Each row's weight.
    penalty_factor : array-like of shape (n_features,), default=None
        Multiplies each coefficient's penalty. Zero leaves it unpenalised.

    Returns
    -------
    alphas : ndarray of shape (n_alphas,)
        In falling order.
    coefs : ndarray of shape (n_features, n_alphas)
        The coefficients at each, after a first axis of length 1 if y is a column.
    dual_gaps : ndarray of shape (n_alphas,)
        The most by which each objective can exceed its minimum.
    n_iters : list of int
        Only with `return_n_iter`.

    Examples
    --------
    >>> from fastml import enet_path
    >>> alphas, coefs, _ = enet_path([[1, 0], [0, 1], [-1, -1]], [3, 0, -3], alphas=4)
    >>> coefs[0].round(1).tolist()
    [0.0, 2.0, 2.9, 3.0]
    """
    alphas = 100 if alphas is None else alphas
    for name, value in locals().copy().items():
        if name in RULES:
            RULES[name].check(name, value, "enet_path")
    rows = regression_rows(None, X, y, sample_weight, multi_output=True)
    shape = target_shape(rows)
    if shape > (1,):
        raise ValueError(
            "y must have one column. A path for several targets is the multi-task model, "
            "which sklearn.linear_model.enet_path provides."
        )
    start = np.zeros(rows.n_features) if coef_init is None else as_floats(coef_init, "coef_init")
    if start.shape not in ((rows.n_features,), (*shape, rows.n_features)):
        raise ValueError(
            f"coef_init has shape {start.shape}, but X has {rows.n_features} features."
        )
    penalty = make_penalty(l1_ratio, checked_factors(penalty_factor, rows.n_features), positive)
    problem = pose(rows.derive(one_target, 0) if shape else rows, False, for_path=True)
    grid = alpha_grid(problem, penalty, alphas, eps)
    path = problem.path(penalty, grid, start.ravel(), tol, max_iter)
    if not path.converged:
        warn_unconverged("Coordinate descent", max_iter)
    coefs = path.coefs.T.astype(rows.dtype, copy=False)
    result = grid, coefs[None] if shape else coefs, path.gaps
    return (*result, path.n_iters) if return_n_iter else result


def lasso_path(X: Data, y: Data, **params: Any) -> tuple[Any, ...]:
    """Solve the lasso, without an intercept, for a falling sequence of alphas.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Training rows.
    y : array-like of shape (n_samples,)
        Targets.
    **params
        Any keyword of :func:`enet_path` but ``l1_ratio``.

    Returns
    -------
    tuple
        The alphas, coefficients and duality gaps, as from :func:`enet_path`.

    Examples
    --------
    >>> from fastml import lasso_path
    >>> alphas, coefs, _ = lasso_path([[1, 0], [0, 1], [-1, -1]], [3, 0, -3], alphas=[2, 1])
    >>> coefs.round(2).tolist()
    [[0.0, 1.5], [0.0, 0.0]]
    """
    return enet_path(X, y, l1_ratio=1.0, **params)
