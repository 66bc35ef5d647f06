"""Rows that are too many to convert at once, so that each pass converts a slice at a time."""

import functools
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


def is_too_large_to_copy(n_bytes: int) -> bool:
    return n_bytes > COPY_SHARE * total_memory()


def needs_slicing(X: Data) -> bool:
    """Whether X is a large memory map that kernels cannot read in place, such as one of bytes."""
    return (
        isinstance(X, np.memmap)
        and X.ndim == 2
        and X.dtype not in (FLOAT32, FLOAT64)
        and is_too_large_to_copy(8 * X.size)
    )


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
        return stack([compute(part, *args) for part in self._slices()])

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
