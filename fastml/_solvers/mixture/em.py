"""Expectation maximisation, on a whole data set or on one batch of a stream."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._data.rows import Block, Rows, add_each
from fastml._ext.centring import centre, settle
from fastml._ext.mixtures import expect
from fastml._solvers.gaussians import Gaussians
from fastml._solvers.mixture.model import SCATTERS, Family, Mixture
from fastml._solvers.moments import Moments
from fastml._solvers.progress import Progress
from fastml._typing import Array

# Sums of squares may be this much larger than the variances that are taken from them, which
# leaves ten digits: well clear of the default floor.
MAX_CANCELLATION = 1e6
ROUNDING = 1e-13  # a smaller relative change in a parameter is rounding error in the sums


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
    bounds: list[float] = []
    settled = False
    for _ in progress.iterations(max_iter):
        if not settled:  # from a fixed point, which only a tiny `tol` reaches, iterations repeat
            bound, summary = expectation(rows, overall, family, mixture)
            previous, mixture = mixture, family.maximise(summary)
            flat = math.isclose(bound, previous_bound, rel_tol=ROUNDING, abs_tol=ROUNDING)
            settled = flat and _coincide(previous, mixture)
        bounds.append(bound)
        converged = abs(bound - previous_bound) < tol
        stopped = progress.report(-bound, partial(Run, mixture, bounds))
        if converged or stopped:
            return Run(mixture, bounds, converged, stopped)
        previous_bound = bound
    return Run(mixture, bounds)


def _coincide(old: Mixture, new: Mixture) -> bool:
    """Whether all parameters agree to rounding, in units of each component's deviations."""
    if SCATTERS[new.form] == "diagonal":
        deviations, scales = np.sqrt(new.covariances).reshape(len(new.means), -1), new.covariances
    else:
        deviations = np.sqrt(new.covariances.diagonal(0, -2, -1))
        scales = deviations[..., None] * deviations[..., None, :]
    return bool(
        (abs(new.weights - old.weights) <= ROUNDING * new.weights).all()
        and (abs(new.means - old.means) <= ROUNDING * deviations).all()
        and (abs(new.covariances - old.covariances) <= ROUNDING * scales).all()
    )


def online_step(
    rows: Rows, overall: Moments, family: Family, mixture: Mixture, step: float
) -> tuple[float, Mixture]:
    """Move the mixture's moments a fraction `step` of the way to those of a batch."""
    bound, summary = expectation(rows, overall, family, mixture)
    share = step / overall.weight
    summary = replace(summary, weight=share * summary.weight, scatter=share * summary.scatter)
    return bound, family.maximise(mixture.moments(1 - step) + summary)


def expectation(
    rows: Rows, overall: Moments, family: Family, mixture: Mixture
) -> tuple[float, Moments]:
    """The E-step: the mean log-likelihood, and each component's moments."""
    if mixture.form != "tied":
        return _component_moments(rows, family, mixture, full=mixture.form == "full")

    # The pooled scatter is the overall one less that of the means, which saves the pass nearly
    # all its products. Where that cancels, the components are so far apart that a row belongs
    # to just one, and the direct sum is cheap too.
    bound, summary = _component_moments(rows, family, mixture, full=False)
    squares = summary.scatter.sum(axis=0)
    if (overall.squares / MAX_CANCELLATION <= squares).all():
        gaps = (summary.mean_from(overall.mean) - overall.remainder) * (overall.squares > 0)
        pooled = overall.scatter - (gaps.T * summary.weight) @ gaps
        np.fill_diagonal(pooled, squares)
    else:
        pooled = _component_moments(rows, family, mixture, full=True)[1].scatter.sum(axis=0)
    return bound, replace(summary, scatter=(pooled + pooled.T) / 2, kind="pooled")


def _component_moments(
    rows: Rows, family: Family, mixture: Mixture, *, full: bool
) -> tuple[float, Moments]:
    """Sums are taken about the old means, and once more if a mean moves too far for that."""
    gaussians, means = mixture.gaussians, mixture.means
    for _ in range(2):
        log_likelihood, counts, sums, scatter = rows.reduce(
            _expect, gaussians, means, full, merge=add_each
        )
        squares = scatter.diagonal(0, 1, 2) if full else scatter
        means, remainder, centred = np.array(means, np.float64), sums.copy(), squares.copy()
        cancellation = settle(counts, means, remainder, centred)
        if not math.isfinite(log_likelihood) or math.isnan(cancellation):
            raise ValueError(
                "The log-likelihood overflows: rows of X are too many standard deviations from "
                "every component. Rescale X, or start closer to it."
            )
        if cancellation <= MAX_CANCELLATION:
            break
        floored = centred + counts[:, None] * family.floor(centred, counts)
        if (squares / MAX_CANCELLATION <= floored).all():
            break

    if full:
        scatter = scatter.copy()
        centre(scatter, sums / np.sqrt(counts + (counts == 0))[:, None], centred)
    summary = Moments(
        counts, means, remainder, scatter if full else centred, "full" if full else "diagonal"
    )
    return log_likelihood / rows.total_weight, summary


def _expect(
    block: Block, gaussians: Gaussians, centres: Array, full: bool
) -> tuple[float, Array, Array, Array]:
    return expect(block.X, block.weight, gaussians, centres, full)
