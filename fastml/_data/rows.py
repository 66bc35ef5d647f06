"""The pass interface.

A pass runs a function over blocks of rows and merges the small summaries that it returns, in
an order fixed by the blocks alone. A solver written against `Rows` therefore works wherever
the blocks live. Because blocks may be in other processes, the function must be importable, its
arguments and summary must pickle, and it must not rely on side effects. A summary must hold no
view of its block, which would keep every block in memory.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

from fastml._data.features import as_features
from fastml._ext.checks import require_finite
from fastml._typing import Array, Matrix

Summary = TypeVar("Summary")


@dataclass(slots=True)
class Block:
    """One or more consecutive rows. Its arrays may be the user's own: never write to them."""

    X: Matrix
    y: Any = None  # int32 class codes (n,), or float64 targets (n,) or (n, n_targets)
    weight: Array | None = None  # float64 (n,); None means all ones
    start: int = 0  # index of the first row in the whole data set
    # Whatever saves a later pass some time. Any entry may vanish, or be older than the last
    # pass, so it must record what it was computed from, and may never change the answer.
    scratch: dict[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.X, self.y, self.weight, self.start)

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0])

    def select(self, picks: Array | slice, start: int = 0) -> "Block":
        y, weight = (None if part is None else part[picks] for part in (self.y, self.weight))
        return Block(self.X[picks], y, weight, start)

    def chunks(self, height: int) -> Iterator["Block"]:
        for first in range(0, self.n_rows, height):
            yield self.select(slice(first, first + height), self.start + first)


def _received(X: Matrix, y: Any, weight: Array | None, start: int) -> Block:
    """Arrays may come off the wire unaligned."""
    y, weight = (None if part is None else np.require(part, None, "A") for part in (y, weight))
    return Block(as_features(X), y, weight, start)


def stack(parts: list[Any]) -> Any:
    """Join per-row results, or tuples or lists of them, end to end."""
    first = parts[0]
    if first is None or len(parts) == 1:
        return first
    if isinstance(first, Block):
        return Block(*stack([(part.X, part.y, part.weight) for part in parts]))
    if isinstance(first, tuple | list):
        return type(first)(stack(list(column)) for column in zip(*parts))
    return sp.vstack(parts, format="csr") if sp.issparse(first) else np.concatenate(parts)


def add_each(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    """The merge for a summary that is a tuple of sums."""
    return tuple(None if a is None else a + b for a, b in zip(left, right))


def sum_by_class(codes: Array, weight: Array | None, n_classes: int) -> Array:
    """In pieces, since ``bincount`` widens the codes to 64 bits."""
    totals, length = np.zeros(n_classes), max(1 << 14, n_classes)
    for start in range(0, len(codes), length):
        piece = slice(start, start + length)
        totals += np.bincount(codes[piece], None if weight is None else weight[piece], n_classes)
    return totals


class Rows(ABC):
    """A data set, as something to run passes over."""

    n_rows: int
    n_features: int
    dtype: np.dtype[Any]
    is_sparse: bool
    is_weighted: bool
    in_memory = False
    _total_weight: float | None = None

    @abstractmethod
    def reduce(
        self,
        summarise: Callable[..., Summary],
        *args: Any,
        merge: Callable[[Summary, Summary], Summary] = operator.add,
    ) -> Summary:
        """Merge ``summarise(block, *args)`` over all blocks, earlier rows on the left."""

    @abstractmethod
    def map(self, compute: Callable[..., Array], *args: Any) -> Any:
        """``compute(block, *args)``, one entry per row; lazy where the rows are."""

    @abstractmethod
    def derive(self, change: Callable[..., Block], *args: Any) -> "Rows":
        """The data set made of ``change(block, *args)``, which keeps the number of rows."""

    def local(self, task: str, alternative: str) -> Block:
        """All rows as one block, for a `task` that cannot be done in passes."""
        raise TypeError(
            f"{task} needs all rows in memory, so it cannot run on a distributed collection. "
            f"{alternative}, or call .compute() on the data first."
        )

    def take(self, indices: Array) -> Block:
        """A copy of the rows at these ascending indices, of which there is at least one."""
        return stack(self.reduce(_rows_at, np.asarray(indices, np.intp)))

    def require_finite(self) -> None:
        """Raise if X holds NaN or infinity. Call it when a pass's summary is not finite."""
        self.reduce(_check_finite)

    def class_totals(self, n_classes: int) -> Array:
        """The sum of the weights in each class."""
        return self.reduce(_class_totals, n_classes)

    def count_weighted(self) -> int:
        """The number of rows whose weight is not zero."""
        return self.reduce(_count_weighted) if self.is_weighted else self.n_rows

    @property
    def total_weight(self) -> float:
        if not self.is_weighted:
            return float(self.n_rows)
        if self._total_weight is None:
            self._total_weight = self.reduce(_total_weight)
        return self._total_weight

    def _describe(self, block: Block) -> None:
        self.n_rows, self.n_features = block.X.shape
        self.dtype = block.X.dtype
        self.is_sparse = not isinstance(block.X, np.ndarray)
        self.is_weighted = block.weight is not None


class MemoryRows(Rows):
    """Rows in this process, memory maps included: one block, which kernels share out to threads."""

    in_memory = True

    def __init__(self, block: Block) -> None:
        self._block = block
        self._describe(block)

    def reduce(
        self, summarise: Callable[..., Summary], *args: Any, merge: Any = operator.add
    ) -> Summary:
        return summarise(self._block, *args)

    def map(self, compute: Callable[..., Array], *args: Any) -> Array:
        return compute(self._block, *args)

    def derive(self, change: Callable[..., Block], *args: Any) -> Rows:
        return MemoryRows(change(self._block, *args))

    def local(self, task: str, alternative: str) -> Block:
        return self._block


def _rows_at(block: Block, indices: Array) -> list[Block]:
    first, last = np.searchsorted(indices, [block.start, block.start + block.n_rows])
    return [block.select(indices[first:last] - block.start)] if first < last else []


def _check_finite(block: Block) -> int:
    require_finite(block.X)
    return 0


def _class_totals(block: Block, n_classes: int) -> Array:
    return sum_by_class(block.y, block.weight, n_classes)


def _count_weighted(block: Block) -> int:
    return block.n_rows if block.weight is None else int(np.count_nonzero(block.weight))


def _total_weight(block: Block) -> float:
    return float(block.n_rows if block.weight is None else block.weight.sum())
