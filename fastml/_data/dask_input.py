"""Dask collections as users hold them, cut into chunks of whole rows that line up."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp

from fastml._data.dask_rows import Call, DaskRows, join_lazily
from fastml._data.features import as_features, estimator_features
from fastml._data.rows import Block, stack
from fastml._typing import Array, Data


def dask_rows(
    estimator: Any, data: list[Data], read: Callable[..., Block], reset: bool, sparse: bool
) -> DaskRows:
    """Rows from `data`: X, y and the weights, which ``read(X, y, weight, start)`` checks."""
    example = _example_row(data[0])
    if estimator is not None:
        estimator_features(estimator, example, reset=reset, sparse=sparse)
    cut = [_row_chunks(part) for part in data]
    (lengths,) = dask.compute([_chunk_lengths(*part) for part in cut])
    totals = [sum(part) for part in lengths if part]
    if len(set(totals)) > 1:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: {totals}")
    if not totals[0]:
        raise ValueError("Found array with 0 sample(s) while a minimum of 1 is required.")

    blocks, start = [], 0
    build = dask.delayed(_build_block, pure=False)
    for chunk, length in zip(cut[0][0], lengths[0]):
        if length:
            others = [
                _rows_between(chunks, sizes, start, start + length) if sizes else part
                for part, (chunks, _), sizes in zip(data[1:], cut[1:], lengths[1:])
            ]
            blocks.append(build(Call(read), sparse, start, chunk, *others))
            start += length
    return DaskRows(blocks, [length for length in lengths[0] if length], example.shape[1])


def apply_lazily(estimator: Any, method: str, X: Data, args: Any, kwargs: Any) -> Any:
    """``estimator.method(X)`` as Dask arrays with X's row chunks."""
    frozen = object.__new__(type(estimator))  # a later fit must not change the result
    frozen.__dict__.update(estimator.__dict__)
    example = _apply(_example_row(X), frozen, method, args, kwargs, None)
    chunks, lengths = _row_chunks(X)
    pieces = Call(_apply, frozen, method, args, kwargs, example).on_each(chunks, heavy=True)
    return join_lazily(pieces, lengths, example)


def _row_chunks(data: Data) -> tuple[list[Any], list[Any]]:
    """Chunks of whole rows, and their lengths: NaN where Dask does not know."""
    if isinstance(data, da.Array) and data.ndim:
        whole_rows = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
        return whole_rows.to_delayed().ravel().tolist(), list(whole_rows.chunks[0])
    if hasattr(data, "npartitions"):
        return data.to_delayed(), [np.nan] * data.npartitions
    if np.ndim(data) == 0:  # absent, or one weight for all rows
        return [], []
    return [np.asarray(data)], [len(data)]


def _chunk_lengths(chunks: list[Any], known: list[Any]) -> list[Any]:
    return [chunk.shape[0] if np.isnan(length) else length for chunk, length in zip(chunks, known)]


def _rows_between(chunks: list[Any], lengths: list[int], start: int, stop: int) -> list[Any]:
    ends = np.cumsum(lengths)
    first, last = np.searchsorted(ends, [start, stop - 1], side="right")
    pieces = []
    for i in range(first, last + 1):
        offset = int(ends[i]) - lengths[i]
        rows = slice(max(start - offset, 0), stop - offset)
        cut = _cut if isinstance(chunks[i], np.ndarray) else dask.delayed(_cut, pure=False)
        if lengths[i]:
            pieces.append(cut(chunks[i], rows))
    return pieces


def _cut(chunk: Data, rows: slice) -> Array:
    return np.asarray(chunk)[rows]


def _build_block(read: Call, sparse: bool, start: int, X: Data, *others: Any) -> Block:
    joined = [stack(part) if isinstance(part, list) else part for part in others]
    return read(as_features(X, sparse=sparse), *joined, start)


def _example_row(X: Data) -> Data:
    """One row of zeros with X's columns and types."""
    if X.ndim != 2:
        raise ValueError(f"Expected 2D input, got {X.ndim}D instead. Reshape your data.")
    if isinstance(X, da.Array):
        if np.isnan(X.shape[1]):
            raise ValueError("The number of columns is unknown. Call X.compute_chunk_sizes().")
        row = np.zeros((1, X.shape[1]), X.dtype)
        return type(X._meta)(row) if sp.issparse(X._meta) else row
    zeros = type(X._meta)(np.zeros((1, len(X.columns))), columns=X.columns)
    return zeros.astype(np.float32) if set(X.dtypes) == {np.dtype(np.float32)} else zeros


def _apply(X: Data, estimator: Any, method: str, args: Any, kwargs: Any, example: Any) -> Any:
    if not X.shape[0]:
        return _no_rows(example)
    result = getattr(estimator, method)(X, *args, **kwargs)
    return np.asarray(result) if hasattr(result, "columns") else result


def _no_rows(example: Any) -> Any:
    return (
        [_no_rows(part) for part in example] if isinstance(example, tuple | list) else example[:0]
    )
