"""The Gaussian whose covariance is a low-rank matrix plus a diagonal one."""

from dataclasses import dataclass

import numpy as np

from fastml._ext.low_rank import squared_distances
from fastml._solvers.blas import serial_blas
from fastml._typing import Array, Matrix


@dataclass(frozen=True, slots=True)
class LowRankGaussian:
    """(x - mean) / units has `variances` along `axes`, and `rest` in every other direction.

    In this form the inverse and the determinant need no factorisation.
    """

    mean: Array  # (d,)
    units: Array  # (d,)
    axes: Array  # (k, d), orthonormal rows
    variances: Array  # (k,)
    rest: float

    @classmethod
    def from_loadings(cls, mean: Array, loadings: Array, noise: Array) -> "LowRankGaussian":
        """The one with covariance ``loadings.T @ loadings + diag(noise)``, for positive noise."""
        units = np.sqrt(noise, dtype=np.float64)
        with serial_blas:
            _, lengths, axes = np.linalg.svd(loadings / units, full_matrices=False)
        return cls(mean, units, axes, 1 + lengths**2, 1.0)

    def covariance(self) -> Array:
        return self._assemble(self.variances, self.rest if self._n_other else 0, self.units)

    def precision(self) -> Array:
        self._require_regular()
        rest = 1 / self.rest if self._n_other else 0
        return self._assemble(1 / self.variances, rest, 1 / self.units)

    def log_density(self, X: Matrix) -> Array:
        self._require_regular()
        n_other = self._n_other
        rest = self.rest if n_other else 1.0
        log_determinant = (
            np.log(self.variances).sum() + n_other * np.log(rest) + 2 * np.log(self.units).sum()
        )
        inverse_rest = rest**-0.5 if n_other else 0.0
        result = squared_distances(
            X, self.mean, 1 / self.units, self.axes, self.variances**-0.5, inverse_rest
        )
        result += log_determinant + len(self.units) * np.log(2 * np.pi)
        result *= -0.5
        return result

    @property
    def _n_other(self) -> int:
        return len(self.units) - len(self.variances)

    def _assemble(self, along: Array, across: float, units: Array) -> Array:
        scaled = self.axes * units
        matrix = (scaled.T * (along - across)) @ scaled
        matrix[np.diag_indices_from(matrix)] += across * units**2
        return matrix

    def _require_regular(self) -> None:
        if not self.variances.all() or (self._n_other and not self.rest):
            raise np.linalg.LinAlgError(
                "The model's covariance is singular, so it has no inverse and no density: the "
                "data has no variance in some direction. Fit fewer components."
            )
