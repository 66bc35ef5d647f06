"""Mini-batch k-means: each centre is the running mean of all the rows ever labelled with it."""

from typing import NamedTuple

import numpy as np

from fastml._data.rows import Block, MemoryRows
from fastml._ext.cluster_sums import absorb
from fastml._solvers.kmeans.labelling import nearest_labels
from fastml._solvers.kmeans.sampling import Sampler, dense_rows
from fastml._solvers.progress import Progress
from fastml._typing import Array

REASSIGN_AFTER = 10  # rows for each cluster: enough for small counts to mean something


class Stream(NamedTuple):
    centers: Array
    counts: Array  # the weight that each centre has absorbed
    n_unchecked: int = 0  # rows seen since starved centres were last looked for


class Schedule(NamedTuple):
    batch_size: int
    max_steps: int
    threshold: float  # on the sum of the centres' squared moves; 0 turns the test off
    patience: int | None  # steps without a new low in the smoothed loss
    reassignment_ratio: float


class MiniBatchFit(NamedTuple):
    stream: Stream
    losses: list[float]  # smoothed inertia for each unit of weight, after each step
    stopped: bool  # before the steps ran out


def step(
    stream: Stream, batch: Block, reassignment_ratio: float, rng: np.random.Generator
) -> tuple[Stream, float]:
    """Absorb a batch. Also returns its inertia about the centres as they were."""
    labels = nearest_labels(batch, stream.centers)
    centers, counts, loss = absorb(batch.X, batch.weight, labels, stream.centers, stream.counts)
    n_unchecked = stream.n_unchecked + batch.n_rows
    if n_unchecked >= REASSIGN_AFTER * len(counts) or not stream.counts.all():
        _reassign(centers, counts, batch, reassignment_ratio, rng)
        n_unchecked = 0
    return Stream(centers, counts, n_unchecked), loss


def descend(
    sampler: Sampler, centers: Array, schedule: Schedule, progress: Progress
) -> MiniBatchFit:
    stream = Stream(centers, np.zeros(len(centers)))
    smoothing = min(1.0, 2 * schedule.batch_size / (sampler.rows.n_rows + 1))
    rng = sampler.rng.spawn(1)[0]  # its own, since batches may be drawn ahead of their use
    batches = sampler.batches(schedule.batch_size)
    losses: list[float] = []
    lowest, n_stalled = np.inf, 0
    for n_steps in progress.iterations(schedule.max_steps):
        before = stream.centers
        stream, loss = step(stream, Block(next(batches)), schedule.reassignment_ratio, rng)
        loss /= schedule.batch_size
        if n_steps > 2:  # the first step's loss is that of the start, which would linger
            loss = (1 - smoothing) * losses[-1] + smoothing * loss
        losses.append(loss)
        if progress.report(loss * sampler.rows.total_weight, lambda c=stream.centers: c):  # type: ignore[misc]
            return MiniBatchFit(stream, losses, True)
        if n_steps == 1:
            continue
        lowest, n_stalled = min(lowest, loss), 0 if loss < lowest else n_stalled + 1
        has_stalled = schedule.patience is not None and n_stalled >= schedule.patience
        if has_stalled or (
            schedule.threshold and np.sum((stream.centers - before) ** 2) <= schedule.threshold
        ):
            return MiniBatchFit(stream, losses, True)
    return MiniBatchFit(stream, losses, False)


def _reassign(
    centers: Array, counts: Array, batch: Block, ratio: float, rng: np.random.Generator
) -> None:
    """In place, move centres whose count is under `ratio` times the highest to random rows."""
    n_starved = np.count_nonzero(counts < ratio * counts.max())
    if not n_starved:
        return
    n_rows = MemoryRows(batch).count_weighted()
    order = np.argsort(counts, kind="stable")
    starved = order[: min(n_starved, n_rows // 2, len(counts) - 1)]
    odds = None if batch.weight is None else batch.weight / batch.weight.sum()
    picks = rng.choice(batch.n_rows, len(starved), replace=False, p=odds)
    centers[starved] = dense_rows(batch.X, picks)
    counts[starved] = counts[order[len(starved)]]  # or they would be moved again at once
