"""Filling empty clusters with the rows that lie farthest from their own centres.

A row takes all its copies with it, so that a weight of k acts like k repeats.
"""

import functools
from collections.abc import Iterator

import numpy as np

from fastml._data.rows import Block, Rows, add_each
from fastml._ext.centers import own_distances
from fastml._solvers.kmeans.labelling import Tracker
from fastml._solvers.kmeans.sampling import Ranked, highest, keep_highest
from fastml._typing import Array

SLICE_ROWS = 2**16  # bounds the memory for distances


def reseed(rows: Rows, centers: Array, empty: Array) -> tuple[Array, Array] | None:
    """The clusters' sums and weights once rows have moved into `empty`; None if none can."""
    merge = functools.partial(keep_highest, len(empty))
    distances, points = rows.reduce(_farthest, centers, len(empty), merge=merge)
    if not len(distances):
        return None
    return rows.reduce(_summarise_moved, centers, distances, points, empty, merge=add_each)


def _farthest(block: Block, centers: Array, count: int) -> Ranked:
    tracker = Tracker.take(block, centers)
    found = (highest(part, far, count) for part, far in _distances(block, tracker, centers))
    farthest = functools.reduce(functools.partial(keep_highest, count), found)
    tracker.keep(block)
    return farthest


def _summarise_moved(
    block: Block, centers: Array, distances: Array, points: Array, empty: Array
) -> tuple[Array, Array]:
    tracker = Tracker.take(block, centers)
    tracker.assignment.update(centers)
    labels = tracker.assignment.labels.copy()
    for part, far in _distances(block, tracker, centers):
        picks = np.flatnonzero(far >= distances[-1])
        if len(picks):
            ranks = np.searchsorted(-distances, -far[picks]).astype(np.int32)
            is_copy = own_distances(part.X[picks], points, ranks) == 0
            labels[part.start + picks[is_copy]] = empty[ranks[is_copy]]
    sums, weights, _ = tracker.sums.update(centers, labels, len(points))
    tracker.keep(block)
    return sums, weights


def _distances(block: Block, tracker: Tracker, centers: Array) -> Iterator[tuple[Block, Array]]:
    """Slices of the block, and squared distances that are zero for rows that must not move."""
    tracker.assignment.update(centers)
    # The mean of identical rows may miss them by a rounding.
    rounding = np.sum((4 * np.finfo(float).eps * centers) ** 2, axis=1)
    for part in Block(block.X, tracker.assignment.labels, block.weight).chunks(SLICE_ROWS):
        far = own_distances(part.X, centers, part.y)
        far[far <= rounding[part.y]] = 0
        yield part, far if part.weight is None else far * (part.weight > 0)
