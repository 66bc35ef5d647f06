"""Tests of each column's association with the target, for selectors such as ``SelectKBest``."""

import warnings
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc, fdtrc

from fastml._data.ingest import labelled_rows, regression_rows
from fastml._data.rows import Block
from fastml._ext.counts import count_features
from fastml._ext.products import back_project
from fastml._params import BOOLEAN
from fastml._solvers.moments import moments
from fastml._typing import Array, Data


def f_classif(X: Data, y: Data, *, sample_weight: Data = None) -> tuple[Array, Array]:
    """One-way analysis of variance: does each column's mean differ between the classes?

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
        Class labels.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts as k copies of the row, in the degrees of freedom too.

    Returns
    -------
    f_statistic, p_values : ndarray of shape (n_features,)
        NaN for a constant column, with a warning.

    Examples
    --------
    >>> from fastml import f_classif
    >>> f_classif([[1, 1], [3, 3], [5, 1], [7, 3]], [0, 0, 1, 1])[0]
    array([8., 0.])
    """
    rows, classes = labelled_rows(None, X, y, sample_weight)
    k = _count_classes(classes, "f_classif")
    freedom = _degrees_of_freedom(rows.total_weight, k)
    found = moments(rows, "diagonal", n_classes=k)
    means, within = found.between(), found.scatter.sum(axis=0)
    between = means.squares
    replace(means, scatter=between + within).require_no_underflow()
    constant = np.flatnonzero((between == 0) & (within == 0))
    if len(constant):
        warnings.warn(f"Features {constant} are constant.", UserWarning, stacklevel=2)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        statistic = between / within * (freedom / (k - 1))
    return statistic, fdtrc(k - 1, freedom, statistic)


def f_regression(
    X: Data, y: Data, *, center: bool = True, force_finite: bool = True, sample_weight: Data = None
) -> tuple[Array, Array]:
    """The F-test of a straight-line fit of y to each column alone.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    center : bool, default=True
        Give each line an intercept.
    force_finite : bool, default=True
        Report a perfect fit as the largest float, not infinity; and a constant column or target
        as a statistic of 0 with a p-value of 1, not NaN.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts as k copies of the row, in the degrees of freedom too.

    Returns
    -------
    f_statistic, p_values : ndarray of shape (n_features,)

    Examples
    --------
    >>> from fastml import f_regression
    >>> f_regression([[1, 7], [2, 7], [3, 7], [4, 7]], [1, 3, 2, 4])[0].round(2)
    array([3.56, 0.  ])
    """
    BOOLEAN.check("center", center, "f_regression")
    BOOLEAN.check("force_finite", force_finite, "f_regression")
    rows = regression_rows(None, X, y, sample_weight)
    freedom = _degrees_of_freedom(rows.total_weight, 2 if center else 1)
    found = moments(rows, "diagonal", targets=True)
    found.require_no_underflow()
    if center:
        products, squares = rows.reduce(_target_products, found.mean), found.scatter
        products -= found.weight * found.remainder[:-1] * found.remainder[-1]
    else:
        products, squares = rows.reduce(_target_products, 0 * found.mean), found.about_origin()
    norms = np.sqrt(squares)
    with np.errstate(divide="ignore", invalid="ignore"):
        explained = np.minimum((products / norms[:-1] / norms[-1]) ** 2, 1)
        explained[(norms[:-1] == 0) | (norms[-1] == 0)] = np.nan
        statistic = explained / (1 - explained) * freedom
    p_values = fdtrc(1, freedom, statistic)
    if force_finite:
        return np.nan_to_num(statistic), np.nan_to_num(p_values, nan=1)
    return statistic, p_values


def chi2(X: Data, y: Data, *, sample_weight: Data = None) -> tuple[Array, Array]:
    """Pearson's test of whether each column's counts are spread over the classes as the rows are.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        Counts or frequencies: nothing negative.
    y : array-like of shape (n_samples,)
        Class labels.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts as k copies of the row.

    Returns
    -------
    chi2, p_values : ndarray of shape (n_features,)
        NaN for a column of zeros.

    Examples
    --------
    >>> from fastml import chi2
    >>> chi2([[4, 1], [4, 1], [0, 1], [0, 1]], [0, 0, 1, 1])[0]
    array([8., 0.])
    """
    rows, classes = labelled_rows(None, X, y, sample_weight)
    k = _count_classes(classes, "chi2")
    observed = rows.reduce(_class_counts, k)
    shares, totals = rows.class_totals(k) / rows.total_weight, observed.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        observed /= totals  # as shares, whose squares cannot overflow
    observed -= shares[:, None]
    statistic = totals * np.einsum("kd,kd,k->d", observed, observed, 1 / shares)
    return statistic, chdtrc(k - 1, statistic)


def _count_classes(classes: Array, test: str) -> int:
    if len(classes) < 2:
        raise ValueError(f"{test} needs samples of at least 2 classes, but y has only one class.")
    return len(classes)


def _degrees_of_freedom(weight: float, n_parameters: int) -> float:
    if weight <= n_parameters:
        raise ValueError(
            f"The F-test needs more than {n_parameters} samples, but got {weight:g} sample(s). "
            "Weights count as repeats of a row, so scale them to sum to the number of rows."
        )
    return weight - n_parameters


def _target_products(block: Block, shift: Array) -> Array:
    deviations = block.y - shift[-1]
    if block.weight is not None:
        deviations *= block.weight
    return back_project(block.X, deviations[:, None], shift[:-1])[0]


def _class_counts(block: Block, n_classes: int) -> Array:
    return count_features(block.X, block.y, block.weight, n_classes)
