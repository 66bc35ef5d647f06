"""Linear kernels on columns whose units are too large for the dual to be held in float64.

The weight of such a column is so small that its penalty is lost in the objective. It stays so
if the column is scaled down to where C times its variance is still about a million, and then
the dual can be solved, for the same decision function.
"""

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from fastml._typing import Array, Matrix

HEADROOM = 4  # below the largest total variance that float64 resolves
UNPENALISED = 1e-5  # share of that variance from which a column's penalty is negligible
SAMPLE_ROWS = 1000


def column_scale(X: Matrix, variance: Array, share: float) -> tuple[Array, bool]:
    """Factors that bring the total variance within this share of it, and whether that is safe.

    The large columns shrink alike as far as they can, which keeps the shape of a margin. The
    factors are powers of two, so that they round nothing.
    """
    budget = variance.sum() * share / HEADROOM
    large = np.flatnonzero(variance > UNPENALISED * budget)
    scale = np.ones(len(variance))
    if not len(large):
        return scale, False
    variance, ceiling = variance[large], budget / len(large)
    common = max(ceiling / variance.max(), UNPENALISED * budget / variance.min())
    scale[large] = np.exp2(np.log2(np.minimum(common, ceiling / variance)) // 2)
    sample = scale_columns(X[:: -(-X.shape[0] // SAMPLE_ROWS)][:, large], scale[large])
    return scale, _least_variance(sample) > UNPENALISED * budget / 100


def scale_columns(X: Matrix, scale: Array) -> Matrix:
    return X.multiply(scale).tocsr() if sp.issparse(X) else X * scale


def _least_variance(X: Matrix) -> float:
    """In any direction, outliers aside. Large columns may cancel, or be large in a few rows."""
    if X.shape[0] <= X.shape[1]:
        return 0.0
    X = X.toarray() if sp.issparse(X) else X
    X = X - np.median(X, axis=0)
    lengths = np.maximum(np.linalg.norm(X, axis=1), 1e-300)
    X *= (np.minimum(lengths, np.median(lengths)) / lengths)[:, None]
    return float(scipy.linalg.svdvals(X)[-1] ** 2 / len(X))
