"""The likelihood of a factor model, in standard units.

The discrepancy, log det Σ + trace(Σ⁻¹R) for the model's covariance Σ and the correlations R, is
-2 times the mean log-likelihood, up to a constant.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dpstrf, dtrtri

from fastml._data.rows import Rows
from fastml._ext.gram import row_gram
from fastml._ext.pivoted import column_norms
from fastml._ext.subspace import Subspace
from fastml._memory import require_memory
from fastml._solvers.blas import eigen_threads
from fastml._solvers.eigen import dots, random_block, top_eigenpairs
from fastml._solvers.gaussians import LOG_ROOT_TWO_PI
from fastml._solvers.moments import moments
from fastml._solvers.qr import compress, qr_factor
from fastml._typing import Array

# As a share of a column's variance. The likelihood of duplicate columns has no other bound.
NOISE_FLOOR = 1e-12
FEW_FACTORS = 32  # with more, and over a fifth of the rank, a full decomposition is cheaper
WORKING_COPIES = 5
MAX_SCATTER_COLUMNS = 4096  # of a wide distributed collection, whose scatter then takes 134 MB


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
    """One pass. With fewer rows than columns, the rows themselves are the root.

    Those of a distributed collection may not travel, so its summary is always the scatter.
    """
    n, d = rows.n_rows, rows.n_features
    keeps_rows = n < d and (rows.in_memory or d > MAX_SCATTER_COLUMNS)
    if keeps_rows:
        rows.local(f"Factor analysis of {d} columns and fewer rows", "Use PCA")
    n_bytes = 8 * WORKING_COPIES * (n if keeps_rows else d) * d
    require_memory(n_bytes, "Factor analysis", "Use fewer columns.")
    if keeps_rows:
        factor = qr_factor(rows)
        norms = column_norms(factor.R)
        root = factor.R[factor.R.any(axis=1)].compress(norms > 0, axis=1)
        root /= norms[norms > 0]
        root = compress(root) if root.size else root
        rank = min(n - 1, len(root))
        return Sample(factor.weight, factor.mean, norms / math.sqrt(factor.weight), root, rank)

    summary = moments(rows)
    summary.require_no_underflow()
    norms = np.sqrt(summary.squares)
    live = norms > 0
    correlations = summary.scatter if live.all() else summary.scatter[np.ix_(live, live)]
    correlations /= norms[live]
    correlations /= norms[live, None]
    root, unexplained = _factorise(correlations)
    deviations = norms / math.sqrt(summary.weight)
    return Sample(summary.weight, summary.mean, deviations, root, len(root), unexplained)


def _factorise(correlations: Array) -> tuple[Array, Array | None]:
    if not correlations.size:
        return correlations, None
    with eigen_threads(len(correlations)):
        root, failed = dpotrf(correlations.T)
        if not failed:
            inverse = dtrtri(root)[0]
            unexplained = 1 / np.einsum("ij,ij->i", inverse, inverse)
            if unexplained.min() > NOISE_FLOOR:
                return root, unexplained
        triangle, pivots, rank, _ = dpstrf(correlations.T)
    return np.triu(triangle[:rank]).take(np.argsort(pivots), axis=1), None


class Estimate(NamedTuple):
    discrepancy: float
    loadings: Array  # (k, d)
    noise: Array  # (d,)


def leading_subspace(root: Array, k: int) -> Subspace:
    """Of root Ψ⁻¹ rootᵀ, whose non-zero eigenvalues are those of R in units of the noise Ψ."""
    size = len(root)
    if k >= size - 1 or k > max(FEW_FACTORS, size // 5):
        return Subspace(root, np.empty((k, size)), partial(_leading_vectors, root, k))
    # Random sums of the columns, so that every root of R leads along the same path.
    sums = dots(root, random_block(k, root.shape[1])[:k])
    return Subspace(root, np.linalg.qr(sums)[0].T)


def _leading_vectors(root: Array, k: int, precisions: Array) -> Array:
    return top_eigenpairs(row_gram(root, None, np.sqrt(precisions)), k)[1]
