"""Choosing rows in a pass. No choice depends on where the blocks are cut."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from fastml._data.rows import Block, Rows, stack
from fastml._ext.columns import take_columns
from fastml._typing import Array, Matrix

Ranked: TypeAlias = tuple[Array, Array]  # distinct positive scores, descending, and their rows

# One pass fetches many batches: this many at first, then twice as many, up to this many values.
FIRST_FETCH, MAX_FETCH_VALUES = 8, 2**22
FEW_BATCHES = 8  # rows that fill no more are drawn often enough to repay a copy in C order


def dense_rows(X: Matrix, picks: Array) -> Array:
    """A C-ordered float64 copy."""
    part = X[picks]
    return np.ascontiguousarray(part if isinstance(part, np.ndarray) else part.toarray(), float)


def highest(block: Block, scores: Array, count: int) -> Ranked:
    """The first row to have each of the `count` highest positive scores."""
    first = max(len(scores) - count, 0)
    levels = np.unique(np.partition(scores, first)[first:])
    if len(levels) < count:  # some are equal, so lower ones count too
        levels = np.unique(scores)[-count:]
    picks = np.flatnonzero((scores >= levels[0]) & (scores > 0))
    picks = picks[np.unique(-scores[picks], return_index=True)[1]]
    return scores[picks], dense_rows(block.X, picks)


def keep_highest(count: int, left: Ranked, right: Ranked) -> Ranked:
    """The merge for `highest`."""
    scores, points = stack([left, right])
    kept = np.unique(-scores, return_index=True)[1][:count]
    return scores[kept], points[kept]


def race(block: Block, odds: Array, count: int, seed: int) -> Ranked:
    """Draw without replacement: each row's score is its odds over an exponential variate."""
    stream = np.random.PCG64(seed).advance(block.start)
    waits = -np.log1p(-np.random.Generator(stream).random(block.n_rows))
    return highest(block, odds / (waits + np.finfo(float).eps), count)


class Sampler:
    """Draws rows with replacement, by weight. The copies that it returns have no weights."""

    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self.rows, self.rng = rows, rng
        if rows.is_weighted:
            self.starts, totals = map(np.array, zip(*rows.reduce(_start_and_weight)))
            self.edges = np.cumsum([0, *totals])

    def draw(self, count: int) -> Matrix:
        """In the order of the data set."""
        return self._rows_at(np.sort(self.rng.random(count)))

    def batches(self, size: int) -> Iterator[Matrix]:
        """What `draw` would return again and again. Distant rows are fetched well ahead."""
        if self.rows.in_memory and self.rows.n_rows <= FEW_BATCHES * size:
            self.rows = self.rows.derive(_in_c_order)
        while self.rows.in_memory:
            yield self.draw(size)
        n_batches = FIRST_FETCH
        while True:
            uniforms = np.sort(self.rng.random((n_batches, size)), axis=1)
            ascending = np.sort(uniforms, axis=None)
            X = self._rows_at(ascending)
            for picks in np.searchsorted(ascending, uniforms):
                yield _gather(X, picks)
            if 2 * X.size <= MAX_FETCH_VALUES:
                n_batches *= 2

    def _rows_at(self, uniforms: Array) -> Matrix:
        """The rows at these ascending shares of the total weight."""
        if not self.rows.is_weighted:
            indices = (uniforms * self.rows.n_rows).astype(np.intp)
            return stack(self.rows.reduce(_rows_at_indices, indices))
        targets = uniforms * np.nextafter(self.edges[-1], 0)
        return stack(self.rows.reduce(_rows_at_weights, self.starts, self.edges, targets))


def _in_c_order(block: Block) -> Block:
    X = np.ascontiguousarray(block.X) if isinstance(block.X, np.ndarray) else block.X
    return Block(X, None, block.weight, block.start, block.scratch)


def _gather(X: Matrix, picks: Array) -> Matrix:
    """X[picks], read in the order in which X is stored."""
    if not isinstance(X, np.ndarray) or not (X.flags.forc and len(picks)):
        return X[picks]
    if X.flags.c_contiguous:
        return X.take(picks, axis=0)
    return take_columns(X.T, picks).astype(X.dtype, copy=False)


def _rows_at_indices(block: Block, indices: Array) -> list[Matrix]:
    first, last = indices.searchsorted([block.start, block.start + block.n_rows])
    return [_gather(block.X, indices[first:last] - block.start)]


def _start_and_weight(block: Block) -> list[tuple[int, float]]:
    return [(block.start, _running_weight(block)[-1])]


def _rows_at_weights(block: Block, starts: Array, edges: Array, targets: Array) -> list[Matrix]:
    index = np.searchsorted(starts, block.start)
    first, last = np.searchsorted(targets, edges[index : index + 2])
    running = _running_weight(block)
    own = np.minimum(targets[first:last] - edges[index], np.nextafter(running[-1], 0))
    return [_gather(block.X, np.searchsorted(running, own, side="right"))]


def _running_weight(block: Block) -> Array:
    if "running weight" not in block.scratch:
        weight = np.ones(block.n_rows) if block.weight is None else block.weight
        block.scratch["running weight"] = np.cumsum(weight)
    return block.scratch["running weight"]
