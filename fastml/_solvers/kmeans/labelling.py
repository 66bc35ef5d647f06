"""Labelling one block's rows, and what the block remembers to make that cheap next time."""

import math

import numpy as np

from fastml._data.rows import Block
from fastml._ext.assignment import Assignment, nearest_directly
from fastml._ext.centers import all_distances, inertia
from fastml._ext.cluster_sums import ClusterSums
from fastml._ext.hamerly import Hamerly
from fastml._ext.yinyang import Yinyang
from fastml._solvers.budget import spare_bytes
from fastml._typing import Array, Matrix

FEW_ROWS = 4  # fewer are compared directly: packing the centres would cost more
# Bounds for groups of centres pay on rows this long, with this many centres, and where one row's
# distances take this many multiply-adds: more if the rows must be rounded again in every pass.
GROUP_FEATURES, GROUP_MIN_CENTERS = range(16, 2**16), 8
GROUP_MIN_WORK, GROUP_MIN_UNKEPT_WORK = 2048, 6000
GROUP_SHARE = 1 / 3  # of the spare memory, which they may take
GROUP_UNIT = 16  # centres in the widest vector
PANELS_MAX_CENTERS = 128  # with more, loading the rows is too small a part of a pass to keep them


class Tracker:
    """A block's labels, bounds and cluster sums, as of the last centres that it saw.

    Take it out of the scratch to use it, and `keep` it afterwards: a pass that fails halfway
    then leaves nothing behind.
    """

    def __init__(self, block: Block, centers: Array) -> None:
        self.k = len(centers)
        self.assignment = _bounded_assignment(block.X, centers)
        self.sums = ClusterSums(block.X, block.weight, self.k)

    @classmethod
    def take(cls, block: Block, centers: Array, afresh: bool = False) -> "Tracker":
        tracker: Tracker | None = block.scratch.pop("k-means", None)
        if tracker is None or tracker.k != len(centers) or afresh:
            del tracker  # frees its memory first
            return cls(block, centers)
        return tracker

    def keep(self, block: Block) -> None:
        block.scratch["k-means"] = self

    def summarise(self, centers: Array) -> tuple[Array, Array, float]:
        """Each cluster's weighted sum and weight, and the inertia to about 8 digits."""
        n_moved = self.assignment.update(centers)
        return self.sums.update(centers, self.assignment.labels, n_moved)


def nearest_labels(block: Block, centers: Array) -> Array:
    """The int32 index of each row's nearest centre, the lowest where several tie."""
    tracker = block.scratch.pop("k-means", None)
    if tracker is not None and tracker.k == len(centers):
        assignment = tracker.assignment
    elif block.n_rows < FEW_ROWS:
        return nearest_directly(block.X, centers)
    else:
        assignment = Hamerly(block.X, len(centers), False)
    assignment.update(centers)
    return assignment.labels


def block_inertia(block: Block, centers: Array) -> float:
    return inertia(block.X, centers, nearest_labels(block, centers), block.weight)


def _bounded_assignment(X: Matrix, centers: Array) -> Assignment:
    (n, d), k, max_bytes = X.shape, len(centers), spare_bytes(X)
    min_work = GROUP_MIN_WORK if max_bytes > 2 * n * d else GROUP_MIN_UNKEPT_WORK
    max_groups = int(GROUP_SHARE * max_bytes) // (4 * n)
    if max_groups and d in GROUP_FEATURES and k >= GROUP_MIN_CENTERS and k * d >= min_work:
        return Yinyang(X, _spatial_order(centers, np.arange(k)), max_groups, max_bytes)
    return Hamerly(X, k, True, max_bytes if k <= PANELS_MAX_CENTERS else 0)


def _spatial_order(centers: Array, labels: Array) -> list[int]:
    """Halve the centres again and again, across the line between two that lie far apart."""
    if len(labels) <= GROUP_UNIT:
        return list(labels.tolist())
    points = centers[labels]
    one_end = all_distances(points, points[:1]).argmax()
    from_one_end = all_distances(points, points[[one_end]])[:, 0]
    from_other_end = all_distances(points, points[[from_one_end.argmax()]])[:, 0]
    labels = labels[np.argsort(from_one_end**2 - from_other_end**2)]
    half = GROUP_UNIT * math.ceil(len(labels) / GROUP_UNIT / 2)
    return _spatial_order(centers, labels[:half]) + _spatial_order(centers, labels[half:])
