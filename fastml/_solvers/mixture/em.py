"""Expectation maximisation, on a whole data set or on one batch of a stream."""

import math
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastml._data.rows import Rows, add_each
from fastml._ext.maximisation import Tally
from fastml._solvers.gaussians import Gaussians
from fastml._solvers.mixture.hard_rows import component_sums
from fastml._solvers.mixture.model import Family, Maximiser, Mixture
from fastml._solvers.moments import Moments
from fastml._solvers.progress import Progress
from fastml._typing import Array

# Sums of squares may be this much larger than the variances that are taken from them, which
# leaves ten digits: well clear of the default floor.
MAX_CANCELLATION = 1e6


class Run(NamedTuple):
    mixture: Mixture
    bounds: list[float]  # mean log-likelihood before each M-step
    converged: bool = False
    stopped: bool = False  # by a callback

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -math.inf


def batch_em(
    rows: Rows,
    overall: Moments,
    family: Family,
    mixture: Mixture,
    *,
    tol: float,
    max_iter: int,
    progress: Progress,
    previous_bound: float = -math.inf,
) -> Run:
    """Iterate until the mean log-likelihood changes by less than `tol`.

    `overall` is the moments of `rows`, with a full scatter if the covariance is tied.
    """
    expectation = Expectation(rows, overall, family, mixture.means)
    maximiser, gaussians = Maximiser(family, expectation.summary), mixture.gaussians
    bounds: list[float] = []
    moved = True

    def snapshot() -> Run:
        return Run(deepcopy(mixture), bounds)

    for _ in progress.iterations(max_iter):
        if moved:  # from a fixed point, which only a tiny `tol` reaches, iterations repeat
            bound = expectation.step(gaussians)
            moved = maximiser.step()
            mixture, gaussians = maximiser.mixture, maximiser.gaussians
        bounds.append(bound)
        converged = abs(bound - previous_bound) < tol
        stopped = progress.report(-bound, snapshot)
        if converged or stopped:
            return Run(mixture, bounds, converged, stopped)
        previous_bound = bound
    return Run(mixture, bounds)


def online_step(
    rows: Rows, overall: Moments, family: Family, mixture: Mixture, step: float
) -> tuple[float, Mixture]:
    """Move the mixture's moments a fraction `step` of the way to those of a batch."""
    expectation = Expectation(rows, overall, family, mixture.means)
    bound, summary = expectation.step(mixture.gaussians), expectation.summary
    share = step / overall.weight
    summary = replace(summary, weight=share * summary.weight, scatter=share * summary.scatter)
    return bound, family.maximise(mixture.moments(1 - step) + summary)


class Expectation:
    """E-steps. Each overwrites the components' moments in `summary`."""

    def __init__(self, rows: Rows, overall: Moments, family: Family, means: Array) -> None:
        self._rows, self._overall, self._family = rows, overall, family
        self._full = family.form == "full"
        self._tally = Tally(means, self._full)
        counts, means, remainder, scatter = self._tally.arrays
        if self._full:
            self.summary = Moments(counts, means, remainder, scatter, "full")
        elif family.form == "tied":
            self.summary = Moments(counts, means, remainder, overall.scatter.copy(), "pooled")
        else:
            self.summary = Moments(counts, means, remainder, scatter[:, 0], "diagonal")

    def step(self, gaussians: Gaussians) -> float:
        """Returns the mean log-likelihood."""
        log_likelihood = self._run_pass(gaussians, self._tally, self._full)
        if gaussians.form == "tied":
            pooled = self._pooled_scatter(gaussians)
            self.summary.scatter[:] = (pooled + pooled.T) / 2
        return log_likelihood / self._rows.total_weight

    def _pooled_scatter(self, gaussians: Gaussians) -> Array:
        """The overall scatter less that of the means, which saves a pass nearly all its products.

        Where that cancels, the components are so far apart that a row belongs to just one, and the
        direct sum is cheap too.
        """
        overall, summary = self._overall, self.summary
        *_, diagonals = self._tally.arrays
        squares = diagonals.sum(axis=(0, 1))
        if (overall.squares / MAX_CANCELLATION > squares).any():
            each = Tally(summary.mean, True)
            self._run_pass(gaussians, each, full=True)
            *_, scatters = each.arrays
            return scatters.sum(axis=0)
        gaps = (summary.mean_from(overall.mean) - overall.remainder) * (overall.squares > 0)
        pooled = overall.scatter - (gaps.T * summary.weight) @ gaps
        np.fill_diagonal(pooled, squares)
        return pooled

    def _run_pass(self, gaussians: Gaussians, tally: Tally, full: bool) -> float:
        """Sums are taken about the old means, and once more if a mean moves too far for that."""
        counts, means, _, scatter = tally.arrays
        for _ in range(2):
            log_likelihood, sums = self._rows.reduce(
                component_sums, gaussians, means, full, merge=add_each
            )
            cancellation = tally.settle(sums)
            if not math.isfinite(log_likelihood) or math.isnan(cancellation):
                raise ValueError(
                    "The log-likelihood overflows: rows of X are too many standard deviations from "
                    "every component. Rescale X, or start closer to it."
                )
            if cancellation <= MAX_CANCELLATION:
                break
            squares, centred = _diagonals(sums[:, 2:]), _diagonals(scatter)
            floored = centred + counts[:, None] * self._family.floor(centred, counts.sum())
            if (squares / MAX_CANCELLATION <= floored).all():
                break
        return log_likelihood


def _diagonals(products: Array) -> Array:
    return products[:, 0] if products.shape[1] == 1 else products.diagonal(0, 1, 2)
