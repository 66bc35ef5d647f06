"""A mixture's parameters, and how they follow from the moments of its components."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastml._ext.maximisation import weights_and_covariances, whiten_each
from fastml._solvers.gaussians import (
    SMALLEST_VARIANCE,
    Gaussians,
    cholesky_whitener,
    weighted_gaussians,
)
from fastml._solvers.moments import Moments, Scatter
from fastml._typing import Array

# The default floor is a share of a column's variance within components, which unlike its total
# variance does not grow with the distance between them. The total only steps in where every
# component has collapsed.
WITHIN_SHARE = 1e-6
TOTAL_SHARE = 1e-18
FEW_COLUMNS = 200  # with more, LAPACK's blocked factorisation is faster
# Relative ridges for a covariance that rounding has left indefinite despite its floor.
RESCUE_RIDGES = 1e-12, 1e-9, 1e-6

SCATTERS: dict[str, Scatter] = {
    "full": "full",
    "tied": "pooled",
    "diag": "diagonal",
    "spherical": "diagonal",
}


class Mixture(NamedTuple):
    form: str
    weights: Array
    means: Array
    covariances: Array
    whiteners: Array  # as in Gaussians
    floor: Array  # (d,), included in the covariances

    @property
    def gaussians(self) -> Gaussians:
        return weighted_gaussians(self.form, self.weights, self.means, self.whiteners)

    def moments(self, total_weight: float) -> Moments:
        """Moments from which the M-step would give this mixture."""
        kind, counts = SCATTERS[self.form], self.weights * total_weight
        if kind == "diagonal":
            variances = self.covariances.reshape(len(counts), -1) - self.floor
            scatter = counts[:, None] * np.maximum(variances, 0)
        else:
            scatter = self.covariances - np.diag(self.floor)
            scatter *= counts[:, None, None] if kind == "full" else total_weight
        return Moments(counts, self.means, np.zeros_like(self.means), scatter, kind)


@dataclass(frozen=True)
class Family:
    """The mixtures that a fit may choose from."""

    form: str
    reg_covar: float | None  # None for the default floor
    variances: Array  # (d,): each column's, over all rows

    @cached_property
    def least_floor(self) -> Array:
        if self.reg_covar is not None:
            return np.full(len(self.variances), self.reg_covar, np.float64)
        total = self.variances
        if self.form == "spherical":
            total = np.full(len(total), total.mean())
        return np.where(total > 0, np.maximum(TOTAL_SHARE * total, SMALLEST_VARIANCE), WITHIN_SHARE)

    def floor(self, squares: Array, counts: Array) -> Array:
        """What to add to each column's variances, given components' squares about their means."""
        if self.reg_covar is not None:
            return self.least_floor
        within = (squares if squares.ndim == 1 else squares.sum(axis=0)) / counts.sum()
        within = within.mean() if self.form == "spherical" else within
        return WITHIN_SHARE * within + self.least_floor

    def maximise(self, summary: Moments) -> Mixture:
        """The M-step. Call it under `serial_blas`."""
        scatter, floor = summary.scatter, self.floor(summary.squares, summary.weight)
        n_scatters = 1 if self.form == "tied" else len(scatter)
        weights, covariances = weights_and_covariances(
            summary.weight, scatter.reshape(n_scatters, -1, len(floor)), floor
        )
        covariances = covariances.reshape(scatter.shape)
        covariances = covariances.mean(axis=1) if self.form == "spherical" else covariances
        whiteners = self.whiten(covariances)
        return Mixture(self.form, weights, summary.mean, covariances, whiteners, floor)

    def whiten(self, covariances: Array) -> Array:
        if SCATTERS[self.form] == "diagonal":
            if self.reg_covar == 0 and not covariances.all():
                raise _collapse_error()
            return np.reciprocal(np.sqrt(covariances))
        d = covariances.shape[-1]
        each = covariances.reshape(-1, d, d)
        if d > FEW_COLUMNS or (whiteners := whiten_each(each)) is None:
            whiteners = np.array([_whitener(covariance) for covariance in each])
        return whiteners.reshape(covariances.shape)


def _whitener(covariance: Array) -> Array:
    """A ridge that this needs is left in `covariance`."""
    for ridge in RESCUE_RIDGES:
        if (whitener := cholesky_whitener(covariance)) is not None:
            return whitener
        np.fill_diagonal(covariance, covariance.diagonal() * (1 + ridge))
    if (whitener := cholesky_whitener(covariance)) is None:
        raise _collapse_error()
    return whitener


def _collapse_error() -> ValueError:
    return ValueError(
        "A component has collapsed, which leaves its covariance singular. "
        'Use reg_covar="auto" or a positive number, or fewer components.'
    )
