"""The likelihood of a factor model, in standard units.

The discrepancy, log det Σ + trace(Σ⁻¹R) for the model's covariance Σ and the correlations R, is
-2 times the mean log-likelihood, up to a constant.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpstrf, dsyevr, dtrtri

from fastml._data.rows import Rows
from fastml._ext.gram import row_gram
from fastml._ext.products import project
from fastml._memory import require_memory
from fastml._solvers.eigen import (
    combine,
    lanczos,
    lapack_threads,
    random_block,
    suits_lanczos,
    top_eigenpairs,
)
from fastml._solvers.gaussians import LOG_ROOT_TWO_PI
from fastml._solvers.moments import moments
from fastml._solvers.qr import column_norms, compress, qr_factor
from fastml._typing import Array

# As a share of a column's variance. The likelihood of duplicate columns has no other bound.
NOISE_FLOOR = 1e-12
SMALL_NOISE = 1e-3  # below it, a residual is summed, since finding it by subtraction would cancel
EIGEN_TOLERANCE = 1e-7  # on residuals; the discrepancy's error is about its square
SMALL_ROOT = 1 << 16  # values, up to which the cost of a call matters more than its arithmetic
WORKING_COPIES = 4


class Sample(NamedTuple):
    """All that a fit needs of the data. Constant columns are left out of the root."""

    weight: float
    mean: Array  # (d,)
    deviations: Array  # (d,)
    root: Array  # root.T @ root is R; it has no more rows than X has rows or columns
    rank: int  # an upper bound on R's
    # The share of each column that regression on the others leaves; None if R is singular.
    unexplained: Array | None = None

    def constant_loss(self) -> float:
        """What the negated mean log-likelihood holds besides half the discrepancy."""
        deviations = np.where(self.deviations > 0, self.deviations, math.sqrt(NOISE_FLOOR))
        return float(len(deviations) * LOG_ROOT_TWO_PI + np.log(deviations).sum())


def summarise(rows: Rows) -> Sample:
    """One pass. With fewer rows than columns, no columns x columns matrix is formed."""
    n_values = min(rows.n_rows, rows.n_features) * rows.n_features
    require_memory(8 * WORKING_COPIES * n_values, "Factor analysis", "Use fewer columns.")
    if rows.n_rows < rows.n_features:
        factor = qr_factor(rows)
        norms = column_norms(factor.R)
        root = factor.R[factor.R.any(axis=1)].compress(norms > 0, axis=1)
        root /= norms[norms > 0]
        root = compress(root) if root.size else root
        rank = min(rows.n_rows - 1, len(root))
        return Sample(factor.weight, factor.mean, norms / math.sqrt(factor.weight), root, rank)

    summary = moments(rows)
    summary.require_no_underflow()
    norms = np.sqrt(summary.squares)
    live = norms > 0
    root, unexplained = _factorise(summary.scatter[live][:, live] / norms[live] / norms[live, None])
    deviations = norms / math.sqrt(summary.weight)
    return Sample(summary.weight, summary.mean, deviations, root, len(root), unexplained)


def _factorise(correlations: Array) -> tuple[Array, Array | None]:
    if not correlations.size:
        return correlations, None
    with lapack_threads(len(correlations)):
        triangle, pivots, rank, _ = dpstrf(correlations)
        triangle, order = np.triu(triangle[:rank]), np.argsort(pivots)
        root = triangle.take(order, axis=1)
        if rank < len(correlations):
            return root, None
        return root, 1 / np.square(dtrtri(triangle)[0]).sum(axis=1)[order]


class Estimate(NamedTuple):
    discrepancy: float
    loadings: Array  # (k, d)
    noise: Array  # (d,)


class ProfilePoint(NamedTuple):
    """The best loadings for given noise. Derivatives are by the logarithms of the noise."""

    estimate: Estimate
    gradient: Array
    curvature: Array  # the diagonal of Fisher's information
    vectors: Array  # the eigenvectors, to start the next search from


def profile(root: Array, noise: Array, k: int, near: ProfilePoint | None = None) -> ProfilePoint:
    """The loadings are the leading eigenvectors of R, with each column in units of its noise."""
    precisions = 1 / noise
    vectors = _leading_vectors(root, precisions, k, near)
    scores = vectors @ root if root.size <= SMALL_ROOT else combine(vectors, root)
    squares = scores * scores
    strengths = squares @ precisions
    if strengths.min() <= 1:  # weaker than the noise, so it gets no loadings
        kept = strengths[:, None] > 1
        scores, squares, strengths = scores * kept, squares * kept, np.maximum(strengths, 1)

    residuals = 1 - squares.sum(axis=0)
    if noise.min() < SMALL_NOISE:
        small = noise < SMALL_NOISE
        residuals[small] = np.square(root[:, small] - vectors.T @ scores[:, small]).sum(axis=0)
    residuals *= precisions
    freedom = 1 - (1 / strengths) @ squares * precisions
    log_determinant = np.log(noise).sum() + np.log(strengths).sum()
    discrepancy = log_determinant + np.count_nonzero(strengths > 1) + residuals.sum()
    estimate = Estimate(discrepancy, scores * np.sqrt(1 - 1 / strengths)[:, None], noise)
    return ProfilePoint(estimate, freedom - residuals, freedom**2, vectors)


def _leading_vectors(root: Array, precisions: Array, k: int, near: ProfilePoint | None) -> Array:
    """Of root Ψ⁻¹ rootᵀ, which has the same non-zero eigenvalues, and is never the larger."""
    if suits_lanczos(len(root), k):
        start = random_block(k, len(root))
        if near is not None:
            start[:k] = near.vectors

        def apply(block: Array) -> Array:
            return project(root, combine(block, root) * precisions).T

        return lanczos(apply, start, k, EIGEN_TOLERANCE)[1]
    if root.size > SMALL_ROOT:
        return top_eigenpairs(row_gram(root, None, np.sqrt(precisions)), k)[1]
    gram, size = (root * precisions) @ root.T, len(root)
    _, vectors, found, _, failed = dsyevr(gram, range="I", il=size - k + 1, iu=size)
    return top_eigenpairs(gram, k)[1] if failed or found < k else vectors.T[::-1]
