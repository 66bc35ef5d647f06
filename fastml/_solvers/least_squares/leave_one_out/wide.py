"""Leave-one-out from the products of the rows."""

from collections.abc import Iterator

import numpy as np

from fastml._data.rows import Block
from fastml._ext.pivoted import column_norms
from fastml._solvers.eigen import top_eigenpairs
from fastml._solvers.least_squares.cholesky import TRUSTED, Cholesky
from fastml._solvers.least_squares.columns import or_one
from fastml._solvers.least_squares.dual import RowGram, heavy_system
from fastml._solvers.least_squares.leave_one_out.tall import FEW_ALPHAS, RESOLVED
from fastml._typing import Array

FEW_ROWS = 64  # whose eigenvectors cost less than the calls to invert for each alpha

# For one alpha after another, until one is unsafe: the inverse of the rows' products plus alpha
# times some columns, and that inverse's diagonal.
Solutions = Iterator[tuple[Array, Array]]


def errors_from_rows(block: Block, gram: RowGram, alphas: Array, insist: bool) -> Array | None:
    """With H = (Z Z' + alpha I)⁻¹, the errors are H y over H's diagonal.

    None if that is unsafe, unless the caller has no other route and must `insist`.
    """
    Y = block.y.reshape(block.n_rows, -1)
    targets = gram.centred(Y - Y[gram.kept[0]] * gram.null.any())
    units = or_one(column_norms(targets))  # H y could otherwise overflow or underflow
    right = np.hstack([targets / units, gram.heavy])
    found = None
    if len(alphas) <= FEW_ALPHAS and len(right) > FEW_ROWS:
        found = _collect_errors(gram, _by_inversion(gram, right, alphas), len(alphas))
    if found is None:
        found = _collect_errors(gram, _by_eigenvectors(gram, right, alphas, insist), len(alphas))
    if found is None:
        return None
    errors = np.zeros((*Y.shape, len(alphas)))
    errors[gram.kept] = found * (units / gram.roots)[..., None]
    return errors


def _collect_errors(gram: RowGram, inverses: Solutions, n_alphas: int) -> Array | None:
    """Bring the heavy columns into each inverse, and divide."""
    errors, n_heavy = [], gram.heavy.shape[1]
    for solved, diagonal in inverses:
        if n_heavy:
            solved, heavy = solved[:, :-n_heavy], solved[:, -n_heavy:]
            if (system := heavy_system(gram, heavy)) is None:
                return None
            solved = solved - heavy @ system.solve(gram.heavy.T @ solved)
            taken = np.einsum("nh,hn->n", heavy, system.solve(heavy.T))
            if (diagonal - taken < RESOLVED * system.condition * diagonal).any():
                return None
            diagonal = diagonal - taken
        errors.append(solved / diagonal[:, None])
    return np.stack(errors, axis=-1) if len(errors) == n_alphas else None


def _by_inversion(gram: RowGram, right: Array, alphas: Array) -> Solutions:
    lift = gram.products.diagonal().mean()
    lifted = gram.lifted(lift)
    for alpha in alphas:
        cholesky = Cholesky.of(lifted, alpha)
        if cholesky.condition > TRUSTED:
            return
        solved = cholesky.solve(right)
        root = cholesky.inverse_root()
        diagonal = np.einsum("ij,ij->i", root, root)[:, None] / cholesky.sizes**2
        yield solved, (diagonal - gram.null**2 / (lift + alpha))[:, 0]


def _by_eigenvectors(gram: RowGram, right: Array, alphas: Array, insist: bool) -> Solutions:
    """The eigenvectors, which are rows of U, span everything."""
    trace = gram.products.trace()
    squares, U = top_eigenpairs(gram.lifted(2 * trace + alphas.min()), len(right))
    if gram.null.any():  # it now has the largest eigenvalue
        squares, U = squares[1:], U[1:]
    if squares[-1] + alphas.min() < RESOLVED * trace and not insist:
        return
    inverses = 1 / (squares + alphas[:, None])
    coordinates = U @ right
    for inverse, diagonal in zip(inverses, inverses @ np.square(U)):
        yield U.T @ (inverse[:, None] * coordinates), diagonal
