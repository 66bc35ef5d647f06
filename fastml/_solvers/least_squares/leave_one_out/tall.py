"""Leave-one-out from a summary of the columns: two forms that give any rows their errors."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._data.rows import Block
from fastml._ext.gaussians import evaluate
from fastml._ext.products import project
from fastml._solvers.eigen import combine, dots, top_eigenpairs
from fastml._solvers.gaussians import Gaussians
from fastml._solvers.least_squares.cholesky import TRUSTED, Cholesky
from fastml._solvers.least_squares.columns import EPS, Columns
from fastml._solvers.least_squares.factored import Triangular
from fastml._solvers.least_squares.normal import Gram
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

FEW_ALPHAS = 6  # an inverse for each can then be cheaper than the eigenvectors
RESOLVED = 1e-9  # the least eigenvalue plus alpha, over the trace, that squaring preserves
FAINT = 1e-7  # of the trace: eigenvalues that are found again, if any is not resolved
HIGHEST_FLOOR = 0.5  # leverages sum to the rank, so at most twice that many rows are in doubt
NEGLIGIBLE_OFFSET = 1e-12  # the rounding of a column's mean, in standard deviations


class Inverses(NamedTuple):
    """A leverage is a squared distance from the centre, under the inverse of scatter + alpha I."""

    columns: Columns
    distances: Gaussians  # one for each alpha
    coef: Array  # (n_targets * n_alphas, n_features)
    floors: Array  # (n_alphas,): one minus a leverage has too few digits below this

    @staticmethod
    def pay(n: int, d: int, n_alphas: int) -> bool:
        """Compares multiply-adds over d², with the factorisations' at their slower rates."""
        cheaper = n_alphas * (n / 2 + 2 * d) <= n * (1 + 30 / d) + 20 * d
        return cheaper and n_alphas <= FEW_ALPHAS and d < 2 * n

    @classmethod
    def of(cls, gram: Gram, alphas: Array) -> "Inverses | None":
        """None where they would be inaccurate."""
        columns, d = gram.columns, gram.columns.n_features
        offsets = np.abs(columns.offset[:d]) * np.sqrt(columns.weight)
        if (offsets > NEGLIGIBLE_OFFSET * columns.norms[:d]).any():
            return None
        whiteners, coef, floors = np.empty((len(alphas), d, d)), [], []
        for alpha, whitener in zip(alphas, whiteners):
            cholesky = Cholesky.of(gram.scatter[:d, :d], alpha)
            if cholesky.condition > HIGHEST_FLOOR * TRUSTED:
                return None
            coef.append(cholesky.solve(gram.scatter[:d, d:]).T)
            floors.append(cholesky.condition / TRUSTED)
            np.divide(cholesky.inverse_root(), cholesky.sizes, out=whitener.T)
        centres = columns.shift[None, :d].repeat(len(alphas), axis=0)
        distances = Gaussians("full", centres, whiteners, np.zeros(len(alphas)))
        return cls(columns, distances, np.stack(coef, axis=1).reshape(-1, d), np.array(floors))

    @property
    def width(self) -> int:
        return len(self.coef)

    def residuals(self, chunk: Block) -> tuple[Array, Array]:
        """Of shape (n_rows, n_targets, n_alphas); and one minus the leverages."""
        columns, Y = self.columns, _centred_targets(chunk, self.columns)
        fits = project(chunk.X, self.coef, None, columns.shift[: columns.n_features])
        slack = np.multiply(evaluate(chunk.X, self.distances).T, 2, order="C").T
        slack -= columns.centred / columns.weight
        if chunk.weight is not None:
            slack *= chunk.weight[:, None]
        slack += 1
        return Y[..., None] - np.asfortranarray(fits).reshape(*Y.shape, -1), slack


class Spectrum(NamedTuple):
    """The weighted, centred X as U S V'.

    Residuals and leverages are split into a part outside the span of U, which is the same for every
    penalty, and a part within it that is a multiple of alpha / (s² + alpha), so nothing cancels.
    """

    columns: Columns
    directions: Array  # times x - centre, they give a row of U over the root of its weight
    targets: Array  # U' y, (rank, n_targets)
    shrinkage: Array  # alpha / (s² + alpha), (n_alphas, rank)
    floors: Array
    spans_all: bool  # whether the rows that have weight are so few that none lies outside

    @classmethod
    def of(cls, factor: QRFactor, columns: Columns, alphas: Array, n_rows: int) -> "Spectrum":
        """`n_rows` counts those that have weight."""
        system = Triangular.of(factor.R, columns, 0, EPS)
        if system.space.rank:
            values, U = left_singular(system.upper, alphas.min())
            directions, targets = system.back_substitute(U).T, U.T @ system.targets
        else:  # one direction of no length keeps the shapes usable
            values, directions = np.zeros(1), np.zeros((1, columns.n_features))
            targets = np.zeros((1, system.targets.shape[1]))
        roots = np.sqrt(alphas)[:, None]
        shrinkage = (roots / np.hypot(values, roots)) ** 2
        spans_all = system.space.rank + columns.centred >= n_rows
        floor = min(TRUSTED * EPS * np.sqrt(system.condition), HIGHEST_FLOOR)
        floors = floor * (shrinkage.max(axis=1) if spans_all else np.ones(len(alphas)))
        return cls(columns, directions, targets, shrinkage, floors, spans_all)

    @property
    def width(self) -> int:
        return max(len(self.targets), self.targets.shape[1] * len(self.shrinkage))

    def residuals(self, chunk: Block) -> tuple[Array, Array]:
        """As for `Inverses`."""
        columns, directions, targets, shrinkage, _, spans_all = self
        d, (rank, k) = columns.n_features, targets.shape
        weight = 1.0 if chunk.weight is None else chunk.weight[:, None]
        U = project(chunk.X, directions, -(directions @ columns.offset[:d]), columns.shift[:d])
        taken = (targets.T[:, None] * shrinkage).reshape(-1, rank)  # by each alpha from each target
        fits = np.asfortranarray(project(U, np.vstack([targets.T, taken])))
        leverages = project(np.square(U, out=U), np.vstack([np.ones(rank), shrinkage]))
        leverages = np.asfortranarray(leverages) * weight
        slack = 1 - weight * (columns.centred / columns.weight) - leverages[:, :1]
        outside = weight == 0 if spans_all else True
        common = (_centred_targets(chunk, columns) - fits[:, :k]) * outside
        residuals = fits[:, k:].reshape(*common.shape, -1) + common[..., None]
        return residuals, slack * outside + leverages[:, 1:]


def _centred_targets(chunk: Block, columns: Columns) -> Array:
    """In Fortran order, like all that is kept for each row: NumPy is slow along a short axis."""
    d, Y = columns.n_features, np.asfortranarray(chunk.y.reshape(chunk.n_rows, -1))
    return Y - columns.shift[d:] - columns.offset[d:]


def left_singular(upper: Array, least_alpha: float) -> tuple[Array, Array]:
    """Values and vectors, from their squares: first all, then the faint ones again on their own.

    Failing that, Jacobi's slow method keeps small values beside columns in far larger units.
    """
    if not len(upper):
        return np.empty(0), upper
    unit = np.abs(upper).max()
    scaled = upper / unit
    squares, vectors = top_eigenpairs(dots(scaled, scaled), len(upper))
    blurred = RESOLVED * squares.sum()
    if squares[-1] < blurred and np.sqrt(least_alpha) < np.sqrt(blurred) * unit:
        is_faint = squares < FAINT * squares.sum()
        faint = combine(vectors[is_faint], scaled)
        squares[is_faint], turn = top_eigenpairs(dots(faint, faint), len(faint))
        vectors[is_faint] = combine(turn, vectors[is_faint])
        blurred = RESOLVED * squares[is_faint].sum() + EPS * squares[0]
    values = np.sqrt(squares) * unit
    if np.hypot(values[-1], np.sqrt(least_alpha)) >= np.sqrt(blurred) * unit:
        return values, vectors.T
    values, U, _, scaling, _, _ = lapack.dgejsv(upper, joba=0, jobv=3, jobr=0)
    return values * (scaling[0] / scaling[1]), U
