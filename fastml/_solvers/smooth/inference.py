"""What the data say about an unpenalised logistic fit: whether it exists, and how surely."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastml._data.rows import Rows
from fastml._ext.hessians import softmax_hessian
from fastml._ext.margins import Order
from fastml._solvers.objective import LinearFit, Objective
from fastml._solvers.smooth.problem import Problem
from fastml._typing import Array

FAR = 1e30  # so far along a direction, the loss is the sum of the wrong margins
STRAY = 1e-4  # of one margin: what rounding may leave on the wrong side
SINGULAR = 1e-13  # of the largest eigenvalue of the Hessian with a unit diagonal


def is_separable(problem: Problem, theta: Array, drift: Array | None) -> bool:
    """Whether the unpenalised loss falls for ever along `theta`, or against the step `drift`."""
    if problem.least_l2 > 0 or problem.l1:
        return False
    if not problem.is_logistic:
        return False
    row_weight = problem.rows.total_weight / problem.rows.n_rows

    def wrong_margins(direction: Array) -> float:
        return problem.sums(FAR * direction, Order.VALUE)[0] / (FAR * row_weight)

    for direction in (theta,) if drift is None else (theta, -drift):
        wrong = wrong_margins(direction)
        if wrong < STRAY and wrong_margins(-direction) > max(wrong / STRAY, STRAY):
            return True
    return False


def warn_separable() -> None:
    warnings.warn(
        "The classes are separable, wholly or in part, so without a penalty the best weights are "
        "infinite, and the size of those found means nothing. Use a penalty with a finite C.",
        ConvergenceWarning,
        stacklevel=2,
    )


def information(
    rows: Rows, objective: Objective, fit: LinearFit, fit_intercept: bool
) -> tuple[float, Array, Array]:
    """The loss; its Hessian, score by score with each intercept last; the shift of X in that."""
    problem = Problem(rows, objective, len(fit.coef), fit_intercept)
    order = Order.PAIRS if problem.is_softmax else Order.BLOCKS
    loss, _, grams = problem.sums(problem.parameters(fit), order)
    hessian = softmax_hessian(grams, len(fit.coef)) if problem.is_softmax else grams[0]
    shift = np.zeros(rows.n_features) if problem.shift is None else problem.shift.copy()
    return loss, np.tril(hessian[:, : len(hessian)]), shift


def standard_errors(hessian: Array, shift: Array) -> Array:
    """Of shape (n_scores, n_features + 1), the intercept last; NaN for an undetermined term.

    The terms of a softmax are those that sum to zero over the classes.
    """
    width = len(shift) + 1
    k = len(hessian) // width
    unshift = np.eye(width)
    unshift[-1, :-1] = -shift
    terms = np.kron(np.eye(k) - (k > 1) / k, unshift)  # each term as a sum of the parameters

    scale = np.sqrt(hessian.diagonal())
    scale = np.where(scale > 0, scale, 1.0)
    eigenvalues, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
    known = eigenvalues > SINGULAR * eigenvalues[-1]
    terms /= scale
    size = np.abs(terms).max(axis=1)
    loadings = (terms / size[:, None]) @ vectors
    errors = size * np.sqrt(loadings[:, known] ** 2 @ (1 / eigenvalues[known]))
    errors[np.abs(loadings[:, ~known]).sum(axis=1) > np.sqrt(SINGULAR)] = np.nan
    return errors.reshape(k, width)
