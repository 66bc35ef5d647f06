"""Fewer rows than columns: under an L2 penalty the optimum lies in the span of the rows.

Coordinates in an orthonormal basis of that span keep every score and every weight vector's length.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.linalg import qr
from scipy.linalg.lapack import dpstrf, dtrtrs

from fastml._ext.column_moments import extremes
from fastml._ext.gram import row_gram
from fastml._ext.products import back_project, project
from fastml._typing import Array, Matrix

ROUNDING = 16 * np.finfo(np.float64).eps
MARGIN = 0.01  # of the tolerance may be lost to rounding here

Restore = Callable[[Array, Array], tuple[Array, Array]]


def rotate(X: Matrix, fit_intercept: bool, tol: float) -> tuple[Array, Restore]:
    """The rows' coordinates, and a function that turns a fit on them into a fit on X."""
    X = X.toarray() if sp.issparse(X) else X
    # An intercept lets the first row be the origin. That leaves the others independent.
    first = int(fit_intercept)
    origin = X[0].astype(np.float64) if fit_intercept else np.zeros(X.shape[1])
    spanning, expand = _by_gram(X[first:], origin, tol) or _by_qr(X[first:] - origin)

    def restore(coef: Array, intercept: Array) -> tuple[Array, Array]:
        wide = expand(coef)
        return wide, intercept - wide @ origin

    return np.vstack([np.zeros((first, spanning.shape[1])), spanning]), restore


def _by_gram(X: Array, origin: Array, tol: float) -> tuple[Array, Callable[[Array], Array]] | None:
    """Several times faster, but it squares the condition number. None if `tol` forbids that."""
    gram = row_gram(X, origin)
    factor, order, rank, _ = dpstrf(gram, gram.max() * ROUNDING / (MARGIN * tol), lower=True)
    if rank == 0:
        return None
    factor, order = np.tril(factor[:, :rank]), order - 1
    pivots, lower = order[:rank], np.asfortranarray(factor[:rank])

    def expand(coef: Array) -> Array:
        shares = np.zeros((len(X), len(coef)))
        shares[pivots] = dtrtrs(lower, coef.T, lower=True, trans=True)[0]
        return back_project(X, shares, origin)

    def expand_and_refine(coef: Array) -> Array:
        """Rows that lie on their corners pay C for any error in their scores."""
        wide = expand(coef)
        errors = lower @ coef.T - project(X, wide, None, origin)[pivots]
        return wide + expand(dtrtrs(lower, errors, lower=True)[0].T)

    if rank < len(X):  # the other rows may repeat these, or differ in columns too small to show
        missed = np.abs(X[order[rank:]] - origin - expand(factor[rank:]))
        if (missed > MARGIN * tol * np.abs(np.subtract(extremes(X), origin)).max(axis=0)).any():
            return None
    return factor[np.argsort(order)], expand_and_refine


def _by_qr(X: Array) -> tuple[Array, Callable[[Array], Array]]:
    order = np.argsort(-np.abs(X).max(axis=0))  # large columns first, so small ones survive
    Q, R = qr(X[:, order].T, mode="economic", overwrite_a=True, check_finite=False)
    return R.T, lambda coef: (coef @ Q.T)[:, np.argsort(order)]
