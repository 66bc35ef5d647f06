"""A mixture's parameters, and how they follow from the moments of its components."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastml._ext.maximisation import Maximisation, covariance_floor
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
ROUNDING = 1e-13  # a smaller relative change in a parameter is rounding error in the sums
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

    @property
    def floor_share(self) -> float:
        return WITHIN_SHARE if self.reg_covar is None else 0

    def floor(self, squares: Array, weight: float) -> Array:
        """What to add to each column's variances, given components' squares about their means."""
        scatters, spherical = np.ascontiguousarray(squares)[:, None], self.form == "spherical"
        return covariance_floor(scatters, weight, self.least_floor, self.floor_share, spherical)

    def maximise(self, summary: Moments) -> Mixture:
        """The M-step. Call it under `serial_blas`."""
        maximiser = Maximiser(self, summary)
        maximiser.step()
        return maximiser.mixture

    def whiten(self, covariances: Array) -> Array:
        if SCATTERS[self.form] == "diagonal":
            if self.reg_covar == 0 and not covariances.all():
                raise _collapse_error()
            return np.reciprocal(np.sqrt(covariances))
        each = covariances.reshape(-1, *covariances.shape[-2:])
        return np.array([_whitener(covariance) for covariance in each]).reshape(covariances.shape)


class Maximiser:
    """M-steps, each of which overwrites `mixture` and `gaussians`.

    If the summary's arrays are contiguous, they may be rewritten between steps.
    """

    def __init__(self, family: Family, summary: Moments) -> None:
        form, (k, d) = family.form, summary.mean.shape
        scatters = summary.scatter.reshape(1 if form == "tied" else k, -1, d)
        self._family = family
        self._kernel = Maximisation(
            np.ascontiguousarray(summary.weight),
            np.ascontiguousarray(summary.mean),
            np.ascontiguousarray(scatters),
            family.least_floor,
            family.floor_share,
            form == "spherical",
            ROUNDING,
        )
        weights, means, covariances, whiteners, floor, offsets = self._kernel.arrays
        shape = covariance_shape(form, k, d)
        covariances, whiteners = covariances.reshape(shape), whiteners.reshape(shape)
        self.mixture = Mixture(form, weights, means, covariances, whiteners, floor)
        self.gaussians = Gaussians(form, means, whiteners, offsets)

    def step(self) -> bool:
        """Whether some parameter changed by more than rounding error."""
        if not self._kernel.step():
            self.mixture.whiteners[:] = self._family.whiten(self.mixture.covariances)
            self.gaussians.offsets[:] = self.mixture.gaussians.offsets
        return self._kernel.moved


def covariance_shape(form: str, k: int, d: int) -> tuple[int, ...]:
    return {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}[form]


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
