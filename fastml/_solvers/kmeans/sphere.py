"""Rows as directions. Between unit vectors, the squared distance is twice 1 - cosine."""

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._data.slices import SlicedRows, is_too_large_to_copy
from fastml._ext.centers import all_distances
from fastml._ext.directions import unit_rows
from fastml._typing import Array, Matrix


def directions(rows: Rows) -> Rows:
    """Rows of length 1. A row of zeros has no direction, so it loses its weight."""
    n_bytes = rows.n_rows * rows.n_features * rows.dtype.itemsize
    if rows.in_memory and not rows.is_sparse and is_too_large_to_copy(n_bytes):
        return SlicedRows(rows.local("Slicing", "Use a Dask array"), _unit_block)
    return rows.derive(_unit_block)


def cosine_loss(rows: Rows, unit: Rows, inertia: float) -> float:
    """The weighted sum of 1 - cosine, where a row of zeros has a cosine of 0."""
    return inertia / 2 + max(rows.total_weight - unit.total_weight, 0.0)


def cosine_distances(X: Matrix, centers: Array) -> Array:
    X, is_zero = unit_rows(X)
    distances = all_distances(X, centers)
    distances *= distances
    distances /= 2
    distances[is_zero] = 1
    return distances


def _unit_block(block: Block) -> Block:
    X, is_zero = unit_rows(block.X)
    weight = np.where(is_zero, 0.0, 1.0 if block.weight is None else block.weight)
    return Block(X, None, weight, block.start)
