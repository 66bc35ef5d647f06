"""Rows as directions. Between unit vectors, the squared distance is twice 1 - cosine."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastml._data.rows import Block, Rows, Summary, stack
from fastml._ext.centers import all_distances
from fastml._ext.directions import unit_rows
from fastml._memory import total_memory
from fastml._typing import Array, Matrix

COPY_SHARE = 0.2  # of memory: larger rows, which may be mapped from a file, are never copied whole
SLICE_VALUES = 2**22


def directions(rows: Rows) -> Rows:
    """Rows of length 1. A row of zeros has no direction, so it loses its weight."""
    n_bytes = rows.n_rows * rows.n_features * rows.dtype.itemsize
    if rows.in_memory and not rows.is_sparse and n_bytes > COPY_SHARE * total_memory():
        return _SlicedRows(rows.local("Slicing", "Use a Dask array"), _unit_block)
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


class _SlicedRows(Rows):
    """``change(block)``, made afresh in every pass, one slice at a time."""

    def __init__(self, block: Block, change: Callable[[Block], Block]) -> None:
        self._block, self._change = block, change
        self._describe(change(block.select(slice(1))))
        self.n_rows = block.n_rows

    def reduce(
        self, summarise: Callable[..., Summary], *args: Any, merge: Any = operator.add
    ) -> Summary:
        return functools.reduce(merge, (summarise(part, *args) for part in self._slices()))

    def map(self, compute: Callable[..., Array], *args: Any) -> Array:
        return stack([compute(part, *args) for part in self._slices()])

    def derive(self, change: Callable[..., Block], *args: Any) -> Rows:
        return _SlicedRows(self._block, lambda part: change(self._change(part), *args))

    def _slices(self) -> Iterator[Block]:
        step = 1 + SLICE_VALUES // self.n_features
        for start in range(0, self.n_rows, step):
            yield self._change(self._block.select(slice(start, start + step), start))
