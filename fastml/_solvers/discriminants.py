"""Linear discriminants, from class means and the covariance that the classes share.

Rank is decided on correlations, so the columns' units never enter. A whitener W, for which WᵀW is
the covariance's inverse on its range, is kept as a list of factors: for wide data, their product
would cost more than the rest of the fit.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import svd

from fastml._data.rows import Block
from fastml._ext.gram import row_gram
from fastml._solvers.eigen import combine, top_eigenpairs
from fastml._solvers.gaussians import cholesky_whitener, inflation, leading_signs
from fastml._solvers.moments import Moments
from fastml._typing import Array

# Stands for the logarithm of a zero prior. Two classes' scores are subtracted, so it is finite.
IMPOSSIBLE = -1e300
# A column that varies between classes but within none gets this share of its variance.
SEPARATOR_SHARE = 1e-6
MANY_DIRECTIONS = 64  # from here, a Gram matrix's eigenvectors are much quicker than an SVD
FAINT = 1e-6  # of its largest eigenvalue: above it, ten digits are good


class Discriminants(NamedTuple):
    centre: Array  # (d,): the mean of the classes' means, weighted by the priors
    coef: Array  # (k, d)
    intercept: Array  # (k,)
    directions: Array  # (d, min(k - 1, d)), each of unit variance within classes
    variances: Array  # between classes, along each direction, descending


def discriminants(summary: Moments, priors: Array, whitener: list[Array]) -> Discriminants:
    origin = summary.mean[priors.argmax()]
    gaps = summary.mean_from(origin) * (summary.weight > 0)[:, None]
    step = priors @ gaps
    white = gaps - step
    for factor in reversed(whitener):
        white = white @ factor.T
    n_directions = min(len(priors) - 1, len(origin))

    axes, variances = np.zeros((n_directions, white.shape[1])), np.zeros(n_directions)
    if white.size:
        loadings, spreads, found = _leading_triples(white * np.sqrt(priors)[:, None], n_directions)
        found *= leading_signs(loadings[:, ::-1])[:, None]  # later classes lie further along
        axes[: len(found)] = found[:n_directions]
        variances[: len(found)] = spreads[:n_directions] ** 2

    coef = white
    for factor in whitener:
        coef, axes = coef @ factor, axes @ factor
    log_priors = np.log(priors, where=priors > 0, out=np.full(len(priors), IMPOSSIBLE))
    intercept = log_priors - np.square(white).sum(axis=1) / 2 - coef @ (origin + step)
    return Discriminants(origin + step, coef, intercept, axes.T, variances)


def _leading_triples(A: Array, count: int) -> tuple[Array, Array, Array]:
    """Left singular vectors, values and right ones, as rows: `count` or more, if A has them."""
    if MANY_DIRECTIONS <= count <= min(A.shape):
        wide = A if len(A) <= A.shape[1] else A.T
        squares, short = top_eigenpairs(row_gram(wide), count)
        if squares[-1] > FAINT * squares[0]:
            values = np.sqrt(squares)
            long = combine(short / values[:, None], wide)
            return (short, values, long) if wide is A else (long, values, short)
    left, values, right = svd(A, full_matrices=False)
    return left.T, values, right


def credit_separators(covariance: Array, summary: Moments) -> None:
    """Give a little variance, in place, to columns that alone tell the classes apart.

    They would otherwise lie outside the covariance's range, and be ignored.
    """
    flat = np.flatnonzero(covariance.diagonal() == 0)
    if len(flat):
        means = summary.mean[summary.weight > 0][:, flat]
        covariance[flat, flat] = SEPARATOR_SHARE * (means - means[0]).var(axis=0)


def covariance_whitener(covariance: Array, tol: float) -> list[Array]:
    """Directions whose standard deviation, in standard units, is at most `tol` are dropped."""
    live = np.flatnonzero(covariance.diagonal())
    whitener = np.zeros((len(live), len(covariance)))
    if not len(live):
        return [whitener]
    covariance = covariance[live][:, live]
    triangle = cholesky_whitener(covariance)
    if triangle is not None and inflation(covariance, triangle) * _cutoff(tol, len(live)) < 1:
        whitener[:, live] = triangle
        return [whitener]
    scales = _inverse_deviations(covariance.diagonal())
    variances, axes = _leading_pairs(covariance * scales * scales[:, None], tol)
    whitener[: len(axes), live] = axes / np.sqrt(variances)[:, None] * scales
    return [whitener[: len(axes)]]


def covariance_root(covariance: Array) -> Array:
    """A matrix R for which RᵀR is `covariance`, which may be singular."""
    scales = _inverse_deviations(covariance.diagonal())
    variances, axes = _leading_pairs(covariance * scales * scales[:, None], 0)
    return np.sqrt(variances)[:, None] * axes * np.sqrt(covariance.diagonal())


def class_deviations(block: Block, summary: Moments) -> Array:
    """The root of the pooled covariance that has a row for each row of X."""
    root = block.X - summary.mean[block.y]
    root -= summary.remainder[block.y]
    shares = (1 if block.weight is None else block.weight[:, None]) / summary.weight.sum()
    root *= np.sqrt(shares)
    return root


def root_whitener(root: Array, block: Block, variances: Array, tol: float) -> list[Array]:
    """`covariance_whitener` of ``root.T @ root``, for the `class_deviations` of a block."""
    scales = _inverse_deviations(variances)
    gram, last = row_gram(root, None, scales), root * np.square(scales)
    filled = _with_null_space_filled(gram, block)
    triangle = cholesky_whitener(filled)
    if triangle is not None and np.square(triangle).sum() * _cutoff(tol, gram.trace()) < 1:
        return [triangle.T, triangle, last]
    spectrum, axes = _leading_pairs(gram, tol)
    return [axes / spectrum[:, None], last]


def _with_null_space_filled(gram: Array, block: Block) -> Array:
    """Each class's deviations sum to zero, and a row without weight has none.

    Unless the rows are dependent in other ways too, the result is regular, and its inverse does to
    the deviations what the pseudo-inverse of `gram` would.
    """
    weight = np.ones(len(gram)) if block.weight is None else block.weight
    level, shares = gram.diagonal().mean(), weight / np.bincount(block.y, weight)[block.y]
    filled = np.multiply.outer(level * np.sqrt(shares), np.sqrt(shares))
    filled *= block.y[:, None] == block.y
    filled += gram
    filled[weight == 0, weight == 0] = level
    return filled


def _inverse_deviations(variances: Array) -> Array:
    return np.divide(1, np.sqrt(variances), where=variances > 0, out=np.zeros(len(variances)))


def _cutoff(tol: float, largest: float) -> float:
    """The variance up to which a direction is dropped: never below rounding level."""
    return max(tol * tol, 8 * np.finfo(np.float64).eps * largest)


def _leading_pairs(gram: Array, tol: float) -> tuple[Array, Array]:
    values, vectors = top_eigenpairs(gram, len(gram))
    kept = values > _cutoff(tol, values[0])
    return values[kept], vectors[kept]
