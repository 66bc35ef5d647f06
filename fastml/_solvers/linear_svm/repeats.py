"""Rows that repeat, target and all, as one row with their total weight.

With few distinct rows, whole crowds of them sit on a hinge's corner, and no working set is small.
"""

import numpy as np

from fastml._data.rows import Block
from fastml._ext.products import project
from fastml._typing import Array

FEWEST_ROWS = 1500  # with fewer, looking costs more than it can save
MOST_COLUMNS = 1000  # wider rows hardly ever repeat
PROBED_ROWS, THINNING = 2000, 6  # the sample's size, and the fewest rows for each one in it
CHUNK_ROWS = 1 << 14


def merge_repeats(block: Block) -> Block:
    """The block itself, unless most rows of a sample are repeats."""
    if block.n_rows < FEWEST_ROWS or block.X.shape[1] > MOST_COLUMNS:
        return block
    probe = block.select(slice(None, None, max(block.n_rows // PROBED_ROWS, THINNING)))
    if 2 * len(np.unique(_keys(probe))) > probe.n_rows:
        return block
    distinct, groups = np.unique(_keys(block), return_inverse=True)
    members = np.empty(len(distinct), np.intp)
    members[groups] = np.arange(block.n_rows)
    merged = block.select(members)
    for ours in block.chunks(CHUNK_ROWS):  # different rows may share a key
        theirs = merged.select(groups[ours.start : ours.start + ours.n_rows])
        if (ours.X != theirs.X).sum() or (ours.y != theirs.y).any():
            return block
    return Block(merged.X, merged.y, np.bincount(groups, block.weight).astype(np.float64))


def _keys(block: Block) -> Array:
    direction = np.cos(np.arange(1.0, block.X.shape[1] + 1) ** 2)  # no integer relation holds
    return project(block.X, direction[None])[:, 0] + block.y
