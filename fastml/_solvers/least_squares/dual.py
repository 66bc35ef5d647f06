"""The fast route for wide data: the same equations, over rows in place of columns.

A few columns in far larger units would drown the rest in the rows' products. They are left out
of those, and their coefficients are solved for directly, by the Woodbury identity.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy import linalg

from fastml._data.rows import Block
from fastml._ext.gram import row_gram
from fastml._ext.products import back_project, project
from fastml._solvers.least_squares.cholesky import (
    REFINABLE,
    REFINABLE_IN_SINGLE,
    SINGLE_EPS,
    TRUSTED,
    Cholesky,
)
from fastml._solvers.least_squares.columns import EPS, Columns, Solution, or_one
from fastml._solvers.least_squares.normal import DEPENDENT
from fastml._solvers.least_squares.residuals import (
    MAX_STEPS,
    PLAIN_ERROR,
    UNREFINED,
    far_means,
    relative_size,
    shift_sparse,
)
from fastml._typing import Array

HEAVY = 3.0  # a column's norm over `Columns.bulk`


class RowGram(NamedTuple):
    """Z @ Z.T, where Z is the centred rows that have weight, times the roots of their weights."""

    products: Array  # without the heavy columns
    kept: Array  # those rows' indices
    roots: Array  # (len(kept), 1)
    # Orthonormal columns with Z.T @ null = 0. Centring makes one; with no intercept it is zero.
    null: Array
    is_heavy: Array  # (n_features,)
    heavy: Array  # those columns of Z
    single: bool  # whether the products were taken in float32

    def centred(self, values: Array) -> Array:
        """Values for all rows, of shape (n_rows, k), made to match Z."""
        values = values[self.kept] * self.roots
        return values - self.null @ (self.null.T @ values)

    def lifted(self, eigenvalue: float) -> Array:
        """The products, with the eigenvalues of `null` raised from zero."""
        lifted = np.dot(eigenvalue * self.null, self.null.T)
        lifted += self.products
        return lifted

    def combine_rows(self, block: Block, columns: Columns, factors: Array) -> Array:
        """Z.T @ factors."""
        spread = np.zeros((block.n_rows, factors.shape[1]))
        spread[self.kept] = factors * self.roots
        return back_project(block.X, spread, columns.shift[: columns.n_features]).T


def form_row_gram(block: Block, columns: Columns, single: bool = False) -> RowGram:
    X, d = block.X, columns.n_features
    shift = columns.shift[:d]
    is_heavy = columns.norms[:d] > (HEAVY * columns.bulk(block.n_rows) or np.inf)
    heavy = X[:, is_heavy]
    if sp.issparse(X):
        X = shift_sparse(block, far_means(columns, sparse=True)[:d]).X[:, ~is_heavy]
        products, heavy = (X @ X.T).toarray(), heavy.toarray()
    else:
        products = row_gram(X, shift, 1.0 - is_heavy if heavy.size else None, single)
    kept, roots = np.arange(block.n_rows), np.ones((block.n_rows, 1))
    if block.weight is not None:
        kept = np.flatnonzero(block.weight)
        roots = np.sqrt(block.weight[kept])[:, None]
        products = products[np.ix_(kept, kept)] * roots * roots.T
    null = roots * (columns.centred / np.sqrt(columns.weight))
    overlap = products @ null
    overlap -= null * (null.T @ overlap) / 2
    products -= np.hstack([overlap, null]) @ np.hstack([null, overlap]).T
    gram = RowGram(products, kept, roots, null, is_heavy, heavy, single)
    return gram._replace(heavy=gram.centred(heavy - shift[is_heavy]))


def heavy_system(gram: RowGram, solved: Array) -> Cholesky | None:
    """I + heavy.T @ solved, for solved = (products + alpha I)⁻¹ heavy. None if ill-conditioned."""
    with np.errstate(over="ignore", invalid="ignore"):
        matrix = gram.heavy.T @ solved
    if not np.isfinite(matrix).all():
        return None
    system = Cholesky.of(matrix, 1)
    return system if system.condition <= TRUSTED else None


def solve_dual(
    block: Block, gram: RowGram, columns: Columns, alpha: float, resolution: float
) -> Solution | None:
    """coef = Z.T (Z Z.T + alpha I)⁻¹ y. None where that is ill-conditioned, or rank is in doubt."""
    d, diagonal = columns.n_features, gram.products.diagonal()
    cholesky = Cholesky.of(gram.lifted(diagonal.mean()), alpha)
    if cholesky.condition > REFINABLE and not alpha:
        gram = _with_dependent_rows(block, gram, columns)
        cholesky = Cholesky.of(gram.lifted(diagonal.mean()), 0)
    if cholesky.condition > REFINABLE or not (diagonal + alpha > 0).all():
        return None
    noise = np.linalg.norm(columns.noise(resolution)[~gram.is_heavy])
    if not alpha and 10 * np.sqrt(cholesky.condition) * noise > cholesky.sizes.min():
        return None
    solved, system = cholesky.solve(gram.heavy), None
    if solved.size and (system := heavy_system(gram, solved)) is None:
        return None
    condition = cholesky.condition * (1 if system is None else system.condition)
    if gram.single and condition > REFINABLE_IN_SINGLE:
        return None
    rate = condition * (SINGLE_EPS if gram.single else EPS)

    shift, y_units = columns.shift[:d], or_one(columns.norms[d:])
    Y = (block.y.reshape(block.n_rows, -1) - columns.shift[d:]) / y_units
    residual = gram.centred(Y)
    multipliers, coef, previous = np.zeros_like(residual), np.zeros((d, Y.shape[1])), np.inf
    for _ in range(MAX_STEPS):
        change = cholesky.solve(residual)
        heavy_coef = coef[gram.is_heavy]
        if system is not None:
            step = system.solve(gram.heavy.T @ (multipliers + change) - heavy_coef)
            heavy_coef += step
            change -= solved @ step
        change -= gram.null @ (gram.null.T @ change)
        multipliers += change
        coef += gram.combine_rows(block, columns, change)
        coef[gram.is_heavy] = heavy_coef
        size = relative_size(change, multipliers)
        if rate <= UNREFINED * EPS or size * rate <= PLAIN_ERROR or size > previous / 2:
            break
        previous = size
        residual = gram.centred(Y - project(block.X, coef.T, None, shift)) - alpha * multipliers
    coef *= y_units
    solution = Solution(coef, columns.intercept(coef), "cholesky")
    if alpha:
        return solution
    root = cholesky.upper * cholesky.sizes.T
    root -= np.dot(root @ gram.null, gram.null.T)
    rank = len(root) - int(gram.null.any(axis=0).sum())
    return solution._replace(rank=rank, root=np.vstack([gram.heavy.T, root]))


def _with_dependent_rows(block: Block, gram: RowGram, columns: Columns) -> RowGram:
    """Extend `null` by what looks like a dependency, if it holds in every column however small."""
    scale = gram.products.diagonal().mean()
    vectors = linalg.eigh(gram.lifted(scale), subset_by_value=(-np.inf, DEPENDENT * scale))[1]
    if not vectors.size:
        return gram
    leftovers = np.abs(gram.combine_rows(block, columns, vectors))
    if (leftovers > columns.noise(EPS)[:, None]).any():
        return gram
    return gram._replace(null=np.hstack([gram.null, vectors]))
