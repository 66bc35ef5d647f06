"""Least squares in rational arithmetic and by SVD, and data that takes each route."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np


def rational_ridge(X, y, alpha=0.0, weight=None):
    """The exact coefficients and intercept for the given values, by Gaussian elimination."""
    A = np.vectorize(Fraction)(np.c_[X, np.ones(len(X)), y])
    weight = np.vectorize(Fraction)(np.ones(len(X)) if weight is None else weight)
    system = (A[:, :-1].T * weight) @ A
    for j in range(X.shape[1]):
        system[j, j] += Fraction(alpha)
    for j in range(len(system)):
        pivot_row = system[j] / system[j, j]
        system -= np.outer(system[:, j], pivot_row)
        system[j] = pivot_row
    solution = system[:, -1].astype(float)
    return solution[:-1], solution[-1]


def precise_left_out_errors(X, y, alpha, weight, fit_intercept):
    """From the inverse of X X' + alpha / weight, in 100 digits. An intercept is a huge column."""
    X, y, weight = (np.vectorize(Decimal)(part) for part in (X, y, weight))
    with localcontext(prec=100):
        products = X @ X.T + np.diag(Decimal(alpha) / weight) + 10**50 * fit_intercept
        system = np.hstack([products, np.eye(len(X), dtype=object)])
        for j in range(len(X)):
            pivot_row = system[j] / system[j, j]
            system -= np.outer(system[:, j], pivot_row)
            system[j] = pivot_row
        inverse = system[:, len(X) :]
        return (inverse @ y / inverse.diagonal()).astype(float)


def svd_ridge(X, y, alpha=0.0, weight=None, fit_intercept=True):
    """The minimum-norm or ridge solution, for columns in like units."""
    X, weight = np.asarray(X, float), np.ones(len(X)) if weight is None else weight
    x_mean, y_mean = (np.average(a, axis=0, weights=weight) * fit_intercept for a in (X, y))
    U, s, Vt = np.linalg.svd((X - x_mean) * np.sqrt(weight)[:, None], full_matrices=False)
    factors = np.divide(s, s**2 + alpha, out=np.zeros_like(s), where=s > 1e-10 * s[0])
    coef = (((y - y_mean).T * np.sqrt(weight)) @ U * factors) @ Vt
    return coef, y_mean - coef @ x_mean


def noisy_plane(rng, n, d, n_targets=None, density=1.0):
    X = rng.normal(1, 1, (n, d)) * (rng.random((n, d)) < density)
    shape = () if n_targets is None else (n_targets,)
    return X, X @ rng.normal(size=(d, *shape)) + rng.normal(3, 1, (n, *shape))
