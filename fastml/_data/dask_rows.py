"""Passes over a Dask array or DataFrame: one task per chunk, merged in a fixed tree."""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import cloudpickle
import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from distributed import get_client

from fastml._data.rows import Block, Rows, Summary
from fastml._ext.threads import one_thread
from fastml._memory import total_memory

FAN_IN = 8  # summaries per merge: few tasks, and few summaries in one worker at a time
# Blocks stay on the workers, with their scratch, while they fill no more than this share of
# memory. Larger data is read again in every pass.
RESIDENT_SHARE = 0.2


class Parcel:
    """A value that Dask neither searches for tasks nor takes apart to send.

    Arrays that it sends itself arrive as views of a message: read-only, and not aligned.
    """

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, (cloudpickle.dumps(self.content, protocol=4),)


class Call:
    """A function with its trailing arguments."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.name = getattr(function, "__name__", "pass").strip("_")
        self.parcel = Parcel((function, args))

    def __call__(self, *leading: Any) -> Any:
        function, args = self.parcel.content
        if threading.current_thread() is threading.main_thread():
            return function(*leading, *args)
        with one_thread():  # the scheduler already runs a task on each core
            return function(*leading, *args)

    def on_each(self, chunks: list[Any], *, heavy: bool = False) -> list[Any]:
        """A `heavy` call travels to each worker once, at the price of a round trip."""
        call = dask.delayed(self, traverse=False, pure=False) if heavy else self
        run = dask.delayed(operator.call, name=self.name, pure=False)
        return [run(call, chunk) for chunk in chunks]


class DaskRows(Rows):
    """`blocks` are delayed Blocks of the given `lengths`, none of them empty."""

    def __init__(self, blocks: list[Any], lengths: list[int], n_features: int) -> None:
        self._resident = 8 * sum(lengths) * n_features <= RESIDENT_SHARE * _cluster_memory()
        self._blocks = list(dask.persist(*blocks)) if self._resident else blocks
        self._lengths = lengths
        self._outline = Call(_outline).on_each(self._blocks[:1])[0].compute()
        self._describe(self._outline)
        self.n_rows = sum(lengths)

    def reduce(
        self, summarise: Callable[..., Summary], *args: Any, merge: Any = operator.add
    ) -> Summary:
        level = Call(_summarise, summarise, args).on_each(self._blocks)
        merge_group = dask.delayed(_merge_in_order, pure=False)
        while len(level) > FAN_IN:
            level = [
                merge_group(merge, *level[i : i + FAN_IN]) for i in range(0, len(level), FAN_IN)
            ]
        return _merge_in_order(merge, *_fetch(level)).content

    def map(self, compute: Callable[..., Any], *args: Any) -> Any:
        pieces = Call(compute, *args).on_each(self._blocks)
        return join_lazily(pieces, self._lengths, compute(self._outline, *args))

    def derive(self, change: Callable[..., Block], *args: Any) -> Rows:
        n_features = change(self._outline, *args).X.shape[1]
        return DaskRows(Call(change, *args).on_each(self._blocks), self._lengths, n_features)


def join_lazily(pieces: list[Any], lengths: list[Any], example: Any) -> Any:
    """One Dask array from delayed per-row results that look like `example`."""
    if isinstance(example, tuple):
        return tuple(
            join_lazily([piece[i] for piece in pieces], lengths, part)
            for i, part in enumerate(example)
        )
    if isinstance(example, list):
        return list(join_lazily(pieces, lengths, tuple(example)))
    meta = example[:0, :0] if sp.issparse(example) else np.empty((0,) * example.ndim, example.dtype)
    chunks = [
        da.from_delayed(piece, (length, *example.shape[1:]), meta=meta)
        for piece, length in zip(pieces, lengths)
    ]
    return da.concatenate(chunks)


def _fetch(parts: list[Any]) -> Any:
    """Like ``dask.compute``, without its last task, which first gathers them on one worker."""
    graph = HighLevelGraph.merge(*(part.dask for part in parts))
    return get_scheduler(collections=parts)(graph, [part.key for part in parts])


def _unwrap(pickled: bytes) -> Parcel:
    return Parcel(cloudpickle.loads(pickled))


def _summarise(block: Block, summarise: Callable[..., Any], args: tuple[Any, ...]) -> Parcel:
    return Parcel(summarise(block, *args))


def _merge_in_order(merge: Callable[[Any, Any], Any], *summaries: Parcel) -> Parcel:
    return Parcel(functools.reduce(merge, (summary.content for summary in summaries)))


def _outline(block: Block) -> Block:
    """A copy of one row, which shows the types and widths of all."""
    return block.select(np.zeros(1, np.intp))


def _cluster_memory() -> int:
    try:
        workers = get_client().scheduler_info(n_workers=-1)["workers"].values()
    except ValueError:  # no cluster: the local scheduler
        workers = []
    return sum(worker["memory_limit"] or 0 for worker in workers) or total_memory()


@sizeof.register(Block)
def _block_bytes(block: Block) -> int:
    return int(sizeof(block.X) + sizeof(block.y) + sizeof(block.weight))
