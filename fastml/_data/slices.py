"""Rows that must be converted to floats, and are so many that it is done a slice at a time."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastml._data.features import FLOAT32, FLOAT64, as_features
from fastml._data.rows import Block, Rows, Summary, stack
from fastml._memory import require_memory, total_memory
from fastml._typing import Array, Data

COPY_SHARE = 0.2  # of memory: a larger copy of rows that are mapped from a file is never made
SLICE_VALUES = 2**21
FEWEST_SLICES = 2


def is_too_large_to_copy(n_bytes: int) -> bool:
    return n_bytes > COPY_SHARE * total_memory()


def converts_in_slices(X: Data) -> bool:
    """Whether X is an array of several slices that kernels cannot read in place, such as bytes."""
    return (
        type(X) in (np.ndarray, np.memmap)
        and X.size > FEWEST_SLICES * SLICE_VALUES
        and X.ndim == 2
        and X.dtype not in (FLOAT32, FLOAT64)
    )


def needs_slicing(X: Data) -> bool:
    """Whether X is such an array, mapped from a file, and too large to convert at once."""
    return type(X) is np.memmap and converts_in_slices(X) and is_too_large_to_copy(8 * X.size)


def apply_in_slices(method: Callable[[Array], Any], X: Array) -> Any:
    """``method(X)``, for one that treats each row alone. A converted slice stays in cache."""
    must_slice, X = needs_slicing(X), np.asarray(X)
    # Joining wide results would cost more than the slices save.
    if not must_slice and not _is_narrow(method(X[:1]), X.shape[1]):
        return method(X)
    return _joined((method(part.X) for part in slices(Block(X))), len(X))


def slices(block: Block) -> Iterator[Block]:
    return block.chunks(1 + SLICE_VALUES // block.X.shape[1])


def in_floats(block: Block) -> Block:
    return Block(as_features(np.asarray(block.X)), block.y, block.weight, block.start)


class SlicedRows(Rows):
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
        return _joined((compute(part, *args) for part in self._slices()), self.n_rows)

    def derive(self, change: Callable[..., Block], *args: Any) -> Rows:
        return SlicedRows(self._block, lambda part: change(self._change(part), *args))

    def local(self, task: str, alternative: str) -> Block:
        n_bytes = self.n_rows * self.n_features * self.dtype.itemsize
        require_memory(n_bytes, task, f"{alternative}, or save X as floats.")
        return self._whole

    @functools.cached_property
    def _whole(self) -> Block:
        return self._change(self._block)

    def _slices(self) -> Iterator[Block]:
        return map(self._change, slices(self._block))


def _is_narrow(result: Any, n_features: int) -> bool:
    return type(result) is np.ndarray and 2 * result.size <= n_features


def _joined(parts: Iterator[Any], n_rows: int) -> Any:
    """`stack`, without holding arrays twice."""
    first = next(parts)
    if type(first) is not np.ndarray:
        return stack([first, *parts])
    require_memory(first[:1].nbytes * n_rows, f"A result of {n_rows} rows", "Pass fewer at once.")
    joined, start = np.empty_like(first, shape=(n_rows, *first.shape[1:])), 0
    for part in itertools.chain([first], parts):
        joined[start : start + len(part)] = part
        start += len(part)
    return joined
