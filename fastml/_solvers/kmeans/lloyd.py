"""Lloyd's algorithm: label each row by its nearest centre, move each centre to its rows' mean."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastml._data.rows import Block, Rows, add_each
from fastml._ext.centers import inertia
from fastml._ext.cluster_sums import recenter
from fastml._solvers.kmeans.labelling import Tracker
from fastml._solvers.kmeans.reseeding import reseed
from fastml._solvers.moments import moments
from fastml._solvers.progress import Progress
from fastml._typing import Array

SAME_INERTIA = 1e-12  # a later start must win by more than rounding
TINY = 1e-154  # the squares of smaller numbers underflow


class Clustering(NamedTuple):
    centers: Array  # float64, though rounded to the rows' type
    inertia: float
    n_occupied: int  # clusters that have any weight
    losses: list[float]  # the inertia at the start of each iteration
    converged: bool
    cancelled: bool  # by a callback

    @property
    def n_iter(self) -> int:
        return len(self.losses)


def lloyd(
    rows: Rows,
    centers: Array,
    *,
    max_iter: int = 300,
    tol: float = 1e-4,
    progress: Progress | None = None,
) -> Clustering:
    """Iterate until the centres' squared moves sum to `tol` times the mean variance, or less."""
    return best_lloyd(rows, [centers], max_iter, tol, False, progress or Progress())


def best_lloyd(
    rows: Rows,
    starts: Iterable[Array],
    max_iter: int,
    tol: float,
    on_sphere: bool,
    progress: Progress,
) -> Clustering:
    """The best result from several starts. `on_sphere` keeps the centres at length 1."""
    threshold = move_threshold(rows, tol)
    best = None
    for centers in starts:
        result = _iterate(rows, centers, max_iter, threshold, on_sphere, progress)
        if best is None or result.inertia < best.inertia * (1 - SAME_INERTIA):
            best = result
        if result.cancelled:
            break
    assert best is not None
    return best


def move_threshold(rows: Rows, tol: float) -> float:
    if tol == 0:
        return 0.0
    found = moments(rows, "diagonal")
    return float(found.scatter.sum()) / found.weight / rows.n_features * tol


def require_no_underflow(centers: Array, inertia: float) -> None:
    if inertia < TINY**2 and 0 < np.abs(centers).max() < TINY:
        raise ValueError("Squared distances underflow float64. Scale X up.")


def _iterate(
    rows: Rows, centers: Array, max_iter: int, threshold: float, on_sphere: bool, progress: Progress
) -> Clustering:
    centers = np.ascontiguousarray(centers, np.float64)
    losses = []
    converged = cancelled = False
    for iteration in progress.iterations(max_iter):
        sums, weights, loss = rows.reduce(_summarise, centers, iteration == 1, merge=add_each)
        refilled = None
        if np.count_nonzero(weights) < len(weights):
            refilled = reseed(rows, centers, np.flatnonzero(weights == 0))
            sums, weights = refilled or (sums, weights)
        move = recenter(sums, weights, centers, on_sphere)
        if move:
            centers = sums
        losses.append(loss)
        converged = move == 0 or (move <= threshold and not refilled)
        cancelled = progress.report(loss / 2 if on_sphere else loss, lambda c=centers: c)  # type: ignore[misc]
        if converged or cancelled:
            break
    if rows.dtype == np.float32:  # so that the labels are those of the centres that are kept
        centers = centers.astype(np.float32).astype(np.float64)
    weights, loss = rows.reduce(_assess, centers, merge=add_each)
    require_no_underflow(centers, loss)
    return Clustering(centers, loss, int(np.count_nonzero(weights)), losses, converged, cancelled)


def _summarise(block: Block, centers: Array, is_start: bool) -> tuple[Array, Array, float]:
    tracker = Tracker.take(block, centers, afresh=is_start)
    summary = tracker.summarise(centers)
    tracker.keep(block)
    return summary


def _assess(block: Block, centers: Array) -> tuple[Array, float]:
    """The clusters' weights, and the inertia to full precision."""
    tracker = Tracker.take(block, centers)
    weights = tracker.summarise(centers)[1]
    loss = inertia(block.X, centers, tracker.assignment.labels, block.weight)
    tracker.keep(block)
    return weights, loss
