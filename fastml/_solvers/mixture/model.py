"""A mixture's parameters, and how they follow from the moments of its components."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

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
SMALLEST_WEIGHT = 1e-15  # keeps the logarithm of an empty component's weight finite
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

    def floor(self, within: Array) -> Array:
        """What to add to each column's variances, given their average over components."""
        if self.reg_covar is not None:
            return np.full(len(within), self.reg_covar, np.float64)
        total = self.variances
        if self.form == "spherical":
            within, total = np.full(len(within), within.mean()), total.mean()
        floor = np.maximum(WITHIN_SHARE * within + TOTAL_SHARE * total, SMALLEST_VARIANCE)
        return np.where(total > 0, floor, WITHIN_SHARE)

    def maximise(self, summary: Moments) -> Mixture:
        """The M-step. Call it under `serial_blas`."""
        total = summary.weight.sum()
        counts = np.where(summary.weight > 0, summary.weight, 1)
        floor = self.floor(within_variances(summary))
        if summary.kind == "diagonal":
            covariances = summary.scatter / counts[:, None] + floor
            covariances = covariances.mean(axis=1) if self.form == "spherical" else covariances
        else:
            covariances = summary.scatter / (
                total if self.form == "tied" else counts[:, None, None]
            )
            np.einsum("...ii->...i", covariances)[...] += floor
        weights = np.maximum(summary.weight / total, SMALLEST_WEIGHT)
        whiteners = self.whiten(covariances)
        return Mixture(self.form, weights, summary.mean, covariances, whiteners, floor)

    def whiten(self, covariances: Array) -> Array:
        if self.form == "full":
            return np.array([_whitener(covariance) for covariance in covariances])
        if self.form == "tied":
            return _whitener(covariances)
        if not covariances.all():
            raise _collapse_error()
        return 1 / np.sqrt(covariances)


def within_variances(summary: Moments) -> Array:
    """Each column's variance about the components' own means."""
    squares = summary.squares
    return (squares if summary.kind == "pooled" else squares.sum(axis=0)) / summary.weight.sum()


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
