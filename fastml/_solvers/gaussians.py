"""Sets of weighted Gaussians, in the form that the density kernel reads."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgejsv, dpotrf, dtrtri

from fastml._ext.maximisation import log_offsets
from fastml._solvers.blas import serial_blas
from fastml._typing import Array

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
SMALLEST_VARIANCE = np.finfo(np.float64).tiny  # its inverse is still finite


class Gaussians(NamedTuple):
    """log p_c(x) = offsets[c] - ‖W_c (x - means[c])‖² / 2, where W_cᵀ W_c is the precision."""

    # The whiteners W: (k,) if "spherical", (k, d) if "diag", and lower triangular (d, d) if
    # "tied" or (k, d, d) if "full".
    form: str
    means: Array
    whiteners: Array
    offsets: Array


def weighted_gaussians(form: str, weights: Array, means: Array, whiteners: Array) -> Gaussians:
    """Gaussians whose densities integrate to `weights`."""
    weights = np.ascontiguousarray(weights, np.float64)
    whiteners = np.ascontiguousarray(whiteners, np.float64)
    means = np.asarray(means)
    if means.ndim != 2 or weights.shape != means.shape[:1]:
        raise ValueError(f"Means of shape {means.shape} do not match weights {weights.shape}.")
    n_lines = whiteners.shape[-1] if form in ("full", "tied") else 1
    each = whiteners.reshape(1 if form == "tied" else len(whiteners), n_lines, -1)
    if (offsets := log_offsets(weights, each, means.shape[1])) is None:
        raise ValueError(f"The model's covariances, of shape {whiteners.shape}, are not positive.")
    return Gaussians(form, means, whiteners, offsets)


def cholesky_whitener(covariance: Array) -> Array | None:
    """The inverse of the lower Cholesky factor, or None if there is none.

    Neither step depends on the columns' units. Call it under `serial_blas`.
    """
    upper, failed = dpotrf(covariance.T)
    return None if failed else dtrtri(upper, overwrite_c=True)[0].T


def inflation(covariance: Array, whitener: Array) -> float:
    """The trace of the inverse correlation matrix: 1 to d times its largest eigenvalue."""
    with np.errstate(over="ignore"):
        return float(np.square(whitener * np.sqrt(covariance.diagonal())).sum())


def principal_axes(whitener: Array) -> tuple[Array, Array]:
    """The covariance's eigenvalues, descending, and its eigenvectors as columns.

    Jacobi's method keeps the small ones accurate where the columns' units differ widely.
    """
    values, _, vectors, scaling, *_ = dgejsv(whitener, joba=0, jobu=3, jobv=0, jobr=0)
    return (scaling[1] / scaling[0] / values[::-1]) ** 2, vectors[:, ::-1]


def leading_signs(vectors: Array) -> Array:
    """The sign of each row's first large entry. The largest would tie in symmetric data."""
    sizes = abs(vectors)
    first = (sizes > 0.7 * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    return np.sign(vectors[np.arange(len(vectors)), first])


def draw(means: Array, roots: Array, codes: Array, rng: np.random.Generator) -> Array:
    """A row from the Gaussian of each code, whose covariance is roots[c].T @ roots[c].

    `roots` holds a matrix for each Gaussian, or its standard deviations if it is diagonal.
    """
    X = np.asarray(means, np.float64)[codes]
    if roots.ndim == 2:
        X += rng.standard_normal(X.shape) * roots[codes]
        return X
    order = np.argsort(codes, kind="stable")
    ends = np.bincount(codes, minlength=len(means)).cumsum()
    with serial_blas:
        for root, picks in zip(roots, np.split(order, ends[:-1]), strict=True):
            X[picks] += rng.standard_normal((len(picks), len(root))) @ root
    return X
