"""Labelling one block's rows, and what the block remembers to make that cheap next time."""

import numpy as np

from fastml._data.rows import Block
from fastml._ext.assignment import Assignment, nearest_directly
from fastml._ext.centers import inertia
from fastml._ext.cluster_sums import ClusterSums
from fastml._ext.hamerly import Hamerly
from fastml._ext.yinyang import Yinyang
from fastml._typing import Array, Matrix

FEW_ROWS = 4  # fewer are compared directly: packing the centres would cost more
# Bounds for groups of centres pay for their upkeep only with this many centres, on rows this
# long, and where one row's distances cost this many multiply-adds.
GROUP_MIN_CENTERS, GROUP_MIN_FEATURES, GROUP_MIN_WORK = 48, 24, 6000
# They may take this share of X's memory, and this many bytes.
GROUP_SHARE, GROUP_BYTES = 0.25, 2**30


class Tracker:
    """A block's labels, bounds and cluster sums, as of the last centres that it saw.

    Take it out of the scratch to use it, and `keep` it afterwards: a pass that fails halfway
    then leaves nothing behind.
    """

    def __init__(self, block: Block, k: int) -> None:
        self.k = k
        self.assignment = _bounded_assignment(block.X, k)
        self.sums = ClusterSums(block.X, block.weight, k)

    @classmethod
    def take(cls, block: Block, k: int) -> "Tracker":
        tracker: Tracker | None = block.scratch.pop("k-means", None)
        return tracker if tracker is not None and tracker.k == k else cls(block, k)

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


def _bounded_assignment(X: Matrix, k: int) -> Assignment:
    n_rows, d = X.shape
    pays = k >= GROUP_MIN_CENTERS and d >= GROUP_MIN_FEATURES and k * d >= GROUP_MIN_WORK
    if pays and isinstance(X, np.ndarray):
        max_groups = int(min(GROUP_SHARE * X.nbytes, GROUP_BYTES)) // (4 * n_rows)
        if max_groups > 2:
            return Yinyang(X, k, max_groups)
    return Hamerly(X, k)
